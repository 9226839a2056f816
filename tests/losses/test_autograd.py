"""How a loss behaves as a node of the user's graph."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mpcl
from mpcl.comm import metered
from tests.harness.batches import every_option, gradients, make_batch
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks

each_batch = pytest.mark.parametrize("batch", every_option([5]), ids=repr)


@each_batch
def test_the_value_may_be_scaled_in_place_and_the_graph_retained(batch):
    arguments = batch.local(0)
    value = batch.call(arguments)
    assert value._base is None
    value /= 4
    value.backward(retain_graph=True)
    value.backward()
    for name, expected in batch.dense()[1].items():
        assert_equal(arguments[name].grad, expected / 2, 1e-10)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        value.backward()


@each_batch
def test_any_strides_and_inputs_are_left_unchanged(batch):
    arguments = batch.local(0)
    strided = {n: torch.stack([x, x], -1)[..., 0] if x.ndim else x for n, x in arguments.items()}
    value = batch.call(strided)
    torch.testing.assert_close(gradients(value, arguments), batch.dense()[1])
    torch.testing.assert_close(strided, batch.arguments, rtol=0, atol=0)


def test_a_second_derivative_raises():
    x = torch.randn(4, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(mpcl.ClipLoss()(x, x.detach(), 1.0), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient.square().sum() + x.sum()).backward()


def test_backward_never_communicates():
    def work(rank):
        for batch in every_option([2, 3]):
            arguments = batch.local(rank)
            value = checkpoint(batch.call, arguments, use_reentrant=False, exchange="ring")
            with metered() as traffic:
                value.backward()
            assert traffic.operations == 0

    run_ranks(2, work)


@pytest.mark.parametrize("loss", ["ClipLoss", "SigLipLoss", "RetrievalLoss"])
def test_no_matmul_is_spent_on_a_gradient_that_nobody_needs(loss):
    batch = make_batch(loss, [8], width=4, run=1)
    first, second = list(batch.arguments)[:2]

    def matmuls(frozen):
        def in_place(_, a, b, **kwargs):
            return 2 * a[0] * a[1] * b[1]

        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: in_place}) as n:
            batch.call(batch.local(0, frozen=frozen))
        return n.get_total_flops() / (2 * 8 * 8 * 4)

    assert [matmuls(frozen) for frozen in ([], [first], [second])] == [3, 2, 2]
    with torch.no_grad():
        assert matmuls([]) == 1


def test_scalars_of_any_kind_and_features_of_two_dtypes():
    a, b = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3).bfloat16().requires_grad_()
    scale = torch.full((1, 1), 2.0, dtype=torch.float64, requires_grad=True)
    value = mpcl.SigLipLoss()(a, b, scale, -1)
    value.backward()
    assert value == mpcl.SigLipLoss()(a, b.float(), 2.0, torch.tensor(-1))
    assert all(x.grad.shape == x.shape and x.grad.dtype == x.dtype for x in (a, b, scale))


def test_under_inference_mode():
    with torch.inference_mode():
        for batch in every_option([5]):
            assert batch.call(batch.local(0)).isfinite()


def test_a_loss_with_a_group_can_be_copied():
    def work(rank):
        loss = copy.deepcopy(mpcl.ClipLoss(group=dist.group.WORLD, stats=True))
        loss(torch.eye(2), torch.eye(2), 1.0)
        assert loss.stats["candidates"] == 4

    run_ranks(2, work)
