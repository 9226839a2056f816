"""The CPU's shortcuts are taken in ordinary training, and are accurate whenever they are taken."""

import pytest
import torch
import torch.nn.functional as F

from mpcl.kernels import Softmax, shortcuts
from tests.kernels.contract import Contract, batch_of, pairs


@pytest.fixture(autouse=True, params=["exp", "exp2"])
def each_exponential(request, monkeypatch):
    monkeypatch.setattr(shortcuts, "is_amd", lambda: request.param == "exp2")


def tiles():
    """Logits around many centres, with many spreads, some with one row far from the rest."""
    generator = torch.Generator().manual_seed(0)
    for centre in (-200, -80, -60, -44, -20, 0, 15, 40, 68, 80, 200):
        for spread in (0.1, 3, 15, 60):
            for outlier in (0, -40, -90):
                logits = centre + spread * torch.randn(12, 20, generator=generator)
                logits[3] += outlier
                yield logits


def assert_some_taken_and_some_declined(results):
    assert 5 < sum(result is not None for result in results) < len(results) - 5


def test_shared_lse():
    results = [shortcuts.shared_lse(logits, torch.empty(12, 20)) for logits in tiles()]
    assert_some_taken_and_some_declined(results)
    for logits, both in zip(tiles(), results, strict=True):
        for dim, lse in zip((1, 0), both or (), strict=False):
            exact = (logits.double().logsumexp(dim) - lse.max).exp()
            torch.testing.assert_close(lse.sum.double(), exact, rtol=1e-6, atol=0)
            assert (lse.sum - 1).abs().max() < 1e-4


@pytest.mark.parametrize("log_weight", [0.0, -10.0, -30.0])
def test_shared_softmax(log_weight):
    results = []
    for logits in tiles():
        rows, columns = (Softmax(x, 0 * x + log_weight) for x in (logits.amax(1), logits.amax(0)))
        exact = sum(
            (logits.double() - softmax.max.unsqueeze(dim) + log_weight).exp()
            for dim, softmax in ((1, rows), (0, columns))
        )
        results.append(shortcuts.shared_softmax(logits, rows, columns, torch.empty(12, 20)))
        if (found := results[-1]) is not None:
            assert ((found - exact).abs().sum(1) <= 1e-6 * exact.sum(1)).all()
            assert found.min() >= torch.finfo(torch.float32).tiny
    assert_some_taken_and_some_declined(results)


def test_shared_softplus():
    results = []
    for logits in tiles():
        x = logits.clamp(min=shortcuts.LOWEST_EXPONENT[torch.float32])
        results.append(shortcuts.shared_softplus(x, torch.empty(12, 20)))
        if results[-1] is not None:
            exact = -F.logsigmoid(-logits.double()).sum(), logits.double().sigmoid()
            assert abs(results[-1] - exact[0]) <= 1e-6 * exact[0]
            assert (x - exact[1]).abs().sum() <= 1e-6 * exact[1].sum()
    assert_some_taken_and_some_declined(results)


@pytest.mark.parametrize(
    ("loss", "name"),
    [("ClipLoss", "shared_lse"), ("ClipLoss", "shared_softmax"), ("SigLipLoss", "shared_softplus")],
)
def test_a_trained_batch_at_scale_100_takes_them(monkeypatch, loss, name):
    shortcut, results = getattr(shortcuts, name), []
    monkeypatch.setattr(shortcuts, name, lambda *x: results.append(shortcut(*x)) or results[-1])
    batch = batch_of(loss, *pairs(512, 512, common=0.1, alike=0.2), 100.0, -22.0)
    Contract().check(batch, torch.float32)
    assert results and all(result is not None for result in results)
