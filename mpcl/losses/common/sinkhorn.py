"""Sinkhorn-Knopp over the rows of all ranks, on scaling vectors rather than a rescaled matrix.

Shapes: A assignment crops, R rows on this rank, K prototypes in a head.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpcl.comm import Peers, all_max, all_sum

# A score that no maximum picks and that still divides by epsilon.
_ABSENT = -1e30
# Exponents are clamped here: results that underflow, and denormal operands, are far slower.
_LOWEST_EXPONENT = {torch.float32: -70.0, torch.float64: -600.0}
# The scalings can grow by rows × prototypes per iteration. They are folded into the exponent
# this often, before they overflow or magnify what was clamped.
_ITERATIONS_PER_FOLD = 3


def sinkhorn(
    peers: Peers, heads: Sequence[Tensor], epsilon: float, iterations: int, present: Tensor | None
) -> list[Tensor]:
    """Each head's assignments [A, R, K], rows summing to 1, in `iterations + 1` collectives.

    Args:
        heads: each head's scores, [A, R, K]. They may be overwritten.
        present: bool [R], where some rows are to be left out. Their result means nothing.
    """
    if present is not None:
        heads = [scores.masked_fill_(~present[:, None], _ABSENT) for scores in heads]
    widths = [scores.shape[2] for scores in heads]
    peaks = torch.cat([_column_peaks(scores) for scores in heads], dim=2)
    peaks = all_max(peers, peaks) if iterations else peaks.zero_()
    plans = [
        _Plan(scores, peak, epsilon, folds=iterations > _ITERATIONS_PER_FOLD)
        for scores, peak in zip(heads, peaks.split(widths, 2), strict=True)
    ]
    for iteration in range(iterations):
        for plan in plans if iteration else ():
            if iteration % _ITERATIONS_PER_FOLD == 0:
                plan.fold()
            plan.balance_rows()
        sums = all_sum(peers, torch.cat([plan.column_sums(present) for plan in plans], dim=2))
        for plan, column_sums in zip(plans, sums.split(widths, 2), strict=True):
            plan.balance_columns(column_sums)
    return [plan.assignments() for plan in plans]


def _column_peaks(scores: Tensor) -> Tensor:
    crops, rows, prototypes = scores.shape
    return (
        scores.amax(1, keepdim=True) if rows else scores.new_full((crops, 1, prototypes), _ABSENT)
    )


class _Plan:
    """Q = u * E * v, with u [A, R, 1] and v [A, 1, K]. Every row of E has a largest entry of 1."""

    def __init__(self, scores: Tensor, peaks: Tensor, epsilon: float, folds: bool) -> None:
        # Measured from its peak, every column has an entry of 1, so no column's sum underflows.
        self._exponents = scores.sub_(peaks).div_(epsilon)
        self._matrix = torch.empty_like(scores) if folds else scores
        self._v = torch.ones_like(peaks)
        self._u = self._exponentiate().exp_()

    def column_sums(self, present: Tensor | None) -> Tensor:
        u = self._u if present is None else torch.where(present[:, None], self._u, 0)
        return u.mT @ self._matrix

    def balance_columns(self, column_sums: Tensor) -> None:
        """Give every prototype equal mass."""
        self._v = column_sums.amin(2, keepdim=True) / column_sums

    def fold(self) -> None:
        self._exponents += self._v.log()
        self._v = torch.ones_like(self._v)
        self._exponentiate()

    def assignments(self) -> Tensor:
        self.balance_rows()
        return self._matrix.mul_(self._v).mul_(self._u)

    def balance_rows(self) -> None:
        self._u = (self._v @ self._matrix.mT).mT.reciprocal()

    def _exponentiate(self) -> Tensor:
        row_peaks = self._exponents.amax(2, keepdim=True)
        torch.sub(self._exponents, row_peaks, out=self._matrix)
        self._matrix.clamp_(min=_LOWEST_EXPONENT[self._matrix.dtype]).exp_()
        return row_peaks
