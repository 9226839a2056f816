from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import mpcl
from tests.harness.batches import DENSE, make_batch
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks

DIMS, WEIGHTS = (2, 4), (0.5, 2.0)


def dense(batch):
    return replace(batch, prefixes=dict(zip(DIMS, WEIGHTS, strict=True))).dense()


def test_a_subclass_with_its_own_forward_sees_each_prefix():
    class Doubled(mpcl.ClipLoss):
        def forward(self, image_features, text_features, logit_scale):
            return 2 * super().forward(image_features, text_features, logit_scale)

    def work(rank):
        batch, loss = make_batch("ClipLoss", [2, 3]), mpcl.MatryoshkaLoss(Doubled(), DIMS, WEIGHTS)
        assert_equal(loss(**batch.local(rank)), 2 * dense(batch)[0], 1e-10)
        with pytest.raises(mpcl.RankMismatchError, match="rank 1: the features have width 3"):
            loss(*[torch.ones(2, 4 - rank)] * 2, 1.0)

    run_ranks(2, work)


def test_a_hook_on_the_inner_loss_runs_for_each_prefix():
    batch, inner = make_batch("ClipLoss", [5]), mpcl.ClipLoss()
    inner.register_forward_hook(lambda module, arguments, value: 2 * value)
    value = mpcl.MatryoshkaLoss(inner, DIMS, WEIGHTS)(**batch.local(0))
    assert_equal(value, 2 * dense(batch)[0], 1e-10)


def test_default_weights_half_precision_and_stats():
    a, b = torch.randn(2, 6, 8).half()
    loss = mpcl.MatryoshkaLoss(mpcl.ClipLoss(stats=True), [4, 8])
    value = loss(a, b, 5.0)
    assert value.dtype == torch.float32
    assert_equal(value, loss.stats["loss/4"] + loss.stats["loss/8"], 1e-6)
    assert_equal(
        loss.stats["loss/8"],
        DENSE["ClipLoss"](*F.normalize(torch.stack([a, b]).double(), dim=2), 5.0),
        1e-5,
    )


def test_errors_reach_every_rank():
    def work(rank):
        x = torch.ones(2, 8)
        loss = mpcl.MatryoshkaLoss(mpcl.ClipLoss(), [4, 6])
        with pytest.raises(mpcl.RankMismatchError, match="rank 1: the features have width 5"):
            loss(*[x[:, 3 * rank :]] * 2, 1.0)
        with pytest.raises(mpcl.RankMismatchError, match="disagree on dims"):
            mpcl.MatryoshkaLoss(mpcl.ClipLoss(), [4 + rank])(x, x, 1.0)
        x[0, -1] = torch.inf if rank else 0
        assert loss(x, x, 1.0).isnan()

    run_ranks(2, work)
    with pytest.raises(ValueError, match="got SwAVLoss"):
        mpcl.MatryoshkaLoss(mpcl.SwAVLoss(num_crops=2), [4])
    with pytest.raises(ValueError, match="got LateInteractionLoss"):
        mpcl.MatryoshkaLoss(mpcl.LateInteractionLoss(), [2])
    with pytest.raises(ValueError, match="2 dims and 1 weights"):
        mpcl.MatryoshkaLoss(mpcl.ClipLoss(), [2, 4], [1.0])
