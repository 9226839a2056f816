"""Faults that users of other libraries have met, each with its right value."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mpcl
from mpcl.losses import reference
from tests.harness.batches import make_batch
from tests.harness.compare import assert_equal
from tests.harness.memory import LiveBytes
from tests.harness.ranks import run_ranks


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = (nn.Linear(5, 4, dtype=torch.float64) for _ in range(2))
        self.log_scale = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, a, b):
        return self.first(a), self.second(b), self.log_scale.exp()


@pytest.mark.parametrize(
    ("name", "dense", "split"),
    [
        ("ClipLoss", reference.clip_loss, [3, 3, 3]),
        ("RetrievalLoss", reference.retrieval_loss, [2, 2]),
    ],
)
def test_under_ddp_the_towers_and_the_scale_get_the_true_gradient(name, dense, split):
    batch, whole = make_batch(name, split), Towers()
    dense(*whole(*list(batch.arguments.values())[:2])).backward()

    def work(rank):
        model = nn.parallel.DistributedDataParallel(Towers())
        getattr(mpcl, name)()(*model(*list(batch.local(rank).values())[:2])).backward()
        for found, expected in zip(model.parameters(), whole.parameters(), strict=True):
            assert (found.grad - expected.grad).norm() <= 1e-10 * whole.first.weight.grad.norm()

    run_ranks(len(split), work)


@pytest.mark.parametrize("size", [2, 4])
def test_what_a_ring_keeps_for_backward_does_not_grow_with_the_ranks(size):
    def work(rank):
        a, b = (torch.randn(256, 16, requires_grad=True) for _ in range(2))
        with LiveBytes([a, b]) as memory:
            value = mpcl.SigLipLoss(exchange="ring")(a, b, 1.0, 0.0)
        # This rank's two gradients and a few numbers. Another rank's block would be a third.
        assert 2 <= memory.held() / a.nbytes < 2.1
        value.backward()

    run_ranks(size, work)


def test_labels_follow_the_hard_negatives_across_ranks():
    def work(rank):
        passages = torch.eye(12)[6 * rank : 6 * rank + 6]
        return mpcl.RetrievalLoss()(passages[::3], passages, 100.0).item()

    assert max(run_ranks(2, work)) < 1e-20


def test_masked_terms_leave_the_scale_a_finite_gradient():
    make_batch("RetrievalLoss", [4], all_pairs=True).check()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("loss", ["ClipLoss", "SigLipLoss", "RetrievalLoss"])
def test_bfloat16_at_cosines_near_09_and_scale_100(loss, autocast):
    batch = make_batch(loss, [256], width=64, scale=100.0, run=1)
    for name in list(batch.arguments)[:2]:
        batch.arguments[name] = F.normalize(batch.arguments[name] / 3 + torch.ones(64) / 8)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        batch.check(dtype=torch.bfloat16, tolerance=5e-3)


def test_512_identical_pairs_do_not_overflow_float16():
    features = F.normalize(torch.ones(512, 8)).half()
    value = mpcl.SigLipLoss()(features, features, 10.0, 0.0)
    assert_equal(
        value, reference.siglip_loss(features.double(), features.double(), 10.0, 0.0), 1e-5
    )


def test_twins_on_different_ranks():
    def work(rank):
        ids = torch.tensor([[0, 1], [0, 2]])[rank]
        features = torch.eye(3)[ids]
        ignoring = mpcl.ClipLoss(duplicates="ignore")(features, features, 100.0, image_ids=ids)
        assert ignoring < 1e-20
        assert_equal(mpcl.ClipLoss()(features, features, 100.0), math.log(2) / 2, 1e-6)

    run_ranks(2, work)


@pytest.mark.parametrize("ids", ["image_ids", "text_ids"])
def test_one_id_list_alone(ids):
    make_batch("ClipLoss", [6], given=[ids]).check()


def test_the_margin_drops_a_foreign_passage_and_keeps_a_curated_one():
    queries = torch.tensor([[1.0, 0.0], [0.0, 0.0]], dtype=torch.float64)
    passages = torch.tensor([[0.5, 0.0], [0.7, 0.0], [0.7, 0.0]], dtype=torch.float64)
    value = mpcl.RetrievalLoss(margin=0.1)(queries, passages, 1.0, passage_counts=[2, 1])
    assert_equal(value, (math.log(1 + math.exp(0.2)) + math.log(3)) / 2, 1e-12)


def test_a_margin_of_0_keeps_copies_of_the_positive():
    torch.manual_seed(0)
    queries, passages = torch.randn(40, 33), torch.randn(1, 33).expand(40, 33)
    assert_equal(mpcl.RetrievalLoss(margin=0.0)(queries, passages, 1.0), math.log(40), 1e-5)


@pytest.mark.parametrize(
    ("dtype", "epsilon", "tolerance"), [(torch.float16, 0.05, 1e-3), (torch.float32, 0.005, 1e-5)]
)
def test_sinkhorn_where_the_exponential_overflows(dtype, epsilon, tolerance):
    batch = make_batch("swav_loss", [16], width=16, num_crops=2, epsilon=epsilon)
    assert (batch.arguments["scores"].to(dtype) / epsilon).exp().isinf().any()
    batch.check(0, dtype, tolerance=tolerance)


def test_collapse_shows_in_the_entropy():
    loss = mpcl.SwAVLoss(num_crops=2, hard_assignment_steps=5, stats=True)
    loss(torch.randn(1, 8).expand(32, 8))
    assert_equal(loss.stats["assignment_entropy"], math.log(8), 1e-6)
    loss(torch.eye(8).repeat(4, 1))
    assert loss.stats["assignment_entropy"] < 1e-4
