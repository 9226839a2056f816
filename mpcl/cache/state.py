"""Snapshots of what a forward pass changes, so that it can be run again."""

from collections.abc import Iterable

import torch
from torch import nn


class RandomState:
    """Torch's generators as they are now: the CPU's, the current device's and `devices`'."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        devices = {device for device in devices if device.type not in ("cpu", "meta")}
        if torch.accelerator.is_available():
            kind = torch.accelerator.current_accelerator()
            # Asking an unused device for its state would create a context on it.
            if kind and getattr(torch.get_device_module(kind), "is_initialized", bool)():
                devices.add(torch.device(kind.type, torch.accelerator.current_device_index()))
        self._cpu = torch.get_rng_state()
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


class Buffers:
    """The models' buffers as they are now, such as BatchNorm's statistics."""

    def __init__(self, *models: nn.Module) -> None:
        self._saved = [
            (module, name, buffer, buffer.detach().clone())
            for model in models
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        for module, name, buffer, value in self._saved:
            current = getattr(module, name)
            if current is buffer and buffer.shape == value.shape:
                buffer.data.copy_(value)
            elif current is not None and current.shape == value.shape:
                setattr(module, name, value.to(current.device, copy=True))
            # One that changed its shape is a cache, which may have a size stored beside it.
