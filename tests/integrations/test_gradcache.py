"""GradCache's decorators."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import mpcl
from mpcl.integrations.gradcache import cached, cat_input_tensor, gather_input_tensor
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks


def encode(model, *, batch):
    hidden = model(F.dropout(batch["x"], 0.5))
    return hidden[:, :3], hidden[:, 3:], hidden.sum(1), torch.arange(len(hidden))


@cat_input_tensor
def contrast(a, *, b, scale):
    return reference.clip_loss(a.double(), b.double(), scale)


@pytest.mark.parametrize("autocast", [False, True])
def test_keywords_several_outputs_dropout_buffers_and_autocast(autocast):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 6))
    expected, chunks = copy.deepcopy(model), [{"x": x} for x in torch.randn(3, 5, 4)]

    def forward(call, model):
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=autocast, cache_enabled=call is not encode):
            outputs = [call(model, batch=chunk) for chunk in chunks]
        contrast([x[0] for x in outputs], b=[x[1] for x in outputs], scale=2.0).backward()
        return outputs

    forward(encode, expected)
    next_draw = torch.rand(3)
    # Outside autocast, in another order, and with two outputs that got no gradient.
    for *reps, closure in reversed(forward(cached(encode, replay_tolerance=0), model)):
        assert all(rep.grad_fn is None for rep in reps)
        closure(reps)
    assert torch.equal(torch.rand(3), next_draw)
    for p, twin in zip(model.parameters(), expected.parameters(), strict=True):
        assert_equal(p.grad, twin.grad, 1e-5)
    assert all(map(torch.equal, model.buffers(), expected.buffers()))


def test_both_passes_within_one_autocast_block():
    model = nn.Linear(3, 1)
    with torch.autocast("cpu"):
        rep, closure = cached(model)(torch.ones(2, 3))
        rep.sum().backward()
        closure(rep)
    assert model.weight.grad.tolist() == [[2, 2, 2]]


def test_misuse_and_a_replay_that_differs_leave_no_gradient():
    weight, generator = torch.ones(4, requires_grad=True), torch.Generator()
    rep, closure = cached(lambda: weight * torch.rand(4, generator=generator))()
    with pytest.raises(ValueError, match="Run the loss's backward first"):
        closure(rep)
    rep.sum().backward()
    with pytest.raises(mpcl.ReplayError, match="differs between the two passes"):
        closure(rep)
    assert weight.grad is None
    with pytest.raises(ValueError, match="a tensor or a tuple of tensors"):
        cached(lambda: {"weight": weight})()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_on_any_axis_of_a_subgroup_with_a_local_gradient(axis):
    def function(a, *, b, c, scale, name):
        assert name == "kept"
        return (scale * a * b.square() + c.sin()).sum()

    def work(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return
        torch.manual_seed(0)
        whole = torch.randn(3, 5, 5, dtype=torch.float64, requires_grad=True)
        rest = {"scale": torch.tensor(2.0), "name": "kept"}
        expected = function(whole[0], b=whole[1], c=whole[2], **rest)
        expected.backward()
        a, b, c = (x.detach().split([2, 3], axis)[rank - 1].requires_grad_() for x in whole)
        keywords = {"b": b, "c": c} if rank == 1 else {"c": c, "b": b}
        value = gather_input_tensor(function, axis, group=group)(a, **keywords, **rest)
        value.backward()
        assert_equal(value, expected, 1e-10)
        for x, gradient in zip((a, b, c), whole.grad, strict=True):
            assert_equal(x.grad, gradient.split([2, 3], axis)[rank - 1], 1e-10)

    run_ranks(3, work)
