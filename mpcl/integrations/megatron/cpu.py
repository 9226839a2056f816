"""Points the CUDA calls that megatron-core makes at the CPU."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mpcl.integrations.megatron import cpu_optimizer, cpu_training
from mpcl.integrations.megatron.cpu_training import ignore
from mpcl.step import patched

_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros")
_DEVICE, _CPU = torch.device, torch.device("cpu")


@contextmanager
def cpu_mode() -> Iterator[None]:
    """Run unmodified megatron-core on the CPU and gloo, for tests and for debugging a layout.

    Build and run the model inside the block. CUDA's generator becomes the CPU's, and
    `torch.compile` does nothing. All is put back on exit. For Megatron-LM's `pretrain()`, import
    it before the block and parse the arguments within: they then choose gloo and the local layers.
    """
    with ExitStack() as stack:
        for owner, name, value in _replacements():
            stack.enter_context(patched(owner, name, value))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        logger, is_news = logging.getLogger(megatron_random.__name__), _Filter()
        logger.addFilter(is_news)
        stack.callback(logger.removeFilter, is_news)
        yield


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    for name in _FACTORIES:
        yield torch, name, _on_cpu(getattr(torch, name))
    yield torch, "device", _Device
    yield DeviceMesh, "__init__", _cpu_mesh(DeviceMesh.__init__)
    yield Tensor, "cuda", lambda self, *_, **__: self
    yield Tensor, "type", _type
    yield torch.nn.Module, "cuda", lambda self, *_, **__: self

    yield torch.cuda, "current_device", lambda: _CPU
    for name in ("synchronize", "set_device", "empty_cache"):
        # Each its own function: torch.compile's table of rules refuses one under two names.
        yield torch.cuda, name, lambda *_, **__: None
    yield torch.cuda, "is_current_stream_capturing", lambda: False
    yield torch.cuda, "stream", lambda _: nullcontext()
    for name in ("Stream", "current_stream", "default_stream", "Event"):
        yield torch.cuda, name, _Stream

    for module in (torch.cuda, torch.cuda.random):
        yield module, "manual_seed", torch.default_generator.manual_seed
        yield module, "get_rng_state", lambda *_, **__: torch.get_rng_state()
        yield module, "set_rng_state", _set_rng_state
    yield megatron_random, "_set_cuda_rng_state", _set_rng_state

    yield parallel_state, "get_nccl_options", ignore

    # Without Transformer Engine, 0.16 uses this name but never defines it.
    yield moe_utils, "te_general_gemm", None
    yield token_dispatcher, "maybe_move_tensor_to_cpu", _to_host

    yield from cpu_optimizer.replacements()
    yield from cpu_training.replacements()


class _StandsForDevice(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kind = args[0] if args else kwargs.get("type", kwargs.get("device"))
        # `current_device()` gives no number here, and may come as an index or in "cuda:{}".
        return _CPU if str(kind).startswith("cuda") else _DEVICE(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _DEVICE)


class _Device(metaclass=_StandsForDevice):
    pass


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return make


def _cpu_mesh(init: Callable[..., None]) -> Callable[..., None]:
    return lambda self, device_type, *args, **kwargs: init(self, "cpu", *args, **kwargs)


def _type(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Megatron's optimizers compare a tensor's type with names like "torch.cuda.FloatTensor"."""
    if dtype is None:
        return torch._C.TensorBase.type(self).replace("torch.", "torch.cuda.")
    dtype = dtype.replace(".cuda", "") if isinstance(dtype, str) else dtype
    return torch._C.TensorBase.type(self, dtype, *args, **kwargs)


def _to_host(x: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return x.numpy() if as_numpy and isinstance(x, Tensor) else x


def _set_rng_state(state: Tensor, *_: Any, **__: Any) -> None:
    torch.set_rng_state(state)


class _Stream:
    """Or an event."""

    __init__ = synchronize = wait_stream = wait_event = record = wait = ignore

    def record_event(self) -> "_Stream":
        return self


class _Filter(logging.Filter):
    """With one generator for both, this warning would come at every dropout."""

    def filter(self, record: logging.LogRecord) -> bool:
        return "CPU RNG state changed" not in record.getMessage()
