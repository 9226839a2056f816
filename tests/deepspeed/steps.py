"""DeepSpeed's own engines around the test towers, and their steps beside one process's."""

import torch
import torch.distributed as dist

from mpcl.integrations.deepspeed import PipelineLoss
from tests.harness.engines.deepspeed import DeepSpeed, initialize_pipeline
from tests.layouts.towers import CLIP, OneProcess, Towers


def pipeline(stages, case=CLIP, layers=None, loss=None, **settings):
    """An engine and its PipelineLoss."""
    loss, layers = loss or PipelineLoss(case.loss()), layers or list(Towers(case, torch.float32))
    return initialize_pipeline(layers, stages, loss, **settings), loss


def pairs(engine, batch):
    """This rank's iterator of (inputs, labels). A middle stage has none."""
    if engine.is_first_stage() or engine.is_last_stage():
        return ((chunk, chunk[2]) for chunk in batch.chunks(engine.grid.get_data_parallel_rank()))
    return None


def even_batch_split(engine, rows=2):
    return [[rows] * engine.micro_batches] * (dist.get_world_size() // engine.num_stages)


def check_step(engine, batch, take_step, tolerance=1e-5, clip=None, reference=None):
    (reference or OneProcess()).check_update(DeepSpeed(engine), batch, take_step, tolerance, clip)
