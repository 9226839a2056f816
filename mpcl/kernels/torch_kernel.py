"""The torch back end: any device, dtype and shape, in a workspace of two tiles."""

import math
from collections import deque
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcl.kernels.interface import Block, ExpSums, Sinks, Slopes, Tally, compute_dtype
from mpcl.kernels.matmul import add_product
from mpcl.kernels.tile import Tile

_CPU_TILE = (1024, 1024)
_ACCELERATOR_TILE = (4096, 8192)
# If all of a call's logits fit in this, the second pass reuses them and saves a matmul.
_KEPT_TILES_BYTES = 32 * 2**20
# Exponents are clamped here: results that underflow, and denormal operands, are far slower.
_LOWEST_EXPONENT = {torch.float32: -75.0, torch.float64: -650.0}
# Above this, softplus(x) equals x in float64.
_SOFTPLUS_THRESHOLD = 40.0


class TorchKernel:
    """Implements `interface.Kernel`."""

    def __init__(self, features: Tensor, revisited_logits: int = 0) -> None:
        dtype = compute_dtype(features.dtype)
        self._tile_shape = _CPU_TILE if features.device.type == "cpu" else _ACCELERATOR_TILE
        self._floor = _LOWEST_EXPONENT[dtype]
        self._workspace = [features.new_empty(0, dtype=dtype)] * 2
        self._keeps_tiles = 0 < revisited_logits * dtype.itemsize <= _KEPT_TILES_BYTES
        self._kept: deque[Tile] = deque()

    def softmax_sums(
        self, block: Block, rows: ExpSums, columns: ExpSums | None, tally: Tally
    ) -> None:
        for spans in self._spans(block):
            scratch = self._buffer(1, *spans)
            out = torch.empty_like(scratch) if self._keeps_tiles else self._buffer(0, *spans)
            tile = Tile.compute(block, *spans, out)
            tile.owned.read(tile.logits, block.owners.logits)
            tile.add_to(tally, scratch)
            tile.fill_all_but_kept(tile.logits, -math.inf)
            self._absorb(tile.logits, 1, rows.part(tile.rows), scratch)
            if columns is not None:
                self._absorb(tile.logits, 0, columns.part(tile.columns), scratch)
            if self._keeps_tiles:
                self._kept.append(tile)

    def softmax_gradients(
        self,
        block: Block,
        rows: Slopes,
        columns: Slopes | None,
        owned: Tensor | None,
        match_gradient: float,
        sinks: Sinks,
    ) -> None:
        for spans in self._spans(block):
            if self._keeps_tiles:
                tile = self._kept.popleft()
            else:
                tile = Tile.compute(block, *spans, self._buffer(0, *spans))
            scratch = self._buffer(1, *spans)
            if columns is not None:
                self._slope(tile.logits, 0, columns.part(tile.columns), scratch)
            gradient = self._slope(tile.logits, 1, rows.part(tile.rows), tile.logits)
            if columns is not None:
                gradient += scratch
            if tile.matches is not None and match_gradient:
                gradient.add_(scratch.copy_(tile.matches), alpha=match_gradient)
            if tile.dropped is not None:
                gradient.masked_fill_(tile.dropped, 0.0)
            tile.owned.write(gradient, 0.0 if owned is None else owned)
            _backpropagate(block, tile, gradient, sinks)

    def sigmoid(self, block: Block, bias: Tensor, tally: Tally, sinks: Sinks | None) -> Tensor:
        sums = [bias.new_zeros(2)]
        for spans in self._spans(block):
            scratch = self._buffer(1, *spans)
            tile = Tile.compute(block, *spans, self._buffer(0, *spans), bias)
            tile.owned.read(tile.logits, block.owners.logits)
            tile.add_to(tally, scratch)
            # With x = -y * logit, the loss is softplus(x) and G is -y * sigmoid(x).
            x = _negate_positives(tile, tile.logits, scratch).clamp_(min=self._floor)
            if tile.dropped is not None:
                x.masked_fill_(tile.dropped, self._floor)
            loss = F.softplus(x, 1.0, _SOFTPLUS_THRESHOLD, out=scratch).sum()
            if sinks is None:
                sums.append(F.pad(loss[None], (0, 1)))
            else:
                gradient = _negate_positives(tile, self._flush(x.sigmoid_()), scratch)
                sums.append(torch.stack([loss, gradient.sum()]))
                _backpropagate(block, tile, gradient, sinks)
            if len(sums) == 256:
                sums = [torch.stack(sums).sum(0)]
        return torch.stack(sums).sum(0)

    def _absorb(self, logits: Tensor, dim: int, sums: ExpSums, scratch: Tensor) -> None:
        peak = torch.maximum(sums.peak, logits.amax(dim))
        terms = torch.sub(logits, peak.unsqueeze(dim), out=scratch).clamp_(min=self._floor).exp_()
        sums.total.mul_((sums.peak - peak).exp_()).add_(terms.sum(dim))
        sums.peak.copy_(peak)

    def _slope(self, logits: Tensor, dim: int, slopes: Slopes, out: Tensor) -> Tensor:
        exponent = torch.sub(logits, slopes.peak.unsqueeze(dim), out=out)
        exponent += slopes.log_weight.unsqueeze(dim)
        # Only entries that are overwritten later can reach the upper bound.
        slope = self._flush(exponent.clamp_(self._floor, -self._floor).exp_())
        return slope if slopes.offset is None else slope.sub_(slopes.offset.unsqueeze(dim))

    def _flush(self, values: Tensor) -> Tensor:
        """Make exact zeros of what was clamped."""
        return F.threshold_(values, 2 * math.exp(self._floor), 0.0)

    def _spans(self, block: Block) -> Iterator[tuple[slice, slice]]:
        (m, n), (height, width) = (len(block.a), len(block.b)), self._tile_shape
        for top in range(0, m, height):
            for left in range(0, n, width):
                yield slice(top, min(top + height, m)), slice(left, min(left + width, n))

    def _buffer(self, index: int, rows: slice, columns: slice) -> Tensor:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if len(self._workspace[index]) < height * width:
            self._workspace[index] = self._workspace[index].new_empty(height * width)
        return self._workspace[index][: height * width].view(height, width)


def _negate_positives(tile: Tile, values: Tensor, scratch: Tensor) -> Tensor:
    tile.owned.negate(values)
    if tile.matches is not None:
        values.mul_(scratch.copy_(tile.matches).mul_(-2).add_(1))
    return values


def _backpropagate(block: Block, tile: Tile, gradient: Tensor, sinks: Sinks) -> None:
    if sinks.a is not None:
        add_product(sinks.a[tile.rows], gradient, block.b[tile.columns])
    if sinks.b is not None:
        add_product(sinks.b[tile.columns], gradient.T, block.a[tile.rows])
