"""With each fix undone a check refuses the step, and in an ordinary step the checks are silent."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import mpcl
from mpcl.comm import metered
from mpcl.step import checks, output, patched, pytorch, replicas, state, wrappers
from mpcl.step.private import SHOWS_SAVED_TENSORS
from tests.harness.compare import assert_equal
from tests.harness.engines import ALONE, ENGINES
from tests.harness.models import Function
from tests.step import test_habits as rows
from tests.step.habits import build, check, rank, towers

DDP_ENGINE = ENGINES["DDP"]


def nothing(*_, **__):
    return None


def with_layout(**changes):
    start = pytorch.PyTorch.__init__

    def changed(self, *args):
        start(self, *args)
        vars(self.layout).update(changes)

    return pytorch.PyTorch, "__init__", changed


NO_AVERAGE = [(replicas.Strays, "_average", nothing)]
# The row, what undoes its fix, and the refusal.
UNDONE = {
    "the wrapper is guessed": (rows.never_wrapped, NO_AVERAGE, "gradient of scale.* differs"),
    "a parameter that no wrapper covers": (
        partial(rows.scale_outside_the_wrapper, DDP_ENGINE, nn.Parameter),
        NO_AVERAGE,
        r"gradient of a parameter of shape \[1\] from outside the model.* differs",
    ),
    "the wrapper is bypassed": (
        partial(check, DDP_ENGINE, build, rows.UNEVEN),
        [(wrappers.Replicas, "reduce", lambda _, backward: backward())],
        "gradient of module.scale.* differs",
    ),
    "requires_grad changes": (
        partial(rows.switching_adapters, DDP_ENGINE, 0),
        [with_layout(may_switch=False)],
        "switches requires_grad of module.text.weight",
    ),
    "the engine is left half way": (
        partial(rows.only_the_once_tower_learns, rows.ONE_UNIT, 0),
        [(wrappers.Shards, "placeholder", nothing), (wrappers.Shards, "reshard", nothing)],
        "image.weight was left gathered",
    ),
    "an unknown container": (
        partial(rows.returning, rows.TextOut, "a callable"),
        [(output, "_fields", nothing)],
        "output 1 is a TextOut that holds a tensor with a graph",
    ),
    "a parameter is written": (
        partial(rows.moco, DDP_ENGINE, rows.in_place, 0),
        [(state.State, "restore", nothing)],
        "text.weight.* changed during the step",
    ),
}
if SHOWS_SAVED_TENSORS:
    UNDONE["a kept graph's buffer is overwritten"] = (
        partial(rows.running_gain, "all"),
        [(state.State, "restore", nothing)],
        r"kept graph of microbatch 0 saved a tensor of shape \[4\]",
    )


@pytest.mark.parametrize("row", UNDONE)
def test_with_its_fix_undone_a_row_is_refused(row):
    scenario, undoing, message = UNDONE[row]

    def work():
        with ExitStack() as stack, pytest.raises((ValueError, mpcl.ReplayError), match=message):
            for patch in undoing:
                stack.enter_context(patched(*patch))
            scenario()

    is_alone = "container" in row or "kept graph" in row
    work() if is_alone else rows.on_two_ranks(work)


def test_an_ordinary_step_has_no_collective_or_sync_for_the_checks():
    def work():
        model = build()
        model.norm = nn.BatchNorm1d(4)
        model.register_buffer("table", torch.zeros(2**15))
        engine, syncs, counts = DDP_ENGINE(model), [], []
        read = torch.Tensor.tolist

        def counted(x):
            syncs.append(x)
            return read(x)

        for step in range(checks.FIRST_AUDITS + 2):
            chunks = rows.EVEN(step)[rank()]
            with metered() as traffic, patched(torch.Tensor, "tolist", counted):
                engine.step(mpcl.SigLipLoss(), chunks, keep=0)
            counts.append((traffic.operations, len(syncs)))
            syncs.clear()
        with metered() as traffic, patched(torch.Tensor, "tolist", counted):
            mpcl.SigLipLoss()(**model(**chunks[0]))
        # Two meetings, and one look at all the replays.
        assert counts[-2:] == [(traffic.operations + 2, len(syncs) + 3)] * 2
        assert counts[0][0] > counts[-1][0]

    rows.on_two_ranks(work)


def test_a_new_mode_gets_an_audit_which_finds_its_habits():
    def forward(self, images, texts):
        if self.text.training:
            rows.in_place(self.text.weight, self.image.weight)
        return towers(self, images, texts)

    def moves(model):
        before = (model.text.weight - model.image.weight).detach()
        mpcl.cached_backward(
            model, mpcl.SigLipLoss(), rows.FOUR(0)[0], keep=0, replay_tolerance=None
        )
        return round(
            float(((model.text.weight - model.image.weight) / before).mean().log() / -1e-3)
        )

    model = build(forward, frozen=["text"]).double().eval()
    assert [moves(model) for _ in range(5)] == [0] * 5
    assert [moves(model.train()) for _ in range(2)] == [4, 4]


def test_a_large_buffer_that_is_first_written_late_is_refused_once():
    def forward(self, images, texts):
        self.table.data += len(writes)
        return towers(self, images, texts)

    model, writes = build(forward).double(), []
    model.register_buffer("table", torch.zeros(2**15))
    step = partial(mpcl.cached_backward, model, mpcl.SigLipLoss(), rows.FOUR(0)[0], keep=0)
    for _ in range(checks.FIRST_AUDITS):
        step()
    writes.append(1)
    with pytest.raises(ValueError, match="begun to write to table"):
        step()
    model.table.zero_()
    step()
    assert model.table.eq(4).all()


def test_hooks_that_a_forward_adds_are_added_once():
    def forward(self, images, texts):
        if not self.is_set_up:
            self.is_set_up = True
            self.image.register_forward_hook(lambda _, __, y: 2 * y)
        return towers(self, images, texts)

    def make():
        model = build(forward)
        model.is_set_up = False
        return model

    for keep in (0, 1, "auto"):
        check(ALONE, make, rows.FOUR, keep=keep)


def own_rows(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


def mean_over_rows(a, b):
    return (a - b).square().sum(1).mean()


def test_a_function_must_give_the_whole_batchs_value():
    def work():
        def step(function, sizes, **options):
            model = Function(
                lambda self, x: (self.image(x), x.flip(1)), image=build().image
            ).double()
            x = torch.randn(16, 4, generator=torch.Generator().manual_seed(1)).double()
            expected = function(*model(x))
            (gradient,) = torch.autograd.grad(expected, model.image.weight)
            own = x.split(sizes)[rank()].split(3)
            value = mpcl.cached_backward(DDP(model), mpcl.whole_batch(function, **options), own)
            return (value, expected), (model.image.weight.grad, gradient)

        for function, sizes, reason in (
            (own_rows, [8, 8], "dealt to other ranks"),
            (mean_over_rows, [12, 4], "different numbers of rows"),
        ):
            with pytest.raises(ValueError, match=f"differs between the ranks.*{reason}.*gather="):
                step(function, sizes)
            step(function, sizes, gather=False)
            for pair in step(function, sizes, gather=True):
                assert_equal(*pair, 1e-10)
        for pair in step(mean_over_rows, [8, 8]):
            assert_equal(*pair, 1e-10)

    rows.on_two_ranks(work)


class Centred(nn.Module):
    """DINO's centre: a plain mean over rows, with a running mean over all ranks."""

    def __init__(self, group=None):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4).double())
        self.group, self.calls = group, 0

    def forward(self, a, b):
        value = (a - self.centre).square().mean() * (1 + self.calls)
        self.centre.lerp_(mpcl.global_mean(a.detach(), self.group, dim=0), 0.5)
        self.calls += 1
        return value


def test_a_term_over_one_ranks_rows_is_refused_however_it_hides():
    def steps(function, count=8, dtype=torch.float64, times=3, **options):
        model, loss = nn.Linear(4, 4).to(dtype), mpcl.whole_batch(function, **options)
        for step in range(times):
            x = torch.randn(2, count, 4, generator=torch.Generator().manual_seed(step)).to(dtype)
            value = mpcl.cached_backward(model, loss, [x[rank()]], outputs=lambda y, x: (y, x))
        return value, model(x.flatten(0, 1)), x.flatten(0, 1)

    def flat(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return own_rows(F.normalize(a), F.normalize(b))

    class Barlow(nn.BatchNorm1d):
        def forward(self, a, b):
            return (super().forward(a).T @ super().forward(b) / len(a)).square().sum()

    def work():
        def against_own_share(a, b):
            negatives = torch.cat([b[:0], queue.share()])
            queue.push(b)
            return torch.cat([(a * b).sum(1, True), a @ negatives.T], 1).logsumexp(1).mean()

        torch.manual_seed(0)
        queue, centred = mpcl.Queue(32), Centred()
        for function, *how in (
            (flat, 256, torch.float32),
            (Barlow(4, affine=False).double(),),
            (against_own_share,),
            (lambda a, b: (a - b).square().sum(),),
            (lambda a, b: (a @ b.T).logsumexp(1).mean(), 1),
            (lambda a, b: centred(a, b),),  # whose state cannot be put back
        ):
            with pytest.raises(ValueError, match=r"differs between the ranks.*gather="):
                steps(function, *how)

        steps(own := Centred())
        assert own.calls == 3
        with pytest.raises(ZeroDivisionError):
            steps(failing := FailsAtTheEnd())
        assert failing.calls == 0 and not failing.centre.any()

        everyone, alone = (mpcl.ClipLoss(group=x) for x in (torch.distributed.group.WORLD, "local"))
        for function, gather in (
            (
                lambda a, b, group=None: mpcl.ClipLoss(group=group)(a, b, 1) + a.square().mean(),
                None,
            ),
            (lambda a, b, group=None: (alone if group else everyone)(a, b, 1), True),
        ):
            value, *whole = steps(function, gather=gather)
            assert_equal(value, function(*whole, "local"), 1e-10)

    class FailsAtTheEnd(Centred):
        def forward(self, a, b):
            return super().forward(a, b) * (1 / rank())

    rows.on_two_ranks(work)
