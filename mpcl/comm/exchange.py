"""Chooses how the ranks see each other's rows."""

from collections.abc import Sequence
from typing import NamedTuple

from mpcl.comm.gather import Gather, SlicedGather
from mpcl.comm.groups import Peers
from mpcl.comm.ring import Ring
from mpcl.comm.ring_plan import LANES
from mpcl.comm.visit import Exchange, Shard, grad_dtype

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
