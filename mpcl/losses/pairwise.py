"""What the losses on a matrix of dot products share."""

from typing import NamedTuple

import torch
from torch import Tensor

from mpcl.kernels import (
    ExpSums,
    Kernel,
    Slopes,
    choose_kernel,
    row_dots,
)
from mpcl.losses.base import GlobalLoss
from mpcl.losses.call import Call, Solution
from mpcl.losses.inputs import Inputs


class PairwiseLoss(GlobalLoss):
    """Its first two arguments are the features of the rows and of the columns."""

    def _check(self, inputs: Inputs) -> None:
        inputs.features(*self.positional[:2])
        for name in self.positional[2:]:
            inputs.scalar(name)
        self._kernel_type(inputs)

    def _kernel_type(self, inputs: Inputs) -> type[Kernel]:
        assert inputs.device is not None
        return choose_kernel(self.options.backend, inputs.device, inputs.dtype)

    def _gradient_buffers(self, call: Call, scale_needs_both: bool = False) -> dict[str, Tensor]:
        """Zeros for each side whose gradient is needed, for itself or for the scale's."""
        sides = [name for name in self.positional[:2] if call.learns(name)]
        if call.learns("logit_scale"):
            sides = list(self.positional[:2]) if scale_needs_both else sides or [self.positional[0]]
        return {name: call.zero.new_zeros(call[name].shape) for name in sides}


def solution_of(
    call: Call,
    total: Tensor,
    buffers: dict[str, Tensor],
    count: Tensor | int,
    scale_needs_both: bool = False,
) -> Solution:
    """The mean over `count` terms of a loss whose sum on this rank is `total`.

    The buffers hold G @ B and G.T @ A, not yet scaled. The scale's gradient Σ G ∘ (A @ B.T) is
    then ⟨A, G @ B⟩, or as well ⟨B, G.T @ A⟩, and needs no pass of its own. Where a side also meets
    itself, it is half the sum of the two.
    """
    solution = Solution(total / count, buffers, call["logit_scale"] / count)
    if call.learns("logit_scale"):
        sides = list(buffers.items())[: 1 + scale_needs_both]
        inner = sum((row_dots(call[name], x, x.dtype).sum() for name, x in sides), call.zero)
        solution.scalar_gradients["logit_scale"] = inner / (len(sides) * count)
    return solution


def logit_stats(
    positives: tuple[Tensor, Tensor | float], negatives: tuple[Tensor, Tensor], rows: int
) -> dict[str, tuple[Tensor, Tensor | float]]:
    """The figures of `loss.stats`, from the sum and the count of each kind of logit."""
    candidates = (positives[1] + negatives[1], rows)
    return {"positive_logit": positives, "negative_logit": negatives, "candidates": candidates}


class Softmax(NamedTuple):
    """Each row's softmax over its positive and the rest, accurate however small the loss is."""

    loss: Tensor  # -log p(positive)
    miss: Tensor  # 1 - p(positive)
    slopes: Slopes  # gives p(logit) for the rest

    @classmethod
    def of(cls, positive: Tensor, rest: ExpSums) -> "Softmax":
        top = torch.maximum(positive, rest.peak)
        others = rest.total * (rest.peak - top).exp()
        log_sum = torch.log1p(others + (positive - top).expm1())
        slopes = Slopes(rest.peak, (rest.peak - top) - log_sum)
        return cls((top - positive) + log_sum, others * (-log_sum).exp(), slopes)
