# SwAV on the emoji pictures, without their names. One process, on a CPU or one GPU.
output: runs/laptop_swav
steps: 300
eval_every: 50
save_every: 100

engine:
  name: zero

batch:
  size: 128
  microbatch: 128

model:
  embed_dim: 64
  prototypes: 64
  image: {width: 64, depth: 2, heads: 4, patch_size: 8}

loss:
  name: swav
  options: {queue_length: 512, queue_start_step: 100}

optimizer:
  lr: 2e-3
  warmup_steps: 20

data:
  train: emoji
  image_size: 32
  crops:
    - {count: 2, size: 32, scale: [0.5, 1]}
    - {count: 2, size: 16, scale: [0.2, 0.5]}
