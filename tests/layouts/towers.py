"""Two small towers with dropout, and the one process that they are compared with."""

import math
from contextlib import contextmanager
from itertools import count

import torch
import torch.distributed as dist
from torch import nn

from tests.harness.compare import assert_equal
from tests.harness.engines.base import whole
from tests.harness.ranks import merged
from tests.layouts.table import CASES, WIDTH

CLIP = CASES[0]
DEPTH = 4
# This rank's dropout masks as they were first drawn, by block, tower and row.
_drawn = {}


class Block(nn.Module):
    """A layer of each tower. Rows carry their numbers, so that one process can reuse the masks."""

    generator = None
    masks = None

    def __init__(self, index):
        super().__init__()
        self.index, self.a, self.b = index, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        a, b, rows = inputs
        return self.through("a", a, rows), self.through("b", b, rows), rows

    def through(self, tower, x, rows):
        if x is None:
            return None
        mask = self.mask([(self.index, tower, row) for row in rows.tolist()]).to(x)
        return x + getattr(self, tower)(x).tanh() * mask

    def mask(self, keys):
        if self.masks is not None:
            return torch.stack([self.masks[key] for key in keys])
        if not self.training:
            return torch.ones(len(keys), WIDTH)
        mask = (torch.rand(len(keys), WIDTH, generator=self.generator) > 0.3).float()
        for key, row in zip(keys, mask, strict=True):
            _drawn.setdefault(key, row)
        return mask


class Head(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.log_scale = nn.Parameter(torch.tensor([math.log(3.0)]))
        self.bias = nn.Parameter(torch.tensor([-0.4]))

    def forward(self, inputs):
        a, b, rows = inputs
        a, b = (None if x is None else 0.3 * x for x in (a, b))
        return self.case.of_towers(a, b, self.log_scale.exp(), self.bias, rows % 7)


class Towers(nn.Sequential):
    def __init__(self, case=CLIP, dtype=torch.float64):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            super().__init__(*map(Block, range(DEPTH)), Head(case))
        self.to(dtype)

    def forward(self, a, b, rows):
        return super().forward((a, b, rows))


class Batch:
    """One step's rows, of which replica r holds chunks of `split[r]` rows."""

    def __init__(self, split, seed=0, dtype=torch.float64):
        self.split, total = split, sum(map(sum, split))
        a, b = torch.randn(2, total, WIDTH, generator=torch.Generator().manual_seed(seed))
        self.whole = (a.to(dtype), b.to(dtype), torch.arange(total))
        _drawn.clear()
        rank = dist.get_rank() if dist.is_initialized() else 0
        torch.default_generator.manual_seed(1000 * seed + rank)

    def chunks(self, replica):
        sizes = [rows for own in self.split for rows in own]
        first = sum(map(len, self.split[:replica]))
        chunks = list(zip(*(x.split(sizes) for x in self.whole), strict=True))
        return chunks[first : first + len(self.split[replica])]

    def tower(self, name, replica, sizes):
        """The replica's rows in chunks of `sizes`, with the input of tower `name` alone."""
        columns = (torch.cat(x).split(sizes) for x in zip(*self.chunks(replica), strict=True))
        chunks = zip(*columns, strict=True)
        return [(a, None, rows) if name == "a" else (None, b, rows) for a, b, rows in chunks]


class OneProcess:
    """The whole batch in float64 through a dense loss, with the masks that the ranks drew."""

    def __init__(self, case=CLIP, group=None):
        self.case, self.model, self.dense, self.group = case, Towers(case), case.dense(), group

    def solve(self, batch, weights=None):
        """The value and the gradients, at `weights` or at those of a new model."""
        if weights is not None:
            self.model.load_state_dict(weights)
        masks = merged(_drawn, self.group)
        for block in list(self.model)[:DEPTH]:
            block.masks = masks or None
        self.model.train(bool(masks)).zero_grad()
        a, b, rows = batch.whole
        value = self.dense(**self.model(a.double(), b.double(), rows))
        value.backward()
        return value.detach(), {name: p.grad for name, p in self.model.named_parameters()}

    def check(self, batch, value, model, tolerance=1e-10, factor=1):
        expected, gradients = self.solve(batch)
        assert_equal(value, expected, tolerance, "value")
        found = whole({name: p.grad for name, p in model.named_parameters()}).values()
        for (name, gradient), x in zip(gradients.items(), found, strict=True):
            assert_equal(x, factor * gradient, tolerance, name)

    def check_update(self, engine, batch, take_step, tolerance, clip=None):
        """`take_step()` returns the value, and moves the engine's weights as SGD would."""
        before, value = engine.weights(), take_step()
        expected, gradients = self.solve(batch, before)
        assert_equal(value, expected, tolerance, f"{self.case}, value")
        factor, after = -engine.learning_rate, engine.weights()
        if clip:
            norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
            assert norm > 2 * clip, "the gradient is too small to be clipped"
            factor *= clip / (norm + 1e-6)
        for name, gradient in gradients.items():
            update = after[name] - before[name]
            assert_equal(update, factor * gradient, tolerance, f"{self.case}, {name}")


@contextmanager
def own_generator(block, here=True):
    """The block draws its masks from a generator that no replay restores."""
    block.generator = torch.Generator() if here else None
    try:
        yield
    finally:
        block.generator = None


@contextmanager
def failing(module, call, here=True, kind=OSError):
    """The module's forward raises in its call of this number, counted from 0."""
    calls = count()

    def hook(*_):
        if here and next(calls) == call:
            raise kind("planted")

    with module.register_forward_pre_hook(hook):
        yield
