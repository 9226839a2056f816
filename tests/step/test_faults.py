"""A fault on one rank is an error on every rank, and the next step works."""

from contextlib import nullcontext
from itertools import count

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel as DDP

import mpcl
from tests.harness.engines.base import whole
from tests.harness.engines.pytorch import sharded
from tests.harness.models import Function
from tests.harness.ranks import rank_outcomes, run_ranks
from tests.layouts.towers import CLIP, Batch, Towers, failing, own_generator
from tests.step.test_wrappers import UNEVEN, check_steps


def fsdp2(model):
    return sharded(model, [model[1]])


@pytest.mark.parametrize("wrap", [DDP, fsdp2])
def test_a_generator_of_the_models_own_raises_replay_error_on_every_rank(wrap):
    def work(rank):
        towers = Towers()
        model = wrap(towers)
        message = r"image_features of microbatch 0 differs between the two passes"
        with own_generator(towers[2], rank == 1), pytest.raises(mpcl.ReplayError, match=message):
            mpcl.cached_backward(model, CLIP.loss(), Batch(UNEVEN).chunks(rank), keep=0)
        check_steps(rank, model)
        weights = whole(dict(model.named_parameters())).values()
        assert all(map(torch.equal, weights, Towers().parameters()))

    run_ranks(2, work)


@pytest.mark.parametrize("option", ["broadcast_buffers", "find_unused_parameters", "static_graph"])
def test_an_error_in_any_forward_of_either_pass_under_ddp(option):
    def work(rank):
        towers = Towers()
        towers.register_buffer("broadcast", torch.zeros(1))
        model = DDP(towers, **{option: True})
        for call in (4, 0, 2, 3, 5):  # three chunks, twice
            with failing(towers[1], call, rank == 0), pytest.raises(OSError, match="planted") as e:
                mpcl.cached_backward(model, CLIP.loss(), Batch(UNEVEN).chunks(rank), keep=0)
            assert rank == 0 or "on rank 0" in str(e.value)
            check_steps(rank, model, steps=2)

    run_ranks(2, work)


@pytest.mark.parametrize("wrap", [DDP, fsdp2, lambda model: model])
def test_chunks_that_end_early_or_fail_on_one_rank(wrap):
    def broken():
        yield Batch(UNEVEN).chunks(1)[0]
        raise OSError("a shard is missing")

    def work(rank):
        model = wrap(Towers())
        for chunks, kind, message in (
            (iter([]), ValueError, "chunks is empty.*iterator ended early"),
            (broken(), OSError, "a shard is missing"),
        ):
            with pytest.raises(kind, match=message):
                mpcl.cached_backward(model, CLIP.loss(), chunks if rank else Batch([[2]]).chunks(0))
        mpcl.cached_backward(model, CLIP.loss(), Batch(UNEVEN).chunks(rank))

    run_ranks(2, work)


def test_a_rank_that_never_comes_is_named(monkeypatch):
    monkeypatch.setattr("mpcl.step.faults._GRACE_SECONDS", 0.5)

    def work(rank):
        model = DDP(Towers())
        if rank == 0:
            with pytest.raises(mpcl.RankTimeoutError, match="rank 1 did not arrive"):
                mpcl.cached_backward(model, CLIP.loss(timeout=1), Batch(UNEVEN).chunks(0))

    run_ranks(2, work)


def test_an_error_amid_fsdps_collectives_ends_the_job():
    def work(rank):
        towers = Towers()
        with failing(towers[0], 1, rank == 1):
            mpcl.cached_backward(fsdp2(towers), CLIP.loss(), Batch(UNEVEN).chunks(rank))

    outcomes = rank_outcomes(2, work, timeout=60)
    assert [outcome.exit_code for outcome in outcomes] == [1, 1]
    assert "planted" in outcomes[1].error and "Let this process exit" in outcomes[1].error


def test_outputs_that_differ_between_ranks():
    def work(rank):
        x = torch.ones(2, 3, requires_grad=True)
        pair = {"image_features": x, "text_features": x, "logit_scale": 1.0}
        for odd, message in (
            ({"microbatch_loss": (x.sum(), 2)}, "disagree on what the model returns.*microbatch_"),
            ({"text_features": None}, "has no text_features"),
            ({"logits": x}, "logits"),
        ):
            model = Function(lambda _, extra: pair | extra)
            with pytest.raises(ValueError, match=message):
                mpcl.cached_backward(model, mpcl.ClipLoss(timeout=20), [(odd if rank else {},)])

    run_ranks(2, work)


def test_a_plain_callable_that_fails_on_one_rank_before_its_own_collective():
    def work(rank):
        def loss(parts):
            return mpcl.all_gather(parts[rank]).sum()  # rank 1 has no second chunk

        model = DDP(nn.Linear(2, 2))
        with pytest.raises(IndexError):
            mpcl.cached_backward(model, loss, [torch.ones(1, 2)])
        mpcl.cached_backward(model, loss, [torch.ones(1, 2)] * 2)

    run_ranks(2, work, timeout=60)


def test_a_parameter_that_ddp_would_not_reduce_is_refused():
    class Scaled(nn.Linear):
        def forward(self, parts):
            return super().forward(torch.cat(parts)).sum()

    def work(rank):
        model = Function(lambda self, x: self.tower(x), tower=nn.Linear(2, 2), loss=Scaled(2, 1))
        with pytest.raises(ValueError, match="Make it part of the model, and return it"):
            mpcl.cached_backward(DDP(model), model.loss, [torch.ones(1, 2)])
        with pytest.raises(ValueError, match="Make it part of the model, and return it"):
            mpcl.cached_backward(DDP(model), lambda parts: model.loss(parts), [torch.ones(1, 2)])
        with pytest.raises(ValueError, match="composable replicate"):
            mpcl.cached_backward(replicate(nn.Linear(2, 2)), sum, [torch.ones(1, 2)])

    run_ranks(2, work)


X = torch.ones(2, 3, requires_grad=True)
ECHO = Function(lambda _, *output: output)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda *output: output}, "must be an nn.Module"),
        ({"chunks": {"images": X}}, r"pass \[microbatch\]"),
        ({"chunks": [(X, X)]}, "returned 2 values, but the loss takes"),
        ({"chunks": [(X, X, 1.0), (X[:, :2], X, 1.0)]}, "cannot be joined"),
        ({"loss": lambda a, b, scale: a[0]}, "one-element tensor"),
        ({"loss": lambda a, b, scale: a[0].sum().detach()}, "has no gradient"),
        ({"loss": mpcl.image_text_contrastive_loss}, r"Use mpcl.ClipLoss\(\) with"),
        ({"loss": mpcl.ClipLoss}, r"ClipLoss\(\)"),
        ({"replay_tolerance": -1}, "replay_tolerance must be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        mpcl.cached_backward(
            **{"model": ECHO, "loss": mpcl.ClipLoss(), "chunks": [(X, X, 1.0)]} | changes
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_tolerance_allows_for_a_half_precision_model_with_float32_outputs(dtype):
    calls = count()
    model = Function(lambda _: (X * 1.004 ** next(calls), X, 1.0), layer=nn.Linear(1, 1).to(dtype))
    with nullcontext() if dtype == torch.bfloat16 else pytest.raises(mpcl.ReplayError):
        mpcl.cached_backward(model, mpcl.ClipLoss(), [(), ()], keep=0)


def test_no_grad_is_refused():
    with torch.no_grad(), pytest.raises(ValueError, match="needs gradients"):
        mpcl.cached_backward(ECHO, mpcl.ClipLoss(), [(X, X, 1.0)])


@pytest.mark.parametrize(
    ("second", "tolerance", "message"),
    [
        (lambda x: x * 1.01, "auto", "image_features of microbatch 0 differs.* by 0.01"),
        (lambda x: x * 1.01, 0.02, None),
        (lambda x: x * 2, None, None),
        (lambda x: x[:1], None, r"gave .*\[2, 3\].* in the first pass and .*\[1, 3\]"),
    ],
)
def test_the_replay_tolerance(second, tolerance, message):
    model = Function(lambda _: (second(X) if mpcl.is_replay() else X, X, 1.0))
    with pytest.raises(mpcl.ReplayError, match=message) if message else nullcontext():
        mpcl.cached_backward(model, mpcl.ClipLoss(), [(), ()], keep=0, replay_tolerance=tolerance)
