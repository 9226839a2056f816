"""The recipes in examples/losses, against their dense definitions."""

import copy
import runpy
import sys
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import mpcl
from mpcl.integrations.pipelining import global_batch_step
from tests.harness.compare import assert_equal
from tests.harness.docs import ROOT
from tests.harness.memory import largest_tensor
from tests.harness.ranks import run_ranks

FOLDER = ROOT / "examples/losses"
QUEUE = 20


def recipe(name):
    written = runpy.run_path(str(FOLDER / f"{name}.py"))
    return written["MoCo"](QUEUE) if name == "moco" else written[name]


def others(x):
    return ~torch.eye(len(x), dtype=torch.bool)


def koleo(x):
    x = F.normalize(x)
    nearest = (x @ x.T).masked_fill(~others(x), -2).argmax(1)
    return -((x - x[nearest]).norm(dim=1) + 1e-8).log().mean()


def dino(student_a, student_b, teacher_a, teacher_b, features):
    plan = (torch.cat([teacher_b, teacher_a]).detach() / 0.05).exp()
    for _ in range(3):
        plan = F.normalize(F.normalize(plan, 1, 0, 0), 1, 1, 0)
    return F.cross_entropy(torch.cat([student_a, student_b]) / 0.1, plan) + 0.1 * koleo(features)


def vicreg(a, b):
    spread = sum((1 - (x.var(0) + 1e-4).sqrt()).relu().mean() for x in (a, b)) / 2
    covariance = sum(x.T.cov()[others(x.T)].square().sum() / x.shape[1] for x in (a, b))
    return 25 * F.mse_loss(a, b) + 25 * spread + covariance


def splade(q, p):
    flops = 0.05 * q.mean(0).square().sum() + 0.03 * p.mean(0).square().sum()
    return F.cross_entropy(q @ p.T, torch.arange(len(q))) + flops


def supcon(x, labels):
    x, positives = F.normalize(x), (labels[:, None] == labels) & others(x)
    log_p = (x @ x.T / 0.1).masked_fill(~others(x), -1e4).log_softmax(1)
    return -torch.stack(
        [row[p].mean() for row, p in zip(log_p, positives, strict=True) if p.any()]
    ).mean()


def sampled_softmax(users, items, ids, log_q):
    logits = (users @ items.T - log_q).masked_fill((ids[:, None] == ids) & others(ids), -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(ids)))


class MoCo:
    keys = torch.empty(0, 4).double()

    def __call__(self, queries, keys):
        queries, keys = F.normalize(queries), F.normalize(keys.detach())
        logits = torch.cat([(queries * keys).sum(1, True), queries @ self.keys.T], 1) / 0.2
        self.keys = torch.cat([self.keys, keys])[-QUEUE:]
        return -logits.log_softmax(1)[:, 0].mean()


class Recipe(NamedTuple):
    make_dense: object
    arguments: object


RECIPES = {
    "dino": Recipe(lambda: dino, lambda a, b, _: (a, b, a.detach().cos(), b.detach().cos(), a)),
    "vicreg": Recipe(lambda: vicreg, lambda a, b, _: (a, b)),
    "splade": Recipe(lambda: splade, lambda a, b, _: (F.softplus(a), F.softplus(b))),
    "supcon": Recipe(lambda: supcon, lambda a, b, ids: (a + b, ids)),
    "sampled_softmax": Recipe(
        lambda: sampled_softmax, lambda a, b, ids: (a, b, ids, -(1 + ids).to(a).log())
    ),
    "moco": Recipe(MoCo, lambda a, b, _: (a, b)),
}


class Unlabelled(nn.Sequential):
    def forward(self, x, ids):
        return super().forward(x)


def test_on_uneven_ranks_and_through_a_pipeline_each_equals_one_process():
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        stage, replica = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()
        for name, (make_dense, arguments) in RECIPES.items():
            torch.manual_seed(0)
            whole = nn.Sequential(
                nn.Sequential(nn.Linear(5, 6), nn.Tanh()), nn.Linear(6, 8)
            ).double()
            flat, part = copy.deepcopy(whole), copy.deepcopy(whole[stage])
            wrapped = DistributedDataParallel(Unlabelled(flat))
            own = pipelining.PipelineStage(
                part, stage, 2, torch.device("cpu"), group=mesh["pp"].get_group()
            )
            schedule = pipelining.Schedule1F1B(own, 2)
            dense, (loss, piped) = make_dense(), (mpcl.whole_batch(recipe(name)) for _ in range(2))

            def outputs(x, ids, arguments=arguments):
                return arguments(*x.chunk(2, 1), ids)

            for _ in range(3):
                x, ids = torch.randn(12, 5).double(), torch.randint(6, (12,))
                for model in (whole, flat, part):
                    model.zero_grad()
                expected = dense(*outputs(whole(x), ids))
                expected.backward()

                rows = torch.arange(12).split([5, 1, 0, 6])[rank]
                chunks = [(x[r], ids[r]) for r in rows.split(2)]
                value = mpcl.cached_backward(
                    wrapped, loss, chunks, outputs=lambda y, chunk: outputs(y, chunk[1])
                )
                assert_equal(value, expected, 1e-10, name)
                for found, wanted in zip(flat.parameters(), whole.parameters(), strict=True):
                    assert_equal(found.grad, wanted.grad, 1e-10, name)

                inputs = [x.chunk(2)[replica]] * (stage == 0)
                global_batch_step(
                    schedule,
                    piped,
                    *inputs,
                    target=ids.chunk(2)[replica],
                    outputs=outputs,
                    group=mesh["dp"],
                )
                for found, wanted in zip(part.parameters(), whole[stage].parameters(), strict=True):
                    assert_equal(found.grad, wanted.grad, 1e-10, f"{name} in a pipeline")

    run_ranks(4, work)


@pytest.mark.parametrize("name", RECIPES)
def test_it_holds_no_square_matrix_and_its_script_runs(name, monkeypatch, capsys):
    a, b = torch.randn(2, 3000, 4, requires_grad=True)
    with largest_tensor() as largest:
        recipe(name)(*RECIPES[name].arguments(a, b, torch.arange(3000) % 7)).backward()
    assert largest.bytes < 3000**2

    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.delitem(sys.modules, "demo", raising=False)
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    first, *_, last = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines())
    assert last < first
