"""Reads an autograd graph: what it reaches, what it has saved and how large it is."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from mpcl.step import private

_SHARED_GRAPH = (
    "a microbatch uses a tensor whose graph was built before the step, or in another microbatch, "
    "and the first backward through it frees that graph. Compute it anew in each forward, as "
    "with `scale.exp()` inside the model or in `outputs`, or detach it."
)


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


def leaves_behind(outputs: Iterable[Tensor], stop_at: Iterable[Tensor] = ()) -> list[Tensor]:
    """What a backward would give a gradient, but for what a reentrant checkpoint hides."""
    nodes = nodes_behind(outputs, stop_at)
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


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
                yield saved.data[0]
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
        device: where to measure its `size` in bytes, or None not to.
        held: tensors that take their memory with or without the graph.
    """

    def __init__(self, device: torch.device | None, held: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.size, self._first_node = 0, private.next_node_number()
        self._slots: list[list[Any]] = []
        if device is None:
            return
        if device.type == "cpu":
            self._count_saved_tensors(held)
        else:
            # The allocator counts on the host, and sees what a kernel holds outside autograd too.
            allocated = torch.get_device_module(device).memory_allocated
            before = allocated(device)
            self.callback(lambda: setattr(self, "size", max(allocated(device) - before, 0)))

    def free(self, outputs: Iterable[Tensor]) -> None:
        """Let go of what it saved, even if the model or a hook still holds one of its tensors."""
        if self._slots:
            for slot in self._slots:
                slot.clear()
        elif private.SHOWS_SAVED_TENSORS:
            for node in nodes_behind(outputs):
                if private.node_number(node) >= self._first_node:
                    for saved in private.saved_by(node):
                        if saved.unpack_hook is None and saved.data is not None:
                            saved.register_hooks(_forget, _refuse_freed)

    def _count_saved_tensors(self, held: Iterable[Tensor]) -> None:
        """The CPU's allocator has no counter, so this adds up what autograd saves."""
        users, known, storages = private.saved_tensors_hooks(), set(map(id, held)), set()
        # The graph holds `pack`, which must not hold what backward has freed.
        slots: list[list[Any]] = []
        sizes: list[int] = []

        def pack(x: Tensor) -> Any:
            base, part = private.base(x), private.local(x)
            is_held = is_parameter(x) or id(base) in known
            if not is_held and part.layout == torch.strided:
                whole = part.untyped_storage().nbytes()
                if not base.requires_grad and part.nbytes < whole:  # a slice of a batch
                    sizes.append(part.nbytes)
                elif (storage := private.storage_id(part)) not in storages:
                    storages.add(storage)
                    sizes.append(whole)
            if users:
                return users[0](x)
            # A saved output would hold its own graph for ever. A parameter stays as it is, since
            # a sharded engine refills it in place before backward.
            slots.append([x if is_held else x.detach(), private.version(x)])
            return slots[-1]

        def finish() -> None:
            self.size, self._slots = sum(sizes), slots.copy()
            slots.clear()

        self.callback(finish)
        self.enter_context(saved_tensors_hooks(pack, users[1] if users else _unpack))


def _unpack(slot: list[Any]) -> Tensor:
    x, version = slot or _refuse_freed(slot)
    # Autograd leaves this check to the hooks.
    if private.version(x) != version:
        raise RuntimeError(
            "a tensor that backward needs was modified by an in-place operation. Find it with "
            "torch.autograd.set_detect_anomaly(True), and use its clone() in forward."
        )
    return x


def _forget(_: Tensor) -> None:
    return None


def _refuse_freed(_: object) -> NoReturn:
    raise ValueError(_SHARED_GRAPH)
