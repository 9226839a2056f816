"""The rows of plain PyTorch."""

from functools import partial

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import mpcl
from tests.layouts.table import STEPS, Layout
from tests.layouts.towers import Batch, OneProcess, Towers, whole


def sharded(model, *shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for block in list(model)[:-1]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(wrap, split, rank, cases, two_passes=True):
    for case in cases:
        towers, loss, reference = Towers(case), case.loss(), OneProcess(case)
        model = wrap(towers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(STEPS):
            batch = Batch(split, step)
            weights = {name: whole(p) for name, p in towers.named_parameters()}
            if two_passes:
                value = mpcl.cached_backward(model, loss, batch.chunks(rank), keep=case.keep())
            else:
                value = loss(**model(*batch.chunks(rank)[0]))
                value.backward()
            expected, gradients = reference.solve(batch, weights)
            yield case, step, "value", value, expected
            for name, parameter in towers.named_parameters():
                yield case, step, name, whole(parameter.grad), gradients[name]
            optimizer.step()
            optimizer.zero_grad()


def row(name, wrap, split, **options):
    return Layout(name, len(split), 1e-10, partial(train, wrap, split, **options))


LAYOUTS = [
    row("One process, two passes", lambda model: model, [[3, 0, 1, 5]]),
    row("DDP, one pass", DistributedDataParallel, [[4], [0], [5]], two_passes=False),
    row("DDP, two passes, uneven microbatches", DistributedDataParallel, [[2, 3, 1], [0], [4, 1]]),
    row(
        "FSDP2, two passes, uneven microbatches", lambda model: sharded(model, 2), [[4], [2, 3, 1]]
    ),
    row(
        "FSDP2 on a 2×2 mesh, two passes, uneven microbatches",
        lambda model: sharded(model, 2, 2),
        [[2, 1], [3], [0], [2, 2]],
    ),
]
