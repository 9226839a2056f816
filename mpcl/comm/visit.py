"""What an exchange takes from a rank, and what it shows that rank at each visit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mpcl.comm.rows import RowCounts


@dataclass(eq=False)
class Shard:
    """This rank's rows of a tensor that is split over the ranks."""

    rows: Tensor
    counts: RowCounts


class Piece(NamedTuple):
    """The rows of one sharded tensor that a visit shows. They may come from several ranks."""

    rows: Tensor
    # Where to add their gradient, if it was asked for.
    grad: Tensor | None
    # How many rows the earlier visits showed.
    start: int
    # These rows of this rank's own shard are among them, from `rows[own_start]` on.
    own: range = range(0)
    own_start: int = 0


Visit = Mapping[Shard, Piece]


class Exchange(Protocol):
    """Shows each rank every rank's rows, and sums their gradients on the rank that holds them."""

    def visits(self, grads: Mapping[Shard, Tensor | None]) -> Iterator[Visit]:
        """Show each row once, in the same order at every call. All ranks must run it to the end.

        Args:
            grads: the shards that get a gradient, each with a tensor to add it to, or None.
        """

    def take_grad(self, shard: Shard) -> Tensor:
        """What all ranks' visits added to the gradient of this rank's rows. All ranks call it."""

    def order(self, shard: Shard) -> Tensor | None:
        """Each row's index in the batch, in the order of the visits. None is the batch's order."""


def grad_dtype(rows: Tensor) -> torch.dtype:
    """Gradients are summed over the ranks in float32 or better."""
    return torch.float64 if rows.dtype == torch.float64 else torch.float32


def zero_grad(rows: Tensor) -> Tensor:
    return rows.new_zeros(rows.shape, dtype=grad_dtype(rows))
