"""Snapshots of what a forward pass changes, so that it can be run again."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import nn


class Tracker(Protocol):
    """Named random states, which Megatron and DeepSpeed keep for tensor-parallel dropout."""

    def get_states(self) -> dict[str, Any]: ...
    def set_states(self, states: dict[str, Any]) -> None: ...


class RandomState:
    """The generators as they are now: the CPU's, the current device's, `devices`', `trackers`'."""

    def __init__(
        self, devices: Iterable[torch.device] = (), trackers: Iterable[Tracker] = ()
    ) -> None:
        devices = {device for device in devices if device.type not in ("cpu", "meta")}
        if torch.accelerator.is_available():
            kind = torch.accelerator.current_accelerator()
            # Asking an unused device for its state would create a context on it.
            if kind and getattr(torch.get_device_module(kind), "is_initialized", bool)():
                devices.add(torch.device(kind.type, torch.accelerator.current_device_index()))
        self._cpu = torch.get_rng_state()
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}
        self._trackers = [(tracker, _copied(tracker.get_states())) for tracker in trackers]

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for tracker, states in self._trackers:
            tracker.set_states(_copied(states))


def _copied(states: dict[str, Any]) -> dict[str, Any]:
    """A tracker keeps the dict that it is given, and a graph-safe one advances its generators."""
    return {
        name: state.clone_state() if isinstance(state, torch.Generator) else state
        for name, state in states.items()
    }


class Buffers:
    """The models' buffers as they are now, such as BatchNorm's statistics.

    The plain numbers beside a buffer go back with it: they may say how much of a cache is filled.
    """

    def __init__(self, *models: nn.Module) -> None:
        self._saved = [
            (module, name, buffer, buffer.detach().clone())
            for model in models
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout != torch.strided
            or 0 not in buffer.stride()  # an expanded tensor cannot be written to
        ]
        self._numbers = {
            module: {
                n: x
                for n, x in vars(module).items()
                if isinstance(x, int | float) and n != "training"
            }
            for module in {module for module, *_ in self._saved}
        }

    def restore(self) -> None:
        for module, numbers in self._numbers.items():
            vars(module).update(numbers)
        for module, name, buffer, value in self._saved:
            current = getattr(module, name)
            if current is buffer and buffer.shape == value.shape:
                buffer.data.copy_(value)
            elif current is not None and current.shape == value.shape:
                setattr(module, name, value.to(current.device, copy=True))
            # One that changed its shape is a cache that has grown, and may stay so.
