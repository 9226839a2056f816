"""Has DDP reduce once a step, whichever parameters each chunk and each rank has used.

Left to itself, DDP expects the last forward to go through it and to reach every parameter.
Here every forward runs under `no_sync`, and the reducer is armed just before the last backward.
"""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

_Wrapper = TypeVar("_Wrapper", bound=nn.Module)
# For each model, by its first parameter: the wrappers of each kind that were found around it.
_searched = WeakIdKeyDictionary()


def wrappers_around(model: nn.Module, kind: type[_Wrapper]) -> list[_Wrapper]:
    """The wrappers that hold the model's parameters, though it was passed without them.

    A module does not know what wraps it, so this asks the garbage collector, once for each model.
    """
    first = next((p for p in model.parameters() if p.requires_grad), None)
    if first is None or not dist.is_initialized():
        return []
    known = _searched.setdefault(first, {})
    if kind not in known:

        def search() -> list[_Wrapper]:
            found = gc.get_referrers(kind, *kind.__subclasses__())
            wrappers = (x for x in found if issubclass(type(x), kind) and "_modules" in vars(x))
            return [x for x in wrappers if any(p is first for p in x.parameters())]

        if search():
            gc.collect()  # a wrapper that was thrown away may still be there
        known[kind] = [weakref.ref(wrapper) for wrapper in search()]
    return [wrapper for reference in known[kind] if (wrapper := reference()) is not None]


class Replicas:
    """The DDP modules of one step."""

    def __init__(self, wrappers: Sequence[DistributedDataParallel]) -> None:
        self.wrappers = wrappers
        # The caller's own `no_sync` holds.
        self._syncing = [ddp for ddp in wrappers if ddp.require_backward_grad_sync]
        self.is_static = any(ddp.static_graph for ddp in self._syncing)
        # DDP records a static graph in its first backward, which fails under `no_sync`.
        self.records_graph = any(
            ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued
            for ddp in self._syncing
        )
        # Parameters that this rank gave no gradient, and DDP zeros or another rank's.
        self.unused: list[Tensor] = []

    def begin(self) -> None:
        """What DDP would communicate in a forward: the buffers, and its buckets' new order."""
        for ddp in self.wrappers:
            ddp._pre_forward(torch.empty(0))
            ddp.require_forward_param_sync = False

    @contextmanager
    def deferring(self) -> Iterator[None]:
        with ExitStack() as stack:
            for ddp in self.wrappers:
                stack.enter_context(ddp.no_sync())
            yield

    def reduce_static(self, surrogate: Tensor, backward: Callable[[Tensor], None]) -> None:
        """A static graph is the user's word that every chunk uses the same parameters."""
        for ddp in self._syncing:
            ddp.require_backward_grad_sync = True
            surrogate = ddp._post_forward(surrogate)
            ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
        backward(surrogate)
        for ddp in self._syncing:
            ddp.reducer._check_reducer_finalized()

    def reduce(self, backward: Callable[[], None]) -> None:
        """Run the last backward, and reduce every parameter's gradient."""
        if not self._syncing:
            backward()
        for ddp in self._syncing:
            # Only the first overlaps with backward: two could interleave differently on each rank.
            self._reduce(ddp, backward if ddp is self._syncing[0] else lambda: None)

    def end(self, failed: bool) -> None:
        for ddp in self.wrappers:
            if failed:
                ddp.reducer._reset_state()  # it may be waiting for a backward that will not come
            ddp.require_forward_param_sync = failed or ddp in self._syncing

    def _reduce(self, ddp: DistributedDataParallel, backward: Callable[[], None]) -> None:
        parameters = [p for p in ddp._module_parameters if p.requires_grad]
        missed = dict.fromkeys(parameters)
        without = dict.fromkeys(p for p in parameters if p.grad is None)

        def reached(parameter: Tensor) -> Callable[[Any, Any], None]:
            def hook(_: Any, gradients: Sequence[Tensor | None]) -> None:
                missed.pop(parameter, None)
                if gradients[0] is not None:
                    without.pop(parameter, None)

            return hook

        with ExitStack() as stack:
            for p in parameters:
                stack.enter_context(get_gradient_edge(p).node.register_hook(reached(p)))
            searches = ddp.find_unused_parameters
            ddp.reducer.prepare_for_backward([_Reach.apply(*parameters)] if searches else [])
            backward()
        if missed:
            _Reach.apply(*missed).backward()
        self.unused += without


class _Reach(torch.autograd.Function):
    """A backward that runs the parameters' hooks, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
