"""Keeps the program's global settings from changing a loss's arithmetic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_CPU_MATMUL = getattr(torch.backends.mkldnn, "matmul", None)


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, TF32 or float16 accumulation within the block.

    The scale's gradient is a sum that nearly cancels, so TF32's rounding can change it by a third.
    Under float16 accumulation, cuBLAS refuses a float32 result from float16 operands.
    """
    cuda = torch.backends.cuda.matmul
    with ExitStack() as stack:
        stack.enter_context(torch._C._DisableAutocast())
        stack.callback(setattr, cuda, "allow_fp16_accumulation", cuda.allow_fp16_accumulation)
        cuda.allow_fp16_accumulation = False
        # From torch 2.9 each back end has a setting, and the older, global one cannot be read while
        # they disagree with it.
        backends = [cuda, _CPU_MATMUL] if _CPU_MATMUL else []
        if not backends or any(x.fp32_precision not in ("none", "ieee") for x in backends):
            for backend in backends:
                stack.callback(_restore, backend, backend.fp32_precision)
                backend.fp32_precision = "ieee"
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


def _restore(backend: Any, precision: str) -> None:
    """A back end that inherited `torch.backends.fp32_precision` must go on following it."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision
