"""Trains an unchanged Hugging Face CLIPModel under DeepSpeed's ZeRO, on the emoji data.

deepspeed --num_gpus 2 examples/clip_zero.py --stage 3
"""

import argparse

import deepspeed
import torch
from transformers import CLIPConfig, CLIPModel

import mpcl
from mpcl.integrations.deepspeed import cached_backward
from mpcl.train.data import DataConfig, Dataset, HashedWords, split_batch

VOCABULARY, END_OF_TEXT = 4096, 0

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stage", type=int, default=2, choices=range(4))
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--rows", type=int, default=64, help="of a rank in a step")
parser.add_argument("--microbatch", type=int, default=32)
parser.add_argument("--keep", default="auto", help="for the graphs that need no second forward")
parser.add_argument("--local_rank", help="from the deepspeed runner")
args = parser.parse_args()

if not torch.cuda.is_available():  # this saves a minute of compiling
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

torch.manual_seed(0)
tower = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
tower["num_attention_heads"] = 4
text = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": END_OF_TEXT}
vision = {"image_size": 32, "patch_size": 8}
model = CLIPModel(  # or CLIPModel.from_pretrained(...), with its processor
    CLIPConfig(text_config=tower | text, vision_config=tower | vision, projection_dim=64)
)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3),
    config={
        "train_micro_batch_size_per_gpu": args.rows,
        "gradient_clipping": 1.0 if args.stage else 0.0,  # stage 0 cannot clip a 0-dim parameter
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1_000_000},
    },
)
data = Dataset(DataConfig(train="emoji"), "image_text", HashedWords(VOCABULARY))
batches = data.training_batches(
    rows=args.rows, rank=engine.global_rank, world_size=engine.world_size, seed=0
)


def inputs(batch):
    """CLIPModel pools at the first END_OF_TEXT, which here is the padding."""
    tokens = torch.nn.functional.pad(batch["text_tokens"], (0, 1), value=END_OF_TEXT)
    pixels = batch["image_pixels"].to(engine.device) / 127.5 - 1
    return {"input_ids": tokens.to(engine.device), "pixel_values": pixels}


def outputs(output, chunk):  # mpcl: the loss's arguments. Under ZeRO 3 too it may read parameters.
    return output.image_embeds, output.text_embeds, model.logit_scale.exp()


loss = mpcl.ClipLoss(stats="all")  # mpcl
for step in range(1, args.steps + 1):
    chunks = [inputs(chunk) for chunk in split_batch(next(batches), args.microbatch)]
    value = cached_backward(engine, loss, chunks, keep=args.keep, outputs=outputs)  # mpcl
    engine.step()
    if step % 10 == 0 and engine.global_rank == 0:
        print(f"step {step}: loss {value:.3f}, recall@1 {loss.stats['recall@1']:.1%}")
