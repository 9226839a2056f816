"""Chooses the back end for a call."""

import functools
import importlib.util
import os
import warnings

import torch

from mpcl.kernels.interface import Kernel
from mpcl.kernels.torch_kernel import TorchKernel
from mpcl.kernels.trial import disagreement

BACKENDS = ("auto", "torch", "triton")


def choose_kernel(backend: str, device: torch.device, dtype: torch.dtype) -> type[Kernel]:
    """Raises ValueError, with the remedy, if a back end that was asked for cannot run.

    Triton must first pass `trial` on each device and dtype, which compiles it and syncs the host.
    """
    if backend == "torch" or (backend == "auto" and not _suits_triton(device, dtype)):
        return TorchKernel
    problem = _obstacle(device, dtype) or _failure(device, dtype)
    if problem is None:
        return _triton_kernel()
    if backend == "triton":
        raise ValueError(
            f'backend="triton" cannot run on {device} in {dtype}: {problem}. Use backend="torch".'
        )
    _warn_once(
        f"mpcl uses its slower torch back end on {device} in {dtype}, because {problem}. "
        'Please report this. Pass backend="torch" to silence the warning.'
    )
    return TorchKernel


def _suits_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and _obstacle(device, dtype) is None


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "its kernels take float16, bfloat16 and float32"
    if not _has_triton():
        return "Triton is not installed"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if (
        device.type != "cuda"
        or torch.version.hip
        or torch.cuda.get_device_capability(device)[0] < 8
    ):
        return "it needs an NVIDIA GPU of the Ampere generation or later"
    return None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _failure(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        return disagreement(_triton_kernel(), device, dtype)
    except torch.OutOfMemoryError:  # says nothing of Triton, so it must not be remembered
        raise
    except Exception as error:  # a compiler, a driver or a missing header may raise anything
        last_line = str(error).strip().rpartition("\n")[2]
        return f"Triton failed with {type(error).__name__}: {last_line}"


def _triton_kernel() -> type[Kernel]:
    from mpcl.kernels.triton_kernel import TritonKernel

    return TritonKernel


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
