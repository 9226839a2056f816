"""Imports Megatron-Bridge without its GPU libraries. Import this module before Bridge."""

import importlib
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

import megatron.training  # noqa: F401 (first, so that Megatron sees no Transformer Engine)
import torch

from mpcl.integrations.megatron import cpu_mode
from mpcl.step import patched

# The last is a model whose classes derive from Transformer Engine's.
ABSENT = ("transformer_engine", "modelopt", "megatron.bridge.models.beam")


class _Nothing(type):
    """A class to derive from, or a function that gives None, as ModelOpt's do for a plain model."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Nothing(name, (), {})

    def __call__(cls, *_, **__):
        assert cls.__module__ == __name__, f"{cls.__name__} needs a GPU"


class _Absent(ModuleType):
    __getattr__ = _Nothing.__getattr__


class _Finder:
    def find_spec(self, name, *_):
        is_absent = any(f"{name}.".startswith(f"{x}.") for x in ABSENT)
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, module):
        pass


with patched(sys, "meta_path", [_Finder(), *sys.meta_path]):
    for name in ("pretrain", "pretrain_megatron_mimo"):
        importlib.import_module(f"megatron.bridge.training.{name}")
for name in [x for x in sys.modules if x.startswith(ABSENT[0])]:
    del sys.modules[name]


@contextmanager
def bridge_on_cpu():
    """`cpu_mode`, and what it does for Megatron-LM's start, for Bridge's."""
    setup = sys.modules["megatron.bridge.training.setup"]
    with ExitStack() as stack:
        stack.enter_context(cpu_mode())
        for owner, name, value in (
            (setup, "initialize_megatron", partial(setup.initialize_megatron, allow_no_cuda=True)),
            (setup, "set_jit_fusion_options", lambda *_: None),
            (torch.cuda, "device_count", lambda: 1),
        ):
            stack.enter_context(patched(owner, name, value))
        yield
