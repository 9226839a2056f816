"""The value and every gradient equal the dense float64 loss, in any split."""

import pytest
import torch
import torch.distributed as dist

from tests.harness.batches import every_option, make_batch
from tests.harness.ranks import run_ranks

EXCHANGES = ("gather", "sliced", "ring", "bidir", "auto")
SPLITS = {
    1: [[7], [1], [0]],
    2: [[3, 3], [4, 2], [4, 0], [0, 0]],
    3: [[3, 3, 3], [1, 5, 2], [0, 6, 0]],
    4: [[2, 2, 2, 2], [0, 3, 1, 5]],
    5: [[2, 2, 2, 2, 2], [4, 0, 1, 0, 3]],
}


def check_everything(rank, splits, **common):
    for split in splits:
        for batch in every_option(split):
            for exchange in EXCHANGES[: 1 if batch.loss == "swav_loss" else 4]:
                for dtype in (torch.float64, torch.float32):
                    batch.check(rank, dtype, exchange=exchange, **common)


@pytest.mark.parametrize("size", SPLITS)
def test_every_exchange_with_even_uneven_and_empty_ranks(size):
    run_ranks(size, check_everything, SPLITS[size])


def test_interleaved_subgroups_then_one_while_the_others_idle():
    def work(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3], [2, 3])]
        check_everything(rank // 2, [[4, 2 + rank % 2]], group=groups[rank % 2])
        if rank >= 2:
            check_everything(rank - 2, [[1, 4]], group=lambda: groups[2])

    run_ranks(4, work)


def test_common_options_leave_the_result_alone():
    def work(rank):
        for exchange in EXCHANGES:
            for batch in every_option([3, 1, 2]):
                batch.check(rank, exchange=exchange, grad_reduction="sum", on_nonfinite="raise")
            for batch in every_option([2, 2, 2]):
                if "passage_counts" not in batch.arguments:
                    batch.check(rank, exchange=exchange, handshake=False)

    run_ranks(3, work)


def test_any_input_may_be_frozen_on_some_ranks_or_all():
    def work(rank):
        for batch in every_option([2, 3, 1]):
            names = [name for name, x in batch.local(0).items() if x.requires_grad]
            for frozen in [*([name] for name in names), names[:2], names[1:], names[:-1], names]:
                batch.check(rank, frozen=frozen, exchange="bidir")
                batch.check(rank, frozen=frozen if rank != 1 else (), exchange="gather")

    run_ranks(3, work)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_batches_of_several_tiles(dtype):
    for batch in every_option([1600], width=3, run=1):
        # In float32 an argmax or a margin may fall the other way among this many entries.
        if dtype == torch.float64 or not {"hard", "margin"} & set(batch.options):
            batch.check(dtype=dtype)


def test_tiles_that_are_computed_twice():
    make_batch("ClipLoss", [2100], width=3, given=("text_ids",)).check()
    make_batch("RetrievalLoss", [1100], width=3, run=4).check()
