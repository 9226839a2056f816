"""`keep="auto"`: what it keeps, how it recovers, and that sharded engines still prefetch."""

import logging
from functools import partial
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import mpcl
from mpcl.step import Counts, Layout, keep, patched, private, state
from mpcl.step.keep import Budget, Memory, headroom
from tests.harness.compare import assert_equal
from tests.harness.engines import ALONE, ENGINES
from tests.layouts.towers import failing
from tests.step import test_habits as rows
from tests.step.habits import (
    BOTH,
    IMAGES,
    TEXTS,
    batches,
    build,
    check,
    needs_saved_tensors,
    rank,
    towers,
)

GIB = 2**30
EIGHT = batches([BOTH] * 8)


def counting(replays, forward=towers):
    def counted(self, **inputs):
        replays.append(mpcl.is_replay())
        return forward(self, **inputs)

    return counted


def replays_in_each_step(model, replays, chunks, steps=4, **options):
    found = []
    for _ in range(steps):
        replays.clear()
        mpcl.cached_backward(model, mpcl.SigLipLoss(), chunks, **options)
        found.append(sum(replays))
    return found


def test_it_keeps_one_graph_at_first_then_all_and_says_so_once(caplog):
    model = build(counting(replays := [])).double()
    assert replays_in_each_step(model, replays, EIGHT(0)[0]) == [7, 7, 0, 0]
    ((_, level, message),) = caplog.record_tuples
    assert level == logging.WARNING and 'keep="auto" kept the graphs of 8 of 8' in message


def test_a_frozen_tower_runs_once_from_the_first_step():
    model = build(counting(replays := []), frozen=["image"]).double()
    chunks = batches([IMAGES] * 4 + [TEXTS] * 4)(0)[0]
    assert replays_in_each_step(model, replays, chunks, steps=1) == [3]


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("extra", [0, 3])
def test_it_holds_no_more_than_a_plain_step_and_the_headroom(extra, recomputes, monkeypatch):
    def layers(x):
        for _ in range(4):
            x = x.sin()
        return x

    def forward(self, images, texts):
        hidden = self.image(images).repeat(1, 2**12)
        held.append(StorageWeakRef(hidden.untyped_storage()))
        hidden = checkpoint(layers, hidden, use_reentrant=False) if recomputes else layers(hidden)
        features = hidden.unflatten(1, (-1, 4)).mean(1)
        del hidden
        most.append(sum(not x.expired() for x in held))
        return towers(self, None, texts) | {"image_features": features}

    held, most, graph = [], [], 3 * 2**14 * 8 * (1 if recomputes else 4)
    monkeypatch.setattr(keep, "CPU_HEADROOM", (extra + 0.5) * graph)
    model = build(counting(replays := [], forward)).double()
    assert replays_in_each_step(model, replays, EIGHT(0)[0], steps=2) == [7, 7]
    assert max(most) == 1
    assert replays_in_each_step(model, replays, EIGHT(0)[0], steps=2) == [7 - extra] * 2
    assert max(most) == 1 + extra


def test_a_cpu_measures_each_size_of_input_once_in_a_step_with_room_to_spare():
    def forward(self, images, texts):
        watched.append(private.saved_tensors_hooks() is not None)
        return towers(self, images, texts)

    watched, chunks = [], EIGHT(0)[0]
    chunks[5] = {name: x.repeat(2, 1) for name, x in chunks[5].items()}
    replays_in_each_step(build(forward).double(), [], chunks)
    assert all(watched[-16:-8]) and [i for i, x in enumerate(watched[-8:]) if x] == [0, 5]


@needs_saved_tensors
def test_a_tensor_that_the_model_stashes_does_not_hold_its_graph():
    def forward(self, images, texts):
        hidden = self.image(images).sin()
        held.append(StorageWeakRef(hidden.untyped_storage()))
        most.append(sum(not x.expired() for x in held))
        self.auxiliary_loss = (features := hidden.sin()).sum()
        return towers(self, None, texts) | {"image_features": features}

    held, most = [], []
    replays_in_each_step(build(forward).double(), [], EIGHT(0)[0], steps=5, keep=0)
    assert max(most) == 1


@pytest.mark.parametrize(
    ("memory", "needed", "can_recover", "expected"),
    [
        (Memory(80 * GIB, 20 * GIB, 0), 8 * GIB, True, 40),
        (Memory(80 * GIB, 20 * GIB, 0), 8 * GIB, False, 32),
        (Memory(80 * GIB, 60 * GIB, 0), 15 * GIB, True, 0),
        (Memory(8 * GIB, 1 * GIB, 0), 1 * GIB, True, 4),
        (None, 100 * GIB, True, 2),
    ],
)
def test_the_headroom(memory, needed, can_recover, expected):
    assert headroom(memory, needed, can_recover) == expected * GIB


class Device:
    """The sizes that steps of 16 graphs would measure on 80 GiB. A backward takes 3 GiB more."""

    def __init__(self):
        self.model, self.allocated, self.peak = nn.Linear(1, 1), 10 * GIB, 0

    def step(self, graph=4 * GIB):
        class Sized:
            size, is_whole, is_measured = graph, True, True

        with patched(keep, "read_memory", lambda _: Memory(80 * GIB, self.allocated, self.peak)):
            layout = Layout(parts=[self.model], device=torch.device("cpu"))
            budget = Budget(layout, keep.limits("auto"), Counts(16))
            kept = sum(budget.take(number, 0, Sized) for number in range(16))
            self.peak = max(self.peak, self.allocated + kept * graph + 3 * GIB)
            budget.conclude(Counts(16), [graph] * kept, [graph] * (16 - kept))
        assert self.peak <= 68 * GIB
        return kept


def test_it_grows_into_the_measured_headroom_and_gives_way_to_what_else_needs_it():
    device = Device()
    assert device.step() == 1
    device.allocated += 20 * GIB  # the optimizer's state
    assert [device.step() for _ in range(3)] == [1, 8, 8]
    assert device.step(graph=8 * GIB) == 4
    device.allocated += 16 * GIB
    assert device.step() == 3


def with_state():
    def forward(self, images, texts):
        self.calls += 1
        return towers(self, self.norm(F.dropout(images, 0.3)) + self.calls / 10, texts)

    model = build(forward)
    model.norm, model.calls = nn.BatchNorm1d(4), 0
    return model


@pytest.mark.parametrize("engine", [x for x in ("DDP", "ZeRO 2") if x in ENGINES])
def test_out_of_memory_in_any_first_forward_of_one_rank_changes_nothing(engine):
    def run(call):
        job, found = ENGINES[engine](with_state()), []
        torch.manual_seed(rank())
        for step in range(4):
            with failing(job.module.text, call, step == 2 and rank() == 1, torch.OutOfMemoryError):
                value, gradients = job.step(mpcl.SigLipLoss(), rows.EVEN(step, job.dtype)[rank()])
            found += [value, *gradients.values()]
        return [*found, *job.module.buffers(), torch.tensor(job.module.calls), torch.rand(1)]

    def work():
        expected = run(None)
        for call in range(3):
            assert all(map(torch.equal, run(call), expected))

    rows.on_two_ranks(work)


def test_after_running_out_of_memory_later_steps_keep_half():
    model, chunks = build(counting(replays := [])).double(), EIGHT(0)[0]
    replays_in_each_step(model, replays, chunks, steps=2)
    with failing(model.text, 7, kind=torch.OutOfMemoryError):
        assert replays_in_each_step(model, replays, chunks, steps=1) == [8]
    assert replays_in_each_step(model, replays, chunks, steps=1) == [4]


def test_out_of_memory_is_raised_if_it_comes_again_or_forward_communicates():
    def forward(self, images, texts):
        raise torch.OutOfMemoryError("planted")

    with pytest.raises(torch.OutOfMemoryError):
        mpcl.cached_backward(build(counting(calls := [], forward)), mpcl.SigLipLoss(), EIGHT(0)[0])
    assert len(calls) == 2

    def work():
        job = ENGINES["FSDP2"](build())
        with (
            failing(job.module.text, 1, kind=torch.OutOfMemoryError),
            pytest.raises(torch.OutOfMemoryError),
        ):
            job.step(mpcl.SigLipLoss(), rows.EVEN(0)[rank()])

    rows.on_two_ranks(work)


def test_ranks_replay_alike_though_their_headroom_differs():
    def forward(self, images, texts):
        mean = mpcl.all_gather(images).mean(0)  # which no adapter knows of
        return towers(self, images - 0 * mean, texts)

    def work():
        with patched(keep, "CPU_HEADROOM", GIB * rank()):
            job = ENGINES["DDP"](build(counting(replays := [], forward)))
            return replays_in_each_step(job.model, replays, rows.EVEN(0)[rank()])

    assert rows.on_two_ranks(work) == [[2] * 4] * 2


def gradient_by_autograd(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin().square().sum(), x)[0]


@pytest.mark.parametrize("inner", [gradient_by_autograd, torch.func.grad(lambda x: x.sin().sum())])
@pytest.mark.parametrize("kept", ["auto", 2, "1KiB"])
def test_a_forward_may_take_a_gradient_itself(inner, kept):
    make = partial(build, lambda self, images, texts: towers(self, inner(images), texts))
    check(ALONE, make, rows.FOUR, steps=4, keep=kept)


@pytest.mark.parametrize("insured", [state.INSURED_BYTES, 0])
def test_a_large_teacher_that_only_later_microbatches_move(insured, monkeypatch):
    def forward(self, images=None, texts=None):
        if texts is not None:
            self.teacher.data.lerp_(self.image.weight.data.mean(), 0.1)
            texts = texts + self.teacher[:4].clone()
        return towers(self, images, texts)

    def make():
        model = build(forward)
        model.teacher = nn.Parameter(torch.zeros(2**14), requires_grad=False)
        return model

    for module in (state, keep):
        monkeypatch.setattr(module, "INSURED_BYTES", insured)
    check(ALONE, make, batches(rows.APART), steps=5)


@pytest.mark.parametrize("kept", ["auto", "1GiB"])
def test_the_users_saved_tensor_hooks_see_every_kept_graph(kept):
    def packed(kept):
        model, calls = build().double(), count()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (next(calls), x), lambda x: x[1]):
            for _ in range(3):
                start = next(calls)
                mpcl.cached_backward(model, mpcl.SigLipLoss(), EIGHT(0)[0], keep=kept)
        return next(calls) - start, model.image.weight.grad

    (found, gradient), (expected, expected_gradient) = packed(kept), packed("all")
    assert found == expected > 8
    assert_equal(gradient, expected_gradient, 1e-10)


def test_a_constant_buffer_is_copied_once():
    model = build(frozen=["image"]).double()
    model.register_buffer("table", torch.zeros(2**15))
    copies, clone = [], torch.Tensor.clone

    def counted(x, **options):
        copies.append(x.numel())
        return clone(x, **options)

    with patched(torch.Tensor, "clone", counted):
        mpcl.cached_backward(
            model, mpcl.SigLipLoss(), batches([IMAGES, TEXTS] * 8)(0)[0], keep="0B"
        )
    assert copies.count(2**15) == 1


def prefetches(engine, kept):
    """In the backwards of a model's fourth step. Under ZeRO 3, the fetches with a valid trace."""
    model = build(lambda self, images, texts: towers(self, self.b(self.a(images)), texts), "a", "b")
    job, found = ENGINES[engine](model), []
    for step in range(3):
        job.step(mpcl.SigLipLoss(), rows.EVEN(step, job.dtype)[rank()], keep=kept)
    if engine == "FSDP2":
        owner, name = FSDPParamGroup, "_prefetch_unshard"
        own = owner._prefetch_unshard
        counted = staticmethod(lambda *args: found.append(True) or own(*args))
    else:
        owner, name = (
            job.model.optimizer.parameter_offload.get_param_coordinator(),
            "fetch_sub_module",
        )
        own = owner.fetch_sub_module

        def counted(module, forward):
            found.append(not forward and owner.is_complete_trace())
            own(module, forward)

    with patched(owner, name, counted):
        _, gradients = job.step(mpcl.SigLipLoss(), rows.EVEN(3, job.dtype)[rank()], keep=kept)
    return sum(found), gradients["a.weight"]


@pytest.mark.parametrize("engine", [x for x in ("FSDP2", "ZeRO 3") if x in ENGINES])
def test_kept_graphs_prefetch_as_replays_do(engine):
    def work():
        expected, gradient = prefetches(engine, 0)
        assert expected >= 9
        for kept in (1, "all", "auto"):
            found, same = prefetches(engine, kept)
            assert found == expected and torch.equal(same, gradient), (kept, found, expected)

    rows.on_two_ranks(work)
