"""What Megatron-LM and megatron-bridge expect of `forward_step` and of the loss that we replace."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from megatron import core
from megatron.core.rerun_state_machine import RerunMode, RerunState
from torch import Tensor, nn

from mpcl.integrations.megatron import private
from mpcl.step import patched
from mpcl.step.loss_state import Advances

# Each loss's last run, as the machine's iteration and state, and its state before that iteration.
_saved: WeakKeyDictionary[nn.Module, tuple[int, RerunState, Advances]] = WeakKeyDictionary()


class TrainingLoop:
    """The loop that called the schedule. Any other than those two is left alone."""

    def __init__(self, forward_step: Callable[..., Any]) -> None:
        # megatron-bridge binds its GlobalState to a `forward_step` that asks for it.
        bound = forward_step.args if isinstance(forward_step, functools.partial) else ()
        self._bridge = next((x for x in bound if type(x).__name__ == "GlobalState"), None)
        self._counters = private.counters(self._bridge)

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        """The block adds its tokens and FLOPs to copies of the counters."""
        with ExitStack() as stack:
            for owner, name in self._counters:
                value = getattr(owner, name)
                if isinstance(value, Tensor | list):
                    value = value.clone() if isinstance(value, Tensor) else value.copy()
                stack.enter_context(patched(owner, name, value))
            yield

    def validate(self, loss: Tensor) -> None:
        """The run's checks for a NaN and a spike, which can make the rerun state machine repeat."""
        machine, checks = private.rerun_machine(), self._checks()
        if machine is None or checks is None:
            return
        if machine.get_mode() != RerunMode.DISABLED and machine.state == RerunState.NOT_RUNNING_YET:
            return
        validate = functools.partial(machine.validate_result, result=loss, tolerance=0.0)
        if checks.check_for_nan_in_loss:
            validate(rejection_func=_is_not_finite, message="found NaN or Inf in the loss")
        if checks.check_for_spiky_loss:
            is_spike = functools.partial(
                machine.is_unexpectedly_large, threshold=checks.spiky_loss_factor, context="loss"
            )
            validate(rejection_func=is_spike, message="Spiky loss", fatal=False)

    def _checks(self) -> Any:
        config = self._bridge.cfg if self._bridge else private.run_config()
        return None if config is None else config.rerun_state_machine


def undo_if_rerun(loss: object) -> None:
    """Call it before the loss advances. A rerun restores only the generators and the data."""
    machine = private.rerun_machine()
    if machine is None or machine.get_mode() == RerunMode.DISABLED:
        return
    if not isinstance(loss, nn.Module) or next(loss.buffers(), None) is None:
        return
    iteration, state, advances = _saved.get(loss, (None, None, None))
    if advances is None or iteration != machine.current_iteration:
        advances = Advances()
        advances.note(loss)
    elif state != machine.state == RerunState.RERUNNING_IN_PLACE:
        advances.rewind()
    _saved[loss] = machine.current_iteration, machine.state, advances


def without_missing_makefile() -> AbstractContextManager[None]:
    """`pretrain()` builds its dataset helpers, and exits in a wheel, which has them ready built."""
    initialize = sys.modules.get("megatron.training.initialize")
    if initialize is None or (Path(core.__file__).parent / "datasets/Makefile").exists():
        return nullcontext()
    return private.replaced(initialize, "_compile_dependencies", lambda: None)


def _is_not_finite(x: Tensor) -> Tensor:
    return ~torch.isfinite(x)
