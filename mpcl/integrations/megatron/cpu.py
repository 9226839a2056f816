"""Points the CUDA calls that megatron-core makes at the CPU."""

import functools
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from mpcl.extras import require
from mpcl.integrations.megatron import private
from mpcl.step import patched

_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros")
_DEVICE, _CPU = torch.device, torch.device("cpu")
# Arguments whose defaults need CUDA, Transformer Engine or Apex.
_ARGUMENTS = {
    "distributed_backend": "gloo",
    "transformer_impl": "local",
    "apply_rope_fusion": False,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "no_persist_layer_norm": True,
}
_SKIPPED = ("set_jit_fusion_options", "warmup_training_kernels", "report_memory")
# An owner, a name and a value.
_Replacements = Iterator[tuple[Any, str, Any]]


@contextmanager
def cpu_mode() -> Iterator[None]:
    """A context that runs unmodified megatron-core on the CPU, for tests and to debug a layout.

    Build and run the model inside the block. There CUDA's generator is the CPU's, and
    `torch.compile` does nothing. Everything is put back on exit. Megatron's FSDP needs
    `calculate_per_token_loss` in this mode.

    For Megatron-LM's `pretrain()`, import it before the block and parse the arguments inside. They
    then choose gloo and the local layers.

    Examples:
        ```python
        torch.distributed.init_process_group("gloo")
        with cpu_mode():
            parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
            train()
        ```
    """
    with ExitStack() as stack:
        for owner, name, value in (*_of_torch(), *_of_bridges()):
            require("torch", owner, name)
            stack.enter_context(patched(owner, name, value))
        for owner, name, value in (*_of_megatron_core(), *_of_megatron_lm()):
            stack.enter_context(private.replaced(owner, name, value))
        if private.BEFORE_0_21:
            # Without Transformer Engine, 0.16 uses this name but never defines it.
            stack.enter_context(patched(moe_utils, "te_general_gemm", None))
        stack.enter_context(private.mixed_dtype_optimizer())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        logger, is_news = logging.getLogger(megatron_random.__name__), _Filter()
        logger.addFilter(is_news)
        stack.callback(logger.removeFilter, is_news)
        yield


def _of_torch() -> _Replacements:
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


def _of_megatron_core() -> _Replacements:
    yield megatron_random, "_set_cuda_rng_state", _set_rng_state
    yield parallel_state, "get_nccl_options", _ignore
    if not private.BEFORE_0_21:
        yield moe_utils, "te_general_gemm", None
    yield token_dispatcher, "maybe_move_tensor_to_cpu", _to_host

    # For the distributed optimizer on gloo, and with torch's Adam in the place of Apex's.
    yield param_and_grad_buffer, "_coalescing_manager", _coalescing_by_dtype
    yield _wrapped(DistributedOptimizer, "state_dict", _with_initial_state)
    yield _wrapped(DistributedOptimizer, "load_state_dict", _with_own_steps)
    yield _wrapped(DistributedOptimizer, "_set_main_param_and_optimizer_states", _keeping_the_step)


def _of_megatron_lm() -> _Replacements:
    """What `pretrain()` needs, if the program has imported it."""
    if (training := sys.modules.get("megatron.training.training")) is None:
        return
    arguments, initialize = (
        sys.modules[f"megatron.training.{name}"] for name in ("arguments", "initialize")
    )
    yield _wrapped(arguments, "validate_args", _with_cpu_arguments)
    # Blackwell's number. On older GPUs it demands CUDA_DEVICE_MAX_CONNECTIONS.
    yield arguments, "get_device_arch_version", lambda: 10
    # Without a device it refuses to start, or makes no model-parallel groups and seeds none.
    cuda = _Changed(torch.cuda, is_available=lambda: True, device_count=lambda: 1)
    yield initialize, "torch", _Changed(torch, cuda=cuda)
    yield initialize, "_compile_dependencies", _ignore
    for name in _SKIPPED:
        # An older loop comes from a checkout, which may lack some.
        if hasattr(training, name) or not private.BEFORE_0_21:
            yield training, name, _ignore


def _wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> tuple[Any, str, Any]:
    require(private.PACKAGE, owner, name)
    return owner, name, wrap(getattr(owner, name))


def _ignore(*_: Any, **__: Any) -> None:
    pass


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

    __init__ = synchronize = wait_stream = wait_event = record = wait = _ignore

    def record_event(self) -> "_Stream":
        return self


class _Filter(logging.Filter):
    """With one generator for both, this warning would come at every dropout."""

    def filter(self, record: logging.LogRecord) -> bool:
        return "CPU RNG state changed" not in record.getMessage()


@contextmanager
def _coalescing_by_dtype(group: Any, async_ops: bool = False) -> Iterator[Any]:
    """Gloo flattens coalesced tensors into one, which corrupts them if their dtypes differ."""
    coalescing = distributed_c10d._coalescing_manager
    queued = distributed_c10d._world.pg_coalesce_state
    by_dtype: dict[torch.dtype, list[Any]] = {}
    with coalescing(group, async_ops=async_ops) as manager:
        yield manager
        for operation in queued[group]:
            by_dtype.setdefault(operation.tensor.dtype, []).append(operation)
        queued[group] = by_dtype.popitem()[1] if by_dtype else []
    for operations in by_dtype.values():
        with coalescing(group):
            queued[group] = operations


def _with_initial_state(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    """Loading first asks for the state, which torch's Adam does not have before its first step."""

    def initialised(self: Any) -> Any:
        adam = self.optimizer
        if isinstance(adam, torch.optim.Adam) and not adam.state:
            for x in (x for group in adam.param_groups for x in group["params"]):
                moments = {name: torch.zeros_like(x) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[x] = {"step": torch.zeros(()), **moments}
        return state_dict(self)

    return initialised


def _with_own_steps(load_state_dict: Callable[..., None]) -> Callable[..., None]:
    """It gives all parameters one step count, which torch's Adam would advance once for each."""

    def load(self: Any, state_dict: Any) -> None:
        load_state_dict(self, state_dict)
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"].clone()

    return load


def _keeping_the_step(set_states: Callable[..., None]) -> Callable[..., None]:
    """0.16 looks for the step count among a parameter's tensors, where it was not saved."""

    def set_with_step(self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        present = self._get_main_param_and_optimizer_states(parameter)
        set_states(self, parameter, present | tensors)

    return set_with_step


def _with_cpu_arguments(validate: Callable[..., Any]) -> Callable[..., Any]:
    def validate_args(args: Any, *more: Any, **kwargs: Any) -> Any:
        vars(args).update(_ARGUMENTS)
        return validate(args, *more, **kwargs)

    return validate_args


class _Changed:
    """A module as one other module is to see it."""

    def __init__(self, module: Any, **changes: Any) -> None:
        vars(self).update(changes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _of_bridges() -> _Replacements:
    """The bridges between a MimoModel's modules ask for NCCL by name."""

    def on_gloo(make: Callable[..., Any]) -> Callable[..., Any]:
        def make_group(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("backend") == "nccl":
                kwargs["backend"] = "gloo"
            return make(*args, **kwargs)

        return make_group

    for name in ("new_group", "new_subgroups_by_enumeration"):
        yield torch.distributed, name, on_gloo(getattr(torch.distributed, name))
