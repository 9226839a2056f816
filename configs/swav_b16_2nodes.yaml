# SwAV ViT-B/16 on 2 nodes of 8 GPUs through DeepSpeed's pipeline, from folders of images.
output: runs/swav_b16
steps: 62500
eval_every: 2500

engine:
  name: pipeline
  ranks: 16
  stages: 2
  device: cuda
  precision: bf16
  deepspeed: deepspeed/pipeline.json

batch:
  size: 2048
  microbatch: 32

model:
  embed_dim: 128
  prototypes: 3000
  image: {width: 768, depth: 12, heads: 12, patch_size: 16}

loss:
  name: swav
  options: {epsilon: 0.03, queue_length: 4096, queue_start_step: 10000}

optimizer:
  lr: 1e-3
  warmup_steps: 6000
  weight_decay: 0.05

data:
  train: data/train
  eval: data/val
  image_size: 224
  crops:
    - {count: 2, size: 224, scale: [0.14, 1]}
    - {count: 6, size: 96, scale: [0.05, 0.14]}
  workers: 8
