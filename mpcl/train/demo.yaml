# The demo: SigLIP on emoji and their names, through Megatron on two stages by two replicas.
# Try loss.name=clip, or batch.negatives=microbatch to see what the whole batch is worth.
output: runs/demo
steps: 150
eval_every: 25
save_every: 0

engine:
  name: megatron
  ranks: 4
  stages: 2

batch:
  size: 512
  microbatch: 16

model:
  embed_dim: 128
  dropout: 0.1
  image: {width: 256, depth: 2, patch_size: 32}  # with one patch, a perceptron
  text: {width: 128, depth: 0, vocab_size: 8192}  # without blocks, a bag of words

loss:
  name: siglip
  options: {exchange: bidir}

optimizer:
  lr: 2e-3
  weight_decay: 0.5
  warmup_steps: 10

data:
  train: emoji
  image_size: 32
  text_length: 12
