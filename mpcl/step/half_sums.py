"""Adds up many chunks' gradients in half precision without losing the small terms."""

from collections.abc import Iterable

import torch
from torch import Tensor

# `.grad` takes this many terms before it is moved to the total. Each rounds by up to 2**-9.
_TERMS = 8


class HalfSums:
    """Kahan's summation, with `.grad` as the compensation: it costs one more copy of it."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [p for p in parameters if p.requires_grad and p.dtype.itemsize == 2]
        self._totals: dict[Tensor, Tensor] = {}
        self._terms = 0

    @torch.no_grad()
    def before_backward(self, is_last: bool) -> None:
        if is_last:  # whose gradient is reduced as it comes
            while self._totals:
                parameter, total = self._totals.popitem()
                assert parameter.grad is not None
                parameter.grad += total
        elif self._terms and self._terms % _TERMS == 0:
            for parameter in self._parameters:
                if (grad := parameter.grad) is not None and not grad.is_sparse:
                    old = self._totals.get(parameter, 0)
                    self._totals[parameter] = new = old + grad
                    grad -= new - old
        self._terms += 1
