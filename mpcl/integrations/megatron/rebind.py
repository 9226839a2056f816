"""Puts mpcl's schedule into training loops that look theirs up by name."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import pipeline_parallel

from mpcl.integrations.megatron.checkpoints import carrying_state
from mpcl.integrations.megatron.private import mixed_dtype_optimizer
from mpcl.integrations.megatron.schedule import Once, global_batch_schedule
from mpcl.integrations.megatron.training_loop import without_missing_makefile
from mpcl.step import Keep, LossLike, ReplayTolerance


@contextmanager
def install(
    loss: LossLike,
    *,
    keep: Keep = "auto",
    once: Once = 0,
    replay_tolerance: ReplayTolerance = "auto",
) -> Iterator[None]:
    """Within the block, Megatron's `get_forward_backward_func` gives `global_batch_schedule(loss)`.

    It is for Megatron-LM's `pretrain()` and megatron-bridge, which take no schedule. The function
    is replaced in every module that has imported it, under any name, or does so within the block.
    Megatron-LM's checkpoints then hold the loss's state. A block that ends without the schedule
    having run warns.
    """
    schedule = global_batch_schedule(loss, keep=keep, once=once, replay_tolerance=replay_tolerance)
    previous = pipeline_parallel.get_forward_backward_func
    is_open, has_run = True, False

    def forward_backward(**keywords: Any) -> Any:
        nonlocal has_run
        has_run = True
        return schedule(**keywords)

    def get_forward_backward_func(*args: Any, **kwargs: Any) -> Any:
        # An object may still hold this function after the block.
        return forward_backward if is_open else previous(*args, **kwargs)

    try:
        with (
            _rebound(previous, get_forward_backward_func),
            carrying_state(loss, _rebound),
            without_missing_makefile(),
            mixed_dtype_optimizer(),
        ):
            yield
    finally:
        is_open = False
    if not has_run:
        warnings.warn(
            "the block of mpcl's install() ended, and its schedule never ran. If the block "
            "trained, it did so on Megatron's own schedule, without mpcl's loss: the loop got its "
            "schedule before the block, or calls one directly. Give that loop "
            "global_batch_schedule(loss).",
            RuntimeWarning,
            stacklevel=3,
        )


@contextmanager
def _rebound(old: Any, new: Any) -> Iterator[None]:
    _rebind(old, new)
    try:
        yield
    finally:
        _rebind(new, old)


def _rebind(old: Any, new: Any) -> None:
    for module_name, module in list(sys.modules.items()):
        if module_name != global_batch_schedule.__module__:  # which runs Megatron's own
            namespace = getattr(module, "__dict__", {})
            for name in [name for name, value in list(namespace.items()) if value is old]:
                setattr(module, name, new)
