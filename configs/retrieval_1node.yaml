# Fine-tunes an E5 encoder on one node of 8 GPUs under ZeRO-3, from FlagEmbedding or Tevatron JSONL.
output: runs/retrieval
steps: 5000
eval_every: 500
save_every: 500

engine:
  name: zero
  ranks: 8
  device: cuda
  precision: bf16
  deepspeed: deepspeed/zero3.json

batch:
  size: 2048
  microbatch: 16

model:
  pretrained: intfloat/e5-large-v2

loss:
  name: retrieval
  scale: 100
  learn_scale: false
  options: {all_pairs: true}

optimizer:
  lr: 1e-5
  warmup_steps: 400
  weight_decay: 0.01
  beta2: 0.999

data:
  train: data/train.jsonl
  eval: data/dev.jsonl
  query_prefix: "query: "
  passage_prefix: "passage: "
  text_length: 64
  passage_length: 192
  hard_negatives: 7
  workers: 4
