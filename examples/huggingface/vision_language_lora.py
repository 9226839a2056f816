"""Makes an embedder of a vision-language model with LoRA: a picture of any size finds its name.

    pip install '.[transformers,train]' peft torchvision
    python examples/huggingface/vision_language_lora.py
    torchrun --nproc-per-node 2 examples/huggingface/vision_language_lora.py

Qwen2-VL's `pixel_values` are [all the batch's patches, width], and `image_grid_thw` says which
belong to which image. The trainer never cuts or joins batches, so it need not know that.
Every field of TrainingArguments is an option too, as in --gradient_checkpointing.
"""

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModel, AutoProcessor, HfArgumentParser, TrainingArguments, set_seed

import mpcl
from mpcl.integrations.transformers import ContrastiveTrainer
from mpcl.train.data.emoji import Emoji

SCALE, SIZES = 20.0, [(56, 56), (84, 56), (56, 84), (84, 84)]

parser = HfArgumentParser(TrainingArguments, description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen2-VL-2B-Instruct", help="a name or a folder")
parser.add_argument("--held_out", type=int, help="evaluate on so many pairs; by default on all")
parser.set_defaults(
    output_dir="runs/vision-language",
    per_device_train_batch_size=16,
    gradient_accumulation_steps=4,  # each picture meets 4 × 16 names from every rank
    per_device_eval_batch_size=32,
    learning_rate=1e-4,
    logging_steps=5,
    eval_on_start=True,
    remove_unused_columns=False,
    ddp_find_unused_parameters=False,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
)
args, options = parser.parse_args_into_dataclasses()

processor = AutoProcessor.from_pretrained(options.model, padding_side="right")
# AutoModel leaves out the head, whose logits an embedder does not need.
model = AutoModel.from_pretrained(options.model, dtype="bfloat16" if args.bf16 else "float32")
model.config.get_text_config().use_cache = False
set_seed(args.seed)
model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def pairs(split):  # put your own here
    return [
        {"image": Image.fromarray(x.content).resize(SIZES[n % len(SIZES)]), "text": x.text}
        for n, x in enumerate(Emoji(split))
    ]


def collate(rows):
    """The batch's pictures, and then its texts."""
    contents = [{"type": kind, kind: row[kind]} for kind in ("image", "text") for row in rows]
    chats = [[{"role": "user", "content": [content]}] for content in contents]
    prompts = processor.apply_chat_template(chats, add_generation_prompt=True)
    images = [row["image"] for row in rows]
    return processor(text=prompts, images=images, padding=True, return_tensors="pt")


def outputs(output, batch):
    """The loss's arguments. A row's embedding is the state of its last real token."""
    states, last = output.last_hidden_state, batch["attention_mask"].sum(1) - 1
    pooled = states.take_along_dim(last[:, None, None], dim=1)[:, 0]
    pictures, texts = torch.nn.functional.normalize(pooled.float(), dim=-1).chunk(2)
    return pictures, texts, SCALE


def recall(evaluation):
    pictures, texts = map(torch.from_numpy, evaluation.predictions)  # those of all ranks
    return {f"recall@{k}": x for k, x in mpcl.recall_at_k(pictures, texts, group="local").items()}


trainer = ContrastiveTrainer(
    model,
    args,
    loss=mpcl.ClipLoss(),
    outputs=outputs,
    data_collator=collate,
    train_dataset=pairs("train"),
    eval_dataset=pairs("eval")[: options.held_out],
    compute_metrics=recall,
    processing_class=processor,
)
trainer.train()
before = trainer.state.log_history[0]["eval_recall@10"]
after = trainer.evaluate()["eval_recall@10"]
trainer.save_model()  # the adapter, which peft.PeftModel.from_pretrained opens
if trainer.is_world_process_zero():
    print(f"Held-out recall@10 of a picture's name: {before:.1%} before, {after:.1%} after.")
