"""Trains SigLIP with CLIPViTModel and a text transformer on ranks of their own.

Each tower has its own layout, microbatches and optimizer, and they meet only at the loss. Run again
with the same --checkpoint, it resumes, in any layout. See docs/multimodal.md.
"""

import argparse
import logging
import os
from pathlib import Path

import common
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock
from torch.utils.data import default_collate

import mpcl
from mpcl.integrations.megatron import (
    ContrastiveHead,
    clipping_together,
    global_batch_schedule,
    load_tower,
    save_tower,
    tower_groups,
)
from mpcl.train.data import DataConfig, Dataset, HashedWords
from mpcl.train.data.sources import open_source

PIXELS, PATCH, WORDS, VOCABULARY, EMBED_DIM = 32, 8, 12, 4096, 64
SIZES = {
    "image": {"num_layers": 4, "hidden_size": 96, "num_attention_heads": 4},
    "text": {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4},
}
LENGTHS = {"image": (PIXELS // PATCH) ** 2, "text": WORDS}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in SIZES:
        for axis in ("tp", "pp", "dp"):
            parser.add_argument(f"--{name}-{axis}", type=int, default=1)
        parser.add_argument(f"--{name}-rows", type=int, default=32, help="of a microbatch")
        parser.add_argument(f"--{name}-lr", type=float, default=1e-3)
    parser.add_argument("--train-records", default="emoji", help="a table of docs/data.md")
    parser.add_argument("--valid-records", help="the same, held out")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--checkpoint", type=Path, help="a folder that all ranks share")
    parser.add_argument("--interval", type=int, default=100, help="the steps between checkpoints")
    parser.add_argument("--local_rank", type=int, default=int(os.environ.get("LOCAL_RANK", 0)))
    args = parser.parse_args()
    for name in SIZES:
        if args.batch % (getattr(args, f"{name}_rows") * getattr(args, f"{name}_dp")):
            parser.error(f"--batch must be a multiple of --{name}-rows times --{name}-dp")
    return args


class Stage(MegatronModule):
    """A pipeline stage of one tower."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config, groups, **logits):
        super().__init__(config)
        self.pg_collection, width = groups, config.hidden_size
        self.pre_process = groups.pp.rank() == 0
        self.post_process = groups.pp.rank() == groups.pp.size() - 1
        if self.post_process:
            self.norm = torch.nn.LayerNorm(width)
            self.head = ContrastiveHead(config, [width], EMBED_DIM, pg_collection=groups, **logits)

    def set_input_tensor(self, received):
        (self.received,) = received


class ImageStage(Stage):
    def __init__(self, config, groups):
        super().__init__(config, groups, learn_scale=False)  # the text tower gives the scale
        spec = get_vit_layer_with_local_spec()
        if self.pre_process:
            sizes = {"patch_dim": PATCH, "img_h": PIXELS, "img_w": PIXELS, "class_token_len": 0}
            self.vit = CLIPViTModel(
                config,
                spec,
                ln_post_impl=IdentityOp,
                add_class_token=False,
                model_subtype="siglip",
                pg_collection=groups,
                **sizes,
            )
            config.init_method(self.vit.position_embeddings.weight)
        else:  # CLIPViTModel can only be a first stage. These layers keep its names.
            self.vit = MegatronModule(config)
            self.vit.decoder = TransformerBlock(
                config, spec, pre_process=False, post_process=False, pg_collection=groups
            )

    def forward(self, batch):
        if self.pre_process:
            hidden = self.vit(batch["image_pixels"].cuda() / 127.5 - 1).transpose(0, 1).contiguous()
        else:
            self.vit.decoder.set_input_tensor(self.received)
            hidden = self.vit.decoder(None, attention_mask=None)
        if not self.post_process:
            return hidden.clone()  # Megatron frees what it has sent, which must be no view
        features, _ = self.head(self.norm(hidden))
        return {"image_features": features, "image_ids": batch["image_ids"]}  # mpcl


class TextStage(Stage):
    def __init__(self, config, groups):
        super().__init__(config, groups, logit_scale=10.0, logit_bias=-10.0)
        spec = get_gpt_layer_local_spec()
        self.gpt = GPTModel(
            config, spec, VOCABULARY, WORDS, self.pre_process, False, pg_collection=groups
        )

    def forward(self, batch):
        tokens = batch["text_tokens"].cuda()
        self.gpt.set_input_tensor(self.received)
        hidden = self.gpt(tokens, torch.arange(WORDS).cuda().expand_as(tokens), None)
        if not self.post_process:
            return hidden
        given = self.head(self.norm(hidden), masks=[batch["text_mask"].cuda()])
        names = "text_features", "logit_scale", "logit_bias"
        return dict(zip(names, given, strict=True)) | {"text_ids": batch["text_ids"]}  # mpcl


class Tower:
    """This rank's part of one tower, under an engine of its own."""

    def __init__(self, args):
        axes = "tp", "pp", "dp"
        layouts = {name: {x: getattr(args, f"{name}_{x}") for x in axes} for name in SIZES}
        self.name, self.groups = name, groups = tower_groups(**layouts)  # mpcl
        self.rows = getattr(args, f"{name}_rows")
        self.config = config = TransformerConfig(
            **SIZES[name],
            tensor_model_parallel_size=groups.tp.size(),
            pipeline_model_parallel_size=groups.pp.size(),
            pipeline_dtype=torch.float32,
            hidden_dropout=args.dropout,
            attention_dropout=args.dropout,
            finalize_model_grads_func=finalize_model_grads,
        )
        self.seed(0, replica=0)
        self.stage = (ImageStage if name == "image" else TextStage)(config, groups).cuda()
        for module in self.stage.modules():  # or some would ask parallel_state when they are saved
            vars(module).setdefault("tp_group", groups.tp)
        self.model = DistributedDataParallel(
            config, DistributedDataParallelConfig(), self.stage, pg_collection=groups
        )
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=getattr(args, f"{name}_lr"), clip_grad=1.0),
            [self.model],
            use_gloo_process_groups=False,
            pg_collection=groups,
        )

    def seed(self, step, replica):
        """Anew in each step, so that a checkpoint need not hold the generators."""
        groups = self.groups
        seed = hash((step, self.name == "image", groups.pp.rank(), replica)) % 2**31
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(
            seed, tp_rank=groups.tp.rank(), ep_rank=0, etp_rank=0
        )

    def run(self, schedule, samples, places, forward_only=False):
        """Both towers get the same `places`, and each replica takes its run of them."""
        dp = self.groups.dp
        own = places.chunk(dp.size())[dp.rank()].split(self.rows)
        self.model.train(not forward_only)
        return schedule(
            forward_step_func=lambda data, model: (model(next(data)), lambda output: output),
            data_iterator=(default_collate(samples.__getitems__(x.tolist())) for x in own),
            model=self.model,
            num_microbatches=len(own),
            seq_length=LENGTHS[self.name],
            micro_batch_size=self.rows,
            forward_only=forward_only,
            pg_collection=self.groups,
            p2p_communicator=P2PCommunicator(self.groups.pp, self.config),
        )

    def state(self, is_loading=False):
        metadata = {"dp_cp_group": self.groups.dp_cp}
        model = self.stage.sharded_state_dict(metadata=metadata)
        optimizer = self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder):
        save_tower(self.state(), folder, self.name, self.groups)  # mpcl

    def load(self, folder):
        state = load_tower(self.state(is_loading=True), folder, self.name, self.groups)  # mpcl
        self.stage.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def recall(image_features, text_features, **_):
    """As a loss between the towers, it gets all rows of both on every rank."""
    ways = (image_features, text_features), (text_features, image_features)
    found = [mpcl.recall_at_k(*way, group="local") for way in ways]
    if dist.get_rank() == 0:
        for way, shares in zip(("image to text", "text to image"), found, strict=True):
            figures = ", ".join(f"recall@{k} {share:.3f}" for k, share in shares.items())
            print(f"{way} among {len(image_features)}: {figures}")
    return image_features.new_tensor(found[0][1])


def main(args):
    tower, is_printing = Tower(args), dist.get_rank() == dist.get_world_size() - 1
    sizes = {"image_size": PIXELS, "text_length": WORDS}
    config = DataConfig(train=args.train_records, eval=args.valid_records, **sizes)
    data = Dataset(config, "image_text", HashedWords(VOCABULARY))
    samples = data.samples(args.steps * args.batch, seed=0)
    towers = mpcl.SeparateTowers(mpcl.SigLipLoss())  # mpcl
    schedule = global_batch_schedule(towers)  # mpcl

    # Megatron writes metadata.json last, so a save that was cut off is passed over.
    saved = args.checkpoint.glob("*/metadata.json") if args.checkpoint else ()
    if done := max((int(x.parent.name) for x in saved), default=0):
        tower.load(args.checkpoint / str(done))
    for step in range(done + 1, args.steps + 1):
        tower.seed(step, tower.groups.dp.rank())
        tower.model.zero_grad_buffer()
        tower.optimizer.zero_grad()
        results = tower.run(schedule, samples, torch.arange(args.batch) + (step - 1) * args.batch)
        with clipping_together(tower.optimizer, towers):  # mpcl
            _, norm, _ = tower.optimizer.step()
        is_due = step % args.interval == 0 or step == args.steps
        if is_printing and (is_due or step % 20 == 0):
            print(f"step {step}: loss {results[0]['loss'].item():.5f}, gradient norm {norm:.5f}")
        if args.checkpoint and is_due:
            tower.save(args.checkpoint / str(step))

    if data.has_evaluation:
        count = len(open_source(args.valid_records or "emoji:eval", config))
        if not (count := count - count % args.batch):  # whole batches divide in any layout
            raise SystemExit("--valid-records holds less than one --batch, so there is no recall.")
        scoring = global_batch_schedule(mpcl.SeparateTowers(mpcl.whole_batch(recall)))  # mpcl
        tower.run(scoring, data.samples(count, 0, "eval"), torch.arange(count), forward_only=True)


if __name__ == "__main__":
    arguments = parse_arguments()
    logging.getLogger("megatron").setLevel(logging.WARNING)
    with common.on_this_hardware():
        torch.cuda.set_device(arguments.local_rank)
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        main(arguments)
        dist.destroy_process_group()
