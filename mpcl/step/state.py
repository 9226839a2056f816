"""Snapshots of what a forward pass changes, so that it can be run again."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

_PLAIN = (int, float, str, tuple, torch.dtype, torch.device, type(None))
_is_replay = ContextVar("mpcl_is_replay", default=False)


def is_replay() -> bool:
    """Whether a microbatch is running forward for the second time. Skip your counters then.

    Example:
        >>> is_replay()
        False
    """
    return _is_replay.get()


class Tracker(Protocol):
    """Named random states, which Megatron and DeepSpeed keep for tensor-parallel dropout."""

    def get_states(self) -> dict[str, Any]: ...
    def set_states(self, states: dict[str, Any]) -> None: ...


class RandomState:
    """The global generators as they are now: Python's, NumPy's, the CPU's and the current
    device's, and those of `devices` and `trackers`.
    """

    def __init__(
        self, devices: Iterable[torch.device] = (), trackers: Iterable[Tracker] = ()
    ) -> None:
        devices = {device for device in devices if device.type not in ("cpu", "meta")}
        if torch.accelerator.is_available():
            kind = torch.accelerator.current_accelerator()
            # Asking an unused device for its state would create a context on it.
            if kind and getattr(torch.get_device_module(kind), "is_initialized", bool)():
                devices.add(torch.device(kind.type, torch.accelerator.current_device_index()))
        self._python, self._cpu = random.getstate(), torch.get_rng_state()
        numpy = sys.modules.get("numpy")
        self._numpy = numpy and numpy.random.get_state(legacy=False)
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}
        self._trackers = [(tracker, _copied(tracker.get_states())) for tracker in trackers]

    def now(self) -> "RandomState":
        """The same generators' present state."""
        return RandomState(self._devices, [tracker for tracker, _ in self._trackers])

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy"].random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for tracker, states in self._trackers:
            tracker.set_states(_copied(states))


@contextmanager
def replaying(state: RandomState) -> Iterator[None]:
    """The block draws what was drawn after `state`, and leaves the generators as it found them."""
    present, token = state.now(), _is_replay.set(True)
    state.restore()
    try:
        yield
    finally:
        _is_replay.reset(token)
        present.restore()


def _copied(states: dict[str, Any]) -> dict[str, Any]:
    """A tracker keeps the dict that it is given, and a graph-safe one advances its generators."""
    return {
        name: state.clone_state() if isinstance(state, torch.Generator) else state
        for name, state in states.items()
    }


def is_parameter(x: Tensor) -> bool:
    """Or a view of one."""
    return isinstance(x if x._base is None else x._base, nn.Parameter)


def tensors_of(model: nn.Module) -> list[Tensor]:
    # Megatron's DDP has a list named `buffers`.
    return [*model.parameters(), *nn.Module.buffers(model)]


class Buffers:
    """These modules' own buffers as they are now, such as BatchNorm's statistics.

    The plain values beside a buffer go back with it: they may say how much of a cache is filled.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [
            (module, dict(vars(module)), {n: (x, _value(x)) for n, x in module._buffers.items()})
            for module in modules
        ]

    def restore(self) -> None:
        for module, attributes, buffers in self._saved:
            if not module._buffers:
                continue
            present = vars(module)
            for name, x in attributes.items():
                is_plain = isinstance(x, _PLAIN) and isinstance(present.get(name), _PLAIN)
                if is_plain and name != "training":
                    present[name] = x
            for name in module._buffers.keys() - buffers.keys():
                del module._buffers[name]
            for name, (buffer, value) in buffers.items():
                module._buffers[name] = buffer
                if value is not None and buffer is not None:
                    if buffer.shape == value.shape:
                        buffer.data.copy_(value)
                    else:
                        buffer.data = value.clone()


def _value(buffer: Tensor | None) -> Tensor | None:
    """A copy, or None where forward cannot write to the buffer."""
    if buffer is None or is_lazy(buffer) or buffer.is_inference():
        return None
    is_expanded = buffer.layout == torch.strided and 0 in buffer.stride()
    return None if is_expanded else buffer.detach().clone()


def forget_cached_weights(casts: bool = False) -> None:
    """A weight that was cached in another forward has no graph, or shares that forward's."""
    parametrize._cache.clear()
    if casts:
        torch.clear_autocast_cache()


@contextmanager
def without_fast_path(active: bool = True) -> Iterator[None]:
    """`nn.Transformer`'s layers in `eval()` pad and round differently when they build no graph."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(enabled and not active)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
