"""What the distributed optimizer needs on gloo, and with torch's Adam in the place of Apex's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.optimizer import DistributedOptimizer
from torch.distributed import distributed_c10d


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each as an owner, a name and a value."""
    optimizer = DistributedOptimizer
    yield param_and_grad_buffer, "_coalescing_manager", _coalescing_by_dtype
    yield optimizer, "state_dict", _with_initial_state(optimizer.state_dict)
    yield optimizer, "load_state_dict", _with_own_steps(optimizer.load_state_dict)
    setter = "_set_main_param_and_optimizer_states"
    yield optimizer, setter, _keeping_the_step(getattr(optimizer, setter))


@contextmanager
def _coalescing_by_dtype(group: Any, async_ops: bool = False) -> Iterator[Any]:
    """Gloo flattens coalesced tensors into one, which corrupts them if their dtypes differ."""
    coalescing = distributed_c10d._coalescing_manager
    queued = distributed_c10d._world.pg_coalesce_state
    by_dtype: dict[torch.dtype, list[Any]] = {}
    with coalescing(group, async_ops=async_ops) as manager:
        yield manager
        for operation in queued[group]:
            by_dtype.setdefault(operation.tensor.dtype, []).append(operation)
        queued[group] = by_dtype.popitem()[1] if by_dtype else []
    for operations in by_dtype.values():
        with coalescing(group):
            queued[group] = operations


def _with_initial_state(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    """Loading first asks for the state, which torch's Adam does not have before its first step."""

    def initialised(self: Any) -> Any:
        adam = self.optimizer
        if isinstance(adam, torch.optim.Adam) and not adam.state:
            for x in (x for group in adam.param_groups for x in group["params"]):
                moments = {name: torch.zeros_like(x) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[x] = {"step": torch.zeros(()), **moments}
        return state_dict(self)

    return initialised


def _with_own_steps(load_state_dict: Callable[..., None]) -> Callable[..., None]:
    """It gives all parameters one step count, which torch's Adam would advance once for each."""

    def load(self: Any, state_dict: Any) -> None:
        load_state_dict(self, state_dict)
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"].clone()

    return load


def _keeping_the_step(set_states: Callable[..., None]) -> Callable[..., None]:
    """0.16 looks for the step count among a parameter's tensors, where it was not saved."""

    def set_with_step(self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        present = self._get_main_param_and_optimizer_states(parameter)
        set_states(self, parameter, present | tensors)

    return set_with_step
