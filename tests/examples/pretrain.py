"""Runs a script under Megatron-LM's `pretrain()` on forked ranks, and looks into its steps."""

import runpy
import sys
import zlib

import megatron.core.tokenizers.text  # noqa: F401 (each rank would import transformers for it)
import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.utils import unwrap_model
from megatron.training import training

import mpcl.train.data  # noqa: F401 (imported once here, not by each rank)
from mpcl.integrations.megatron import cpu_mode
from mpcl.step import patched
from tests.harness.docs import ROOT
from tests.harness.ranks import run_ranks

EXAMPLES = ROOT / "examples"
EMBEDDING, SIGLIP = EXAMPLES / "pretrain_embedding.py", EXAMPLES / "pretrain_siglip.py"
TINY = {
    "num-layers": 2,
    "hidden-size": 32,
    "ffn-hidden-size": 32,
    "num-attention-heads": 4,
    "vocab-size": 511,
    "seq-length": 24,
    "max-position-embeddings": 24,
    "micro-batch-size": 4,
    "global-batch-size": 16,
    "train-iters": 3,
    "lr": 1e-3,
    "eval-iters": 0,
    "eval-interval": 1000,
    "hidden-dropout": 0,
    "attention-dropout": 0,
    "num-workers": 0,
}
PP2_DP2 = {"pipeline-model-parallel-size": 2}
TP2_PP2 = PP2_DP2 | {"tensor-model-parallel-size": 2}


class Enough(Exception):
    """Ends a run with a result."""


def flags(options):
    given = {name: x for name, x in options.items() if x is not None}
    return [f"--{name}" if x is True else f"--{name}={x}" for name, x in given.items()]


def pretrain(script, ranks, options, around_step=None, defaults=TINY):
    """Each rank's list of what its steps logged, or of what `around_step` appended to `results`.

    `around_step(train_step, results, forward_step, data, model, ...)` takes each step's place.
    """
    real, results = training.train_step, []

    def train_step(*args, **kwargs):
        if around_step:
            return around_step(lambda: real(*args, **kwargs), results, *args)
        logged, *_ = outcome = real(*args, **kwargs)
        results.append({name: x.item() for name, x in logged.items()})
        return outcome

    def work(_):
        sys.argv = [str(script), *flags(defaults | options)]
        sys.path.insert(0, str(EXAMPLES))
        with patched(training, "train_step", train_step), cpu_mode():
            try:
                runpy.run_path(str(script), run_name="__main__")
            except Enough:
                torch.distributed.barrier()
        return results

    return run_ranks(ranks, work)


def shards(model):
    """This rank's parameters, each with its name and place in the unsplit model."""
    entries = (x for chunk in unwrap_model(model) for x in chunk.sharded_state_dict().values())
    return [x for x in entries if isinstance(x, ShardedTensor) and x.data.requires_grad]


@torch.no_grad()
def set_weights(model):
    """The same in any layout."""
    for shard in shards(model):
        generator = torch.Generator().manual_seed(zlib.crc32(shard.key.encode()))
        whole = 0.2 * torch.randn(shard.global_shape, generator=generator, dtype=torch.float32)
        is_gain = shard.key.endswith(("norm.weight", "norm_weight", "log_scale"))
        shard.data.copy_(is_gain + whole[place(shard)])


def place(shard):
    """Its index in the whole tensor, whose first axis may be the layers."""
    layer, offsets = (
        shard.global_offset[: shard.prepend_axis_num],
        shard.global_offset[shard.prepend_axis_num :],
    )
    return *layer, *(slice(x, x + n) for x, n in zip(offsets, shard.local_shape, strict=True))
