import weakref

import pytest
import torch

from mpcl.comm import Part, exchange, metered, open_exchange, resolve
from tests.harness.ranks import run_ranks


def tagged_block(rank, counts):
    """Each row holds its place in the global batch."""
    rows = torch.arange(sum(counts), dtype=torch.float64).split(counts)[rank]
    return {"x": Part(rows[:, None].repeat(1, 2), counts), "ids": Part(rows.long(), counts)}


@pytest.mark.parametrize("counts", [[3, 3], [1, 0, 4], [2, 5, 1, 3], [1, 1, 0, 2, 7]])
def test_each_row_is_seen_once_and_its_gradient_comes_home(counts):
    def work(rank):
        block, size = tagged_block(rank, counts), len(counts)
        for kind in ("gather", "ring", "bidir"):
            home, seen = torch.zeros_like(block["x"].rows), []
            for visit in open_exchange(kind, resolve(None), block).visits({"x": home}):
                ids, start = visit.rows["ids"].tolist(), visit.starts["x"]
                assert ids == visit.rows["x"][:, 1].tolist() == list(range(start, start + len(ids)))
                visit.gradients["x"].add_(10**rank * (1 + visit.rows["x"]))
                seen += ids
            assert sorted(seen) == list(range(sum(counts)))
            assert torch.equal(home, int("1" * size) * (1 + block["x"].rows))

    run_ranks(len(counts), work)


@pytest.mark.parametrize("kind", ["ring", "bidir"])
def test_a_ring_holds_the_same_number_of_blocks_at_any_size(kind):
    def work(rank, size):
        live, most = [], 0
        allocate = exchange._Ring._allocate

        def counted(*arguments):
            nonlocal most
            tensors = allocate(*arguments)
            live.extend(weakref.ref(x) for x in tensors.values())
            most = max(most, sum(ref().numel() for ref in live if ref() is not None))
            return tensors

        exchange._Ring._allocate = counted
        block = {"x": Part(torch.ones(256, 16), [256] * size)}
        for _ in open_exchange(kind, resolve(None), block).visits({"x": torch.zeros(256, 16)}):
            pass
        return most / (256 * 16)

    blocks = {size: max(run_ranks(size, work, size)) for size in (5, 8)}
    # The last, the current and the next block; the incoming, current and outgoing gradient.
    assert blocks[5] == blocks[8] <= 6


def test_the_next_transfer_starts_before_the_visit():
    def work(rank):
        with metered() as traffic:
            visits = open_exchange("ring", resolve(None), tagged_block(rank, [2] * 3)).visits()
            assert [traffic.operations for _ in visits] == [1, 2, 2]

    run_ranks(3, work)


def test_auto_gathers_only_within_its_budget():
    def work(rank):
        block, visit_counts = tagged_block(rank, [2, 4]), []
        for exchange.CPU_GATHER_BUDGET_BYTES in (2 * 4 * 24, 2 * 4 * 24 - 1):
            visit_counts.append(len(list(open_exchange("auto", resolve(None), block).visits())))
        assert visit_counts == [1, 3]

    run_ranks(2, work)
