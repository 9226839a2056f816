"""DDP and its options, FSDP2 and torch.compile."""

import copy
from itertools import count

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

import mpcl
from mpcl.losses import reference
from tests.harness.engines.pytorch import sharded
from tests.harness.models import Function
from tests.harness.ranks import run_ranks
from tests.layouts.towers import CLIP, Batch, OneProcess, Towers
from tests.step.test_exact import assert_same_gradients

UNEVEN = [[2, 1, 3], [4, 2]]


def check_steps(rank, model, towers=None, steps=3, group=None, seed=0, **common):
    for step in range(steps):
        model.zero_grad()
        batch = Batch(UNEVEN, seed + step)
        value = mpcl.cached_backward(model, CLIP.loss(**common), batch.chunks(rank))
        OneProcess(group=group).check(batch, value, towers or model)


def test_three_ranks_of_three_pairs_give_towers_and_scale_the_true_gradient():
    def work(rank):
        model, batch = DDP(Towers()), Batch([[2, 1]] * 3)
        OneProcess().check(
            batch, mpcl.cached_backward(model, CLIP.loss(), batch.chunks(rank)), model
        )

    run_ranks(3, work)


@pytest.mark.parametrize(
    ("options", "syncs"),
    [
        ({}, 3),
        ({"gradient_as_bucket_view": True}, 3),
        ({"find_unused_parameters": True}, 3),
        ({"static_graph": True}, 5),  # its first step syncs each of three chunks
    ],
    ids=str,
)
def test_uneven_chunks_under_ddp_sync_once_per_step(options, syncs):
    def work(rank):
        towers, calls = Towers(), count()
        model = Function(lambda self, *chunk: self.towers(*chunk), towers=towers)
        if options.keys() & {"find_unused_parameters", "static_graph"}:
            model.unused = nn.Linear(2, 2).double()
        model = DDP(model, **options)

        def counting(group, bucket):
            next(calls)
            return allreduce_hook(group, bucket)

        model.register_comm_hook(None, counting)
        check_steps(rank, model, towers)
        return next(calls)

    assert run_ranks(2, work) == [syncs, syncs]


def test_a_wrappers_subgroup_stands_for_group_none():
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "other"))["data"]
        group = mesh.get_group()
        for model in (DDP(Towers(), process_group=group), sharded(Towers(), (), mesh)):
            check_steps(rank // 2, model, steps=1, group=group, seed=rank % 2)

    run_ranks(4, work)


def test_ddp_inside_the_model_and_gradients_summed_by_hand():
    def work(rank):
        check_steps(rank, Function(lambda self, *x: self.ddp(*x), ddp=DDP(Towers())), steps=2)
        with pytest.raises(ValueError, match="engine averages"):
            check_steps(rank, DDP(Towers()), grad_reduction="sum")
        model, batch = Towers(), Batch(UNEVEN)
        value = mpcl.cached_backward(model, CLIP.loss(grad_reduction="sum"), batch.chunks(rank))
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        OneProcess().check(batch, value, model)

    run_ranks(2, work)


class Pair(nn.Module):
    def __init__(self, loss=None):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(4, 3).double(), nn.Linear(4, 3).double()
        self.scale, self.loss = nn.Parameter(torch.tensor([2.0]).double()), loss

    def forward(self, x):
        arguments = self.a(x).tanh(), self.b(x).tanh(), self.scale.exp()
        return self.loss(*arguments) * 1 if self.loss else arguments


def test_a_compiled_model_may_call_a_loss_or_run_in_two_passes():
    def work(rank):
        expected = Pair(reference.clip_loss)
        rows = torch.randn(10, 4).double()
        expected(rows).backward()
        own = rows.split([6, 4])[rank]
        model = torch.compile(DDP(Pair(mpcl.ClipLoss())), backend="aot_eager")
        model(own).backward()
        assert_same_gradients(model, expected)
        model = torch.compile(DDP(Pair()), backend="aot_eager")
        mpcl.cached_backward(model, mpcl.ClipLoss(), own.split(2))
        assert_same_gradients(model, expected)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2

    run_ranks(2, work)


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_buffers_keep_ddps_broadcast_and_ignore_padding(wrap):
    def work(rank):
        model = Function(lambda self, x: (self.norm(x), x, 2.0), norm=nn.BatchNorm1d(4)).double()
        expected = copy.deepcopy(model)
        wrapped = DDP(model) if wrap == "ddp" else sharded(model, ())
        torch.manual_seed(rank)
        for chunks in torch.randn(3, 3 - rank, 5, 4).double():
            if wrap == "ddp":
                for buffer in expected.buffers():
                    dist.broadcast(buffer, 0)
            with torch.no_grad():
                for chunk in chunks:
                    expected(chunk)
            mpcl.cached_backward(wrapped, mpcl.ClipLoss(), chunks)
            for buffer, twin in zip(model.buffers(), expected.buffers(), strict=True):
                assert torch.equal(buffer, twin)

    run_ranks(2, work)
