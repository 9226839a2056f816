"""The base of the built-in losses that are a formula over `reduce_pairs`' reduction.

A formula is plain autograd on detached copies of the inputs. It is differentiated at once, so that
as in the fused losses no collective runs in the engine's backward.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mpcl.comm import RowCounts
from mpcl.kernels import Score, dots
from mpcl.losses.common.base import Loss
from mpcl.losses.common.call import Call, Share, Stats
from mpcl.losses.common.inputs import Features, Inputs, Scalar
from mpcl.losses.common.nonfinite import nan_unless_finite
from mpcl.losses.common.options import Options
from mpcl.losses.common.reduction import PairReduction

Batch = TypeVar("Batch")


class Term(NamedTuple):
    """`score(row tile, column tile, scale)` on this rank's `rows` and every rank's `columns`."""

    score: Score
    rows: dict[Any, Tensor]
    columns: dict[Any, Tensor]
    counts: RowCounts


class Formula:
    """What a formula works with, for one call."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._leaves: dict[Features | Scalar, Tensor] = {}
        self.stats: Stats = {}

    def leaves(self, *inputs: Features | Scalar) -> list[Tensor]:
        """The inputs in float32 or better, as tensors whose gradient goes back to the caller."""
        for x in inputs:
            value = x.rows if isinstance(x, Features) else x.value
            self._leaves[x] = value.to(self._call.dtype).detach().requires_grad_(x.learns)
        return [self._leaves[x] for x in inputs]

    def index(self, features: Features) -> Tensor:
        """Where this rank's rows stand in the batch."""
        span = features.counts.span(self._call.peers.rank)
        return torch.arange(span.start, span.stop, device=features.rows.device)

    def most(self, size: str) -> int:
        """The largest that any rank put in `Inputs.sizes`."""
        return self._call.inputs.sizes[size]

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        """`a @ b.T` on leaves, multiplied in the dtype that the features came in."""
        return dots(a, b, self._call.inputs.dtype)

    def reduce(self, term: Term, scale: Tensor, reduce: str = "logsumexp") -> Tensor:
        return self._reduction(term, scale).result(reduce)

    def cross_entropy(
        self, positive: Tensor, negatives: Sequence[Term], scale: Tensor, copies: int = 1
    ) -> Tensor:
        """Each row's -log softmax of its `positive` logit, among it and the terms' logits.

        The terms drop the positive, whose probability near 1 would round away a small gradient. The
        first call of a formula gives its stats.

        Args:
            copies: how often the positive stands in the denominator.
        """
        reductions = [self._reduction(term, scale) for term in negatives]
        if self._call.options.stats and "candidates" not in self.stats:
            self._add_stats(positive.detach(), reductions, scale.detach())
        odds = [reduction.result("logsumexp") - positive for reduction in reductions]
        return torch.stack([torch.full_like(positive, math.log(copies)), *odds]).logsumexp(0)

    def share(self, losses: Tensor, count: int) -> Share:
        """This rank's share of Σ losses / count."""
        total = losses.sum()
        # A mask may have hidden a NaN.
        value = total.detach() + nan_unless_finite(*self._call.inputs.tensors.values())
        share = Share(value, max(count, 1), stats=self.stats)
        if learning := {x: leaf for x, leaf in self._leaves.items() if x.learns}:
            grads = torch.autograd.grad(total, list(learning.values()), materialize_grads=True)
            for x, grad in zip(learning, grads, strict=True):
                if isinstance(x, Features):
                    share.grads[x] = grad.contiguous()
                else:
                    share.scalar_grads[x] = grad
        return share

    def _reduction(self, term: Term, scale: Tensor) -> PairReduction:
        call, (score, rows, columns, counts) = self._call, term
        return PairReduction(score, rows, columns, [scale], counts, call.peers, call.exchange)

    def _add_stats(self, positive: Tensor, negatives: list[PairReduction], scale: Tensor) -> None:
        rows, hardest = len(positive), torch.full_like(positive, -math.inf)
        total, count = self._call.zeros(), self._call.zeros()

        def add(span: slice, logits: Tensor) -> None:
            is_kept = ~logits.isneginf()
            total.add_(torch.where(is_kept, logits, 0).sum())
            count.add_(is_kept.sum())
            hardest[span] = hardest[span].maximum(logits.amax(1))

        for reduction in negatives:
            reduction.for_each_tile(add)
        self.stats |= {
            "positive_logit": (positive.sum(), rows),
            "negative_logit": (total, count),
            "candidates": (count + rows, rows),
        }
        if self._call.options.stats == "all":
            self.stats |= {
                "recall@1": ((positive > hardest).sum(), rows),
                "logit_scale": (scale, 1),
            }


def solve(call: Call, formula: Callable[[Formula], Share]) -> Tensor:
    """The loss, after `call`'s handshake."""
    # The caller's hooks, such as activation checkpointing's, are not for this graph.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with call.computing(), torch.enable_grad(), own_hooks:
        share = formula(Formula(call))
    return call.finish(share)


def refuse_triton(options: Options, what: str) -> None:
    if options.backend == "triton":
        raise ValueError(f'{what} has no Triton programs. Leave backend at "auto".')


class FormulaLoss(Loss, Generic[Batch]):
    """A subclass writes `_check` and `_formula`. `Batch` holds its checked arguments."""

    def __init__(self, **common: Any) -> None:
        super().__init__(Options(**common))
        refuse_triton(self.options, type(self).__name__)

    def run(self, *args: Any, **kwargs: Any) -> Tensor:
        call = Call(self)
        with call.checking() as inputs:
            batch = self._check(inputs, *args, **kwargs)
        return solve(call, lambda formula: self._formula(formula, batch))

    def _check(self, inputs: Inputs, *args: Any, **kwargs: Any) -> Batch:
        """Takes `forward`'s arguments, before the handshake."""
        raise NotImplementedError

    def _formula(self, formula: Formula, batch: Batch) -> Share:
        raise NotImplementedError
