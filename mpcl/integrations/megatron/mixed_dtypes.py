"""Lets an older distributed optimizer save a half-precision model that has float32 parameters."""

import functools
from typing import Any

import torch
from megatron.core.package_info import MAJOR, MINOR


@functools.cache
def repair_distributed_optimizer() -> None:
    """Before 0.21 it moves float32 parameters to the front of a group, but not their indices.

    Only checkpoints use the indices, and without mixed dtypes they stay as they are.
    """
    if (MAJOR, MINOR) >= (0, 21):
        return
    from megatron.core.optimizer import DistributedOptimizer

    build = DistributedOptimizer._build_optimizer_group_ranges

    def with_true_indices(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        indices, groups = build(*args, **kwargs)
        for number, group in enumerate(groups):
            in_order = sorted(group["params"], key=lambda x: x.dtype != torch.float32)
            indices |= {parameter: (number, place) for place, parameter in enumerate(in_order)}
        return indices, groups

    DistributedOptimizer._build_optimizer_group_ranges = staticmethod(with_true_indices)
