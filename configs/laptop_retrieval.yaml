# Fine-tunes a Hugging Face encoder to find a word from its definition. Make the data first:
#   python -m mpcl.train.data.wordnet runs/wordnet
output: runs/laptop_retrieval
steps: 40
save_every: 20

engine:
  name: zero
  ranks: 2
  deepspeed: deepspeed/zero1.json

batch:
  size: 64
  microbatch: 32

model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2

loss:
  name: retrieval
  scale: 20
  learn_scale: false

optimizer:
  lr: 5e-5
  warmup_steps: 4
  weight_decay: 0.01

data:
  train: runs/wordnet/train.jsonl
  eval: runs/wordnet/eval.jsonl
  text_length: 24
  passage_length: 12
  hard_negatives: 1
