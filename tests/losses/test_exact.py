"""Each built-in loss's value and gradients equal its dense float64 definition, in any split.

Every loss meets every exchange on two ranks and on three. Elsewhere the losses take the exchanges
in turn, since tests/comm shows that each delivers the same rows on any number of ranks.
"""

from dataclasses import replace
from itertools import cycle

import pytest
import torch
import torch.distributed as dist

from mpcl.comm import exchange as exchanges
from mpcl.kernels import tile_size
from mpcl.step import patched
from tests.harness.batches import every_formula, every_option, make_batch
from tests.harness.ranks import run_ranks

EXCHANGES = ("gather", "sliced", "ring", "bidir")
SPLITS = {
    1: [[7], [1], [0]],
    2: [[3, 3], [4, 0], [0, 0]],
    3: [[3, 3, 3], [0, 6, 0]],
    4: [[2, 2, 2, 2], [0, 3, 1, 5]],
    5: [[4, 0, 1, 0, 3]],
}


def every_loss(split):
    return every_option(split) + every_formula(split)


def in_turn(batches, start=0, kinds=EXCHANGES):
    """Each batch with an exchange."""
    return zip(batches, cycle(kinds[start:] + kinds[:start]))


@pytest.mark.parametrize("split", [[4, 2], [5, 0, 2]], ids=str)
def test_every_loss_in_every_exchange(split):
    def work(rank):
        for batch in every_loss(split):
            for exchange in EXCHANGES[:1] if batch.loss == "swav_loss" else EXCHANGES:
                batch.check(rank, exchange=exchange)

    run_ranks(len(split), work)


@pytest.mark.parametrize("size", SPLITS)
def test_even_uneven_and_empty_ranks(size):
    def work(rank):
        for turn, split in enumerate(SPLITS[size]):
            for batch, exchange in in_turn(every_loss(split), turn + size % 2):
                batch.check(rank, exchange=exchange)

    run_ranks(size, work)


@pytest.mark.parametrize("split", [[7], [1], [0], [3, 3], [1, 0, 5]], ids=str)
def test_in_float32(split):
    def work(rank):
        for batch, exchange in in_turn(every_loss(split), len(split)):
            batch.check(rank, torch.float32, exchange=exchange)

    run_ranks(len(split), work)


@pytest.mark.parametrize("split", [[6], [4, 0, 3]], ids=str)
def test_matryoshka_is_the_weighted_sum_over_the_students_renormalised_prefixes(split):
    def work(rank):
        inner = [x for x in every_loss(split) if x.loss not in ("swav_loss", "LateInteractionLoss")]
        for batch, exchange in in_turn(inner):
            replace(batch, prefixes={2: 0.5, 4: 2.0}).check(rank, exchange=exchange)

    run_ranks(len(split), work)


def test_interleaved_subgroups_then_one_while_the_others_idle():
    def work(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3], [2, 3])]
        for batch, exchange in in_turn(every_option([4, 2 + rank % 2]), rank % 2):
            batch.check(rank // 2, exchange=exchange, group=groups[rank % 2])
        for batch, exchange in in_turn(every_loss([1, 4]), 2) if rank >= 2 else ():
            batch.check(rank - 2, exchange=exchange, group=lambda: groups[2])

    run_ranks(4, work)


def test_common_options_leave_the_result_alone():
    def work(rank):
        for batch, exchange in in_turn(every_loss([3, 1, 2]), kinds=(*EXCHANGES, "auto")):
            batch.check(rank, exchange=exchange, grad_reduction="sum", on_nonfinite="raise")
        for batch, exchange in in_turn(every_loss([2, 2, 2]), kinds=("auto", *EXCHANGES)):
            if "passage_counts" not in batch.arguments:
                batch.check(rank, exchange=exchange, handshake=False)

    run_ranks(3, work)


def test_any_input_may_be_frozen_on_some_ranks_or_all():
    def work(rank):
        for turn, batch in enumerate(every_loss([2, 3])):
            names = tuple(name for name, x in batch.local(0).items() if x.requires_grad)
            choices = {*zip(names), names[:2], names[1:], names[:-1], names} - {()}
            for frozen, exchange in in_turn(sorted(choices), turn % 2, ("bidir", "gather")):
                batch.check(rank, frozen=frozen, exchange=exchange)
                batch.check(rank, frozen=frozen if rank else (), exchange=exchange)

    run_ranks(2, work)


def test_in_slices_of_one_row_and_in_rings_of_single_hops():
    def work(rank):
        exchanges.CPU_BUDGET = exchanges.Budget(gather=1, ring_visit=0)
        for batch in every_option([5, 0, 2, 3]):
            for exchange in ("auto", "ring", "bidir"):
                batch.check(rank, exchange=exchange)
        for batch, exchange in in_turn(every_option([2, 1, 3, 1]), kinds=("ring", "bidir")):
            batch.check(rank, frozen=list(batch.arguments)[1:2], exchange=exchange)

    run_ranks(4, work)


@pytest.mark.parametrize("split", [[7], [0, 6, 1]], ids=str)
def test_formulas_in_tiles_of_a_few_pairs(split):
    def work(rank):
        with patched(tile_size, "CPU_TILE_BYTES", 900):
            for batch in every_formula(split):
                batch.check(rank)

    run_ranks(len(split), work)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_batches_of_several_tiles(dtype):
    for batch in every_option([1600], width=3, run=1):
        # In float32 an argmax or a margin may fall the other way among this many entries.
        if dtype == torch.float64 or not {"hard", "margin"} & set(batch.options):
            batch.check(dtype=dtype)


def test_tiles_that_are_computed_twice():
    make_batch("ClipLoss", [2100], width=3, given=("text_ids",)).check()
    make_batch("RetrievalLoss", [1100], width=3, run=4).check()
