"""NeMo 2.0's losses and exchanges, which need no NeMo."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func

from mpcl.integrations import nemo
from mpcl.losses import reference
from tests.harness.batches import make_batch
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks
from tests.layouts.table import CASES
from tests.megatron.job import Job, Setup, assert_exact, microbatch_by_microbatch


@pytest.mark.parametrize("setup", [Setup(tp=2, dp=2), Setup(pp=2, dp=2), Setup(cp=2, dp=2)])
def test_the_losses_are_megatron_loss_funcs(setup):
    def clip(a, b, scale, _):
        return reference.clip_loss(a, b, scale)

    def work(cluster):
        group = cluster.groups.dp
        for loss, count, dense in (
            (nemo.ClipLoss(), 3, clip),
            (nemo.SigLipLoss(False, group.rank(), 2, group), 4, reference.siglip_loss),
            (nemo.SigLipLoss(world_size=2, bidir=False), 4, reference.siglip_loss),
        ):

            def forward_step(data_iterator, model, loss=loss, count=count):
                def loss_func(output):
                    value, figures = loss(output[:count])
                    assert figures["loss"].shape == ((1,) if count == 3 else ())
                    return value, {"loss": figures["loss"].reshape(1)}

                return model(next(data_iterator)), loss_func

            job = Job(cluster, CASES[0], get_forward_backward_func(), microbatches=2)
            assert_exact(job, microbatch_by_microbatch(dense, 2), forward_step_func=forward_step)

        if setup.pp == 1:
            job.config.calculate_per_token_loss = True
            with pytest.raises(ValueError, match="Set calculate_per_token_loss=False"):
                job.step(forward_step_func=forward_step)

    setup.run(work)


def test_siglip_without_megatrons_groups():
    batch = make_batch("SigLipLoss", [2, 3, 1])

    def work(rank):
        arguments = batch.local(rank)
        value, figures = nemo.SigLipLoss(rank=rank, world_size=3)(tuple(arguments.values()))
        value.backward()
        expected, gradients = batch.dense()
        value /= 7  # as Megatron does
        assert_equal(figures["loss"], expected, 1e-10)
        own = batch.share("text_features", gradients["text_features"], rank)
        assert_equal(arguments["text_features"].grad, 3 * own, 1e-10)

        a, b, scale, _ = arguments.values()
        if rank == 0:  # world_size=1 waits for no one
            alone, _ = nemo.SigLipLoss()((a, b, scale, None))
            assert_equal(alone, reference.siglip_loss(a, b, scale, 0.0), 1e-10)
        with pytest.raises(ValueError, match="world_size is 2, but the data-parallel group has 3"):
            nemo.SigLipLoss(world_size=2)((a, b, scale, None))

    run_ranks(3, work)


@pytest.mark.parametrize("members", [[0, 1, 2, 3], [1, 2, 3], [1, 3], [2]])
def test_the_exchanges_take_global_ranks(members):
    def work(rank):
        group = None if len(members) == 4 else dist.new_group(members)
        if rank not in members:
            return
        left, right = (members[(members.index(rank) + step) % len(members)] for step in (-1, 1))
        x, y = (torch.full((n, 2), rank + 10.0 * n, requires_grad=True) for n in (1, 2))

        received = nemo.neighbour_exchange(left, right, x, group)
        from_right, from_left = nemo.neighbour_exchange_bidir(left, right, x, y, group)
        assert (received == left + 10).all() and not received.requires_grad
        assert (from_right == right + 10).all() and (from_left == left + 20).all()

        (rank * nemo.neighbour_exchange_with_grad(left, right, x, group)).sum().backward()
        assert (x.grad == right).all()
        from_right, from_left = nemo.neighbour_exchange_bidir_with_grad(left, right, x, y, group)
        to_x, to_y = torch.autograd.grad(rank * (from_right.sum() + 10 * from_left.sum()), (x, y))
        assert (to_x == left).all() and (to_y == 10 * right).all()

        if group is not None:
            with pytest.raises(ValueError, match=r"rank 0 is not in the group.*Pass global ranks"):
                nemo.neighbour_exchange(0, 0, x, group)

    run_ranks(4, work)
