"""Finite wherever the float64 result is, and as accurate as plain float32 PyTorch or better."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import mpcl
from tests.harness.batches import DENSE, every_option, gradients, leaves, make_batch
from tests.harness.compare import assert_equal, relative_error
from tests.harness.ranks import run_ranks

SCALES = (0.0, 1e-3, 1.0, 100.0, 1000.0, -1.0, -100.0)
SHAPES = {
    "unit rows": lambda x: F.normalize(x),
    "rows of zeros": lambda x: x * (torch.arange(len(x)) % 2)[:, None],
    "all zeros": lambda x: 0 * x,
    "identical rows": lambda x: x[:1].expand_as(x),
    "identical large rows": lambda x: 1e3 * x[:1].expand_as(x),
    "norms of 1e-3": lambda x: 1e-3 * x,
    "norms of 1e3": lambda x: 1e3 * x,
    "mixed norms": lambda x: x * torch.logspace(-3, 3, len(x))[:, None],
}


def results(function, batch):
    arguments = leaves(batch.arguments, torch.float32)
    value = function(arguments)
    return {"value": value.detach()} | gradients(value, arguments)


def check_against_plain_float32(batch):
    value, exact = batch.dense(torch.float32)
    plain = results(lambda x: DENSE[batch.loss](**x, **batch.options), batch)
    a, b, scale = (x.abs().max() for x in list(batch.arguments.values())[:3])
    # The size of the terms that are summed. Where they cancel, a few roundings of it remain in
    # any float32 result, and which of two results is the closer is chance.
    rows, first, second = sum(batch.split), *list(batch.arguments)[:2]
    terms = {"value": 1, first: scale * b, second: scale * a, "logit_scale": a * b, "logit_bias": 1}
    for name, found in results(batch.call, batch).items():
        expected = value if name == "value" else exact[name]
        assert found.isfinite().all(), f"{name} of {batch}"
        rounding = 8 * torch.finfo(torch.float32).eps * (expected.norm() + terms[name] * rows**0.5)
        error, plain_error = (found - expected).norm(), (plain[name] - expected).norm()
        assert error <= 2 * plain_error + rounding, f"{name} of {batch} at scale {scale}"


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("rows", "width"), [(12, 8), (1, 8), (12, 1)])
def test_against_plain_float32(shape, rows, width):
    for scale in SCALES:
        for batch in every_option([rows], width=width, scale=scale):
            if batch.loss != "swav_loss":
                for name in list(batch.arguments)[:2]:
                    batch.arguments[name] = SHAPES[shape](batch.arguments[name])
                check_against_plain_float32(batch)


@pytest.mark.parametrize("shape", SHAPES)
def test_swav_on_degenerate_scores(shape):
    for rows, width in ((12, 8), (1, 8), (12, 1)):
        batch = make_batch("swav_loss", [rows], width=width)
        batch.arguments["scores"] = SHAPES[shape](batch.arguments["scores"])
        plain = results(lambda x, batch=batch: DENSE["swav_loss"](**x, **batch.options), batch)
        found, (value, exact) = results(batch.call, batch), batch.dense(torch.float32)
        for name, expected in {"value": value, **exact}.items():
            error, plain_error = ((x[name] - expected).norm() for x in (found, plain))
            assert error <= 2 * plain_error + 1e-6 * (1 + expected.norm()), name


@pytest.mark.parametrize("loss", [mpcl.ClipLoss(), mpcl.RetrievalLoss()])
@pytest.mark.parametrize("scale", [20.0, 60.0])
def test_a_well_trained_loss_keeps_its_digits(loss, scale):
    features, learnt = torch.eye(8), torch.tensor(scale, requires_grad=True)
    value = loss(features, features, learnt)
    value.backward()
    assert_equal(value, math.log1p(7 * math.exp(-scale)), 1e-5)
    assert_equal(learnt.grad, -7 * math.exp(-scale), 1e-5)


def test_ids_near_the_limits_of_int64():
    limits = torch.iinfo(torch.int64)
    extremes = torch.tensor(
        [limits.min, limits.min + 1, limits.max - 1, limits.max, 0, 1, 2**53 + 1, 2**53]
    )

    def work(rank):
        for batch in every_option([5, 4]):
            batch.arguments |= {
                n: extremes[x % 8] for n, x in batch.arguments.items() if "_ids" in n
            }
            batch.check(rank, exchange="bidir")

    run_ranks(2, work)


def test_float16_under_a_loss_scale_of_65536():
    for batch, size in itertools.product(every_option([300], scale=0.01), (1.0, 1e-3)):
        name = next(iter(batch.arguments))
        batch.arguments = {n: x * size if x.ndim == 2 else x for n, x in batch.arguments.items()}
        arguments = batch.local(0, torch.float16)
        found = gradients(65536 * batch.call(arguments), arguments)[name]
        expected = 65536 * batch.dense(torch.float16)[1][name]
        assert expected.half().isfinite().all()
        assert relative_error(found, expected) <= 1.1 * relative_error(expected.half(), expected), (
            batch
        )
