"""Keeps the program's global settings from changing a loss's arithmetic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, TF32 or float16 accumulation within the block.

    The scale's gradient is a sum that nearly cancels, so TF32's rounding can change it by a third.
    Under float16 accumulation, cuBLAS refuses a float32 result from float16 operands.
    """
    cuda = torch.backends.cuda.matmul
    with ExitStack() as stack:
        stack.enter_context(torch._C._DisableAutocast())
        _set(stack, cuda, "allow_fp16_accumulation", False)
        # From torch 2.9 each back end has a setting, and the global one cannot be read while they
        # disagree with it.
        if hasattr(torch.backends.mkldnn, "matmul"):
            _set(stack, cuda, "fp32_precision", "ieee")
            _set(stack, torch.backends.mkldnn.matmul, "fp32_precision", "ieee")
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def _set(stack: ExitStack, owner: Any, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
