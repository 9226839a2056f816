import itertools

import pytest
import torch

from mpcl.comm import RowCounts, Shard, exchange, metered, open_exchange, resolve, rows
from tests.harness.memory import LiveBytes
from tests.harness.ranks import run_ranks


def tagged_shards(rank, counts):
    """Features and ids. Each row holds its place in the global batch."""
    places = torch.arange(sum(counts), dtype=torch.float64).split(counts)[rank]
    return [Shard(x, RowCounts(counts)) for x in (places[:, None].repeat(1, 2), places.long())]


@pytest.mark.parametrize("counts", [[3, 3], [1, 0, 4], [2, 5, 1, 3], [1, 1, 0, 2, 7]])
def test_each_row_is_seen_once_and_its_gradient_comes_home(counts):
    def work(rank):
        (x, ids), size = tagged_shards(rank, counts), len(counts)
        rows.PADDED_BYTES = 100
        kinds = ("gather", "sliced", "ring", "bidir")
        # Rings that compute on every hop, on some at a time, and on all at once.
        for kind, ring_visit in itertools.product(kinds, (0, 2 * max(counts) * 40, 2**20)):
            exchange.CPU_BUDGET = exchange.CPU_BUDGET._replace(ring_visit=ring_visit)
            opened, seen, own = open_exchange(kind, resolve(None), [x, ids]), [], []
            for visit in opened.visits({x: torch.ones_like(x.rows)}):
                piece, places = visit[x], visit[ids].rows.tolist()
                assert places == piece.rows[:, 1].tolist() and piece.start == len(seen)
                piece.grad.add_(10**rank * (1 + piece.rows))
                assert [int(ids.rows[k]) for k in piece.own] == places[piece.own_start :][
                    : len(piece.own)
                ]
                seen, own = seen + places, own + list(piece.own)
            order = opened.order(x)
            assert seen == (sorted(seen) if order is None else order.tolist())
            assert sorted(seen) == list(range(sum(counts))) and own == list(range(counts[rank]))
            assert torch.equal(opened.take_grad(x), 1 + int("1" * size) * (1 + x.rows))

    run_ranks(len(counts), work)


def peak_bytes(kind, counts, rank):
    """What an exchange holds at most, beyond this rank's rows and their gradient."""
    shard = Shard(torch.ones(counts[rank], 64), RowCounts(counts))
    grad = torch.zeros_like(shard.rows)
    with LiveBytes([shard.rows, grad]) as memory:
        opened = open_exchange(kind, resolve(None), [shard])
        for _ in opened.visits({shard: grad}):
            pass
        opened.take_grad(shard)
    return memory.peak


@pytest.mark.parametrize("size", [2, 3, 6])
def test_memory_stays_within_the_budget_on_any_number_of_ranks(size):
    block, budget = 4096 * 64 * 4, 2**20

    def work(rank):
        exchange.CPU_BUDGET = exchange.Budget(gather=budget, ring_visit=0)
        for counts in ([4096] * size, [(4096, 0, 1500)[r % 3] for r in range(size)]):
            assert peak_bytes("auto", counts, rank) <= budget < peak_bytes("gather", counts, rank)
            # Two blocks and their gradients, and the gradient that arrives.
            assert peak_bytes("ring", counts, rank) <= 5 * block
            assert peak_bytes("bidir", counts, rank) <= 5 * block

    run_ranks(size, work)


@pytest.mark.parametrize(("kind", "started"), [("ring", [1, 2, 2]), ("sliced", [2, 3, 4, 4])])
def test_the_next_transfer_starts_before_the_visit(kind, started):
    def work(rank):
        exchange.CPU_BUDGET = exchange.CPU_BUDGET._replace(ring_visit=0)
        with metered() as traffic:
            opened = open_exchange(kind, resolve(None), tagged_shards(rank, [4] * 3)[:1])
            assert [traffic.operations for _ in opened.visits({})] == started

    run_ranks(3, work)


def test_auto_gathers_only_within_its_budget():
    def work(rank):
        shards, visits = tagged_shards(rank, [2, 4]), []
        for budget in (2 * 4 * 40, 2 * 4 * 40 - 1):
            exchange.CPU_BUDGET = exchange.CPU_BUDGET._replace(gather=budget)
            visits.append(len(list(open_exchange("auto", resolve(None), shards).visits({}))))
        assert visits == [1, 4]

    run_ranks(2, work)
