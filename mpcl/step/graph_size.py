"""Measures the memory that one forward's graph holds."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpcl.step.state import is_parameter, tensors_of


def run_measured(
    run: Callable[[], Any], model: nn.Module, device: torch.device, limit: float
) -> tuple[Any, int]:
    """The output, and its graph's bytes. A graph that passes `limit` may be unfit for backward."""
    if device.type == "cpu":
        saved = _SavedTensors(limit, tensors_of(model))
        with torch.autograd.graph.saved_tensors_hooks(saved.pack, _unpack):
            output = run()
        size = saved.take_bytes()
    else:
        # The allocator counts on the host, and sees what a kernel holds outside autograd too.
        allocated = torch.get_device_module(device).memory_allocated
        before = allocated(device)
        output = run()
        size = max(allocated(device) - before, 0)
    has_graph = any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(output))
    return output, size * has_graph


class _SavedTensors:
    """The CPU's allocator has no counter, so this adds up what autograd saves."""

    def __init__(self, limit: float, model_tensors: Iterable[Tensor]) -> None:
        self._limit, self._bytes = limit, 0
        self._of_model = set(map(id, model_tensors))
        self._storages: set[int] = set()
        self._slots: list[list[Any]] = []

    def pack(self, x: Tensor) -> list[Any]:
        base = x if x._base is None else x._base
        # As it is, since a sharded engine refills a parameter in place before backward.
        if is_parameter(x) or id(base) in self._of_model:
            return [x, x._version]
        self._count(getattr(x, "_local_tensor", x), is_input=not base.requires_grad)
        # Detached, or a saved output would hold its own graph for ever.
        self._slots.append(slot := [x.detach(), x._version])
        if self._bytes > self._limit:
            while self._slots:
                self._slots.pop().clear()
        return slot

    def take_bytes(self) -> int:
        # The graph holds this object, which must not hold what backward has freed.
        self._slots.clear()
        self._of_model.clear()
        return self._bytes

    def _count(self, x: Tensor, is_input: bool) -> None:
        if x.layout != torch.strided:
            return
        storage = x.untyped_storage()
        if is_input and x.nbytes < storage.nbytes():  # a slice of a batch that is held anyway
            self._bytes += x.nbytes
        elif storage._cdata not in self._storages:
            self._storages.add(storage._cdata)
            self._bytes += storage.nbytes()


def _unpack(slot: list[Any]) -> Tensor:
    if not slot:
        raise RuntimeError(
            "the model takes a gradient inside its forward, which `keep` as a size does not "
            "support on the CPU. Pass a number of microbatches."
        )
    x, version = slot
    # Autograd leaves this check to the hooks.
    if x._version != version:
        raise RuntimeError(
            "a tensor that backward needs was modified by an in-place operation. Find it with "
            "torch.autograd.set_detect_anomaly(True). If it is a buffer that a later microbatch "
            "updates, use its clone() in forward, or pass keep=0."
        )
    return x
