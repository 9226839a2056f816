"""Rows that the ranks hold in different numbers: how they travel, and how an exchange shows them.

A collective needs one shape on all ranks, so uneven rows travel padded to the largest count.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mpcl.comm import wire
from mpcl.comm.groups import Peers

# Padding copies the gradient, so an uneven one is reduced in pieces of this size.
PADDED_BYTES = 64 * 2**20


class RowCounts:
    """How many rows of one kind each rank holds. The batch is all of them, in rank order."""

    def __init__(self, per_rank: Sequence[int]) -> None:
        self.per_rank = list(per_rank)
        self.starts = [0, *accumulate(per_rank)]
        self.total, self.most = self.starts[-1], max(per_rank)
        self.is_even = self.total == self.most * len(per_rank)

    def span(self, rank: int) -> slice:
        """That rank's rows in the batch."""
        return slice(self.starts[rank], self.starts[rank + 1])

    def as_tensor(self) -> Tensor:
        return torch.tensor(self.per_rank, device="cpu")


def gather_rows(peers: Peers, rows: Tensor, counts: RowCounts) -> Tensor:
    """Every rank's `rows`, concatenated in rank order."""
    return start_gather_rows(peers, rows, counts)()


def start_gather_rows(peers: Peers, rows: Tensor, counts: RowCounts) -> Callable[[], Tensor]:
    """Start `gather_rows`. The result is a function that waits for it."""
    if len(rows) < counts.most:
        rows = torch.cat([rows, rows.new_zeros(counts.most - len(rows), *rows.shape[1:])])
    stacked, pending = wire.start_gather(peers, rows)

    def wait() -> Tensor:
        pending.wait()
        if counts.is_even:
            return stacked.flatten(0, 1)
        is_real = torch.arange(counts.most, device="cpu") < counts.as_tensor()[:, None]
        return _select(stacked.flatten(0, 1), is_real.flatten().nonzero()[:, 0])

    return wait


def reduce_scatter_rows(peers: Peers, batch: Tensor, counts: RowCounts) -> Tensor:
    """This rank's rows of `batch`, summed over the ranks: the adjoint of `gather_rows`."""
    step = max(PADDED_BYTES // max(peers.size * batch[:1].nbytes, 1), 1)
    if counts.is_even or counts.most <= step:
        return start_reduce_scatter_rows(peers, batch, counts)()
    sums = batch.new_empty(counts.per_rank[peers.rank], *batch.shape[1:])
    for start in range(0, counts.most, step):
        rows = range(start, min(start + step, counts.most))
        sums[start : rows.stop] = start_reduce_scatter_rows(peers, batch, counts, rows)()
    return sums


def start_reduce_scatter_rows(
    peers: Peers, batch: Tensor, counts: RowCounts, rows: range | None = None
) -> Callable[[], Tensor]:
    """Start `reduce_scatter_rows`, or its work on only these `rows` of each rank."""
    if counts.is_even and rows is None:
        padded, rows = batch, range(counts.most)
    else:
        # The padding repeats other rows. Its sums are thrown away.
        rows = rows or range(counts.most)
        starts = torch.tensor(counts.starts[:-1], device="cpu")
        index = starts[:, None] + torch.arange(rows.start, rows.stop, device="cpu")
        padded = _select(batch, index.flatten().clamp_(max=counts.total - 1))
    sums, pending = wire.start_reduce_scatter(peers, padded.unflatten(0, (peers.size, len(rows))))
    own = max(counts.per_rank[peers.rank] - rows.start, 0)

    def wait() -> Tensor:
        pending.wait()
        return sums[:own]

    return wait


def _select(rows: Tensor, host_index: Tensor) -> Tensor:
    return rows.index_select(0, host_index.to(rows.device, non_blocking=True))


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
