"""Joining the job's ranks, and keeping them of one mind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from mpcl.comm import gather_objects, resolve
from mpcl.train.config import EngineConfig
from mpcl.train.data import DataError
from mpcl.train.errors import JobError


def choose_device(engine: EngineConfig) -> torch.device:
    """One GPU for each of this node's ranks, or else the CPU for all."""
    # torchrun sets the first, and the deepspeed runner the second.
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    gpus = torch.cuda.device_count()
    if engine.device != "cpu" and gpus >= local_ranks:
        return torch.device("cuda", int(os.environ.setdefault("LOCAL_RANK", "0")))
    if engine.device == "cuda":
        raise JobError(
            f"engine.device is cuda, but this node has {gpus} GPUs for {local_ranks} ranks"
        )
    # Otherwise the frameworks would find the few GPUs that there are.
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    return torch.device("cpu")


@contextmanager
def joined(engine: EngineConfig) -> Iterator[torch.device]:
    """Join the launcher's ranks, or be a job of one rank, and yield this rank's device."""
    started = int(os.environ.get("WORLD_SIZE", 1))
    if started != engine.ranks:
        raise JobError(
            f"engine.ranks is {engine.ranks}, but the launcher started {started}. "
            f"Start {engine.ranks} ranks, or add engine.ranks={started}"
        )
    device = choose_device(engine)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        yield device
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")  # DeepSpeed reads them
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield device
    dist.destroy_process_group()


def from_every_rank(value: Any) -> list[Any]:
    return gather_objects(resolve(dist.group.WORLD), value)


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on any rank, raise on all. The block itself must not communicate."""
    problem = None
    try:
        yield
    except (JobError, DataError, OSError) as error:
        problem = str(error)
    problems = from_every_rank(problem)
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise JobError(problem if len(set(problems)) == 1 else f"on rank {rank}: {problem}")
