"""Fine-tunes CLIP or SigLIP on emoji and their names, with a whole window's negatives.

    pip install '.[transformers,train]'  # and sentencepiece for SigLIP
    python examples/huggingface/clip_finetune.py
    torchrun --nproc-per-node 2 examples/huggingface/clip_finetune.py

Every field of TrainingArguments is an option too, as in --gradient_accumulation_steps 64.
"""

import torch
from transformers import AutoModel, AutoProcessor, HfArgumentParser, TrainingArguments

import mpcl
from mpcl.integrations.transformers import ContrastiveTrainer
from mpcl.train.data.emoji import Emoji

parser = HfArgumentParser(TrainingArguments, description=__doc__)
parser.add_argument("--model", default="openai/clip-vit-base-patch32", help="a name or a folder")
parser.add_argument("--held_out", type=int, help="evaluate on so many pairs; by default on all")
parser.set_defaults(
    output_dir="runs/clip",
    per_device_train_batch_size=32,
    gradient_accumulation_steps=4,  # each image meets 4 × 32 texts from every rank
    per_device_eval_batch_size=32,
    learning_rate=1e-5,
    logging_steps=5,
    eval_on_start=True,
    remove_unused_columns=False,
    use_cpu=not torch.cuda.is_available(),
)
args, options = parser.parse_args_into_dataclasses()

model = AutoModel.from_pretrained(options.model)
processor = AutoProcessor.from_pretrained(options.model)
is_siglip = hasattr(model, "logit_bias")


def pairs(split):  # put your own here: PIL images or arrays, and their captions
    return [{"image": x.content, "text": x.text} for x in Emoji(split)]


def collate(rows):
    return processor(
        images=[row["image"] for row in rows],
        text=[row["text"] for row in rows],
        padding="max_length" if is_siglip else True,  # SigLIP pools the last position
        truncation=True,
        max_length=model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )


def recall(evaluation):
    images, texts = map(torch.from_numpy, evaluation.predictions)  # those of all ranks
    return {f"recall@{k}": x for k, x in mpcl.recall_at_k(images, texts, group="local").items()}


trainer = ContrastiveTrainer(
    model,
    args,
    loss=mpcl.SigLipLoss() if is_siglip else mpcl.ClipLoss(),
    data_collator=collate,
    train_dataset=pairs("train"),
    eval_dataset=pairs("eval")[: options.held_out],
    compute_metrics=recall,
    processing_class=processor,
)
trainer.train()
before = trainer.state.log_history[0]["eval_recall@10"]
after = trainer.evaluate()["eval_recall@10"]
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"Held-out recall@10 of an image's text: {before:.1%} before, {after:.1%} after.")
