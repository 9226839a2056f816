"""What Megatron-LM and megatron-bridge expect of `forward_step` and of the loss that we replace."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from megatron import core
from megatron.core import rerun_state_machine
from megatron.core.rerun_state_machine import RerunMode, RerunState
from torch import Tensor

from mpcl.step import patched

# By module, the prefix of the globals in which Megatron-LM counts an iteration's packed tokens.
_COUNTERS = {
    "megatron.training.training": "_seqlen_stats_",
    "megatron.training.logging.packed_sequence_stats": "_packed_sequence_",
}


class TrainingLoop:
    """The loop that called the schedule. Any other than those two is left alone."""

    def __init__(self, forward_step: Callable[..., Any]) -> None:
        # megatron-bridge binds its GlobalState to a `forward_step` that asks for it.
        bound = forward_step.args if isinstance(forward_step, functools.partial) else ()
        self._bridge = next((x for x in bound if type(x).__name__ == "GlobalState"), None)
        owners = [(sys.modules.get(name), prefix) for name, prefix in _COUNTERS.items()]
        self._counters = [
            (owner, name)
            for owner, prefix in [*owners, (self._bridge, "_flops_")]
            for name in getattr(owner, "__dict__", ())
            if name.startswith(prefix)
        ]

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
        machine, checks = rerun_state_machine._GLOBAL_RERUN_STATE_MACHINE, self._checks()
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
        variables = sys.modules.get("megatron.training.global_vars")
        config = (
            self._bridge.cfg if self._bridge else getattr(variables, "_GLOBAL_RUN_CONFIG", None)
        )
        return getattr(config, "rerun_state_machine", None)


def without_missing_makefile() -> AbstractContextManager[None]:
    """`pretrain()` builds its dataset helpers, and exits in a wheel, which has them ready built."""
    initialize = sys.modules.get("megatron.training.initialize")
    if initialize is None or (Path(core.__file__).parent / "datasets/Makefile").exists():
        return nullcontext()
    return patched(initialize, "_compile_dependencies", lambda: None)


def _is_not_finite(x: Tensor) -> Tensor:
    return ~torch.isfinite(x)
