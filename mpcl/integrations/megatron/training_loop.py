"""What Megatron-LM and megatron-bridge expect of `forward_step` and of the loss that we replace."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from megatron import core
from megatron.core import process_groups_config
from megatron.core.rerun_state_machine import RerunMode, RerunState
from megatron.core.utils import get_model_config
from torch import Tensor, nn

from mpcl.integrations.megatron import private
from mpcl.step import patched
from mpcl.step.loss_state import Advances

# Each loss's last run, as the machine's iteration and state, and its state before that iteration.
_saved: WeakKeyDictionary[nn.Module, tuple[int, RerunState, Advances]] = WeakKeyDictionary()
_in_pass = ContextVar("in_pass", default=False)


class TrainingLoop:
    """The loop that called the schedule. Any other than those two is left alone."""

    def __init__(self, forward_step: Callable[..., Any]) -> None:
        # megatron-bridge binds its GlobalState to a `forward_step` that asks for it.
        bound = forward_step.args if isinstance(forward_step, functools.partial) else ()
        self._bridge = next((x for x in bound if type(x).__name__ == "GlobalState"), None)
        self._counters = private.counters(self._bridge)

    @contextmanager
    def as_pass(self) -> Iterator[None]:
        """In the block one of Megatron's schedules runs for mpcl, and not for the loop."""
        token = _in_pass.set(True)
        try:
            yield
        finally:
            _in_pass.reset(token)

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


def is_in_pass() -> bool:
    return _in_pass.get()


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


def drop_stale_gradients(model: nn.Module | list[nn.Module]) -> None:
    """Bridge's MIMO loop never calls `zero_grad`, so a float32 optimizer leaves `main_grad` in
    `.grad`. DDP would then add the first microbatch's gradient to itself.
    """
    for part in model if isinstance(model, list) else [model]:
        for x in part.parameters():
            if x.grad is not None and x.grad is getattr(x, "main_grad", None):
                x.grad = None


@contextmanager
def by_module(keywords: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Under `use_dist_train`, Bridge gives its module's groups without saying whose they are."""
    groups: Any = keywords.get("pg_collection")
    modules = getattr(keywords.get("p2p_communicator"), "rank_module_map", None)
    if modules is None or type(groups).__name__ != "DistTrainProcessGroupCollection":
        yield keywords
        return
    collection = process_groups_config.MultiModuleProcessGroupCollection(
        dict.fromkeys(modules, groups), groups.language_model_module_name
    )
    config = get_model_config(keywords["model"][0])
    own = config.finalize_model_grads_func

    def finalize(*args: Any, **options: Any) -> None:
        own(*args, **options | {"pg_collection": groups})

    with patched(config, "finalize_model_grads_func", own and finalize):
        yield keywords | {"pg_collection": collection}


@contextmanager
def without_missing_makefile() -> Iterator[None]:
    """`pretrain()` builds its dataset helpers, and exits in a wheel, which has them ready built."""
    with ExitStack() as stack:
        if not (Path(core.__file__).parent / "datasets/Makefile").exists():
            for module, name in private.helper_builders():
                stack.enter_context(private.replaced(module, name, lambda: None))
        yield


def _is_not_finite(x: Tensor) -> Tensor:
    return ~torch.isfinite(x)
