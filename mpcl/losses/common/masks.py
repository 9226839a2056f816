"""What marks an entry of the logits as a match or drops it: equal ids, and a margin."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mpcl.comm import Shard, Visit
from mpcl.kernels import compute_dtype, row_dots


@dataclass
class Ids:
    """An entry matches if its row's id equals its column's."""

    rows: Tensor
    columns: Shard
    # Of bools, if only some columns have an id.
    has_id: Shard | None = None
    _absent: Tensor | None = field(default=None, init=False)

    def shards(self) -> list[Shard]:
        return [self.columns] if self.has_id is None else [self.columns, self.has_id]

    def in_visit(self, visit: Visit) -> tuple[Tensor, Tensor]:
        """The rows' ids and the visited columns'."""
        columns = visit[self.columns].rows
        if self.has_id is None:
            return self.rows, columns
        if self._absent is None:
            self._absent = _an_id_not_among(self.rows)
        return self.rows, torch.where(visit[self.has_id].rows, columns, self._absent)


def margin_threshold(rows: Tensor, positives: Tensor, margin: float) -> Tensor:
    """Each row's dot product with its positive, plus the margin."""
    dtype = compute_dtype(rows.dtype)
    # A copy of the positive must not exceed it just because a matmul rounds differently.
    norms = (row_dots(rows, rows, dtype) * row_dots(positives, positives, dtype)).sqrt()
    rounding = (4 + rows.shape[1] ** 0.5) * torch.finfo(dtype).eps * norms
    return row_dots(rows, positives, dtype) + margin + rounding


def _an_id_not_among(ids: Tensor) -> Tensor:
    """The least of 0 to n that the n ids lack. Ids outside that range mark a spare last slot."""
    taken = ids.new_zeros(len(ids) + 2)
    return taken.index_fill_(0, ids.clamp(-1, len(ids) + 1) % len(taken), 1)[:-1].argmin()
