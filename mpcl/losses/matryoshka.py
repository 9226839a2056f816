"""A loss on several prefixes of the features."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcl.comm import Peers, handshake, never_compiled
from mpcl.kernels import compute_dtype
from mpcl.losses.base import Arguments, Loss, Scorer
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
        a, b = (self._prefixes(given[name], dtype) for name in sides)
        values, stats = [], []
        for pair in zip(a, b, strict=True):
            values.append(self.loss(*pair, *args[2:], **kwargs))
            stats.append(self.loss.stats)
        return self._total(values, stats)

    def signature(self) -> inspect.Signature:
        return self.loss.signature()

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        return self.loss.merge(microbatches)

    def rows_stand_alone(self) -> bool:
        return self.loss.rows_stand_alone()

    def scorer(self, others: Arguments) -> Scorer:
        first, second = self.positional[:2]
        dtype = self._agree({first: others[second], second: others[second]})
        prefixes = self._prefixes(others[second], dtype)
        return _PrefixScorer(self, [self.loss.scorer({**others, second: x}) for x in prefixes])

    def _total(self, values: Sequence[Tensor], stats: Sequence[dict[str, Tensor]]) -> Tensor:
        self.stats = {
            f"{name}/{dim}": figure
            for dim, value, figures in zip(self.dims, values, stats, strict=True)
            for name, figure in {"loss": value.detach(), **figures}.items()
            if self.options.stats
        }
        return self._weighted(values)

    def _weighted(self, values: Sequence[Tensor]) -> Tensor:
        terms = (weight * value for weight, value in zip(self.weights, values, strict=True))
        return sum(terms, values[0].new_zeros(()))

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

    def _prefixes(self, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
        # A NaN past the longest prefix is still a non-finite input.
        if x.shape[1] > (longest := max(self.dims)):
            x = x[:, :longest] + nan_unless_finite(x[:, longest:])
        x = x.to(dtype)
        return [F.normalize(x[:, :dim]) for dim in self.dims]


class _PrefixScorer:
    def __init__(self, loss: MatryoshkaLoss, scorers: Sequence[Scorer]) -> None:
        self._loss, self._scorers = loss, scorers

    def score(self, rows: Tensor) -> Tensor:
        rows = Inputs({}).matrix(self._loss.positional[0], rows)
        prefixes = self._loss._prefixes(rows, compute_dtype(rows.dtype))
        pairs = zip(self._scorers, prefixes, strict=True)
        return self._loss._weighted([scorer.score(x) for scorer, x in pairs])

    def finish(self) -> Tensor:
        results = [(scorer.finish(), self._loss.loss.stats) for scorer in self._scorers]
        return self._loss._total(*zip(*results, strict=True))

    def check_complete(self) -> None:
        self._scorers[0].check_complete()
