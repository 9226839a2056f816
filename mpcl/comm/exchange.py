"""How the ranks see each other's rows: the choice, the two ways that gather, and the walk.

On a GPU every exchange adds a workspace: up to 128 MiB for the logits' gradient, a float16 copy of
the visit's bfloat16 features, and a float32 product for up to 65,536 of them.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpcl.comm.groups import Peers
from mpcl.comm.ring import Ring
from mpcl.comm.ring_plan import LANES
from mpcl.comm.rows import (
    Exchange,
    Piece,
    RowCounts,
    Shard,
    Visit,
    gather_rows,
    grad_dtype,
    reduce_scatter_rows,
    start_gather_rows,
    start_reduce_scatter_rows,
    zero_grad,
)
from mpcl.comm.wire import all_max, all_sum

EXCHANGES = ("auto", "gather", "sliced", *LANES)


class Budget(NamedTuple):
    """Bytes of other ranks' rows, with their float32 gradients."""

    # The most that "auto" and "sliced" hold.
    gather: int
    # A ring collects up to this much before it computes, to save launches.
    ring_visit: int


GPU_BUDGET = Budget(gather=2**30, ring_visit=48 * 2**20)
# A launch costs a CPU little, and small buffers stay in its cache.
CPU_BUDGET = Budget(gather=16 * 2**20, ring_visit=2**20)
# A sliced gather holds the last slice, the current one and the next, and a padded copy.
_SLICES_HELD = 4


def open_exchange(kind: str, peers: Peers, shards: Sequence[Shard]) -> Exchange:
    """All ranks make the same choice: it depends only on what their handshake compared."""
    if peers.size == 1 or kind == "gather":
        return Gather(peers, shards)
    budget = CPU_BUDGET if shards[0].rows.is_cpu else GPU_BUDGET
    rank_bytes = max(sum(shard.counts.most * _row_bytes(shard) for shard in shards), 1)
    if kind in LANES:
        hops_per_visit = min(max(budget.ring_visit // rank_bytes, 1), peers.size - 1)
        return Ring(peers, shards, LANES[kind], hops_per_visit)
    batch_bytes = peers.size * rank_bytes
    if kind == "auto" and batch_bytes <= budget.gather:
        return Gather(peers, shards)
    slices = max(-(-_SLICES_HELD * batch_bytes // budget.gather), _SLICES_HELD)
    return SlicedGather(peers, shards, slices)


def _row_bytes(shard: Shard) -> int:
    rows = shard.rows
    grad_bytes = grad_dtype(rows).itemsize if rows.is_floating_point() else 0
    return rows.shape[1:].numel() * (rows.element_size() + grad_bytes)


class Gather:
    """An `Exchange` with one visit, to the whole batch.

    Only its construction and `take_grad` communicate, so ranks may visit it unequally often.
    """

    def __init__(self, peers: Peers, shards: Sequence[Shard]) -> None:
        self._peers = peers
        self._batch = {
            shard: gather_rows(peers, shard.rows, shard.counts) if peers.size > 1 else shard.rows
            for shard in shards
        }
        self._batch_grads: dict[Shard, Tensor] = {}
        # The caller's buffers for this rank's rows, which `take_grad` adds to.
        self._own_grads: dict[Shard, Tensor] = {}

    def visits(self, grads: Mapping[Shard, Tensor | None]) -> Iterator[Visit]:
        for shard, given in grads.items():
            if given is not None:
                (self._own_grads if self._peers.size > 1 else self._batch_grads)[shard] = given
            if shard not in self._batch_grads:
                self._batch_grads[shard] = zero_grad(self._batch[shard])
        yield {
            shard: Piece(
                rows,
                self._batch_grads[shard] if shard in grads else None,
                start=0,
                own=range(len(shard.rows)),
                own_start=shard.counts.starts[self._peers.rank],
            )
            for shard, rows in self._batch.items()
        }

    def take_grad(self, shard: Shard) -> Tensor:
        if shard not in self._batch_grads:  # a second try, after a failure
            self._batch_grads[shard] = zero_grad(self._batch[shard])
        grad = reduce_scatter_rows(self._peers, self._batch_grads.pop(shard), shard.counts)
        return self._own_grads.pop(shard).add_(grad) if shard in self._own_grads else grad

    def order(self, shard: Shard) -> None:
        return None


class SlicedGather:
    """An `Exchange` that gathers a slice of every rank's rows for each visit.

    During a visit the next slice is being gathered, and the last one's gradient reduced.
    """

    def __init__(self, peers: Peers, shards: Sequence[Shard], slices: int) -> None:
        self._peers = peers
        self._heights = {shard: max(-(-shard.counts.most // slices), 1) for shard in shards}
        self._slices = max(1, *(-(-x.counts.most // rows) for x, rows in self._heights.items()))
        # For each shard and slice, how many rows each rank has in it.
        self._counts: dict[Shard, list[RowCounts]] = {}
        for shard, height in self._heights.items():
            tops = height * torch.arange(self._slices, device="cpu")
            table = (shard.counts.as_tensor() - tops[:, None]).clamp_(0, height)
            self._counts[shard] = [RowCounts(row) for row in table.tolist()]
        self._grads: dict[Shard, Tensor] = {}

    def visits(self, grads: Mapping[Shard, Tensor | None]) -> Iterator[Visit]:
        self._grads = {x: zero_grad(x.rows) if grad is None else grad for x, grad in grads.items()}
        starts = dict.fromkeys(self._counts, 0)
        gathering = self._start_gather(0)
        reducing: dict[Shard, Callable[[], Tensor]] = {}
        for index in range(self._slices):
            visit = {x: self._piece(x, index, wait(), starts[x]) for x, wait in gathering.items()}
            gathering = self._start_gather(index + 1) if index + 1 < self._slices else {}
            yield visit
            self._add_reduced(reducing, index - 1)
            reducing = {
                x: start_reduce_scatter_rows(self._peers, piece.grad, self._counts[x][index])
                for x, piece in visit.items()
                if piece.grad is not None
            }
            starts = {x: piece.start + len(piece.rows) for x, piece in visit.items()}
        self._add_reduced(reducing, self._slices - 1)

    def take_grad(self, shard: Shard) -> Tensor:
        return self._grads.pop(shard)

    def order(self, shard: Shard) -> Tensor:
        counts, device = shard.counts, shard.rows.device
        index_on_rank = torch.arange(counts.total, device=device)
        if counts.is_even:
            index_on_rank %= max(counts.most, 1)
        else:
            starts = torch.tensor(counts.starts[:-1], device="cpu")
            on_host = starts.repeat_interleave(counts.as_tensor())
            index_on_rank -= on_host.to(device, non_blocking=True)
        return (index_on_rank // self._heights[shard]).argsort(stable=True)

    def _own(self, shard: Shard, index: int) -> slice:
        return slice(index * self._heights[shard], (index + 1) * self._heights[shard])

    def _start_gather(self, index: int) -> dict[Shard, Callable[[], Tensor]]:
        return {
            shard: start_gather_rows(
                self._peers, shard.rows[self._own(shard, index)], counts[index]
            )
            for shard, counts in self._counts.items()
        }

    def _piece(self, shard: Shard, index: int, rows: Tensor, start: int) -> Piece:
        return Piece(
            rows,
            zero_grad(rows) if shard in self._grads else None,
            start,
            own=range(len(shard.rows))[self._own(shard, index)],
            own_start=self._counts[shard][index].starts[self._peers.rank],
        )

    def _add_reduced(self, reducing: dict[Shard, Callable[[], Tensor]], index: int) -> None:
        for shard in list(reducing):
            self._grads[shard][self._own(shard, index)].add_(reducing.pop(shard)())


class Walker:
    """Shows a rank every rank's columns, for any kind of term.

    `shards[0]` holds the features, and the others travel with it. A rank's vectors over all N
    columns are in the order of its visits, which differs between ranks in a ring.
    """

    def __init__(self, exchange: str, peers: Peers, shards: Sequence[Shard]) -> None:
        self.exchange = open_exchange(exchange, peers, shards)
        self.peers, self._shard = peers, shards[0]
        self.own = self._shard.counts.span(peers.rank)

    def walk(self, grads: Mapping[Shard, Tensor | None]) -> Iterator[Visit]:
        """One pass. A rank that has failed computes nothing, but still passes the blocks on."""
        for visit in self.exchange.visits(grads):
            if self.peers.ledger.error is None:
                yield visit

    def place_of(self, index: Tensor) -> Tensor:
        """Where the batch's columns of that index stand in the order of the visits."""
        return index if self._order is None else self._order.argsort()[index]

    def own_sum(self, sums: Tensor) -> Tensor:
        """This rank's columns' sums over all ranks' rows."""
        return all_sum(self.peers, self._in_batch_order(sums))[..., self.own]

    def own_lse(self, peaks: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        """The same for a logsumexp, given as maxima and the sums of exponentials below them."""
        if self.peers.size == 1:
            return peaks, sums
        top = all_max(self.peers, self._in_batch_order(peaks))
        rescaled = (peaks - self._in_visit_order(top)).exp_().mul_(sums)
        if self._order is not None:
            rescaled = self._in_batch_order(rescaled)
        return top[..., self.own], all_sum(self.peers, rescaled)[..., self.own]

    def of_all_ranks(self, vectors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each over every column, from each rank's `[K, its own columns]`."""
        if self.peers.size == 1:
            return vectors
        own = torch.stack([x.T for x in vectors], 1)
        gathered = gather_rows(self.peers, own, self._shard.counts).movedim(0, -1)
        return self._in_visit_order(gathered).contiguous().unbind()

    @functools.cached_property
    def _order(self) -> Tensor | None:
        return self.exchange.order(self._shard)

    def _in_batch_order(self, x: Tensor) -> Tensor:
        """Always a contiguous copy, which a collective may overwrite."""
        copy = x.new_empty(x.shape)
        return copy.copy_(x) if self._order is None else copy.index_copy_(-1, self._order, x)

    def _in_visit_order(self, x: Tensor) -> Tensor:
        return x if self._order is None else x[..., self._order]
