steps: 3
save_every: 0
engine: {device: cpu}
batch: {size: 16, microbatch: 2}
model:
  embed_dim: 6
  prototypes: 5
  image: {width: 8, depth: 3, heads: 2, patch_size: 4}
  text: {width: 12, depth: 2, heads: 3, vocab_size: 64}
# With a small eps, Adam would hide a gradient's scale and magnify its rounding.
optimizer: {lr: 0.01, eps: 0.01, warmup_steps: 2}
data:
  train: emoji:eval  # few records, and nothing to evaluate on
  image_size: 8
  text_length: 5
  passage_length: 7
  crops: [{count: 2, size: 8}, {count: 3, size: 4}]
