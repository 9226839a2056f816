"""The drop-ins against open_clip's own losses, and the factors that docs/migration.md gives."""

import inspect
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpcl
from mpcl.integrations import open_clip as ours
from mpcl.losses import reference
from mpcl.tools.bench.libraries import open_clip
from tests.harness.compare import assert_equal, relative_error
from tests.harness.ranks import run_ranks

theirs = open_clip()
ROWS = torch.randn(9, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.Parameter(torch.randn(2, 4, 3).double() / 2)
        self.scalars = nn.Parameter(torch.tensor([0.7, -1.0]).double())

    def forward(self, rows):
        images, texts = rows @ self.towers
        scalars = {"logit_scale": self.scalars[0].exp(), "logit_bias": self.scalars[1]}
        return {"image_features": images, "text_features": texts} | scalars


def results(loss, rows=ROWS, wrap=lambda model: model):
    model = Clip()
    wrapped = wrap(model)
    value = loss(**wrapped(rows))
    value.backward()
    return value.detach(), model.towers.grad, model.scalars.grad


def dense_clip(logit_bias, **arguments):
    return reference.clip_loss(**arguments)


DENSE = {"ClipLoss": dense_clip, "SigLipLoss": reference.siglip_loss}


def assert_dense(name, found, tolerance=1e-10):
    for actual, expected in zip(found, results(DENSE[name]), strict=True):
        assert_equal(actual, expected, tolerance, name)


@pytest.mark.parametrize("name", DENSE)
def test_the_same_arguments_and_results_in_one_process(name):
    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in listed if p.name != "group"]

    new, old = getattr(ours, name), getattr(theirs, name)
    assert parameters(new) == parameters(old)
    assert parameters(new.forward) == parameters(old.forward)
    assert_dense(name, results(new()))
    arguments = Clip().float()(ROWS.float()) | {"logit_bias": None, "output_dict": True}
    found, expected = new()(**arguments), old()(**arguments)
    assert found.keys() == expected.keys()
    assert_equal(found["contrastive_loss"], expected["contrastive_loss"], 1e-5)
    arguments["text_features"] = arguments["text_features"].bfloat16()
    assert_equal(new()(**arguments)["contrastive_loss"], expected["contrastive_loss"], 2**-8)


def test_every_option_gives_the_true_gradient_and_the_originals_give_the_documented_factor():
    def work(rank):
        place = {"rank": rank, "world_size": 3}
        run = partial(results, rows=ROWS.chunk(3)[rank], wrap=DistributedDataParallel)
        _, true_towers, true_scalars = results(dense_clip)
        for options, factor in {(0, 0): 1 / 3, (0, 1): 1, (1, 1): 1, (1, 0): None}.items():
            assert_dense("ClipLoss", run(ours.ClipLoss(*options, **place)))
            _, towers, scalars = run(theirs.ClipLoss(*options, **place))
            assert_equal(scalars, true_scalars, 1e-10)
            if factor:
                assert_equal(towers, factor * true_towers, 1e-10)
            else:
                assert (
                    relative_error(towers / towers.norm(), true_towers / true_towers.norm()) > 0.01
                )
        for dist_impl in (None, "bidir", "shift", "reduce", "gather"):
            assert_dense("SigLipLoss", run(ours.SigLipLoss(dist_impl=dist_impl, **place)))
            value, *gradients = run(theirs.SigLipLoss(dist_impl=dist_impl, **place))
            dist.all_reduce(value)
            assert_dense("SigLipLoss", (value / 3, *gradients), 1e-5)  # it computes in float32

    run_ranks(3, work)


@pytest.mark.parametrize("name", DENSE)
def test_validation_on_one_rank_a_subgroup_and_two_passes(name):
    def work(rank):
        loss, group = getattr(ours, name), dist.new_group([1, 2])
        if rank == 0:
            assert_dense(name, results(loss()))
            with pytest.raises(ValueError, match=r"world_size is 2, but .* has 3 ranks"):
                results(loss(world_size=2))
            return
        model = Clip()
        wrapped = DistributedDataParallel(model, process_group=group)
        chunks = ROWS.split([6, 3])[rank - 1].split(2)
        value = mpcl.cached_backward(wrapped, loss(group=group), chunks)
        assert_dense(name, (value, model.towers.grad, model.scalars.grad))
        # The model's other form: a tuple of four.
        model.zero_grad()
        model.register_forward_hook(lambda _, __, output: tuple(output.values()))
        value = mpcl.cached_backward(wrapped, loss(group=group), chunks)
        assert_dense(name, (value, model.towers.grad, model.scalars.grad))

    run_ranks(3, work)


def test_an_unknown_dist_impl():
    with pytest.raises(ValueError, match="dist_impl must be"):
        ours.SigLipLoss(dist_impl="ring")
