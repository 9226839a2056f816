"""Reads an autograd graph: what it reaches, what it has saved and how large it is."""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from mpcl.comm import never_compiled
from mpcl.step import private

_SHARED_GRAPH = (
    "a microbatch uses a tensor whose graph was built before the step, or in another microbatch, "
    "and the first backward through it frees that graph. Compute it anew in each forward, as "
    "with `scale.exp()` inside the model or in `outputs`, or detach it."
)


class FreedError(ValueError):
    """A backward has reached a graph that the first pass let go of."""


def counts_memory(device: torch.device) -> bool:
    """Whether its allocator has counters. Those of the CPU and of Apple's GPUs have none."""
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "mem_get_info")


def nodes_behind(outputs: Iterable[Tensor], stop_at: Iterable[Tensor] = ()) -> Iterator[Any]:
    """The nodes that made `outputs`, the nearest first, up to but without those of `stop_at`."""
    seen = {get_gradient_edge(x).node for x in stop_at if x.requires_grad}
    seen.add(None)  # type: ignore[arg-type]
    waiting: deque[Any] = deque(x.grad_fn for x in outputs)
    while waiting:
        if (node := waiting.popleft()) not in seen:
            seen.add(node)
            yield node
            for child, _ in node.next_functions:
                waiting.append(child)


def leaves_behind(
    outputs: Iterable[Tensor],
    stop_at: Iterable[Tensor] = (),
    later: Callable[[list[Tensor]], object] | None = None,
) -> list[Tensor]:
    """What a backward would give a gradient.

    Args:
        later: gets those behind a reentrant checkpoint, which shows them only in its backward.
    """
    leaves = []
    for node in nodes_behind(outputs, stop_at):
        if type(node).__name__ == "AccumulateGrad":
            leaves.append(node.variable)
        elif later and hasattr(node, "run_function"):  # as torch, Megatron and DeepSpeed name it
            node.run_function = functools.partial(_recompute, node.run_function, later)
    return leaves


def _recompute(run: Callable[..., Any], later: Any, *args: Any, **kwargs: Any) -> Any:
    output = run(*args, **kwargs)
    inputs, outputs = (
        [x for x in private.pytree.tree_leaves(xs) if isinstance(x, Tensor)]
        for xs in ((args, kwargs), output)
    )
    later(leaves_behind(outputs, inputs, later))
    return output


def reaches_only(outputs: Iterable[Tensor], inputs: Iterable[Tensor]) -> bool:
    """Whether a backward would give nothing but `inputs` a gradient."""
    for node in nodes_behind(outputs, stop_at=inputs):
        # A reentrant checkpoint does not show its parameters.
        if hasattr(node, "variable") or "Checkpoint" in type(node).__name__:
            return False
    return True


def claim(outputs: Iterable[Tensor]) -> None:
    """Refuse a graph that has a part in common with one that was claimed before."""
    for node in nodes_behind(outputs):
        if "mpcl" in node.metadata:
            raise ValueError(_SHARED_GRAPH)
        if any(True for _ in private.saved_by(node)):
            node.metadata["mpcl"] = True


def saved_tensors(nodes: Iterable[Any]) -> Iterator[Tensor]:
    """Without those that a checkpoint or the user's hooks hold."""
    for node in nodes if private.SHOWS_SAVED_TENSORS else ():
        for saved in private.saved_by(node):
            if saved.unpack_hook is _unpack:
                yield from saved.data[:1]
            elif saved.unpack_hook is None and saved.data is not None:
                yield saved.data


def is_parameter(x: Tensor) -> bool:
    """Or a view of one."""
    return isinstance(private.base(x), nn.Parameter)


def with_graph(x: Tensor) -> Tensor:
    """For an engine that runs backward on every float."""
    needs_one = x.is_floating_point() and not x.requires_grad
    return x.detach().requires_grad_().clone() if needs_one else x


class Graph(ExitStack):
    """The graph that is built in the block.

    Args:
        held: tensors that take their memory with or without the graph.
        limit: past so many bytes it lets go of all that it saves, and is no longer `is_whole`.
        measures: whether to find its `size` in bytes.
        estimate: stands for that size, and saves measuring it.
    """

    def __init__(
        self,
        device: torch.device,
        held: Iterable[Tensor] = (),
        limit: float = math.inf,
        measures: bool = True,
        estimate: int | None = None,
    ) -> None:
        super().__init__()
        self.size, self.is_whole, self.is_measured = estimate or 0, True, measures
        self._measures = measures and estimate is None
        self._device, self._held, self._limit = device, held, limit
        self._slots: list[list[Any]] = []
        self._marker: weakref.ref[_Marker] | None = None

    def __enter__(self) -> "Graph":
        self._first_node, device = private.next_node_number(), self._device
        if self._measures and counts_memory(device):
            # The allocator counts on the host, and sees what a kernel holds outside autograd too.
            allocated = torch.get_device_module(device).memory_allocated
            before = allocated(device)
            self.callback(lambda: self._grow(allocated(device) - before))
        if self._limit <= 0 and not self.is_measured:
            self.is_whole = False
            self.enter_context(saved_tensors_hooks(_forget, _refuse_freed))
        elif self._limit < math.inf or (self._measures and not counts_memory(device)):
            saved = _SavedTensors(self._held, self._limit)
            self.callback(self._take_over, saved)
            self.enter_context(saved_tensors_hooks(saved.pack, saved.unpack))
        return self

    def free(self, outputs: Iterable[Tensor], searches: bool = True) -> None:
        """Let go of what it saved, even if the model or a hook still holds one of its tensors.

        Args:
            searches: whether to walk the graph if need be, which takes a third of a forward's
                time on the host. `outlives_outputs` then tells whether that was of any use.
        """
        if self._slots or not self.is_whole:
            for slot in self._slots:
                slot.clear()
        elif searches and private.SHOWS_SAVED_TENSORS:
            marker = _Marker()
            self._marker, forget = weakref.ref(marker), never_compiled(lambda _: marker)
            for node in nodes_behind(outputs):
                if private.node_number(node) >= self._first_node:
                    for saved in private.saved_by(node):
                        # A saved Python number cannot pass a mode such as FlopCounterMode.
                        if saved.unpack_hook is None and getattr(saved.data, "ndim", 0) > 0:
                            saved.register_hooks(forget, _refuse_freed)

    def outlives_outputs(self) -> bool:
        return self._marker is not None and self._marker() is not None

    def _grow(self, size: int) -> None:
        self.size = max(self.size, size)

    def _take_over(self, saved: "_SavedTensors") -> None:
        # The graph holds the hooks, which must not hold what backward has freed.
        self._slots, saved.slots = saved.slots, []
        self.is_whole = saved.size <= self._limit
        self._grow(saved.size)


class _Marker:
    """Stands in a graph for each tensor that it had saved."""


class _SavedTensors:
    """Adds up what autograd saves, as the CPU's allocator has no counter. Any hooks of the user's
    still pack each tensor.
    """

    def __init__(self, held: Iterable[Tensor], limit: float) -> None:
        self._held, self._limit = set(map(id, held)), limit
        self._users = private.saved_tensors_hooks()
        self._storages: set[object] = set()
        self.slots: list[list[Any]] = []
        self.size = 0
        self.unpack = functools.partial(_unpack_users, self._users[1]) if self._users else _unpack

    @never_compiled
    def pack(self, x: Tensor) -> list[Any]:
        base = private.base(x)
        is_held = id(base) in self._held or isinstance(base, nn.Parameter)
        part = x if type(x) is Tensor else private.local(x)
        if not is_held and type(part) is Tensor and part.layout is torch.strided:
            storage = part.untyped_storage()
            # An address is unique only while its memory is held.
            is_unique = self._limit == math.inf and not self._users
            key = storage.data_ptr() if is_unique else StorageWeakRef(storage)
            if not base.requires_grad and part.nbytes < storage.nbytes():
                self.size += part.nbytes  # a slice of a batch that is held anyway
            elif key not in self._storages:
                self._storages.add(key)
                self.size += storage.nbytes()
        if self.size > self._limit:
            while self.slots:
                self.slots.pop().clear()
            return []
        if self._users:
            slot = [self._users[0](x)]
        else:
            # A saved output would hold its own graph for ever. A parameter stays as it is, since
            # a sharded engine refills it in place before backward.
            slot = [x if is_held else x.detach(), private.version(x)]
        self.slots.append(slot)
        return slot


def _unpack_users(unpack: Callable[[Any], Tensor], slot: list[Any]) -> Tensor:
    return unpack((slot or _refuse_freed(slot))[0])


def _unpack(slot: list[Any]) -> Tensor:
    x, version = slot or _refuse_freed(slot)
    # Autograd leaves this check to the hooks.
    if private.version(x) != version:
        raise RuntimeError(
            "a tensor that backward needs was modified by an in-place operation. Find it with "
            "torch.autograd.set_detect_anomaly(True), and use its clone() in forward."
        )
    return x


@never_compiled
def _forget(_: Tensor) -> None:
    return None


def _refuse_freed(_: object) -> NoReturn:
    raise FreedError(
        "a backward reached a graph that the first pass had let go of. If forward takes a gradient "
        "itself, pass keep=0. If it reuses a tensor from another microbatch, compute that anew."
    )
