"""A DeepSpeed engine as one of several towers, each on ranks of its own."""

import math
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine, get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from mpcl.comm import handshake, resolve
from mpcl.integrations.deepspeed import private
from mpcl.integrations.deepspeed.engine import loss_scale
from mpcl.step.output import tensors_of
from mpcl.step.towers import SeparateTowers
from mpcl.validation import whole


class TowerMpu:
    """For `deepspeed.initialize(mpu=...)`: the world's ranks, in order, as towers of these sizes.

    All ranks make it together. `tower` is the index of this rank's.
    """

    def __init__(self, *sizes: int) -> None:
        starts = [0, *accumulate(whole("each size", size, 1) for size in sizes)]
        if starts[-1] != dist.get_world_size():
            raise ValueError(
                f"the towers take {starts[-1]} ranks, but the job has {dist.get_world_size()}."
            )
        towers = [list(range(*x)) for x in pairwise(starts)]
        self.tower = next(i for i, ranks in enumerate(towers) if dist.get_rank() in ranks)
        self._replicas, _ = dist.new_subgroups_by_enumeration(towers)
        self._alone, _ = dist.new_subgroups(1)

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self._replicas

    def get_data_parallel_world_size(self) -> int:
        return self._replicas.size()

    def get_data_parallel_rank(self) -> int:
        return self._replicas.rank()

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self._alone

    def get_model_parallel_world_size(self) -> int:
        return 1

    def get_model_parallel_rank(self) -> int:
        return 0


def as_tower(engine: DeepSpeedEngine) -> AbstractContextManager[None]:
    """Run your own forwards of a ZeRO 3 tower in this block, as `cached_backward` does.

    Stage 3 would otherwise wait for the other towers, and expect them to run the same modules.
    """
    replicas, device = resolve(engine.data_parallel_group), torch.device(engine.device)

    def compare(order: list[int]) -> None:
        handshake(replicas, "ZeRO 3", settings={"the order of the modules": order}, device=device)

    return private.comparing_traces_by(compare)


def clipping_together(
    engine: DeepSpeedEngine, towers: SeparateTowers
) -> AbstractContextManager[None]:
    """In this block `engine.step()` clips by the norm of all towers' gradients."""
    if not engine.zero_optimization() or isinstance(engine.optimizer, BF16_Optimizer):
        raise ValueError(
            "clipping_together needs ZeRO's own optimizer, which stage 0 lacks, as does stage 1 "
            'with bfloat16 and float32 sums. Set "zero_optimization": {"stage": 2}.'
        )
    return towers.replacing_norm(engine.optimizer, private.norm_method(engine), loss_scale(engine))


def own_gradients(engine: DeepSpeedEngine) -> list[Tensor]:
    """Those that this rank's optimizer looks at for an overflow."""
    get_accelerator().synchronize()  # ZeRO reduces on a stream of its own
    optimizer, found = engine.optimizer, [p.grad for p in engine.module.parameters()]
    if engine.zero_optimization_stage() == 3:
        # Not the buffers themselves: a NaN in their padding would never be overwritten.
        buffers = optimizer.grad_partitions_flat_buffers.values()
        found += [x.norm(math.inf) for x in buffers if x.numel()]
    elif isinstance(optimizer, BF16_Optimizer):
        found += optimizer.fp32_groups_gradients_flat
    elif _offloads(engine):
        found.append(torch.tensor(math.nan if optimizer.local_overflow else 0.0))
    elif isinstance(optimizer, DeepSpeedZeroOptimizer):
        found += optimizer.averaged_gradients.values()
    return tensors_of(found)


def force_overflow(engine: DeepSpeedEngine) -> None:
    """Where `own_gradients` gave only stand-ins."""
    if engine.zero_optimization_stage() == 3:
        engine.optimizer.inf_or_nan_tracker.fill_(True)
    elif _offloads(engine):
        engine.optimizer.local_overflow = True


def _offloads(engine: DeepSpeedEngine) -> bool:
    return isinstance(engine.optimizer, DeepSpeedZeroOptimizer) and engine.optimizer.cpu_offload
