"""What a contrastive head does in any engine."""

import math
from typing import Any

import torch
from torch import Tensor


def capped_scale(log_scale: Tensor, log_limit: float) -> Tensor:
    return _AtMost.apply(log_scale, log_limit).exp()


def normalized(x: Tensor) -> Tensor:
    """A row of zeros gets no gradient. `F.normalize` gives it 1e12, which overflows float16."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x / torch.where(norm == 0, math.inf, norm)


class _AtMost(torch.autograd.Function):
    """A clamp that, above the limit, keeps a gradient that leads back under it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, limit: float) -> Tensor:
        ctx.is_over = x > limit
        return x.clamp(max=limit)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.is_over, gradient.clamp(min=0), gradient), None
