"""What a job should cost in memory and arithmetic, from its config alone."""

import math

import torch

from mpcl.step.keep import limits
from mpcl.train.config import Config
from mpcl.train.data.order import PIECES_PER_WORKER
from mpcl.train.data.tasks import RECIPES
from mpcl.train.errors import JobError
from mpcl.train.model import Model, hidden_shapes
from mpcl.train.pretrained import encoder_config

_RANKS_PER_HOST = 8
# What a block saves for backward, in widths for each token: 4 in the norms and their results, 4
# in attention, 8 in the MLP.
_SAVED_WIDTHS = 16


def estimate(config: Config) -> dict[str, str]:
    """Lines by their label. Left out: the allocator's slack, buckets and the loss's tiles."""
    if config.model.pretrained:
        try:
            config = _with_a_like_tower(config)
        except (JobError, AttributeError):
            return {
                "memory": f"unknown: the sizes of {config.model.pretrained} could not be read",
                "host": _host(config, 0) + ", and the encoder in float32 for each",
            }
    engine, lines, total, flops, again = config.engine, {}, 0, 0.0, 0.0
    for stage in range(engine.stages):
        with torch.device("meta"):
            count = sum(x.numel() for x in Model(config, stage, engine.stages).parameters())
        sizes, works = _one_microbatch(config, stage)
        replayed = slice(1 if config.batch.once else 0, None)
        size, most = max(1, sum(sizes[replayed])), limits(config.batch.keep)
        # "auto" goes by the device, which is unknown here, so this is the least that it keeps.
        least = (engine.stages - stage) * (not config.batch.once)
        kept = int(
            min(config.microbatches, least if most.is_auto else most.graphs, most.bytes / size)
        )
        kept = 1 if config.microbatches == engine.stages == 1 else kept
        # In a pipeline, a stage holds the graphs of as many microbatches as stages follow it.
        running = min(config.microbatches, engine.stages - stage) * max(sizes[0], size)
        activations = kept * size + running * (kept < config.microbatches or config.batch.once)
        activations = running if most.is_auto else activations
        grows = ", and as many more as fit" * (most.is_auto and kept < config.microbatches)
        state = count * _bytes_per_parameter(config)
        lines[f"memory {stage}"] = (
            f"about {_size(state + activations)} a rank: {_size(state)} for {count:,} parameters, "
            f"{_size(activations)} of activations; keeps {kept} of {config.microbatches}{grows}"
        )
        total += count
        flops += 3 * sum(works)
        if config.batch.negatives == "batch":
            again += sum(works[replayed]) * (1 - kept / config.microbatches)
    step = (flops + again) * config.batch.size / config.batch.microbatch
    ratio = 1 + again / (flops or 1)
    return lines | {
        "host": _host(config, 4 * total),
        "cost": f"about {step:.2g} FLOPs a step, {ratio:.2f}× plain accumulation"
        + ", or less as more graphs fit" * (config.batch.keep == "auto" and again > 0),
    }


def _with_a_like_tower(config: Config) -> Config:
    """The trainer's own text tower, at the sizes of the pretrained encoder."""
    config, sizes = config.model_copy(deep=True), encoder_config(config.model.pretrained)
    text, config.model.pretrained = config.model.text, None
    text.width, text.depth, text.heads = sizes.hidden_size, sizes.num_hidden_layers, 1
    text.vocab_size = sizes.vocab_size
    return config


def _one_microbatch(config: Config, stage: int) -> tuple[list[int], list[int]]:
    """For each view, the bytes that this stage's blocks save, and their FLOPs forward."""
    sizes, works = [], []
    for name, (sequences, tokens, width) in hidden_shapes(config):
        depth = config.towers[name].depth
        blocks = sum(index * config.engine.stages // depth == stage for index in range(depth))
        values = blocks * sequences * tokens * width
        sizes.append(values * _SAVED_WIDTHS * (2 if config.engine.precision == "bf16" else 4))
        works.append(values * (24 * width + 4 * tokens))
    return sizes, works


def _bytes_per_parameter(config: Config) -> float:
    engine, is_bf16 = config.engine, config.engine.precision == "bf16"
    weight = 2 if is_bf16 else 4
    gradient = weight if engine.name == "zero" else 4
    stage = int(engine.distributed_optimizer) if engine.name == "megatron" else engine.zero_stage
    parts = [12 if is_bf16 else 8, gradient, weight]  # in the order in which ZeRO shards them
    return sum(parts[:stage]) / engine.replicas + sum(parts[stage:])


def _host(config: Config, copy_for_evaluation: int) -> str:
    data, ranks = config.data, min(config.engine.ranks, _RANKS_PER_HOST)
    batch = config.local_rows * RECIPES[config.task](data, None).row_bytes
    ahead = min(data.prefetch, PIECES_PER_WORKER * data.workers * batch)
    readers = min(ranks, config.engine.replicas)
    total = readers * (2 * batch + ahead) + ranks * copy_for_evaluation
    return (
        f"about {_size(total)} for {ranks} rank(s), of which {_size(readers * ahead)} is prefetched"
    )


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20)} MiB"
