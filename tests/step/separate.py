"""Towers on separate ranks under any engine without a pipeline, and one process beside them."""

import copy
from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from mpcl.losses import reference
from tests.harness.compare import assert_equal

ROWS, WIDTH, CLIP_NORM, LR = 7, 4, 0.05, 0.5


class Tower(nn.Module):
    """`gives(features, rows, scale)` makes its arguments."""

    def __init__(self, seed, gives):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, WIDTH))
        self.gives, self.scale = gives, nn.Parameter(torch.tensor([2.0]))

    def forward(self, x, rows):
        return self.gives(self.layers(x.to(self.scale)) + 0 * self.scale, rows, self.scale * 1)


def images(x, rows, scale):
    return {"image_features": x, "logit_scale": scale}


def texts(x, rows, scale):
    return {"text_features": x}


@dataclass
class Job:
    """`splits` has, for each tower and each of its ranks in turn, the sizes of its chunks."""

    splits: list
    gives: tuple = (images, texts)
    dense: object = reference.clip_loss
    frozen: tuple = ()

    def __post_init__(self):
        ranks = torch.arange(dist.get_world_size()).split([len(x) for x in self.splits])
        self.ranks = [x.tolist() for x in ranks]
        self.index = next(i for i, x in enumerate(self.ranks) if dist.get_rank() in x)
        self.twins = nn.ModuleList(Tower(*x) for x in enumerate(self.gives)).double()
        for index in self.frozen:
            self.twins[index].requires_grad_(False)
        self.tower = copy.deepcopy(self.twins[self.index])

    def group(self):
        return dist.new_subgroups_by_enumeration(self.ranks)[0]

    def inputs(self, index, step):
        generator = torch.Generator().manual_seed(10 * step + index)
        return torch.randn(ROWS, 3, generator=generator), torch.arange(ROWS)

    def chunks(self, step=0):
        split, replica = self.splits[self.index], self.ranks[self.index].index(dist.get_rank())
        sizes, first = [n for own in split for n in own], sum(map(len, split[:replica]))
        chunks = zip(*(x.split(sizes) for x in self.inputs(self.index, step)), strict=True)
        return list(chunks)[first : first + len(split[replica])]

    def one_process(self, step):
        """Takes a clipped step of SGD. Returns the loss, the terms and the norm."""
        arguments, pairs = {}, defaultdict(list)
        for index, twin in enumerate(self.twins):
            arguments |= twin(*self.inputs(index, step))
            for name, pair in arguments.pop("microbatch_loss", {}).items():
                pairs[name].append(pair)
        terms = {name: sum(x for x, _ in xs) / sum(n for _, n in xs) for name, xs in pairs.items()}
        value = self.dense(**arguments) + sum(terms.values())
        self.twins.zero_grad()
        value.backward()
        norm = nn.utils.clip_grad_norm_(self.twins.parameters(), CLIP_NORM)
        assert norm > 2 * CLIP_NORM
        torch.optim.SGD(self.twins.parameters(), LR).step()
        return value.detach(), terms, norm

    def check(self, take_step, weights, tolerance):
        """`take_step(chunks)` returns the loss and its stats, and `weights()` this tower's."""
        twin = self.twins[self.index]
        for step in range(2):
            before = [weights(), copy.deepcopy(twin.state_dict())]
            value, stats = take_step(self.chunks(step))
            expected, terms, _ = self.one_process(step)
            assert_equal(value, expected, tolerance, "value")
            for name, term in terms.items():
                assert_equal(stats[name], term, tolerance, name)
            found, wanted = (
                torch.cat([(now[name] - old[name]).flatten() for name in before[1]])
                for now, old in zip((weights(), twin.state_dict()), before, strict=True)
            )
            assert_equal(found, wanted, tolerance, "update")
