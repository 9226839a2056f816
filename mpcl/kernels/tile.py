"""One tile of a block's logits, with the masks that say which entries count."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpcl.kernels.interface import Block, Tally


class OwnedEntries:
    """The owned entries of a tile, read and written by column without a mask or a host sync."""

    def __init__(self, block: Block, rows: slice, columns: slice) -> None:
        start, owners = block.owners.start, block.owners.rows
        first, last = max(columns.start, start), min(columns.stop, start + len(owners))
        self.exist = first < last
        if self.exist:
            self._columns = slice(first - columns.start, last - columns.start)
            self._places = slice(first - start, last - start)
            index = owners[self._places] - rows.start
            self._index = index.clamp(0, rows.stop - rows.start - 1).unsqueeze(0)
            self._inside = self._index == index

    def read(self, tile: Tensor, into: Tensor | None) -> None:
        if self.exist and into is not None:
            places = into[self._places]
            places.copy_(torch.where(self._inside, self._gather(tile), places)[0])

    def write(self, tile: Tensor, values: Tensor | float) -> None:
        if self.exist:
            new = values[self._places] if isinstance(values, Tensor) else values
            self._scatter(tile, torch.where(self._inside, new, self._gather(tile)))

    def negate(self, tile: Tensor) -> None:
        if self.exist:
            old = self._gather(tile)
            self._scatter(tile, torch.where(self._inside, -old, old))

    def _gather(self, tile: Tensor) -> Tensor:
        return tile[:, self._columns].gather(0, self._index)

    def _scatter(self, tile: Tensor, values: Tensor) -> None:
        tile[:, self._columns].scatter_(0, self._index, values)


@dataclass
class Tile:
    rows: slice
    columns: slice
    logits: Tensor
    owned: OwnedEntries
    matches: Tensor | None
    dropped: Tensor | None

    @classmethod
    def compute(
        cls, block: Block, rows: slice, columns: slice, dots: Tensor, bias: Tensor | None
    ) -> "Tile":
        """`dots` is overwritten with the logits."""
        owned = OwnedEntries(block, rows, columns)
        matches = dropped = None
        for row_ids, column_ids in block.ids:
            equal = row_ids[rows, None] == column_ids[columns]
            matches = equal if matches is None else matches.logical_or_(equal)
        if matches is not None:
            owned.write(matches, False)
            matches = _unless_empty(matches)
            dropped = matches if block.drop_matches else None
        if block.ceiling is not None:
            above = dots > block.ceiling[rows, None]
            owned.write(above, False)
            dropped = _unless_empty(above if dropped is None else above.logical_or_(dropped))
        if bias is None:
            logits = dots.mul_(block.scale)
        elif dots.is_cpu:  # where addcmul does not vectorise over a scalar
            logits = torch.add(bias, dots, alpha=float(block.scale), out=dots)
        else:
            logits = torch.addcmul(bias, dots, block.scale, out=dots)
        return cls(rows, columns, logits, owned, matches, dropped)

    def fill_all_but_kept(self, values: Tensor, filler: float) -> Tensor:
        self.owned.write(values, filler)
        return values if self.dropped is None else values.masked_fill_(self.dropped, filler)

    def add_to(self, tally: Tally, scratch: Tensor) -> None:
        rows = self.rows
        origin = 0.0 if tally.origin is None else tally.origin[rows, None]
        if self.matches is not None and tally.matches is not None:
            tally.matches[rows] += scratch.copy_(self.matches).sum(1)
        if self.matches is not None and tally.match_logits is not None:
            distances = torch.sub(self.logits, origin, out=scratch)
            tally.match_logits[rows] += distances.mul_(self.matches).sum(1)
        if tally.kept is not None:
            tally.kept[rows] += self.fill_all_but_kept(scratch.fill_(1), 0.0).sum(1)
        if tally.kept_logits is not None:
            kept = self.fill_all_but_kept(torch.sub(self.logits, origin, out=scratch), 0.0)
            tally.kept_logits[rows] += kept.sum(1)
            if tally.column_kept_logits is not None:
                tally.column_kept_logits[self.columns] += kept.sum(0)


def _unless_empty(mask: Tensor) -> Tensor | None:
    """On the CPU a look at a mask costs a fortieth of applying it. Elsewhere it is a host sync."""
    return None if mask.is_cpu and not mask.view(torch.uint8).amax() else mask
