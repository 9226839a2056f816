# The job of the checkpoints beside this file, which stand at step 2. They are kept as format 1
# wrote them and must never be made anew. losses.json has the steps that followed, and
# features.json what model.safetensors made of the test's pixels.
steps: 4
save_every: 2
engine: {device: cpu}
batch: {size: 4, microbatch: 2}
model:
  embed_dim: 3
  prototypes: 3
  image: {width: 4, depth: 0, heads: 1, patch_size: 2}
loss: {name: swav, options: {queue_length: 6}}
optimizer: {lr: 0.05}
data:
  train: emoji:eval
  image_size: 4
  crops: [{count: 2, size: 4}]
