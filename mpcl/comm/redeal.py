"""Moves a batch's rows from the ranks that hold them to those that want them, and gradients back.

Each row travels point to point, so no rank needs room for more than its own share.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpcl.comm import wire
from mpcl.comm.groups import Peers


class Block(NamedTuple):
    """Consecutive rows of the batch."""

    rows: range
    row_shape: Sequence[int]
    dtype: torch.dtype
    # The group ranks that each hold all of them.
    holders: Sequence[int]


class Deal:
    """One tensor of the batch, as this rank sees it. All its buffers are made before any message.

    Args:
        wanted: each rank's rows, which may overlap.
        own: this rank's block, if it holds one.
        learns: whether gradients will come back.
    """

    def __init__(
        self,
        peers: Peers,
        blocks: Sequence[Block],
        wanted: Sequence[range],
        own: Tensor | None,
        learns: bool,
        device: torch.device,
    ) -> None:
        self._rank, self._blocks, self._own = peers.rank, blocks, own
        spans = {i: _overlap(x.rows, wanted[peers.rank]) for i, x in enumerate(blocks)}
        # By block, the rows that this rank wants. If it wants none, an empty piece has the shape.
        self.pieces = {
            i: torch.empty(len(rows), *blocks[i].row_shape, dtype=blocks[i].dtype, device=device)
            for i, rows in ({i: x for i, x in spans.items() if x} or {0: range(0)}).items()
        }
        self._block = next((x for x in blocks if peers.rank in x.holders), None)
        # For each rank, where its rows lie in this rank's block.
        self._takers: dict[int, slice] = {}
        for rank, rows in enumerate(wanted) if self._block else ():
            assert self._block is not None
            if common := _overlap(self._block.rows, rows):
                start = common.start - self._block.rows.start
                self._takers[rank] = slice(start, start + len(common))
        self._outgoing: dict[int, Tensor] = {}
        self._incoming: dict[int, Tensor] = {}
        if learns:
            self._outgoing = {i: _wide_zeros(x) for i, x in self.pieces.items()}
        if learns and own is not None:
            self._incoming = {rank: _wide_zeros(own[at]) for rank, at in self._takers.items()}

    def rows(self) -> tuple[list[tuple[Tensor, int]], list[tuple[Tensor, int]]]:
        """The sends and receives. The holders of a block take turns."""
        sends = [
            (self._own[at], rank)
            for rank, at in self._takers.items()
            if self._own is not None and self._block and _sender(self._block, rank) == self._rank
        ]
        return sends, [(x, _sender(self._blocks[i], self._rank)) for i, x in self.pieces.items()]

    def take_gradients(self) -> None:
        """Those that the pieces have got."""
        for index, buffer in self._outgoing.items():
            if (gradient := self.pieces[index].grad) is not None:
                buffer.copy_(gradient)

    def gradients(self) -> tuple[list[tuple[Tensor, int]], list[tuple[Tensor, int]]]:
        """Every holder of a block gets them."""
        sends = [(x, rank) for i, x in self._outgoing.items() for rank in self._blocks[i].holders]
        return sends, [(x, rank) for rank, x in self._incoming.items()]

    def own_gradient(self) -> Tensor:
        """Summed over the ranks that took each row, in float32 or better."""
        assert self._own is not None
        total = _wide_zeros(self._own)
        for rank, x in self._incoming.items():
            total[self._takers[rank]] += x
        return total


def deal_rows(peers: Peers, deals: Mapping[object, Deal]) -> None:
    _hop(peers, (deal.rows() for deal in deals.values()))


def return_gradients(peers: Peers, deals: Mapping[object, Deal]) -> None:
    _hop(peers, (deal.gradients() for deal in deals.values()))


@torch.no_grad()
def _hop(peers: Peers, messages: Iterator[tuple[list, list]]) -> None:
    sends, receives = [], []
    for outgoing, incoming in messages:
        sends += [(x.detach(), rank) for x, rank in outgoing if x.numel()]
        receives += [(x.detach(), rank) for x, rank in incoming if x.numel()]
    own = ([x for x, rank in xs if rank == peers.rank] for xs in (sends, receives))
    for source, target in zip(*own, strict=True):
        target.copy_(source)
    sends, receives = ([x for x in xs if x[1] != peers.rank] for xs in (sends, receives))
    wire.start_hop(peers, sends, receives).wait()


def _sender(block: Block, to_rank: int) -> int:
    return to_rank if to_rank in block.holders else block.holders[to_rank % len(block.holders)]


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _wide_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
