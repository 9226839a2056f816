"""The torch back end: any device, dtype and shape, in a workspace of two tiles."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from mpcl.kernels import shortcuts
from mpcl.kernels.interface import (
    Block,
    CrossEntropy,
    Grads,
    Labels,
    LogitSums,
    Lse,
    Runs,
    Softmax,
    compute_dtype,
)
from mpcl.kernels.matmul import choose_route, row_dots

# A CPU's tile gives matmuls near their peak in 9 MiB. A GPU's is large, to hide launch overhead.
_CPU_TILE_SIDE, _ACCELERATOR_TILE_SIDE = 1536, 4096
# In sides. This bounds the copies that are made of a thin tile's features.
_LONGEST_TILE = 4
# If all of a call's logits fit in this, the second pass reuses them and saves a matmul.
_CACHED_TILES_BYTES = 32 * 2**20
# Below this many entries, a shortcut's check costs more than the shortcut saves.
_SMALLEST_SHORTCUT = 2**17
# Above this, softplus(x) equals x in float64.
_SOFTPLUS_THRESHOLD = 40.0


class TorchKernel:
    """Implements `interface.Kernel`."""

    def __init__(self, features: Tensor, revisited_logits: int = 0) -> None:
        dtype = compute_dtype(features.dtype)
        self._route = choose_route(features.device, features.dtype)
        side = _CPU_TILE_SIDE if features.is_cpu else _ACCELERATOR_TILE_SIDE
        self._side = min(side, self._route.largest_side or side)
        self._floor = shortcuts.LOWEST_EXPONENT[dtype]
        empty = features.new_empty(0, dtype=dtype)
        self._logits, self._scratch = _Buffer(empty), _Buffer(empty)
        self._caches_tiles = 0 < revisited_logits * dtype.itemsize <= _CACHED_TILES_BYTES
        self._cached: dict[tuple[Hashable, int], Tile] = {}

    def logsumexp(self, block: Block, rows: Lse, columns: Lse | None, sums: LogitSums) -> None:
        for index, spans in enumerate(block.tiles(self._side, _LONGEST_TILE)):
            tile, scratch = self._tile(block, *spans), self._scratch.view(*spans)
            tile.labels.read(tile.logits, block.labels.logits)
            tile.add_to(sums, scratch)
            logits = tile.fill_all_but_kept(tile.logits, -math.inf)
            if self._caches_tiles:
                self._cached[block.key, index] = tile
                self._logits.release()
            if columns is None:
                self._add_to_lse(logits, 1, rows.part(tile.rows), scratch)
            elif _tries_shortcut(logits) and (both := shortcuts.shared_lse(logits, scratch)):
                rows.part(tile.rows).add_(both[0])
                columns.part(tile.columns).add_(both[1])
            else:
                self._add_to_lse(logits, 1, rows.part(tile.rows), scratch)
                self._add_to_lse(logits, 0, columns.part(tile.columns), scratch)
            del tile, logits  # before a route allocates the next tile

    def cross_entropy(self, label_logits: Tensor, kept: Lse, runs: Runs) -> CrossEntropy:
        positive, others = runs.first(label_logits), kept
        if runs.length != 1:
            negatives = label_logits.masked_fill(runs.is_first, -math.inf)
            top = torch.maximum(kept.max, runs.max(negatives))
            terms = (negatives - runs.spread(top)).exp_()
            others = Lse(top, kept.sum * (kept.max - top).exp_() + runs.sum(terms))
        # The positive's term stays apart from the rest, so that log1p keeps a tiny loss's digits.
        top = torch.maximum(positive, others.max)
        others_sum = others.sum * (others.max - top).exp_()
        log_sum = torch.log1p(others_sum + (positive - top).expm1_())
        softmax = Softmax(others.max, (others.max - top) - log_sum)
        label_grad = -others_sum * (-log_sum).exp_()  # p(positive) - 1
        if runs.length != 1:
            probabilities = terms * runs.spread(softmax.log_weight.exp())
            label_grad = torch.where(runs.is_first, runs.spread(label_grad), probabilities)
        loss = (top - positive) + log_sum + runs.sum(0 * label_logits)
        return CrossEntropy(loss, label_grad, softmax)

    def softmax_backward(
        self,
        block: Block,
        rows: Softmax,
        columns: Softmax | None,
        label_grad: Tensor | None,
        match_grad: float,
        grads: Grads,
    ) -> None:
        for index, spans in enumerate(block.tiles(self._side, _LONGEST_TILE)):
            tile = self._cached.pop((block.key, index), None) or self._tile(block, *spans)
            scratch = self._scratch.view(*spans)
            grad_logits = self._both_softmaxes(
                tile.logits, rows.part(tile.rows), columns and columns.part(tile.columns), scratch
            )
            if rows.offset is not None:
                grad_logits -= rows.offset[tile.rows, None]
            if columns is not None and columns.offset is not None:
                grad_logits -= columns.offset[tile.columns]
            if tile.matches is not None and match_grad and not block.drop_matches:
                grad_logits.add_(scratch.copy_(tile.matches), alpha=match_grad)
            if tile.dropped is not None:
                grad_logits.masked_fill_(tile.dropped, 0.0)
            tile.labels.write(grad_logits, 0.0 if label_grad is None else label_grad)
            self._route.backpropagate(grad_logits, block.a, block.b, *spans, grads)
            del tile, grad_logits

    def sigmoid_loss(
        self, block: Block, bias: Tensor, sums: LogitSums, grads: Grads | None
    ) -> Tensor:
        tiles = list(block.tiles(self._side, _LONGEST_TILE))
        totals = bias.new_zeros(len(tiles), 2)
        for index, spans in enumerate(tiles):
            tile, scratch = self._tile(block, *spans, bias), self._scratch.view(*spans)
            tile.labels.read(tile.logits, block.labels.logits)
            tile.add_to(sums, scratch)
            # With x = -y * logit, the loss is softplus(x) and G is -y * sigmoid(x).
            x = _negate_positives(tile, tile.logits, scratch).clamp_(min=self._floor)
            if tile.dropped is not None:
                x.masked_fill_(tile.dropped, self._floor)
            totals[index, 0] = _softplus_and_sigmoid(x, scratch)
            if grads is not None:
                totals[index, 1] = _negate_positives(tile, x, scratch).sum()
                self._route.backpropagate(x, block.a, block.b, *spans, grads)
            del tile, x
        return totals.sum(0)

    def inner_product(self, features: Tensor, grad: Tensor) -> Tensor:
        return row_dots(features, grad, grad.dtype).sum()

    def _tile(
        self, block: Block, rows: slice, columns: slice, bias: Tensor | None = None
    ) -> "Tile":
        a, b = block.a.features[rows], block.b.features[columns]
        dots = self._route.dots(a, b, self._logits.view(rows, columns))
        return Tile.compute(block, rows, columns, dots, bias)

    def _add_to_lse(self, logits: Tensor, dim: int, lse: Lse, scratch: Tensor) -> None:
        top = torch.maximum(lse.max, logits.amax(dim))
        terms = torch.sub(logits, top.unsqueeze(dim), out=scratch).clamp_(min=self._floor).exp_()
        lse.sum.mul_((lse.max - top).exp_()).add_(terms.sum(dim))
        lse.max.copy_(top)

    def _both_softmaxes(
        self, logits: Tensor, rows: Softmax, columns: Softmax | None, scratch: Tensor
    ) -> Tensor:
        """Overwrite `logits` with the rows' terms plus the columns', before their offsets."""
        if columns is None:
            return self._softmax(logits, 1, rows, logits)
        if _tries_shortcut(logits):
            shared = shortcuts.shared_softmax(logits, rows, columns, scratch)
            if shared is not None:
                return shared
        of_columns = self._softmax(logits, 0, columns, scratch)
        return self._softmax(logits, 1, rows, logits).add_(of_columns)

    def _softmax(self, logits: Tensor, dim: int, softmax: Softmax, out: Tensor) -> Tensor:
        exponent = torch.sub(logits, softmax.max.unsqueeze(dim), out=out)
        exponent += softmax.log_weight.unsqueeze(dim)
        # Only labels and dropped entries can reach the upper bound, and they are overwritten.
        return _flush(exponent.clamp_(self._floor, -self._floor).exp_())


class _Buffer:
    """Memory that the tiles use in turn."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory

    def view(self, rows: slice, columns: slice) -> Tensor:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if len(self._memory) < height * width:
            self._memory = self._memory.new_empty(height * width)
        return self._memory[: height * width].view(height, width)

    def release(self) -> None:
        """Leave the memory to the last view. The next one gets its own."""
        self._memory = self._memory.new_empty(0)


def _tries_shortcut(tile: Tensor) -> bool:
    return tile.is_cpu and tile.numel() >= _SMALLEST_SHORTCUT


def _softplus_and_sigmoid(x: Tensor, scratch: Tensor) -> Tensor:
    """Return Σ softplus(x) and overwrite `x` with sigmoid(x)."""
    loss = shortcuts.shared_softplus(x, scratch) if _tries_shortcut(x) else None
    if loss is None:
        loss = torch.ops.aten.softplus.out(x, 1.0, _SOFTPLUS_THRESHOLD, out=scratch).sum()
        _flush(x.sigmoid_())
    return loss


def _negate_positives(tile: "Tile", values: Tensor, scratch: Tensor) -> Tensor:
    tile.labels.negate(values)
    if tile.matches is not None:
        values.mul_(scratch.copy_(tile.matches).mul_(-2).add_(1))
    return values


def _flush(values: Tensor) -> Tensor:
    """Make exact zeros of the exponentials that were clamped."""
    return torch.threshold_(values, 2 * math.exp(shortcuts.LOWEST_EXPONENT[values.dtype]), 0.0)


class LabelEntries:
    """A tile's labels, read and written by column, without a mask of its size or a host sync."""

    def __init__(self, labels: Labels, rows: slice, columns: slice) -> None:
        first = max(columns.start, labels.first_block_column)
        last = min(columns.stop, labels.first_block_column + len(labels.run_columns))
        self._exist = first < last
        if self._exist:
            self._in_tile = slice(first - columns.start, last - columns.start)
            offset = labels.run_columns.start - labels.first_block_column
            self._in_runs = slice(first + offset, last + offset)
            row = labels.runs.row_of[self._in_runs] - rows.start
            self._row = row.clamp(0, rows.stop - rows.start - 1).unsqueeze(0)
            # A column's label may lie above or below the tile.
            self._is_inside = self._row == row

    def read(self, tile: Tensor, into: Tensor | None) -> None:
        if self._exist and into is not None:
            old = into[self._in_runs]
            old.copy_(torch.where(self._is_inside, self._gather(tile), old)[0])

    def write(self, tile: Tensor, values: Tensor | float) -> None:
        if self._exist:
            new = values[self._in_runs] if isinstance(values, Tensor) else values
            self._scatter(tile, torch.where(self._is_inside, new, self._gather(tile)))

    def negate(self, tile: Tensor) -> None:
        """Flip the labels' signs. An infinite one becomes NaN, so that the loss shows it."""
        if self._exist:
            old = self._gather(tile)
            self._scatter(tile, torch.where(self._is_inside, 0 * old - old, old))

    def _gather(self, tile: Tensor) -> Tensor:
        return tile[:, self._in_tile].gather(0, self._row)

    def _scatter(self, tile: Tensor, values: Tensor) -> None:
        tile[:, self._in_tile].scatter_(0, self._row, values)


@dataclass
class Tile:
    """One tile of a block's logits, with the masks that say which entries count."""

    rows: slice
    columns: slice
    logits: Tensor
    labels: LabelEntries
    matches: Tensor | None
    dropped: Tensor | None

    @classmethod
    def compute(
        cls, block: Block, rows: slice, columns: slice, dots: Tensor, bias: Tensor | None
    ) -> "Tile":
        """`dots` is overwritten with the logits."""
        labels = LabelEntries(block.labels, rows, columns)
        matches = dropped = None
        for row_ids, column_ids in block.ids:
            equal = row_ids[rows, None] == column_ids[columns]
            matches = equal if matches is None else matches.logical_or_(equal)
        if matches is not None:
            labels.write(matches, False)
            matches = _unless_empty(matches)
            dropped = matches if block.drop_matches else None
        if block.threshold is not None:
            above = dots > block.threshold[rows, None]
            labels.write(above, False)
            dropped = _unless_empty(above if dropped is None else above.logical_or_(dropped))
        if bias is None:
            logits = dots.mul_(block.scale)
        elif dots.is_cpu:  # where addcmul does not vectorise over a scalar
            logits = torch.add(bias, dots, alpha=float(block.scale), out=dots)
        else:
            logits = torch.addcmul(bias, dots, block.scale, out=dots)
        return cls(rows, columns, logits, labels, matches, dropped)

    def fill_all_but_kept(self, values: Tensor, filler: float) -> Tensor:
        self.labels.write(values, filler)
        return values if self.dropped is None else values.masked_fill_(self.dropped, filler)

    def add_to(self, sums: LogitSums, scratch: Tensor) -> None:
        rows = self.rows
        shift = 0.0 if sums.shift is None else sums.shift[rows, None]
        if self.matches is not None and sums.num_matches is not None:
            sums.num_matches[rows] += scratch.copy_(self.matches).sum(1)
        if self.matches is not None and sums.match_sum is not None:
            shifted = torch.sub(self.logits, shift, out=scratch)
            sums.match_sum[rows] += shifted.mul_(self.matches).sum(1)
        if self.dropped is not None and sums.num_dropped is not None:
            sums.num_dropped[rows] += scratch.copy_(self.dropped).sum(1)
        if sums.kept_sum is not None:
            kept = self.fill_all_but_kept(torch.sub(self.logits, shift, out=scratch), 0.0)
            sums.kept_sum[rows] += kept.sum(1)
            if sums.column_kept_sum is not None:
                sums.column_kept_sum[self.columns] += kept.sum(0)


def _unless_empty(mask: Tensor) -> Tensor | None:
    """On a CPU, testing a mask costs a fortieth of applying it. Elsewhere it syncs the host."""
    return None if mask.is_cpu and not mask.view(torch.uint8).amax() else mask
