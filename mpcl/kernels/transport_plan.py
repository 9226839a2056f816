"""One rank's rows in Sinkhorn-Knopp, as scaling vectors rather than a rescaled matrix.

Shapes: A separate problems, each of R rows on this rank and K columns.
"""

import torch
from torch import Tensor

# A score that no maximum picks and that still divides by epsilon.
ABSENT = -1e30
# Exponents are clamped here: results that underflow, and denormal operands, are far slower.
_LOWEST_EXPONENT = {torch.float32: -70.0, torch.float64: -600.0}


def column_peaks(scores: Tensor) -> Tensor:
    crops, rows, prototypes = scores.shape
    return scores.amax(1, keepdim=True) if rows else scores.new_full((crops, 1, prototypes), ABSENT)


class TransportPlan:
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
