"""Probes of the collectives and exchanges, on large messages of small whole numbers.

Their sums are exact in float32 in any order, so the only error allowed is none.
"""

from functools import lru_cache, partial

import torch
from torch import Tensor

import mpcl
from mpcl.comm import EXCHANGES, RowCounts, Shard, all_max, all_sum, open_exchange
from mpcl.tools.check.probe import Bench, Pairs, Probe

_WIDTH = 1024


def _payload(bench: Bench) -> tuple[Tensor, list[int]]:
    """All ranks' rows, and how many each has."""
    counts = bench.uneven_counts(bench.payload_bytes // (4 * _WIDTH))
    return _noise(sum(counts), bench.seed).to(bench.device).float(), counts


@lru_cache(maxsize=1)
def _noise(rows: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-100, 100, (rows, _WIDTH), generator=generator, dtype=torch.int8)


def _weight(rank: int) -> int:
    """What a rank multiplies its terms by, so that one cannot pass for its neighbour's."""
    return 1 + rank % 7


def _total_weight(bench: Bench) -> int:
    return sum(map(_weight, range(bench.peers.size)))


def _all_reduce(bench: Bench) -> Pairs:
    whole, _ = _payload(bench)
    terms = whole * _weight(bench.peers.rank)
    highest = all_max(bench.peers, whole[0] + bench.peers.rank)
    with bench.timed():
        total = all_sum(bench.peers, terms)
    return [(total, whole * _total_weight(bench)), (highest, whole[0] + bench.peers.size - 1)]


def _all_gather(bench: Bench) -> Pairs:
    whole, counts = _payload(bench)
    own = bench.own(whole, counts)
    x, upstream = own.clone().requires_grad_(), whole * _weight(bench.peers.rank)
    with bench.timed():
        gathered = mpcl.all_gather(x, bench.group)
        gathered.backward(upstream)
    return [(gathered, whole), (x.grad, own * _total_weight(bench))]


def _neighbours(shifts: tuple[int, ...], bench: Bench) -> Pairs:
    whole, counts = _payload(bench)
    rank, size, blocks = bench.peers.rank, bench.peers.size, whole.split(counts)
    # The two directions carry different values: in a ring of two they go to the same rank.
    outgoing = [(blocks[rank] * shift).requires_grad_() for shift in shifts]
    expected = [blocks[(rank - shift) % size] * shift for shift in shifts]
    upstream = [block * _weight(rank) for block in expected]
    with bench.timed():
        if len(shifts) == 1:
            incoming = [mpcl.neighbour_exchange(outgoing[0], bench.group)]
        else:
            incoming = list(mpcl.neighbour_exchange_bidir(outgoing[0], outgoing[1], bench.group))
        torch.autograd.backward(incoming, upstream)
    pairs: Pairs = list(zip(incoming, expected, strict=True))
    for x, shift in zip(outgoing, shifts, strict=True):
        pairs.append((x.grad, x.detach() * _weight((rank + shift) % size)))
    return pairs


def _exchange(kind: str, bench: Bench) -> Pairs:
    """Each row must come by once, and every rank's term of its gradient must get home."""
    whole, counts = _payload(bench)
    own = bench.own(whole, counts)
    shard, seen = Shard(own, RowCounts(counts)), torch.zeros_like(whole)
    with bench.timed():
        exchange = open_exchange(kind, bench.peers, [shard])
        for visit in exchange.visits({shard: None}):
            rows, grad, start, *_ = visit[shard]
            assert grad is not None
            seen[start : start + len(rows)] += rows
            grad.add_(rows, alpha=_weight(bench.peers.rank))
        grad = exchange.take_grad(shard)
    order = exchange.order(shard)
    return [(seen, whole if order is None else whole[order]), (grad, own * _total_weight(bench))]


_timed = partial(Probe, limit=0, runs=2)
TRAFFIC_PROBES = [
    _timed("all_reduce", _all_reduce),
    _timed("all_gather", _all_gather),
    _timed("neighbour_exchange", partial(_neighbours, (1,))),
    _timed("neighbour_exchange_bidir", partial(_neighbours, (-1, 1))),
    *(_timed(f"exchange {kind}", partial(_exchange, kind)) for kind in EXCHANGES if kind != "auto"),
]
