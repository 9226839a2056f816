"""Reduces a score function over one block of pairs, tile by tile, and backpropagates through it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mpcl.kernels.matmul import float32_products, full_precision
from mpcl.kernels.shortcuts import LOWEST_EXPONENT
from mpcl.kernels.tile_size import TileCost

# Tensors of one length, by name. A bare tensor has the name None.
Side = Mapping[Any, Tensor]
Score = Callable[..., Tensor]
REDUCTIONS = ("logsumexp", "sum", "max")
# Of a row's total. Backward's tiles are forward's, but torch may take other kernels for them.
_LEAST_TOLERANCE = 4e-6
_PROBE_SHORT, _PROBE_LONG = 8, 1024


class ScoreTiles:
    """`score(row tile, column tile, *shared)` on this rank's rows, reduced into `totals`.

    `totals` is [2, rows]. Beside each row's result stands: in a logsumexp the score at the row's
    `target`, which the result leaves out; in a maximum how many scores attain it; and in a sum
    the sum of their sizes. A `target` is an index into the columns at hand, or lies outside them.

    Args:
        rows, shared: what needs a gradient is marked so, but has no graph.
        dtype: of the totals and the softmax.
        probes: all ranks' columns, if it is to try that an entry depends only on its own pair.
        in_float32: whether `score` multiplies in float32 at least, whatever the autocast.
    """

    def __init__(
        self,
        score: Score,
        rows: Side,
        shared: Sequence[Any],
        reduce: str,
        dtype: torch.dtype,
        probes: int = 0,
        in_float32: bool = False,
    ) -> None:
        self._score, self._rows, self._shared = score, rows, shared
        self._reduce, self._dtype = reduce, dtype
        self._probes, self._in_float32 = probes, in_float32
        self._cost: TileCost | None = None
        self._is_probed = False
        self._tolerance = _LEAST_TOLERANCE
        self._device = device = next(iter(rows.values())).device
        # Backward runs outside the caller's autocast, and must compute the same tiles.
        self._autocast = (
            device.type,
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )

    def identity(self) -> Tensor:
        """The totals over no columns."""
        totals = torch.zeros(2, length(self._rows), dtype=self._dtype, device=self._device)
        totals[0] = 0.0 if self._reduce == "sum" else -math.inf
        return totals

    def add_to(self, totals: Tensor, columns: Side, target: Tensor | None) -> None:
        for rows, span in self._spans(columns):
            # Backward finds a maximum by equality, so both passes must take the same kernels.
            if self._reduce == "max":
                scores = self._with_graph(rows, columns, span)[0].detach()
            else:
                scores = self._without_graph(_part(self._rows, rows), _part(columns, span))
            self._add(totals[:, rows], scores, _Target.within(target, rows, span))

    def negatives(self, columns: Side, target: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Some rows, and their scores against some of `columns`, with -inf at the targets."""
        for rows, span in self._spans(columns):
            scores = self._without_graph(_part(self._rows, rows), _part(columns, span))
            place = _Target.within(target, rows, span)
            yield rows, place.split(scores)[0] if place else scores

    def backward(
        self,
        columns: Side,
        target: Tensor | None,
        totals: Tensor,
        upstream: Tensor,
        grads: tuple[Side, Side, Mapping[int, Tensor]],
        again: Tensor | None,
    ) -> None:
        """Add to the `grads` that there are: of the rows, of `columns`, and of `shared` by index.

        Args:
            again: totals to add these tiles to once more, for `check_repeated`.
        """
        row_grads, column_grads, shared_grads = grads
        result, weight = totals[0], upstream[0]
        if self._reduce != "sum":  # a row whose pairs are all dropped has no gradient
            weight = weight.masked_fill(result.isneginf(), 0)
            result = result.nan_to_num(math.nan, math.inf, 0)
        if self._reduce == "max":
            weight = weight / totals[1].clamp(min=1) + 0 * result
        for rows, span in self._spans(columns):
            scores, a, b, shared = self._with_graph(rows, columns, span)
            place = _Target.within(target, rows, span)
            if again is not None:
                self._add(again[:, rows], scores.detach(), place)
            if not scores.requires_grad:
                continue
            weights = weight[rows, None].expand(scores.shape)
            if self._reduce == "max":
                weights = weights * (scores == result[rows, None])
            elif self._reduce == "logsumexp":
                exponents = scores.detach() - result[rows, None]
                if place:
                    place.put_(exponents, -math.inf)
                weights = _exp_(exponents).mul_(weights)
                if place:
                    place.put_(weights, upstream[1, rows, None])
            leaves = [
                *((a[name], grad[rows]) for name, grad in row_grads.items()),
                *((b[name], grad[span]) for name, grad in column_grads.items()),
                *((shared[i], grad) for i, grad in shared_grads.items()),
            ]
            with full_precision() if self._in_float32 else nullcontext():
                inputs = [x for x, _ in leaves]
                found = torch.autograd.grad(scores, inputs, weights, allow_unused=True)
            for (_, total), grad in zip(leaves, found, strict=True):
                if grad is not None:
                    total.add_(grad)
            del scores, weights, found

    def check_repeated(self, totals: Tensor, again: Tensor) -> None:
        """Backward has seen every tile, so each row must have come to the same total."""
        size = totals[1] if self._reduce == "sum" else totals.nan_to_num(0, 0, 0).abs().sum(0) + 1
        is_comparable = (totals != again) & (totals < math.inf)
        change = torch.where(is_comparable, totals - again, 0).abs().sum()
        if change > self._tolerance * size.nan_to_num(0, 0, 0).sum():
            raise ValueError(
                "score gives other values in backward than it gave in forward: something that it "
                "reads, such as a loop's variable, has changed, or it draws random numbers. Pass "
                "such a value in `shared`, or with the rows or the columns."
            )

    def _add(self, totals: Tensor, scores: Tensor, place: "_Target | None") -> None:
        result, beside = totals
        if self._reduce == "sum":
            result += scores.sum(1)
            if self._probes:
                beside += torch.linalg.vector_norm(scores, 1, 1)
            return
        if place:
            scores, positives = place.split(scores)
            beside += positives
        top = scores.amax(1)
        if self._reduce == "max":
            torch.maximum(result, top, out=top)
            beside.mul_(result == top).add_((scores == top[:, None]).sum(1))
            result.copy_(top)
        else:
            terms = _exp_(scores - top.nan_to_num(0, 0, 0)[:, None])
            torch.logaddexp(result, terms.sum(1).log_() + top, out=result)

    def _spans(self, columns: Side) -> Iterator[tuple[slice, slice]]:
        m, n = length(self._rows), length(columns)
        if not (m and n):
            return iter(())

        def score_square(side: int) -> None:
            self._without_graph(*samples[side])

        if self._cost is None:
            samples = _Samples(self._rows, columns)
            self._cost = TileCost.measure(score_square, self._device)
        if self._probes and m * n > 1 and not self._is_probed:
            self._probe(columns)
        return self._cost.tiles(m, n, self._device)

    def _probe(self, columns: Side) -> None:
        """Score some pairs in other places, among other neighbours, and in a smaller tile."""

        def tile(of_rows: Sequence[int], of_columns: Sequence[int]) -> Tensor:
            a, b = (
                {n: torch.stack([x[(len(x) - 1) * i // 2] for i in picks]) for n, x in side.items()}
                for side, picks in ((self._rows, of_rows), (columns, of_columns))
            )
            return self._without_graph(a, b)

        def differ(x: Tensor, y: Tensor) -> Tensor:
            return ~torch.isclose(x, y, 1e-2, 1e-4, equal_nan=True)

        self._is_probed, picks = True, (0, 0, 1, 2)
        scores = tile(picks, picks)
        if differ(scores[:2, :2], scores[0, 0]).any():
            raise ValueError(
                "score gives one pair different values at different places of a tile, as "
                "fill_diagonal_ and torch.eye do. A tile's diagonal is not the batch's: put "
                "mpcl.global_index in the rows and the columns, and compare those."
            )
        # In a tile of one shape a pair rounds alike, so not even a threshold may fall otherwise.
        changes = [differ(tile(picks, [picks[i]] * 4)[:, i], scores[:, i]) for i in (0, 3)]
        changes += [differ(tile([picks[i]] * 4, picks)[i], scores[i]) for i in (0, 3)]
        changes += [differ(*pair).flatten() for pair in self._among_others(columns)]
        smaller, larger = tile(picks[1:], picks[1:]), scores[1:, 1:]
        counts = smaller.isfinite() & larger.isfinite() & (smaller != 0) & (larger != 0)
        follows_size = (counts.sum() > 2) & (differ(smaller, larger) | ~counts).all()
        if torch.cat([*changes, follows_size[None]]).any():
            raise ValueError(
                "score gives one pair different values in different tiles: it reads the tile's "
                "other rows or columns or its size, as a maximum, a top-k or a softmax over it "
                "does. Leave out a shift that only steadies a logsumexp. Compute any other such "
                "value first, with mpcl.reduce_pairs, and pass it with the rows."
            )

    def _among_others(self, columns: Side) -> Iterator[tuple[Tensor, Tensor]]:
        """Half of a wide tile and of a tall one, before and after the other half is replaced.

        A top-k shows only in a tile that holds more than k.
        """
        assert self._cost is not None
        sides, counts = (self._rows, columns), (length(self._rows), self._probes)
        for axis in (0, 1):
            shape = [
                min(n, _PROBE_LONG if i == axis else _PROBE_SHORT) for i, n in enumerate(counts)
            ]
            spans = next(self._cost.tiles(shape[0], shape[1], self._device))
            if not (half := spans[axis].stop // 2):
                continue
            picks = [torch.arange(x.stop, device=self._device) for x in spans]
            tiles = []
            for _ in range(2):
                a, b = (
                    {name: x.detach()[own % len(x)] for name, x in side.items()}
                    for side, own in zip(sides, picks, strict=True)
                )
                tiles.append(self._without_graph(a, b).narrow(axis, 0, half))
                picks[axis][half:] = 0
            yield tiles[0], tiles[1]

    def _with_graph(
        self, rows: slice, columns: Side, span: slice
    ) -> tuple[Tensor, Side, Side, list[Any]]:
        """A tile, and the leaves that it was computed from."""
        a, b = (
            {name: x.detach()[part].requires_grad_(x.requires_grad) for name, x in side.items()}
            for side, part in ((self._rows, rows), (columns, span))
        )
        with torch.enable_grad():
            return self._call(a, b, self._shared), a, b, list(self._shared)

    def _without_graph(self, rows: Side, columns: Side) -> Tensor:
        shared = [x.detach() if isinstance(x, Tensor) else x for x in self._shared]
        a, b = ({name: x.detach() for name, x in side.items()} for side in (rows, columns))
        scores = self._call(a, b, shared)
        if scores.requires_grad:
            raise ValueError(
                "score reads a tensor that needs a gradient and is none of its arguments, so that "
                "gradient would be lost. Pass it after the columns, in `shared`, and take it as "
                "one more argument, each tensor by itself and not in a dict or list. For a "
                "module, pass its parameters and use functional_call."
            )
        return scores

    def _call(self, rows: Side, columns: Side, shared: Sequence[Any]) -> Tensor:
        with (
            float32_products(self._device)
            if self._in_float32
            else torch.autocast(*self._autocast, cache_enabled=False)
        ):
            scores = self._score(rows.get(None, rows), columns.get(None, columns), *shared)
        shape = [length(rows), length(columns)]
        if not isinstance(scores, Tensor) or list(scores.shape) != shape:
            found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(
                f"score must return [rows, columns] of its tile, here {shape}; got {found}. It "
                "sees only a part of each side, so pass whatever belongs to a row in `rows`."
            )
        if scores.is_floating_point():
            self._tolerance = max(self._tolerance, torch.finfo(scores.dtype).eps / 16)
        return scores.to(self._dtype)


class _Target:
    """The targets that lie in one tile, read and written without a mask of its size."""

    def __init__(self, offsets: Tensor, width: int) -> None:
        self._column = offsets.clamp(0, width - 1)[:, None]
        self._is_inside = self._column == offsets[:, None]

    @classmethod
    def within(cls, target: Tensor | None, rows: slice, span: slice) -> "_Target | None":
        return None if target is None else cls(target[rows] - span.start, span.stop - span.start)

    def split(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The tile without its targets, and their scores, which are 0 for the other rows."""
        positives = torch.where(self._is_inside, scores.gather(1, self._column), 0)[:, 0]
        return self.put_(scores.clone(), -math.inf), positives

    def put_(self, tile: Tensor, values: Tensor | float) -> Tensor:
        kept = tile.gather(1, self._column)
        return tile.scatter_(1, self._column, torch.where(self._is_inside, values, kept))


class _Samples:
    """Small tiles to measure on. They repeat the first row, and are made before the measuring."""

    def __init__(self, *sides: Side) -> None:
        self._sides = [
            {name: x.detach()[:1].expand(8, *x.shape[1:]).contiguous() for name, x in side.items()}
            for side in sides
        ]

    def __getitem__(self, size: int) -> list[Side]:
        return [_part(side, slice(size)) for side in self._sides]


def length(side: Side) -> int:
    return len(next(iter(side.values())))


def _part(side: Side, span: slice) -> Side:
    return {name: x.detach()[span] for name, x in side.items()}


def _exp_(exponent: Tensor) -> Tensor:
    """Tiny results become zeros: denormals would slow a CPU's exp and its matmuls a hundredfold."""
    if not exponent.is_cpu:
        return exponent.exp_()
    lowest = LOWEST_EXPONENT[exponent.dtype]
    return torch.threshold_(exponent.clamp_(min=lowest).exp_(), 2 * math.exp(lowest), 0.0)
