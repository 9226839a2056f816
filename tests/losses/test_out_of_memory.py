"""One rank runs out of memory at each allocation in turn. All raise it, and the retry is exact."""

import itertools
import os
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mpcl
from mpcl.comm import presence
from mpcl.step import gradients as gradient_cache
from mpcl.step import patched
from tests.harness.batches import every_formula, every_option, gradients, make_batch
from tests.harness.memory import out_of_memory
from tests.harness.ranks import rank_outcomes, run_ranks
from tests.layouts.formulas import info_nce


def fail_each_allocation(rank, run, chosen, what):
    """`run(mode)` does the work under `mode`, and returns tensors. Rank 1 is the one that fails."""

    def failing(numbers=()):
        return out_of_memory(numbers) if rank == 1 else nullcontext()

    for _ in range(2):  # a step's first calls do more
        run(nullcontext())
    expected = run(counter := failing())
    numbers = mpcl.all_gather(torch.tensor(chosen(counter.sites) if rank == 1 else []).long())
    for number in numbers.tolist():
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            run(failing([number]))
            pytest.fail(f"{what}: nothing was raised at allocation {number}")
        torch.testing.assert_close(
            run(nullcontext()), expected, rtol=0, atol=0, msg=f"{what} {number}"
        )
    return len(numbers)


@pytest.fixture(params=["a few", pytest.param("each line", marks=pytest.mark.slow)])
def chosen(request):
    """Which allocations fail, given where each is made. EVERY_ALLOCATION=1 takes them all."""
    seen = set()

    def choose(sites):
        if request.param == "a few":
            return range(3, len(sites), len(sites) // 3)
        if os.environ.get("EVERY_ALLOCATION"):
            return range(len(sites))
        new = {site: number for number, site in enumerate(sites) if site not in seen}
        seen.update(new)
        return list(new.values())

    return choose


def test_built_in_losses_called_directly(chosen):
    def work(rank):
        plain, formulas = every_option([2, 3, 1]), every_formula([2, 3, 1])
        batches = [*plain[:5], plain[8], *formulas[:4], *formulas[5:7]]
        exchanges, count = itertools.cycle(["gather", "bidir", "sliced"]), 0
        for batch, exchange in zip(batches, exchanges, strict=False):

            def run(mode, batch=batch, exchange=exchange):
                arguments = batch.local(rank)
                with mode:
                    value = batch.call(arguments, exchange=exchange)
                return value, gradients(value, arguments)

            count += fail_each_allocation(rank, run, chosen, batch)

        def swav(mode):
            loss, x = mpcl.SwAVLoss(num_crops=2, queue_length=4), plain[0].local(rank)
            rows, prototypes = torch.cat([x["image_features"], x["text_features"]]), torch.eye(5)
            try:
                with mode:
                    return loss(rows, embeddings=rows, prototypes=prototypes), loss.state_dict()
            except torch.OutOfMemoryError:
                assert loss.steps == 0 and loss.queued_rows == 0
                raise

        with_state = fail_each_allocation(rank, swav, chosen, "SwAV")
        print(f"{count + with_state} allocations")

    run_ranks(3, work, timeout=1500)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(5).double())

    def forward(self, **given):
        return {name: x @ self.weight for name, x in given.items()} | (
            {"logit_scale": 3.0} if "passages" in given else {}
        )


def own_loss():
    queue = mpcl.Queue(4)
    queue.load_state_dict(queue.state_dict() | {"queue": torch.ones(4, 5).double()})

    def function(queries, passages, logit_scale):
        queue.push(passages)
        losses = mpcl.cross_entropy(lambda q, p: q @ p.T, queries, passages, exchange="bidir")
        centred = queries - mpcl.global_mean(queries, dim=0) + mpcl.sinkhorn(passages)
        nearest = mpcl.reduce_pairs(lambda q, p: q @ p.T, centred, queue.share(), reduce="max")
        return mpcl.global_mean(losses + nearest + mpcl.neighbour_exchange(queries).sum())

    return mpcl.whole_batch(function), queue


def gathered(queries, passages, logit_scale):
    return F.cross_entropy(logit_scale * queries @ passages.T, torch.arange(len(queries)))


def test_functions_and_once_in_a_step(chosen):
    def work(rank):
        x = make_batch("RetrievalLoss", [2, 3], run=1).local(rank)
        queries, passages = ({name: x[name].detach()} for name in ("queries", "passages"))
        model, count = Towers(), 0
        for what, make, once in [
            ("five lines", lambda: (mpcl.whole_batch(info_nce), None), False),
            ("every part", own_loss, False),
            ("gathered", lambda: (mpcl.whole_batch(gathered, gather=True), None), False),
            ("once", lambda: (mpcl.RetrievalLoss(), None), True),
        ]:

            def run(mode, make=make, once=once):
                def under_mode(method):
                    def call(*args, **kwargs):
                        with mode:
                            return method(*args, **kwargs)

                    return patched(cache, method.__name__, call)

                (loss, queue), cache = make(), gradient_cache.GradientCache
                chunks = (
                    {"chunks": [passages], "once": [queries]}
                    if once
                    else {"chunks": [queries | passages]}
                )
                model.zero_grad()
                with (
                    under_mode(cache.solve),
                    under_mode(cache.score),
                    under_mode(cache.finish_once),
                ):
                    try:
                        return mpcl.cached_backward(model, loss, **chunks), model.weight.grad
                    except torch.OutOfMemoryError:
                        assert queue is None or queue.queued_rows == 0
                        raise

            count += fail_each_allocation(rank, run, chosen, what)
        print(f"{count} allocations")

    run_ranks(2, work, timeout=1500)


@pytest.mark.parametrize("where", ["after global_mean", "in backward"])
def test_a_function_that_fails_between_its_collectives(where):
    def work(rank):
        def fail(x):
            if rank == 1:
                raise KeyError("no such thing")
            return x

        def function(x):
            mean = mpcl.global_mean(x)
            if where == "in backward":
                mean.register_hook(fail)
            return mean.square() if where == "in backward" else fail(mean)

        with pytest.raises(KeyError, match="no such thing"):
            mpcl.cached_backward(nn.Linear(2, 2), mpcl.whole_batch(function), [torch.ones(3, 2)])

    run_ranks(2, work, timeout=20)


def test_memory_that_does_not_come_back():
    batch = make_batch("ClipLoss", [2, 3])

    def gather_fails(rank, ranks):
        def gather_rows(*_):
            raise torch.OutOfMemoryError("no room for the batch")

        with (
            patched(mpcl.comm.exchange, "gather_rows", gather_rows)
            if rank in ranks
            else nullcontext()
        ):
            batch.check(rank)

    def work(rank):
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            gather_fails(rank, (0, 1))
        batch.check(rank)
        with patched(presence, "_DROP_OUT_SECONDS", 0.2):
            gather_fails(rank, (1,))

    waiting, failed = rank_outcomes(2, work, timeout=30)
    assert "OutOfMemoryError: no room for the batch" in failed.error
    assert "rank 1 could not finish an exchange" in waiting.error and "no room" in waiting.error
