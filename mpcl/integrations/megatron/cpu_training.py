"""What Megatron-LM's `pretrain()` needs on the CPU, beyond megatron-core."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mpcl.step import patched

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


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each as an owner, a name and a value. None unless the program has imported the loop."""
    if (training := sys.modules.get("megatron.training.training")) is None:
        return
    arguments, initialize = (
        sys.modules[f"megatron.training.{name}"] for name in ("arguments", "initialize")
    )
    yield arguments, "validate_args", _with_cpu_arguments(arguments.validate_args)
    # Blackwell's number. On older GPUs it demands CUDA_DEVICE_MAX_CONNECTIONS.
    yield arguments, "get_device_arch_version", lambda: 10
    yield training, "initialize_megatron", _with_a_device(training.initialize_megatron)
    yield initialize, "_compile_dependencies", ignore
    for name in _SKIPPED:
        yield training, name, ignore


def ignore(*_: Any, **__: Any) -> None:
    pass


def _with_cpu_arguments(validate: Callable[..., Any]) -> Callable[..., Any]:
    def validate_args(args: Any, *more: Any, **kwargs: Any) -> Any:
        vars(args).update(_ARGUMENTS)
        return validate(args, *more, **kwargs)

    return validate_args


def _with_a_device(initialize: Callable[..., Any]) -> Callable[..., Any]:
    """Without one it makes no model-parallel groups, and does not seed their generators."""

    def initialize_megatron(*args: Any, **kwargs: Any) -> Any:
        with patched(torch.cuda, "device_count", lambda: 1):
            return initialize(*args, **kwargs | {"allow_no_cuda": True})

    return initialize_megatron
