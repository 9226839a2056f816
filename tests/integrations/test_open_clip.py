"""The drop-ins against open_clip's own losses, and the factors that docs/migration.md gives."""

import inspect
from functools import partial
from itertools import product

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


def assert_same_arguments(new, old):
    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in listed if p.name != "group"]

    assert parameters(new) == parameters(old)
    assert parameters(new.forward) == parameters(old.forward)


@pytest.mark.parametrize("name", DENSE)
def test_the_same_arguments_and_results_in_one_process(name):
    new, old = getattr(ours, name), getattr(theirs, name)
    assert_same_arguments(new, old)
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


# Captions of these many tokens, padded with 0.
LENGTHS = torch.tensor([4, 1, 3, 2, 4, 1, 1, 0, 0])
LABELS = (torch.arange(36).view(9, 4) % 5 + 1) * (torch.arange(4) < LENGTHS[:, None])


class CoCa(Clip):
    """If `fused`, it reduces its own captions, as open_clip's does when it is given labels."""

    def __init__(self, fused):
        super().__init__()
        self.fused, self.decoder = fused, nn.Parameter(torch.randn(4, 4, 6).double())

    def forward(self, span):
        output, labels = super().forward(ROWS[span]), LABELS[span]
        del output["logit_bias"]
        logits = torch.einsum("rw,wtv->rtv", ROWS[span], self.decoder)
        if not self.fused:
            return output | {"logits": logits, "labels": labels}
        labels = labels.masked_fill(labels == 0, -100)
        entropy, z = theirs.caption_cross_entropy(logits, labels, z_loss=True)
        return output | {"caption_loss_ce": entropy, "caption_loss_z": z, "labels": labels}


def coca_results(loss, span=slice(None), fused=False, wrap=lambda model: model):
    model = CoCa(fused)
    wrapped = wrap(model)
    values = loss(**wrapped(span), output_dict=True)
    (values["contrastive_loss"] + values["caption_loss"]).backward()
    return values | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_all_equal(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert_equal(found[name], x, tolerance, name)


def coca(library, smoothing=0.0, weights=(2.0, 0.5), **options):
    loss = library.CoCaLoss(*weights, **options)
    loss.caption_loss = nn.CrossEntropyLoss(label_smoothing=smoothing)
    return loss


# open_clip rounds its caption terms to float32, whatever the logits' dtype.
ROUNDED = 1e-6
COCA_OPTIONS = [{}, {"z_loss_weight": 0.1}, {"smoothing": 0.2}, {"pad_id": None}]


def test_coca_has_the_same_arguments_and_results_in_one_process():
    assert_same_arguments(ours.CoCaLoss, theirs.CoCaLoss)
    more = [{"weights": (1.0, 0.0)}, {"compute_dtype": "model"}]
    for options, fused, span in product(COCA_OPTIONS + more, (0, 1), (slice(9), slice(7, 9))):
        found, expected = (coca_results(coca(x, **options), span, fused) for x in (ours, theirs))
        assert_all_equal(found, expected, ROUNDED)
    arguments = CoCa(fused=False)(slice(9))
    arguments["logits"] = arguments["logits"].bfloat16()
    for dtype in ("fp32", None):
        found, expected = (coca(x, compute_dtype=dtype)(**arguments) for x in (ours, theirs))
        assert_equal(torch.stack(found), torch.stack(expected), ROUNDED)


def test_coca_gives_the_whole_batchs_gradient_on_unequal_rows_and_tokens():
    def dense(logits, labels, output_dict, **pairs):
        entropy = nn.functional.cross_entropy(logits.transpose(1, 2), labels, ignore_index=0)
        values = {"contrastive_loss": 0.5 * reference.clip_loss(**pairs)}
        return values | {"caption_loss": 2 * entropy, "caption_loss_ce": entropy}

    def work(rank):
        place = {"rank": rank, "world_size": 3}
        run = partial(coca_results, wrap=DistributedDataParallel)
        # The last rank has rows without a token, and then no rows.
        for ends in ((0, 2, 7, 9), (0, 6, 9, 9)):
            span = slice(*ends[rank : rank + 2])
            assert_all_equal(run(coca(ours, **place), span), coca_results(dense), 1e-10)
            for options, fused in product(COCA_OPTIONS, (False, True)):
                expected = coca_results(coca(theirs, **options), fused=fused)
                found = run(coca(ours, **options, **place), span, fused)
                assert_all_equal(found, expected, ROUNDED)

        # The original weighs each rank's captions alike, however many tokens they have.
        old = run(coca(theirs, gather_with_grad=True, **place), slice(3 * rank, 3 * rank + 3))
        assert relative_error(old["decoder"], coca_results(dense)["decoder"]) > 0.1

    run_ranks(3, work)


def test_coca_refuses_on_every_rank_what_it_cannot_join():
    def work(rank):
        loss = ours.CoCaLoss(1.0, 1.0, world_size=2)
        fused, plain = CoCa(fused=True)(slice(4)), CoCa(fused=False)(slice(4))
        for arguments, missing, message in (
            (fused, "labels", "drop --fused-caption-loss"),
            (plain, "labels", "pass logits and labels"),
            (plain, "logit_scale", "logit_scale is missing"),
        ):
            with pytest.raises(ValueError, match=message):
                loss(**arguments | ({missing: None} if rank else {}))
        with pytest.raises(ValueError, match="caption_z_loss=True"):
            coca(ours, world_size=2, z_loss_weight=0.1)(**fused | {"caption_loss_z": None})
        with pytest.raises(mpcl.RankMismatchError, match="the weights"):
            ours.CoCaLoss(1.0, rank, world_size=2)(**plain)
        with pytest.raises(ValueError, match="microbatch_loss"):
            mpcl.cached_backward(DistributedDataParallel(CoCa(fused=False)), loss, [slice(4)])
        loss.caption_loss = nn.CrossEntropyLoss(torch.rand(6).double())
        with pytest.raises(ValueError, match="no option but label_smoothing"):
            loss(**plain)

    run_ranks(2, work)
    for options in ({"z_loss_weight": -1}, {"compute_dtype": "fp16"}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
            ours.CoCaLoss(1.0, 1.0, **options)
