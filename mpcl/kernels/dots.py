"""A differentiable `a @ b.T` for the score functions of built-in losses."""

from typing import Any

import torch
from torch import Tensor

from mpcl.kernels.interface import Grads, Operand, compute_dtype
from mpcl.kernels.matmul import choose_route


def dots(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Multiplies in `dtype`, by default that of `a`. The result is in float32 or better."""
    return _Dots.apply(a, b, dtype or a.dtype)


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        a, b = a.to(dtype), b.to(dtype)
        ctx.save_for_backward(a, b)
        out = a.new_empty(len(a), len(b), dtype=compute_dtype(dtype))
        return choose_route(a.device, dtype).dots(a, b, out)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b = sides = ctx.saved_tensors
        needed = zip(sides, ctx.needs_input_grad, strict=False)
        grads = Grads(*(upstream.new_zeros(x.shape) if need else None for x, need in needed))
        route, whole = choose_route(a.device, a.dtype), slice(None)
        upstream = upstream.clone(memory_format=torch.contiguous_format)  # a route may overwrite it
        route.backpropagate(upstream, Operand(a), Operand(b), whole, whole, grads)
        return *grads, None
