"""Trains a model for several steps, beside one process that runs each microbatch once, in order."""

from functools import partial
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mpcl
from mpcl.losses import reference
from mpcl.step.private import SHOWS_SAVED_TENSORS
from tests.harness.compare import TOLERANCE, assert_equal
from tests.harness.models import Function

BOTH, IMAGES, TEXTS = ("images", "texts"), ("images",), ("texts",)
needs_saved_tensors = pytest.mark.skipif(
    not SHOWS_SAVED_TENSORS, reason="torch 2.8 does not show what a graph has saved"
)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def batches(*ranks, seed=0):
    """`data(step)[rank]` is a list of chunks, each with three new rows for the towers named."""

    def data(step, dtype=torch.float64):
        generator = torch.Generator().manual_seed(100 * seed + step)

        def chunk(towers):
            return {name: torch.randn(3, 4, generator=generator).to(dtype) for name in towers}

        return [[chunk(towers) for towers in own] for own in ranks]

    return data


def towers(self, images=None, texts=None):
    output = {} if images is None else {"image_features": self.image(images).tanh()}
    if texts is not None:
        scale = self.scale.exp() if hasattr(self, "scale") else 2.0
        output |= {"text_features": self.text(texts).tanh(), "logit_scale": scale}
        output["logit_bias"] = -1.0
    return output


def build(forward=towers, *layers, scale=True, frozen=()):
    torch.manual_seed(0)
    model = Function(forward, **{name: nn.Linear(4, 4) for name in ("image", "text", *layers)})
    if scale:
        model.scale = nn.Parameter(torch.tensor([0.7]))
    for name in frozen:
        getattr(model, name).requires_grad_(False)
    return model


def joined(outputs):
    columns = {name: [x[name] for x in outputs if name in x] for y in outputs for name in y}
    return {name: xs[0] if "logit" in name else torch.cat(xs) for name, xs in columns.items()}


def dense_siglip(outputs):
    names = ("image_features", "text_features", "logit_scale", "logit_bias")
    return reference.siglip_loss(*map(joined(outputs).get, names))


class OneProcess:
    """Plain autograd and SGD in float64. Each rank has a copy of the model, for its own state."""

    def __init__(self, make, ranks, rate):
        self.copies, self._rate = [make().double() for _ in range(ranks)], rate

    def step(self, dense, chunks):
        pairs = zip(self.copies, chunks, strict=True)
        value, gradients = dense([model(**x) for model, own in pairs for x in own]), {}
        value.backward()
        for name, _ in self.copies[0].named_parameters():
            copies = [model.get_parameter(name) for model in self.copies]
            terms = [p.grad for p in copies if p.grad is not None]
            gradients[name] = sum(terms) if terms else None
            for p in copies if terms else ():
                p.grad, p.data = None, p.data - self._rate * gradients[name]
        return value.detach(), gradients


def check(
    engine,
    make,
    data,
    *,
    plain=None,
    loss=None,
    dense=dense_siglip,
    once=None,
    state=(),
    steps=3,
    tolerance=None,
    **options,
):
    """After each step the value, gradients, weights, buffers and the attributes named in `state`
    are those of one process, whose model `plain` makes if it is another than `make`'s.
    """
    engine = engine(make())
    one = OneProcess(plain or make, len(data(0)), engine.learning_rate)
    twin, tolerance = one.copies[rank()], tolerance or TOLERANCE[engine.dtype]
    for step in range(steps):
        chunks = data(step)
        if once:
            options["once"] = once(step, engine.dtype)[rank()]
            chunks = [first + last for first, last in zip(chunks, once(step), strict=True)]
        own = data(step, engine.dtype)[rank()]
        value, gradients = engine.step(loss or mpcl.SigLipLoss(), own, **options)
        expected, expected_gradients = one.step(dense, chunks)
        weights, compare = engine.weights(), partial(_compare, tolerance, step)
        compare("value", value, expected)
        for name, gradient in expected_gradients.items():
            compare(f"gradient of {name}", gradients.get(name), gradient)
        for name, p in twin.named_parameters():
            compare(name, weights[name], p)
        for name, buffer in twin.named_buffers():
            compare(name, engine.module.get_buffer(name), buffer)
        for name in state:
            compare(name, *map(attrgetter(name), (engine.module, twin)))
    return engine


def _compare(tolerance, step, what, actual, expected):
    what = f"step {step + 1}, {what}"
    assert (actual is None) == (expected is None), f"{what}: {actual}, expected {expected}"
    if expected is not None:
        assert_equal(actual, expected, tolerance, what)
