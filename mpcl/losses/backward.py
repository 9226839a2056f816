"""Hands gradients that were computed in forward to autograd. Backward is one multiplication."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Gradient(NamedTuple):
    """The gradient of `of` is `values * factor`. `values` is given away: backward overwrites it."""

    of: Tensor
    values: Tensor
    factor: Tensor


def with_gradients(value: Tensor, gradients: Sequence[Gradient]) -> Tensor:
    """A fresh copy of the 0-dim `value` whose backward yields `gradients`."""
    return _KnownGradients.apply(value, list(gradients), *(gradient.of for gradient in gradients))


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Gradient], *_: Tensor) -> Tensor:
        # Not `save_for_backward`: checkpointing would recompute the loss, and so communicate.
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        if gradients is None:
            raise RuntimeError(
                "backward ran a second time through an mpcl loss, whose gradients were freed. "
                "Pass retain_graph=True to the first backward."
            )
        retained = torch._C._autograd._get_current_graph_task_keep_graph()
        if not retained:
            ctx.gradients = None
        results = []
        for x, values, factor in gradients:
            with torch.no_grad():
                # Scale before narrowing: a float16 gradient needs its loss scale not to underflow.
                scaled = torch.mul(values, factor * upstream, out=None if retained else values)
                result = scaled.to(x.device, x.dtype)
                result = result if result.shape == x.shape else result.reshape(x.shape)
            if torch.is_grad_enabled():
                result = _NoSecondDerivative.apply(result, x, upstream)
            results.append(result)
        return None, None, *results


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "mpcl's losses have no second derivative: their gradients are computed in forward. "
            "Use the dense losses in mpcl.losses.reference for a gradient penalty or a Hessian."
        )
