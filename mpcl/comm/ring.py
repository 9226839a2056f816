"""The exchange that passes blocks from neighbour to neighbour, by `ring_plan`.

"bidir" cuts each block in half and sends the halves round in opposite directions, which loads both
directions of every link equally. To save launches, a visit collects blocks up to 48 MiB, or 1 MiB
on a CPU, and computes on them at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mpcl.comm import wire
from mpcl.comm.groups import Peers
from mpcl.comm.ring_plan import Parcel, ring_plan
from mpcl.comm.rows import Piece, Shard, Visit, grad_dtype, zero_grad


class Ring:
    """An `Exchange` whose first visit is to this rank's rows, and each other to several hops' rows.

    On any number of ranks it holds two visits' rows and gradients, and one more hop's gradient.
    """

    def __init__(
        self, peers: Peers, shards: Sequence[Shard], lanes: Sequence[int], hops_per_visit: int
    ) -> None:
        self._peers, self._lanes, self._hops_per_visit = peers, lanes, hops_per_visit
        self._layouts = {shard: _Layout(shard, peers, lanes, hops_per_visit) for shard in shards}
        self._grads: dict[Shard, Tensor] = {}

    def visits(self, grads: Mapping[Shard, Tensor | None]) -> Iterator[Visit]:
        peers = self._peers
        self._grads = {x: zero_grad(x.rows) if grad is None else grad for x, grad in grads.items()}
        is_retry = peers.ledger.error is not None
        buffers = {
            x: _Buffers(layout, self._grads.get(x), is_retry) for x, layout in self._layouts.items()
        }

        def messages(parcels: list[tuple[Parcel, int]], arrive: bool) -> list[tuple[Tensor, int]]:
            return [
                (buffers[shard].message(parcel, arrive), peer)
                for parcel, peer in parcels
                for shard in buffers
                if shard in grads or not parcel.is_gradient
            ]

        plan = ring_plan(peers.rank, peers.size, self._lanes, bool(grads), self._hops_per_visit)
        for step in plan:
            sends, receives = messages(step.sends, False), messages(step.receives, True)
            pending = wire.start_hop(peers, sends, receives)
            if step.visit:
                yield {shard: buffers[shard].piece(step.visit) for shard in buffers}
            pending.wait()
            if arrived := next((parcel for parcel, _ in step.receives if parcel.is_gradient), None):
                for shard in grads:
                    buffers[shard].add_arrived_grad(arrived)

    def take_grad(self, shard: Shard) -> Tensor:
        return self._grads.pop(shard)

    def order(self, shard: Shard) -> Tensor:
        index = torch.arange(shard.counts.total, device=shard.rows.device)
        return torch.cat([index[span] for span in self._layouts[shard].spans_in_batch])


class _Layout:
    """The order in which this rank sees one tensor's rows: hop by hop, and then lane by lane."""

    def __init__(
        self, shard: Shard, peers: Peers, lanes: Sequence[int], hops_per_visit: int
    ) -> None:
        self.shard, self._peers, self._lanes = shard, peers, lanes
        self._hops_per_visit = hops_per_visit
        self.spans_in_batch = []
        for hop in range(peers.size):
            for lane, direction in enumerate(lanes):
                owner = (peers.rank - hop * direction) % peers.size
                start, count = shard.counts.starts[owner], shard.counts.per_rank[owner]
                ends = (start + count * end // len(lanes) for end in (lane, lane + 1))
                self.spans_in_batch.append(slice(*ends))
        self._starts = [0, *accumulate(span.stop - span.start for span in self.spans_in_batch)]
        # Each lane's share of a block may round up.
        self.rows_per_hop = len(lanes) * -(-shard.counts.most // len(lanes))
        self.rows_per_visit = hops_per_visit * self.rows_per_hop

    def hop_of(self, parcel: Parcel) -> int:
        return (self._peers.rank - parcel.owner) * self._lanes[parcel.lane] % self._peers.size

    def visit_of(self, hop: int) -> tuple[int, int]:
        """The number of the visit that shows this hop's rows, and that visit's first hop."""
        number = -(-hop // self._hops_per_visit)
        return number, max((number - 1) * self._hops_per_visit + 1, 0)

    def start(self, hop: int, lane: int = 0) -> int:
        """How many rows come before that hop's and lane's."""
        return self._starts[hop * len(self._lanes) + lane]


class _Buffers:
    """One tensor's buffers for one pass. Odd and even visits take turns in two of each kind.

    They are reused because the allocator cannot hand out a buffer that NCCL sent or received until
    the GPU has caught up. A host that runs ahead would reserve new ones for every hop.
    """

    def __init__(self, layout: _Layout, own_grad: Tensor | None, is_retry: bool) -> None:
        # A second try passes on blocks that it never received. A score may use them as indices.
        self._allocate = torch.zeros if is_retry else torch.empty
        self._layout, self._own_grad, own = layout, own_grad, layout.shard.rows
        self._allocated: dict[tuple[str, int], Tensor] = {}
        self._own_rows, self._grad_dtype = own.contiguous(), grad_dtype(own)

    def message(self, parcel: Parcel, arrives: bool) -> Tensor:
        """What is sent as `parcel`, or what it is received into."""
        layout, hop = self._layout, self._layout.hop_of(parcel)
        start, stop = layout.start(hop, parcel.lane), layout.start(hop, parcel.lane + 1)
        if parcel.is_gradient and arrives:
            return self._arrived_grad()[start - layout.start(hop) : stop - layout.start(hop)]
        return self._view(hop, start, stop, parcel.is_gradient)

    def piece(self, hops: range) -> Piece:
        start, stop = self._layout.start(hops.start), self._layout.start(hops.stop)
        rows = self._view(hops.start, start, stop, is_gradient=False)
        if hops.start == 0:
            return Piece(rows, self._own_grad, start, own=range(len(rows)))
        if self._own_grad is None:
            return Piece(rows, None, start)
        return Piece(rows, self._view(hops.start, start, stop, is_gradient=True).zero_(), start)

    def add_arrived_grad(self, parcel: Parcel) -> None:
        """Add the earlier ranks' sum to this rank's term, for all the lanes of `parcel`'s hop."""
        hop = self._layout.hop_of(parcel)
        start, stop = self._layout.start(hop), self._layout.start(hop + 1)
        self._view(hop, start, stop, is_gradient=True).add_(self._arrived_grad()[: stop - start])

    def _view(self, hop: int, start: int, stop: int, is_gradient: bool) -> Tensor:
        """Rows `start:stop` of the visits' order, which lie in the visit that shows `hop`."""
        number, first_hop = self._layout.visit_of(hop)
        if number == 0:
            buffer = self._own_grad if is_gradient else self._own_rows
            assert buffer is not None
        else:
            kind = "grad" if is_gradient else "rows"
            buffer = self._buffer(kind, number % 2, self._layout.rows_per_visit)
        offset = self._layout.start(first_hop)
        return buffer[start - offset : stop - offset]

    def _arrived_grad(self) -> Tensor:
        return self._buffer("arrived grad", 0, self._layout.rows_per_hop)

    def _buffer(self, kind: str, turn: int, rows: int) -> Tensor:
        """Allocated at its first use, since a small ring needs only some of them."""
        if (kind, turn) not in self._allocated:
            like = self._own_rows
            dtype = like.dtype if kind == "rows" else self._grad_dtype
            self._allocated[kind, turn] = self._allocate(
                rows, *like.shape[1:], dtype=dtype, device=like.device
            )
        return self._allocated[kind, turn]
