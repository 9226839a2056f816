"""A CLIPModel over torch's pipeline schedules, at PP2×DP2 with dropout on."""

import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import mpcl
from mpcl.integrations.pipelining import global_batch_step
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.harness.engines.base import whole
from tests.harness.ranks import merged, run_ranks
from tests.layouts.towers import failing
from tests.trainers.models import LR, VOCABULARY, pairs, rows_of, two_towers

DATA, MICROBATCHES = pairs(32), 4


class Quarter(nn.Module):
    """A part of the model. The rows' numbers travel along, to name the random state."""

    def __init__(self, model, index, states):
        super().__init__()
        names = ["vision_model", "visual_projection", "text_model", "text_projection"]
        self.index, self.states, self.part = index, states, getattr(model, names[index])
        self.logit_scale = nn.Parameter(model.logit_scale.detach()[None]) if index == 3 else None

    def forward(self, images, texts, rows):
        self.states(self.index, int(rows[0]))
        if self.index < 2:
            images = self.part(images)
            return (
                (images.pooler_output if self.index == 0 else F.dropout(images, 0.2)),
                texts,
                rows,
            )
        if self.index == 2:
            texts = texts % VOCABULARY  # torch learns the shapes on uninitialised tensors
            return images.clone(), self.part(texts).pooler_output, rows
        return (
            F.normalize(images),
            F.normalize(F.dropout(self.part(texts), 0.2)),
            self.logit_scale.exp(),
        )


class Stage(nn.ModuleDict):
    def forward(self, *inputs):
        for quarter in self.values():
            inputs = quarter(*inputs)
        return inputs


class Job:
    def __init__(self, mesh, kind, wrap):
        self.mesh, self.drawn, self.forwards = mesh, {}, Counter()
        model = two_towers("clip", dropout=0.2).double().train()
        quarters = [Quarter(model, index, self.note) for index in range(4)]
        twins = [Quarter(copy.deepcopy(model), index, self.restore) for index in range(4)]
        self.twin = Stage({str(x.index): x for x in twins})
        is_single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
        count, rank = 2 if is_single else 4, mesh["pp"].get_local_rank()
        self.modules, stages = [], []
        for index in range(rank, count, 2):
            own = quarters[index * 4 // count :][: 4 // count]
            self.modules.append(Stage({str(x.index): x for x in own}))
            wrapped, group = wrap(self.modules[-1], mesh["dp"]), mesh["pp"].get_group()
            stages.append(
                pipelining.PipelineStage(wrapped, index, count, torch.device("cpu"), group=group)
            )
        self.schedule = kind(stages[0] if is_single else stages, MICROBATCHES)
        torch.manual_seed(dist.get_rank())

    def note(self, *key):
        self.forwards[mpcl.is_replay()] += 1
        if not mpcl.is_replay() and key[1] in self.own_rows:
            self.drawn[key] = torch.get_rng_state()

    def restore(self, *key):
        torch.set_rng_state(self.drawn[key])

    def inputs(self, rows):
        given = rows_of(DATA, rows, torch.float64)
        return given["pixel_values"], given["input_ids"], rows

    def step(self, batch, **options):
        own = batch.chunk(2)[self.mesh["dp"].get_local_rank()]
        self.own_rows = own.tolist()
        self.forwards.clear()
        for module in self.modules:
            module.zero_grad()
        return global_batch_step(
            self.schedule,
            mpcl.ClipLoss(),
            *(self.inputs(own) if self.mesh["pp"].get_local_rank() == 0 else ()),
            target=DATA["text_ids"][own],
            outputs=lambda x, ids: dict(
                zip(mpcl.ClipLoss.positional, x, strict=True), text_ids=ids
            ),
            **options,
        )

    def check_step(self, batch, **options):
        self.drawn.clear()
        value = self.step(batch, **options)
        self.drawn.update(merged(self.drawn))
        self.twin.zero_grad()
        with torch.random.fork_rng():
            a, b, scales = zip(*(self.twin(*self.inputs(x)) for x in batch.split(2)), strict=True)
        expected = reference.clip_loss(
            torch.cat(a), torch.cat(b), scales[0], text_ids=DATA["text_ids"][batch]
        )
        expected.backward()
        if value is not None:
            assert_equal(value, expected, 1e-10)
        twins = dict(self.twin.named_parameters())
        for module in self.modules:
            found, wanted = zip(
                *(
                    (whole({n: p.grad})[n].flatten(), twins[n].grad.flatten())
                    for n, p in module.named_parameters()
                ),
                strict=True,
            )
            assert_equal(torch.cat(found), torch.cat(wanted), 1e-10)
        for module in (*self.modules, self.twin):
            torch.optim.SGD(module.parameters(), LR).step()


def ddp(module, mesh):
    return DistributedDataParallel(module, process_group=mesh.get_group())


def fsdp(module, mesh):
    return fully_shard(module, mesh=mesh)


def new_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))


@pytest.mark.parametrize("name", ["Schedule1F1B", "ScheduleInterleaved1F1B", "ScheduleGPipe"])
def test_two_steps_equal_one_process(name):
    def work(rank):
        mesh = new_mesh()
        for wrap, keep in ((ddp, 0), (ddp, rank), (fsdp, 2), (lambda module, _: module, "all")):
            job = Job(mesh, getattr(pipelining, name), wrap)
            for batch in torch.arange(32).chunk(2):
                job.check_step(batch, keep=keep, group=None if wrap in (ddp, fsdp) else mesh["dp"])
            replays = 0 if keep == "all" else MICROBATCHES - keep
            assert job.forwards == Counter({False: 2 * MICROBATCHES, True: 2 * replays})

    run_ranks(4, work)


def test_the_default_keeps_what_1f1b_holds_and_recovers_memory():
    def work(rank):
        mesh, batch = new_mesh(), torch.arange(16)
        job, stage = Job(mesh, pipelining.Schedule1F1B, ddp), mesh["pp"].get_local_rank()
        for kept in (2 - stage, 2 - stage, MICROBATCHES):
            job.check_step(batch)
            assert job.forwards[True] == 2 * (MICROBATCHES - kept)
        with failing(job.modules[0], 2, rank == 2, torch.OutOfMemoryError):
            job.check_step(batch)
        assert job.forwards[True] == 2 * MICROBATCHES * stage

    run_ranks(4, work)


def test_faults_reach_every_rank_and_a_split_backward_is_refused():
    def work(rank):
        mesh, batch = new_mesh(), torch.arange(16)
        job = Job(mesh, pipelining.Schedule1F1B, ddp)
        job.check_step(batch)
        for culprit, call in ((0, 1), (3, 0), (1, 6), (2, 7)):
            with (
                failing(job.modules[0], call, rank == culprit),
                pytest.raises(OSError, match="planted"),
            ):
                job.step(batch, keep=0)
        with pytest.raises(ValueError, match="the same shapes"):
            job.step(batch[:8])
        job.check_step(batch)

        job = Job(mesh, pipelining.ScheduleInterleavedZeroBubble, lambda module, _: module)
        with pytest.raises(ValueError, match="Pass the data-parallel group"):
            job.step(batch)
        with pytest.raises(ValueError, match="splits its backward"):
            job.step(batch, group=mesh["dp"])

    run_ranks(4, work)
