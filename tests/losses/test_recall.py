"""`recall_at_k` against every pair's score, summed alike, on one process."""

import math

import pytest
import torch

import mpcl
from mpcl.comm import exchange
from mpcl.kernels import tile_size
from mpcl.losses.recall import recall_by_id
from mpcl.step import patched
from tests.harness.ranks import run_ranks

KS = (1, 2, 5, 100)


def dense(queries, passages, is_answer):
    scores = (queries.double()[:, None] * passages.double()).sum(2)
    best = scores.masked_fill(~is_answer, -math.inf).amax(1, keepdim=True)
    rivals = (~(scores < best) & ~is_answer).sum(1)
    return {k: ((rivals < k) & ~best[:, 0].isnan()).double().mean().item() for k in KS}


def data(dtype):
    """Passages 20 to 29 are copies of the first ten, and tie with them."""
    generator = torch.Generator().manual_seed(0)
    passages = torch.randn(31, 67, generator=generator, dtype=torch.float64)
    passages[20:30] = passages[:10]
    target = torch.randperm(31, generator=generator)[:23]
    noise = torch.randn(23, 67, generator=generator, dtype=torch.float64)
    return (passages[target] + 4 * noise).to(dtype), passages.to(dtype), target


def test_any_split_tile_and_exchange_gives_the_dense_recall():
    def check(rank, queries, passages, target):
        expected = dense(queries, passages, target[:, None] == torch.arange(31))
        for rows, columns in (([8, 8, 7], [11, 10, 10]), ([0, 22, 1], [24, 0, 7])):
            own = queries.split(rows)[rank], passages.split(columns)[rank]
            assert mpcl.recall_at_k(*own, KS, target=target.split(rows)[rank]) == expected
        own = (x.split([9, 0, 14])[rank] for x in (queries, passages[target]))
        assert mpcl.recall_at_k(*own, KS) == dense(queries, passages[target], torch.eye(23) > 0)
        return expected

    def work(rank):
        for dtype in (torch.float64, torch.float32, torch.bfloat16):
            queries, passages, target = data(dtype)
            expected = check(rank, queries.requires_grad_(), passages, target)
            assert 0 < expected[1] < expected[2] < expected[5] < expected[100] == 1
        sliced = exchange.Budget(gather=4000, ring_visit=0)
        with patched(tile_size, "CPU_TILE_BYTES", 9000), patched(exchange, "CPU_BUDGET", sliced):
            queries, passages, target = data(torch.float64)
            with torch.autocast("cpu", torch.bfloat16):
                check(rank, queries, passages, target)
            queries[3, 0] = passages[target[5], 1] = math.nan
            spoilt = check(rank, queries, passages, target)
            assert spoilt[1] == 0 and spoilt[100] == 21 / 23
        assert mpcl.recall_at_k(torch.ones(3, 4), torch.ones(3, 4)) == {1: 0, 5: 0, 10: 1}
        assert mpcl.recall_at_k(torch.eye(3), torch.eye(3), [1], group="local") == {1: 1}
        assert math.isnan(mpcl.recall_at_k(torch.ones(0, 4), torch.ones(0, 4))[1])

    run_ranks(3, work, timeout=60)


def test_records_that_repeat_on_other_ranks_count_once():
    queries, passages, target = data(torch.float32)
    # Each of the 23 queries has a second record; for some its answer ties with the first's.
    asked = torch.arange(23).repeat(2)
    answers = torch.cat([target, torch.where(target < 10, target + 20, target.roll(1))])
    listed = torch.cat([torch.arange(31), torch.arange(9)]).flip(0)
    is_answer = torch.zeros(23, 31, dtype=torch.bool)
    is_answer[asked, answers] = True

    def work(rank):
        rows, columns = torch.arange(46).split([17, 29, 0])[rank], listed.split([3, 20, 17])[rank]
        sides = (queries[asked[rows]], -asked[rows]), (passages[columns], 7 * columns)
        return recall_by_id(*sides, 7 * answers[rows], KS)

    assert run_ranks(3, work, timeout=60) == [dense(queries, passages, is_answer)] * 3


def test_one_ranks_mistake_is_refused_on_all():
    def work(rank):
        x = torch.eye(4)
        for message, changes in {
            r"\[rows, width\]": {"queries": x[0]},
            "one width": {"passages": x[:, :2]},
            "disagree on ks": {"ks": (2,)},
            "at least 1": {"ks": (0,)},
            "must index the 8 columns": {"target": torch.arange(5, 9)},
            "4 integers": {"target": torch.zeros(4)},
        }.items():
            arguments = {"queries": x, "passages": x, "target": torch.arange(4)}
            with pytest.raises((ValueError, mpcl.RankMismatchError), match=message):
                mpcl.recall_at_k(**arguments | (changes if rank else {}))
        with pytest.raises(ValueError, match=r"recall_at_k: .* Pass target"):
            mpcl.recall_at_k(x[:2], x)

    run_ranks(2, work, timeout=60)
