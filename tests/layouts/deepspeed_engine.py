"""The rows of DeepSpeed."""

from functools import partial

import torch

from mpcl.integrations.deepspeed import PipelineLoss, cached_backward, check_engine
from tests.deepspeed.engines import compare_step, even_batch_split, initialize, pairs, pipeline
from tests.layouts.table import STEPS, Layout
from tests.layouts.towers import Batch, OneProcess, Towers


def two_passes(engine, loss, chunks, **options):
    value = cached_backward(engine, loss, chunks, **options)
    engine.step()
    return value


def one_pass(engine, loss, chunks, keep):
    check_engine(engine)
    value = loss(**engine(*chunks[0]))
    engine.backward(value)
    engine.step()
    return value


def train_zero(stage, take_step, split, rank, cases):
    for case in cases:
        engine = initialize(Towers(case, torch.float32), stage)
        loss, reference = case.loss(), OneProcess(case)
        for step in range(STEPS):
            batch = Batch(split, step, torch.float32)
            run = partial(take_step, engine, loss, batch.chunks(rank), keep=case.keep())
            for result in compare_step(engine, reference, batch, run):
                yield case, step, *result


def train_pipeline(stages, stage, rank, cases):
    for case in cases:
        loss, reference = PipelineLoss(case.loss(), keep=case.keep()), OneProcess(case)
        engine, _ = pipeline(stages, case, loss=loss, stage=stage)
        for step in range(STEPS):
            batch = Batch(even_batch_split(engine), step, torch.float32)
            run = partial(loss.train_batch, engine, pairs(engine, batch))
            for result in compare_step(engine, reference, batch, run):
                yield case, step, *result


LAYOUTS = [
    *(
        Layout(f"ZeRO {stage}, {name}", 2, 1e-5, partial(train_zero, stage, take_step, split))
        for name, take_step, split in (
            ("one pass", one_pass, [[6], [3]]),
            ("two passes, uneven microbatches", two_passes, [[2, 3, 1], [4]]),
        )
        for stage in range(4)
    ),
    Layout("Pipeline of 2 stages × DP2, ZeRO 0", 4, 1e-5, partial(train_pipeline, 2, 0)),
    Layout("Pipeline of 2 stages × DP2, ZeRO 1", 4, 1e-5, partial(train_pipeline, 2, 1)),
    Layout("Pipeline of 4 stages, ZeRO 0", 4, 1e-5, partial(train_pipeline, 4, 0)),
]
