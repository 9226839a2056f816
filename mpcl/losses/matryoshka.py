"""A loss on several prefixes of the features."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcl.comm import Peers, handshake, never_compiled
from mpcl.kernels import compute_dtype
from mpcl.losses.base import Arguments, Loss
from mpcl.losses.inputs import Inputs, nan_unless_finite
from mpcl.losses.options import number, whole
from mpcl.losses.pairwise import PairwiseLoss


class MatryoshkaLoss(Loss):
    """Trains features that can be cut short (Kusupati et al., 2022, arXiv:2205.13147).

        L = Σ_k weights[k] * loss(normalise(a[:, :dims[k]]), normalise(b[:, :dims[k]]), ...)

    Args:
        loss: a `ClipLoss`, `SigLipLoss` or `RetrievalLoss`, whose options and call it takes.
        dims: the lengths of the prefixes.
        weights: one for each prefix, 1 by default.

    Shapes:
        Those of `loss`, with a width of at least `max(dims)`.

    Example:
        >>> from mpcl import ClipLoss
        >>> features = torch.tensor([[3.0, 0.0, 0.0], [0.0, 2.0, 0.0]])
        >>> loss = MatryoshkaLoss(ClipLoss(), dims=[2, 3])
        >>> round(loss(features, features, 1.0).item(), 4)  # 2 log(1 + 1/e)
        0.6265
    """

    def __init__(
        self, loss: PairwiseLoss, dims: Sequence[int], weights: Sequence[float] | None = None
    ) -> None:
        if not isinstance(loss, PairwiseLoss):
            raise ValueError(
                f"loss must be a ClipLoss, SigLipLoss or RetrievalLoss; got {type(loss).__name__}."
            )
        super().__init__(loss.options)
        self.loss, self.positional = loss, loss.positional
        self.dims = tuple(whole("each of dims", dim, 1) for dim in dims)
        weights = [1.0] * len(self.dims) if weights is None else weights
        self.weights = tuple(number("each of weights", weight) for weight in weights)
        if not self.dims or len(self.weights) != len(self.dims):
            raise ValueError(
                f"got {len(self.dims)} dims and {len(self.weights)} weights. "
                "Pass at least one prefix length, and one weight for each."
            )

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        sides = self.positional[:2]
        given = dict(zip(sides, args, strict=False)) | {
            name: kwargs.pop(name, None) for name in sides[len(args) :]
        }
        dtype = self._agree(given)
        a, b = (self._used_part(given[name]).to(dtype) for name in sides)
        total, self.stats = a.new_zeros(()), {}
        for dim, weight in zip(self.dims, self.weights, strict=True):
            value = self.loss(F.normalize(a[:, :dim]), F.normalize(b[:, :dim]), *args[2:], **kwargs)
            total = total + weight * value
            if self.options.stats:
                figures = {"loss": value.detach(), **self.loss.stats}
                self.stats |= {f"{name}/{dim}": figure for name, figure in figures.items()}
        return total

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        return self.loss.merge(microbatches)

    def _agree(self, given: Arguments) -> torch.dtype:
        inputs, problem = Inputs(given), None
        try:
            inputs.features(*given)
            if (width := given[self.positional[0]].shape[1]) < max(self.dims):
                problem = f"the features have width {width}. Keep dims={self.dims} within it."
        except ValueError as error:
            problem = str(error)
        peers = self.peers() if self.options.handshake else Peers()
        terms = inputs.terms | {"dims": self.dims, "weights": self.weights}
        handshake(peers, "MatryoshkaLoss", terms=terms, problem=problem, device=inputs.device)
        return compute_dtype(inputs.dtype)

    def _used_part(self, x: Tensor) -> Tensor:
        # A NaN past the longest prefix is still a non-finite input.
        longest = max(self.dims)
        return x if x.shape[1] == longest else x[:, :longest] + nan_unless_finite(x[:, longest:])
