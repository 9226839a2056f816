"""Hands gradients that were computed in forward to autograd. Backward is one multiplication."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Gradient(NamedTuple):
    """The gradient of `of` is `values * factor`, or without `values` the 0-dim `factor` alone.

    Backward may overwrite `values`.
    """

    of: Tensor
    values: Tensor | None
    factor: Tensor


def with_gradients(value: Tensor, gradients: Sequence[Gradient]) -> Tensor:
    """Puts `value`, a new 0-dim tensor, in the graph. Its backward yields `gradients`."""
    sources = [gradient.of for gradient in gradients]
    return _KnownGradients.apply((value, list(gradients)), *sources)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[Tensor, list[Gradient]], *_: Tensor) -> Tensor:
        # The value comes in a tuple: autograd would turn a returned input into a view, which the
        # caller could not scale in place. And the gradients are not in `save_for_backward`,
        # because checkpointing would then recompute the loss, and so communicate.
        value, ctx.gradients = known
        return value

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
        # Gradients that share a factor share its product too, which saves a launch.
        factors = {id(factor): factor for _, _, factor in gradients}
        factors = {key: factor * upstream.detach() for key, factor in factors.items()}
        results = []
        for x, values, factor in gradients:
            result = factors[id(factor)]
            if values is not None:
                # Scale before narrowing: a float16 gradient needs its loss scale not to underflow.
                out = None if retained else values
                if values.dtype != x.dtype and not values.is_cpu:  # a GPU does both in one pass
                    out = torch.empty_like(values, dtype=x.dtype)
                result = torch.mul(values.detach(), result, out=out)
            result = result.to(x.device, x.dtype)
            result = result if result.shape == x.shape else result.reshape(x.shape)
            if torch.is_grad_enabled():
                result = _NoSecondDerivative.apply(result, x, upstream)
            results.append(result)
        return None, *results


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
