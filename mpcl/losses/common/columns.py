"""The columns of the logits: every rank's rows, as an exchange shows them.

A rank's vectors over all N columns are in the order of its visits, which differs between ranks in
a ring. These methods convert between them and vectors over the rank's own columns.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from mpcl.comm import Peers, Shard, all_max, all_sum, gather_rows, open_exchange
from mpcl.kernels import Lse, Operand, Softmax


class Columns:
    """`shards[0]` holds the columns' features. The others travel with it."""

    def __init__(self, exchange: str, peers: Peers, shards: Sequence[Shard]) -> None:
        self.exchange = open_exchange(exchange, peers, shards)
        self._peers, self._shard = peers, shards[0]
        self._own = self._shard.counts.span(peers.rank)
        self._operands: dict[Hashable, tuple[Tensor, list[Operand]]] = {}

    def operands(
        self, shard: Shard, rows: Tensor, prefixes: Sequence[slice], dtype: torch.dtype
    ) -> list[Operand]:
        """A visit's rows, by prefix. A gather shows the same rows each time, and converts once."""
        key = shard, dtype
        if key not in self._operands or self._operands[key][0] is not rows:
            self._operands[key] = rows, [Operand(rows[:, x].to(dtype)) for x in prefixes]
        return self._operands[key][1]

    def own_lse(self, lse: Lse) -> Lse:
        """This rank's columns' logsumexp over all ranks' rows."""
        if self._peers.size == 1:
            return lse
        top = all_max(self._peers, self._in_batch_order(lse.max))
        rescaled = (lse.max - self._in_visit_order(top)).exp_().mul_(lse.sum)
        if self._order is not None:
            rescaled = self._in_batch_order(rescaled)
        return Lse(top, all_sum(self._peers, rescaled)).part((..., self._own))

    def own_sum(self, sums: Tensor) -> Tensor:
        """This rank's columns' sums over all ranks' rows."""
        return all_sum(self._peers, self._in_batch_order(sums))[..., self._own]

    def of_all_ranks(self, softmax: Softmax) -> Softmax:
        """Every column's softmax, from each rank's of its own columns."""
        if self._peers.size == 1:
            return softmax
        own = torch.stack([x.T for x in softmax if x is not None], 1)  # [columns, fields, K]
        gathered = gather_rows(self._peers, own, self._shard.counts).movedim(0, -1)
        return Softmax(*self._in_visit_order(gathered).contiguous())

    @cached_property
    def _order(self) -> Tensor | None:
        return self.exchange.order(self._shard)

    def _in_batch_order(self, x: Tensor) -> Tensor:
        """Always a contiguous copy, which a collective may overwrite."""
        copy = x.new_empty(x.shape)
        return copy.copy_(x) if self._order is None else copy.index_copy_(-1, self._order, x)

    def _in_visit_order(self, x: Tensor) -> Tensor:
        return x if self._order is None else x[..., self._order]
