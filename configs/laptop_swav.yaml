# SwAV on the emoji pictures, without their names. One process, on a CPU or one GPU.
output: runs/laptop_swav
steps: 200
eval_every: 100
save_every: 100

engine:
  name: zero

batch:
  size: 128
  microbatch: 128

model:
  embed_dim: 64
  prototypes: 256
  image: {width: 32, depth: 1, heads: 2, patch_size: 4}

loss:
  name: swav
  options: {epsilon: 0.02}  # sharp assignments keep a small model from collapsing

optimizer:
  lr: 1e-3
  warmup_steps: 20

data:
  train: emoji
  image_size: 32
  crops:
    - {count: 2, size: 32, scale: [0.5, 1]}
  colour_jitter: 0
