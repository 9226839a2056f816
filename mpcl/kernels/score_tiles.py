"""Reduces a score function over one block of pairs, tile by tile, and backpropagates through it."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mpcl.kernels.shortcuts import LOWEST_EXPONENT
from mpcl.kernels.tile_size import TileCost

# Tensors of one length, by name. A bare tensor has the name None.
Side = Mapping[Hashable, Tensor]
Score = Callable[..., Tensor]
REDUCTIONS = ("logsumexp", "sum")


class ScoreTiles:
    """`score(row tile, column tile, *shared)` on this rank's rows. All tensors are detached.

    Args:
        dtype: of the result, the sums and the softmax.
        probes: whether to try, on one small tile, that `score` can be tiled and computed again.
    """

    def __init__(
        self, score: Score, rows: Side, shared: Sequence[Any], dtype: torch.dtype, probes: bool
    ) -> None:
        self._probes = probes
        self._probe: tuple[Side, Side, Tensor] | None = None
        self._score, self._rows, self._shared, self._dtype = score, rows, shared, dtype
        self._cost: TileCost | None = None
        self._device = device = next(iter(rows.values())).device
        # Backward runs outside the caller's autocast, and must compute the same tiles.
        self._autocast = (
            device.type,
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )

    def identity(self, reduce: str) -> Tensor:
        """Each row's result over no columns."""
        value = -math.inf if reduce == "logsumexp" else 0.0
        return torch.full((length(self._rows),), value, dtype=self._dtype, device=self._device)

    def tiles(self, columns: Side) -> Iterator[tuple[slice, Tensor]]:
        """Some rows, and their scores against some of `columns`. These must not be written to."""
        for rows, span in self._spans(columns):
            yield rows, self._without_graph(_part(self._rows, rows), _part(columns, span))

    def add_to(self, result: Tensor, columns: Side, reduce: str) -> None:
        for rows, scores in self.tiles(columns):
            if reduce == "sum":
                result[rows] += scores.sum(1)
            else:
                top = scores.amax(1)
                terms = _exp_(scores - top.nan_to_num(0, 0, 0)[:, None])
                result[rows] = torch.logaddexp(result[rows], terms.sum(1).log_() + top)

    def backward(
        self,
        columns: Side,
        upstream: Tensor,
        lse: Tensor | None,
        grads: tuple[Side, Side, Mapping[int, Tensor]],
    ) -> None:
        """Add to the `grads` that there are: of the rows, of `columns`, and of `shared` by index.

        Args:
            lse: the finished result of a logsumexp, or None for a sum.
        """
        self._repeat_probe()
        row_grads, column_grads, shared_grads = grads
        shared = [_leaf(x) if i in shared_grads else x for i, x in enumerate(self._shared)]
        if lse is not None:  # a row whose pairs are all dropped has no gradient
            upstream, lse = (
                upstream.masked_fill(lse.isneginf(), 0),
                lse.nan_to_num(math.nan, None, 0),
            )
        for rows, span in self._spans(columns):
            a, b = _part(self._rows, rows, row_grads), _part(columns, span, column_grads)
            with torch.enable_grad():
                scores = self._call(a, b, shared)
            if not scores.requires_grad:
                continue
            weights = upstream[rows, None].expand(scores.shape)
            if lse is not None:
                weights = _exp_(scores.detach() - lse[rows, None]).mul_(weights)
            targets = [
                *((a[name], grad[rows]) for name, grad in row_grads.items()),
                *((b[name], grad[span]) for name, grad in column_grads.items()),
                *((shared[i], grad) for i, grad in shared_grads.items()),
            ]
            found = torch.autograd.grad(scores, [x for x, _ in targets], weights, allow_unused=True)
            for (_, total), grad in zip(targets, found, strict=True):
                if grad is not None:
                    total.add_(grad)
            del scores, weights, found

    def _spans(self, columns: Side) -> Iterator[tuple[slice, slice]]:
        m, n = length(self._rows), length(columns)
        if not (m and n):
            return iter(())

        def score_square(side: int) -> None:
            self._without_graph(*samples[side])

        if self._cost is None:
            samples = _Samples(self._rows, columns)
            self._cost = TileCost.measure(score_square)
            if self._probes:
                self._take_probe(columns)
        return self._cost.tiles(m, n, self._device)

    def _take_probe(self, columns: Side) -> None:
        a, b = (
            {name: torch.stack([x[0], x[0], x[len(x) // 2], x[-1]]) for name, x in side.items()}
            for side in (self._rows, columns)
        )
        scores = self._without_graph(a, b)
        if not torch.allclose(scores[:2, :2], scores[0, 0], 1e-2, 1e-4, equal_nan=True):
            raise ValueError(
                "score gives one pair different values at different places of a tile, as "
                "fill_diagonal_ and torch.eye do. A tile's diagonal is not the batch's: put "
                "mpcl.global_index in the rows and the columns, and compare those."
            )
        self._probe = a, b, scores

    def _repeat_probe(self) -> None:
        if self._probe is not None:
            (a, b, scores), self._probe = self._probe, None
            if not torch.allclose(self._without_graph(a, b), scores, 1e-4, 1e-6, equal_nan=True):
                raise ValueError(
                    "score gives other values in backward than it gave in forward: something that "
                    "it reads, such as a loop's variable, has changed. Pass that in `shared`."
                )

    def _without_graph(self, rows: Side, columns: Side) -> Tensor:
        scores = self._call(rows, columns, self._shared)
        if scores.requires_grad:
            raise ValueError(
                "score reads a tensor that needs a gradient and is none of its arguments, so that "
                "gradient would be lost. Pass it after the columns, in `shared`, and take it as "
                "one more argument, each tensor by itself and not in a dict or list. For a "
                "module, pass its parameters and use functional_call."
            )
        return scores

    def _call(self, rows: Side, columns: Side, shared: Sequence[Any]) -> Tensor:
        with torch.autocast(*self._autocast, cache_enabled=False):
            scores = self._score(rows.get(None, rows), columns.get(None, columns), *shared)
        shape = [length(rows), length(columns)]
        if not isinstance(scores, Tensor) or list(scores.shape) != shape:
            found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(
                f"score must return [rows, columns] of its tile, here {shape}; got {found}. It "
                "sees only a part of each side, so pass whatever belongs to a row in `rows`."
            )
        return scores.to(self._dtype)


class _Samples:
    """Small tiles to measure on. They repeat the first row, and are made before the measuring."""

    def __init__(self, *sides: Side) -> None:
        self._sides = [
            {name: x[:1].expand(8, *x.shape[1:]).contiguous() for name, x in side.items()}
            for side in sides
        ]

    def __getitem__(self, size: int) -> list[Side]:
        return [_part(side, slice(size)) for side in self._sides]


def length(side: Side) -> int:
    return len(next(iter(side.values())))


def _part(side: Side, span: slice, learning: Side | None = None) -> Side:
    return {n: _leaf(x[span]) if n in (learning or ()) else x[span] for n, x in side.items()}


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


def _exp_(exponent: Tensor) -> Tensor:
    """Tiny results become zeros: denormals would slow a CPU's exp and its matmuls a hundredfold."""
    if not exponent.is_cpu:
        return exponent.exp_()
    lowest = LOWEST_EXPONENT[exponent.dtype]
    return torch.threshold_(exponent.clamp_(min=lowest).exp_(), 2 * math.exp(lowest), 0.0)
