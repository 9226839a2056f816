"""The torch back end: any device, dtype and shape, in a workspace of two tiles."""

import math
from collections import deque

import torch
from torch import Tensor

from mpcl.kernels import shortcuts
from mpcl.kernels.interface import Block, ExpSums, Sinks, Slopes, Tally, compute_dtype
from mpcl.kernels.matmul import choose_route
from mpcl.kernels.tile import Tile

# A CPU's tile gives matmuls near their peak in 9 MiB. A GPU's must outlast each launch on it.
_CPU_TILE_SIDE, _ACCELERATOR_TILE_SIDE = 1536, 4096
# If all of a call's logits fit in this, the second pass reuses them and saves a matmul.
_KEPT_TILES_BYTES = 32 * 2**20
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
        self._workspace = [features.new_empty(0, dtype=dtype)] * 2
        self._keeps_tiles = 0 < revisited_logits * dtype.itemsize <= _KEPT_TILES_BYTES
        self._kept: deque[Tile] = deque()

    def softmax_sums(
        self, block: Block, rows: ExpSums, columns: ExpSums | None, tally: Tally
    ) -> None:
        for spans in block.tiles(self._side):
            tile, scratch = self._tile(block, *spans), self._buffer(1, *spans)
            tile.owned.read(tile.logits, block.owners.logits)
            tile.add_to(tally, scratch)
            logits = tile.fill_all_but_kept(tile.logits, -math.inf)
            if self._keeps_tiles:
                self._kept.append(tile)
            if columns is None:
                self._absorb(logits, 1, rows.part(tile.rows), scratch)
            elif _tries_shortcut(logits) and (both := shortcuts.shared_sums(logits, scratch)):
                rows.part(tile.rows).add_(both[0])
                columns.part(tile.columns).add_(both[1])
            else:
                self._absorb(logits, 1, rows.part(tile.rows), scratch)
                self._absorb(logits, 0, columns.part(tile.columns), scratch)
            del tile, logits  # a route may allocate the next

    def softmax_gradients(
        self,
        block: Block,
        rows: Slopes,
        columns: Slopes | None,
        owned: Tensor | None,
        match_gradient: float,
        sinks: Sinks,
    ) -> None:
        for spans in block.tiles(self._side):
            tile = self._kept.popleft() if self._keeps_tiles else self._tile(block, *spans)
            scratch = self._buffer(1, *spans)
            gradient = self._probabilities(
                tile.logits, rows.part(tile.rows), columns and columns.part(tile.columns), scratch
            )
            if rows.offset is not None:
                gradient -= rows.offset[tile.rows, None]
            if columns is not None and columns.offset is not None:
                gradient -= columns.offset[tile.columns]
            if tile.matches is not None and match_gradient and not block.drop_matches:
                gradient.add_(scratch.copy_(tile.matches), alpha=match_gradient)
            if tile.dropped is not None:
                gradient.masked_fill_(tile.dropped, 0.0)
            tile.owned.write(gradient, 0.0 if owned is None else owned)
            self._backpropagate(block, tile, gradient, sinks)
            del tile, gradient

    def sigmoid(self, block: Block, bias: Tensor, tally: Tally, sinks: Sinks | None) -> Tensor:
        tiles = list(block.tiles(self._side))
        sums = bias.new_zeros(len(tiles), 2)
        for index, spans in enumerate(tiles):
            tile, scratch = self._tile(block, *spans, bias), self._buffer(1, *spans)
            tile.owned.read(tile.logits, block.owners.logits)
            tile.add_to(tally, scratch)
            # With x = -y * logit, the loss is softplus(x) and G is -y * sigmoid(x).
            x = _negate_positives(tile, tile.logits, scratch).clamp_(min=self._floor)
            if tile.dropped is not None:
                x.masked_fill_(tile.dropped, self._floor)
            sums[index, 0] = _softplus_and_sigmoid(x, scratch)
            if sinks is not None:
                sums[index, 1] = _negate_positives(tile, x, scratch).sum()
                self._backpropagate(block, tile, x, sinks)
            del tile, x
        return sums.sum(0)

    def _tile(self, block: Block, rows: slice, columns: slice, bias: Tensor | None = None) -> Tile:
        out = self._buffer(0, rows, columns)
        if self._keeps_tiles:
            self._workspace[0] = out.new_empty(0)
        dots = self._route.dots(block.a[rows], block.b[columns], out)
        return Tile.compute(block, rows, columns, dots, bias)

    def _backpropagate(self, block: Block, tile: Tile, gradient: Tensor, sinks: Sinks) -> None:
        a, b = block.a[tile.rows], block.b[tile.columns]
        self._route.backpropagate(gradient, a, b, sinks.part(tile.rows, tile.columns))

    def _absorb(self, logits: Tensor, dim: int, sums: ExpSums, scratch: Tensor) -> None:
        peak = torch.maximum(sums.peak, logits.amax(dim))
        terms = torch.sub(logits, peak.unsqueeze(dim), out=scratch).clamp_(min=self._floor).exp_()
        sums.total.mul_((sums.peak - peak).exp_()).add_(terms.sum(dim))
        sums.peak.copy_(peak)

    def _probabilities(
        self, logits: Tensor, rows: Slopes, columns: Slopes | None, scratch: Tensor
    ) -> Tensor:
        """Overwrite `logits` with the rows' and the columns' slopes, before their offsets."""
        if columns is None:
            return self._slope(logits, 1, rows, logits)
        if _tries_shortcut(logits):
            shared = shortcuts.shared_slopes(logits, rows, columns, scratch)
            if shared is not None:
                return shared
        of_columns = self._slope(logits, 0, columns, scratch)
        return self._slope(logits, 1, rows, logits).add_(of_columns)

    def _slope(self, logits: Tensor, dim: int, slopes: Slopes, out: Tensor) -> Tensor:
        exponent = torch.sub(logits, slopes.peak.unsqueeze(dim), out=out)
        exponent += slopes.log_weight.unsqueeze(dim)
        # Only entries that are overwritten later can reach the upper bound.
        return _flush(exponent.clamp_(self._floor, -self._floor).exp_())

    def _buffer(self, index: int, rows: slice, columns: slice) -> Tensor:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if len(self._workspace[index]) < height * width:
            self._workspace[index] = self._workspace[index].new_empty(height * width)
        return self._workspace[index][: height * width].view(height, width)


def _tries_shortcut(tile: Tensor) -> bool:
    return tile.is_cpu and tile.numel() >= _SMALLEST_SHORTCUT


def _softplus_and_sigmoid(x: Tensor, scratch: Tensor) -> Tensor:
    """Return Σ softplus(x) and overwrite `x` with sigmoid(x)."""
    loss = shortcuts.shared_softplus(x, scratch) if _tries_shortcut(x) else None
    if loss is None:
        loss = torch.ops.aten.softplus.out(x, 1.0, _SOFTPLUS_THRESHOLD, out=scratch).sum()
        _flush(x.sigmoid_())
    return loss


def _negate_positives(tile: Tile, values: Tensor, scratch: Tensor) -> Tensor:
    tile.owned.negate(values)
    if tile.matches is not None:
        values.mul_(scratch.copy_(tile.matches).mul_(-2).add_(1))
    return values


def _flush(values: Tensor) -> Tensor:
    """Make exact zeros of the exponentials that were clamped."""
    return torch.threshold_(values, 2 * math.exp(shortcuts.LOWEST_EXPONENT[values.dtype]), 0.0)
