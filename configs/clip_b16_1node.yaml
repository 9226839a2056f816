# CLIP ViT-B/16 on one node of 8 GPUs under ZeRO-2, from a TSV in open_clip's form.
output: runs/clip_b16
steps: 30000
eval_every: 1000

engine:
  name: zero
  ranks: 8
  device: cuda
  precision: bf16
  deepspeed: deepspeed/zero2.json

batch:
  size: 8192
  microbatch: 256

model:
  embed_dim: 512
  image: {width: 768, depth: 12, heads: 12, patch_size: 16}
  text: {width: 512, depth: 12, heads: 8, vocab_size: 30522, tokenizer: google-bert/bert-base-uncased}

loss:
  name: clip
  scale: 14.3

optimizer:
  lr: 5e-4
  warmup_steps: 2000
  weight_decay: 0.2
  beta2: 0.98
  eps: 1e-6

data:
  train: data/train.tsv
  eval: data/val.tsv
  image_size: 224
  random_crop: 0.9
  text_length: 64
  workers: 8
