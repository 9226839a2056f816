"""Puts mpcl's schedule into training loops that look theirs up by name."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import pipeline_parallel

from mpcl.cache import Keep, LossLike, ReplayTolerance
from mpcl.integrations.megatron.schedule import global_batch_schedule

_NAME = "get_forward_backward_func"


@contextmanager
def install(
    loss: LossLike, *, keep: Keep = 0, once: int = 0, replay_tolerance: ReplayTolerance = "auto"
) -> Iterator[None]:
    """Within the block, Megatron's `get_forward_backward_func` gives `global_batch_schedule(loss)`.

    It is for Megatron-LM's `pretrain()` and megatron-bridge, which take no schedule. The name is
    rebound in every `megatron` module that has imported it, or does so within the block.
    """
    schedule = global_batch_schedule(loss, keep=keep, once=once, replay_tolerance=replay_tolerance)

    def get_forward_backward_func(*_: Any, **__: Any) -> Any:
        return schedule

    previous = pipeline_parallel.get_forward_backward_func
    _rebind(previous, get_forward_backward_func)
    try:
        yield
    finally:
        _rebind(get_forward_backward_func, previous)


def _rebind(old: Any, new: Any) -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and getattr(module, "__dict__", {}).get(_NAME) is old:
            setattr(module, _NAME, new)
