"""Drop-ins for GradCache's decorators (Gao et al., 2021, arXiv:2101.06983).

`mpcl.cached_backward` does the same in one call, and also takes care of DDP and FSDP2.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mpcl.comm import GroupLike, all_gather
from mpcl.step import Layout, RandomState, ReplayTolerance
from mpcl.step.keep import Budget
from mpcl.step.microbatches import Microbatches
from mpcl.step.private import pytree
from mpcl.step.replay import ReplayCheck, check_tolerance, forget_cached_weights, without_fast_path
from mpcl.step.state import Habits, State
from mpcl.validation import describe

__all__ = ["cached", "cat_input_tensor", "gather_input_tensor"]

_Result = TypeVar("_Result")
_Outputs = Tensor | Sequence[Tensor]


def cached(
    func: Callable[..., _Outputs], *, replay_tolerance: ReplayTolerance = "auto"
) -> Callable[..., tuple[Any, ...]]:
    """Make a model call return `(*reps, closure)`: its outputs without a graph, and their replay.

    After the loss's backward, `closure(reps)` runs the call again, with the same random state and
    autocast, and backpropagates the outputs' gradients. As in GradCache, each closure synchronises
    DDP unless you call it under `no_sync`. The state of a module that is `func`, or one of its
    arguments, advances only once.

    Args:
        func: A function or a module that returns a tensor of any shape, or several.
        replay_tolerance: As in [`mpcl.cached_backward`][], but only the rank whose replay differs
            raises the error.

    Examples:
        >>> from mpcl.integrations.gradcache import cached
        >>> model = torch.nn.Linear(3, 1)
        >>> rep, closure = cached(model)(torch.ones(2, 3))
        >>> rep.sum().backward()
        >>> closure(rep)
        >>> model.bias.grad
        tensor([2.])
    """
    check_tolerance(replay_tolerance)

    @functools.wraps(func, updated=())
    def first_pass(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        call = _Call(func, args, kwargs, replay_tolerance)
        return *call.leaves, call.replay

    return first_pass


class _Call:
    """One microbatch. The caller, not a `Step`, runs the loss and orders the replays."""

    def __init__(self, func: Any, args: Any, kwargs: Any, tolerance: ReplayTolerance) -> None:
        self._run, self._tolerance = functools.partial(func, *args, **kwargs), tolerance
        given = [func, getattr(func, "__self__", None), *pytree.tree_leaves((args, kwargs))]
        modules = nn.ModuleList(x for x in given if isinstance(x, nn.Module))
        devices = {x.device for x in given if isinstance(x, Tensor)}
        budget = Budget(Layout(parts=[modules], device=torch.device("cpu")))
        state = State(modules, Habits(), stored={})
        self._microbatch = Microbatches(state, budget, lambda: RandomState(devices))
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", *([accelerator.type] if accelerator else []))
        ]
        with without_fast_path(), self._microbatch.first_pass(0) as record:
            record.output = outputs = _tensors(self._run())
        self._microbatch.end_first_pass()
        self.leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in outputs]
        forget_cached_weights(casts=True)

    def replay(self, cache_reps: _Outputs) -> None:
        reps = _tensors(cache_reps)
        if len(reps) != len(self.leaves) or all(rep.grad is None for rep in reps):
            raise ValueError(
                f"the closure needs its call's {len(self.leaves)} outputs, with their gradients. "
                "Run the loss's backward first, then pass the tensors that came with the closure."
            )
        check = ReplayCheck(self._tolerance)
        state = self._microbatch.state
        with ExitStack() as afterwards:
            afterwards.callback(state.restore, state.snapshot())
            with ExitStack() as as_before, torch.enable_grad(), without_fast_path():
                for kind, dtype, enabled in self._autocasts:
                    as_before.enter_context(torch.autocast(kind, dtype, enabled))
                with self._microbatch.second_pass(0) as record:
                    outputs = record.output if record.is_kept else _tensors(self._run())
                check.compare(0, _named(reps), _named(outputs))
            check.conclude()
            pairs = zip(outputs, reps, strict=True)
            learning: Any = [
                (x, r.grad) for x, r in pairs if x.requires_grad and r.grad is not None
            ]
            torch.autograd.backward([x for x, _ in learning], [grad for _, grad in learning])


def _tensors(outputs: _Outputs) -> Sequence[Tensor]:
    tensors = [outputs] if isinstance(outputs, Tensor) else outputs
    if not _are_tensors(tensors, tuple | list):
        raise ValueError(f"cached needs a tensor or a tuple of tensors; got {describe(outputs)}.")
    return tensors


def _are_tensors(items: Any, kind: Any) -> bool:
    return isinstance(items, kind) and bool(items) and all(isinstance(x, Tensor) for x in items)


def _named(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"output {index}": x for index, x in enumerate(tensors)}


def cat_input_tensor(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Make each list of tensors among a function's arguments arrive as one tensor.

    Args:
        func: The function, usually a loss. Each list of tensors `[rows, ...]` is concatenated along
            its rows.

    Examples:
        >>> from mpcl.integrations.gradcache import cat_input_tensor
        >>> microbatches = list(torch.eye(2).split(1))
        >>> cat_input_tensor(mpcl.ClipLoss())(microbatches, microbatches, 1.0)
        tensor(0.3133)
    """
    return _converting(func, lambda x: torch.cat(x) if _are_tensors(x, list) else x)


def gather_input_tensor(
    func: Callable[..., _Result], axis: int = 0, *, group: GroupLike = None
) -> Callable[..., _Result]:
    """Make each tensor among a function's arguments arrive gathered from all ranks.

    Only this rank's part gets a gradient. So after DDP's mean over W ranks the towers have 1/W of
    the true gradient, as in GradCache.

    Args:
        func: The function, usually a loss for one process. Its tensors may have any shape, and one
            without dimensions is not gathered.
        axis: The dimension along which they are joined. Ranks may differ in its size.
        group: The ranks, as in the [common options][mpcl.losses.common.base.Options].

    Examples:
        >>> from mpcl.integrations.gradcache import gather_input_tensor
        >>> gather_input_tensor(len)(torch.ones(4, 8))  # on two ranks, 8
        4
    """

    def gathered(x: Any) -> Any:
        has_axes = isinstance(x, Tensor) and x.ndim > 0
        return all_gather(x, group, dim=axis, grad="local") if has_axes else x

    return _converting(func, gathered)


def _converting(
    func: Callable[..., _Result], convert: Callable[[Any], Any]
) -> Callable[..., _Result]:
    @functools.wraps(func, updated=())
    def call(*args: Any, **kwargs: Any) -> _Result:
        # Sorted, so that all ranks gather in one order.
        return func(*map(convert, args), **{name: convert(kwargs[name]) for name in sorted(kwargs)})

    return call
