"""Chooses the back end for a call."""

import torch

from mpcl.kernels.interface import Kernel
from mpcl.kernels.torch_kernel import TorchKernel

BACKENDS = ("auto", "torch", "triton")


def choose_kernel(backend: str, device: torch.device, dtype: torch.dtype) -> type[Kernel]:
    """Raises ValueError, with the remedy, if a back end that was asked for cannot run."""
    if backend == "triton":
        raise ValueError(f'backend="triton" cannot run on {device}. Use backend="torch".')
    return TorchKernel
