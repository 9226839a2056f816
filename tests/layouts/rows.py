"""The layouts of docs/layouts.md, and how each trains."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import init_device_mesh

from mpcl.integrations.deepspeed import PipelineLoss
from mpcl.integrations.megatron import cpu_mode, global_batch_schedule
from tests.deepspeed.steps import check_step, even_batch_split, pairs, pipeline
from tests.harness.compare import TOLERANCE
from tests.harness.engines import ALONE, ENGINES
from tests.harness.engines.pytorch import PyTorch, sharded
from tests.layouts.table import STEPS
from tests.layouts.towers import Batch, OneProcess, Towers
from tests.megatron.job import (
    MOE,
    OVERLAP,
    PER_TOKEN,
    RECOMPUTE,
    SHARDED,
    Cluster,
    Job,
    Setup,
    assert_exact,
)


class Layout(NamedTuple):
    """`check(rank, cases, tolerance)` trains each case for STEPS steps beside one process."""

    name: str
    ranks: int
    tolerance: float
    check: Callable


def two_passes(engine, loss, chunks, keep):
    value = engine.backward(loss, chunks, keep=keep)
    engine.update()
    return value


def one_pass(engine, loss, chunks, keep):
    engine.plain_backward(value := loss(**engine.model(*chunks[0])))
    engine.update()
    return value


def data_parallel(name, start, split, tolerance=1e-10, take_step=two_passes):
    def check(rank, cases, tolerance):
        for case in cases:
            engine, loss, reference = start(Towers(case)), case.loss(), OneProcess(case)
            for step in range(STEPS):
                batch = Batch(split, step, engine.dtype)
                run = partial(take_step, engine, loss, batch.chunks(rank), case.keep())
                reference.check_update(engine, batch, run, tolerance)

    return Layout(name, len(split), tolerance, check)


def deepspeed_pipeline(name, stages, stage):
    def check(_, cases, tolerance):
        for case in cases:
            loss, reference = PipelineLoss(case.loss(), keep=case.keep()), OneProcess(case)
            engine, _ = pipeline(stages, case, loss=loss, stage=stage)
            for step in range(STEPS):
                batch = Batch(even_batch_split(engine), step, torch.float32)
                run = partial(loss.train_batch, engine, pairs(engine, batch))
                check_step(engine, batch, run, tolerance, reference=reference)

    return Layout(name, 4, 1e-5, check)


def megatron(name, setup):
    def check(_, cases, tolerance):
        with cpu_mode():
            cluster = Cluster(setup)
            for case in cases:
                job = Job(cluster, case, global_batch_schedule(case.loss(), keep=case.keep()))
                assert_exact(job, tolerance=tolerance, steps=STEPS)

    return Layout(name, setup.ranks, TOLERANCE[setup.dtype], check)


def fsdp2(*shape):
    def wrap(model):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        return sharded(model, list(model)[:-1], mesh)

    return partial(PyTorch, wrap)


MEGATRON = {
    "DP2, overlapped reduction, loss scale": Setup(dp=2, ddp=OVERLAP, loss_scale=1024.0),
    "PP2×DP2": Setup(pp=2, dp=2),
    "PP2×DP2, interleaved": Setup(pp=2, dp=2, virtual=2),
    "PP2×DP2, groups passed in": Setup(pp=2, dp=2, own_groups=True),
    "PP4, recomputation": Setup(pp=4, config=RECOMPUTE | {"deallocate_pipeline_outputs": True}),
    "TP2×PP2×DP2": Setup(tp=2, pp=2, dp=2),
    "CP2×PP2": Setup(cp=2, pp=2),
    "TP2×CP2×DP2, sequence parallel, per-token loss": Setup(
        tp=2, cp=2, dp=2, microbatches=3, config=PER_TOKEN | {"sequence_parallel": True}
    ),
    "TP2×PP2, `TransformerBlock`": Setup(tp=2, pp=2, blocks=True, microbatches=2),
    "EP2×PP2, MoE with its auxiliary loss": Setup(
        pp=2, dp=2, ep=2, blocks=True, microbatches=2, config=MOE
    ),
    "PP2×DP2, interleaved, distributed optimizer, overlapped": Setup(
        pp=2,
        dp=2,
        virtual=2,
        dtype=torch.float32,
        config={"overlap_p2p_comm": True, "batch_p2p_comm": False},
        ddp=OVERLAP | SHARDED | {"align_param_gather": True},
        optimizer=SHARDED,
    ),
}

UNEVEN = "two passes, uneven microbatches"
ROWS = {
    "pytorch": [
        data_parallel("One process, two passes", ALONE, [[3, 0, 1, 5]]),
        data_parallel("DDP, one pass", ENGINES["DDP"], [[4], [0], [5]], take_step=one_pass),
        data_parallel(f"DDP, {UNEVEN}", ENGINES["DDP"], [[2, 3, 1], [0], [4, 1]]),
        data_parallel(f"FSDP2, {UNEVEN}", fsdp2(2), [[4], [2, 3, 1]]),
        data_parallel(f"FSDP2 on a 2×2 mesh, {UNEVEN}", fsdp2(2, 2), [[2, 1], [3], [0], [2, 2]]),
    ],
    "deepspeed": [
        *(
            data_parallel(f"ZeRO {stage}, {name}", ENGINES[f"ZeRO {stage}"], split, 1e-5, take_step)
            for name, take_step, split in (
                ("one pass", one_pass, [[6], [3]]),
                (UNEVEN, two_passes, [[2, 3, 1], [4]]),
            )
            for stage in range(4)
        ),
        deepspeed_pipeline("Pipeline of 2 stages × DP2, ZeRO 0", 2, 0),
        deepspeed_pipeline("Pipeline of 2 stages × DP2, ZeRO 1", 2, 1),
        deepspeed_pipeline("Pipeline of 4 stages, ZeRO 0", 4, 0),
    ],
    "megatron": [megatron(*row) for row in MEGATRON.items()],
}
