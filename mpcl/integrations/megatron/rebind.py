"""Puts mpcl's schedule into training loops that look theirs up by name."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from megatron.core.pipeline_parallel import schedules

from mpcl.integrations.megatron import private
from mpcl.integrations.megatron.checkpoints import carrying_state
from mpcl.integrations.megatron.schedule import Once, global_batch_schedule
from mpcl.integrations.megatron.training_loop import (
    by_module,
    drop_stale_gradients,
    is_in_pass,
    without_missing_makefile,
)
from mpcl.step import Keep, LossLike, ReplayTolerance

_SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_with_interleaving",
    "forward_backward_pipelining_without_interleaving",
)
_Function = Callable[..., Any]


@contextmanager
def install(
    loss: LossLike,
    *,
    keep: Keep = "auto",
    once: Once = 0,
    replay_tolerance: ReplayTolerance = "auto",
) -> Iterator[None]:
    """A context in which each of Megatron's schedules sees the whole batch.

    It is for the loops of Megatron-LM and Megatron-Bridge, to which you cannot pass a schedule. It
    takes the arguments of [`global_batch_schedule`][], and that schedule replaces Megatron's in
    every module that has imported them, under any name, or does so within the block. That includes
    Bridge's loops for evaluation, `use_dist_train` and MIMO.

    The loss's state is saved with the checkpoint's `args`, or with Bridge's train state. It is
    restored on resuming, but not when fine-tuning. A replay adds nothing to the loop's counts of
    tokens and FLOPs. The checks for a NaN and a spike see the whole batch's loss, and if the rerun
    state machine repeats a step, the loss's state goes back first.

    A loop that got its schedule before the block raises an error at its first step. A block in
    which no schedule ran gives a warning.

    Under Bridge, import `megatron.bridge` before the block, and let `forward_step` take `state`,
    through which mpcl reaches those counts and checks. Bridge 0.8.0 itself cannot resume a float32
    `MimoModel` with `load_optim`, and its `use_dist_train` works with neither validation nor
    `save_rng`.

    Examples:
        ```python
        with install(mpcl.RetrievalLoss(stats="all")):
            pretrain(config, datasets_provider, ModelType.encoder_or_decoder, forward_step)
        ```
    """
    schedule = global_batch_schedule(loss, keep=keep, once=once, replay_tolerance=replay_tolerance)
    get_previous = schedules.get_forward_backward_func
    is_open, has_run = True, False

    def forward_backward(**keywords: Any) -> Any:
        nonlocal has_run
        has_run = True
        if is_open:
            check_checkpoints()
        drop_stale_gradients(keywords["model"])
        with by_module(keywords) as given:
            return schedule(**given)

    def is_replacing() -> bool:
        # An object may still hold a replacement after the block, and a pass needs Megatron's own.
        return is_open and not is_in_pass()

    def get_forward_backward_func(*args: Any, **kwargs: Any) -> Any:
        return forward_backward if is_replacing() else get_previous(*args, **kwargs)

    def standing_for(previous: _Function) -> _Function:
        return lambda **keywords: (forward_backward if is_replacing() else previous)(**keywords)

    try:
        with ExitStack() as stack:
            stack.enter_context(_rebound(get_previous, get_forward_backward_func))
            for previous in [getattr(schedules, name) for name in _SCHEDULES]:
                stack.enter_context(_rebound(previous, standing_for(previous)))
            stack.enter_context(private.before_schedules(_refuse_unless_in_pass))
            check_checkpoints = stack.enter_context(carrying_state(loss, _rebound))
            stack.enter_context(without_missing_makefile())
            stack.enter_context(private.mixed_dtype_optimizer())
            yield
    finally:
        is_open = False
    if not has_run:
        warnings.warn(
            "the block of mpcl's install() ended, and its schedule never ran. If the block "
            "trained, it did so without any schedule of Megatron's, and without mpcl's loss. Give "
            "that loop global_batch_schedule(loss).",
            RuntimeWarning,
            stacklevel=3,
        )


def _refuse_unless_in_pass() -> None:
    if not is_in_pass():
        raise RuntimeError(
            "a loop ran Megatron's own schedule inside mpcl's install(), so the step would go "
            "without mpcl's loss. It got that schedule before the block. Enter the block before "
            "you build the loop, or give the loop global_batch_schedule(loss)."
        )


@contextmanager
def _rebound(old: Any, new: Any) -> Iterator[None]:
    _rebind(old, new)
    try:
        yield
    finally:
        _rebind(new, old)


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        for name in [name for name, value in list(namespace.items()) if value is old]:
            setattr(module, name, new)
