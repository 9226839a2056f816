"""One tile of a block's logits, with the masks that say which entries count."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpcl.kernels.interface import Block, Labels, LogitSums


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
