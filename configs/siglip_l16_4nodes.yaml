# SigLIP ViT-L/16 with a batch of 32,768 on 4 nodes of 8 GPUs through Megatron, from tar shards.
output: runs/siglip_l16
steps: 100000
eval_every: 2000

engine:
  name: megatron
  ranks: 32
  stages: 2
  device: cuda
  precision: bf16
  distributed_optimizer: true
  overlap_grad_reduce: true

batch:
  size: 32768
  microbatch: 64
  once: true  # the images, four fifths of the work, run forward only once

model:
  embed_dim: 1024
  image: {width: 1024, depth: 24, heads: 16, patch_size: 16}
  text: {width: 1024, depth: 24, heads: 16, vocab_size: 32128, tokenizer: google-t5/t5-small}

loss:
  name: siglip

optimizer:
  lr: 1e-3
  warmup_steps: 5000

data:
  train: data/train/{00000..09999}.tar
  eval: data/val/00000.tar
  image_size: 256
  text_length: 64
  workers: 8
  prefetch: 1GiB
  max_unreadable: 1%
