"""Finds the model for a loss_func that was given none. Megatron tells a loss_func nothing."""

import weakref
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from mpcl.integrations.megatron import private

# A watch ends after this many module calls: the earlier stages never call their loss_func.
PATIENCE = 10_000


class ModelFinder:
    """The given model, or else the Megatron model that ran last before the first `find`."""

    def __init__(self, model: Any = None) -> None:
        self._given = model
        self._found: weakref.ref[nn.Module] | None = None
        self._has_retried = False
        if model is None:
            # A program that makes a loss_func after each forward needs the watch for its next one.
            self._ends_watch = _watch.model() is None
            _watch.start(self)

    def find(self) -> list[nn.Module]:
        """The model's chunks, or none."""
        if self._given is not None:
            return self._given if isinstance(self._given, list) else [self._given]
        if self._found and (model := self._found()) is not None:
            return [model]
        if (model := _watch.model()) is None:
            if not self._has_retried:  # only once, as the program may have no Megatron model
                self._has_retried = True
                _watch.start(self)
            return []
        self._found, self._has_retried = weakref.ref(model), False
        _watch.waiting.discard(self)
        if self._ends_watch and not _watch.waiting:
            _watch.stop()
            _watch.seen = None
        return [model]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a loss belongs to another model."""
        return ModelFinder, ()


class _Watch:
    """torch's hook on all modules, for as long as a finder needs it."""

    def __init__(self) -> None:
        self.waiting: weakref.WeakSet[ModelFinder] = weakref.WeakSet()
        self.seen: weakref.ref[nn.Module] | None = None
        self._hook: RemovableHandle | None = None
        self._calls_left = 0

    def model(self) -> nn.Module | None:
        return self.seen() if self.seen else None

    def start(self, finder: ModelFinder) -> None:
        self.waiting.add(finder)
        self._calls_left = PATIENCE
        self._hook = self._hook or register_module_forward_pre_hook(self._see)

    def stop(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None
        self.waiting.clear()

    def _see(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling():
            return
        # A tower or a teacher has a config too, but the schedule reads that of the wrapped model.
        is_candidate = private.is_data_parallel(module) or self.model() is None
        if is_candidate and isinstance(getattr(module, "config", None), TransformerConfig):
            self.seen = weakref.ref(module)
        self._calls_left -= 1
        if self._calls_left <= 0:
            self.stop()


_watch = _Watch()
