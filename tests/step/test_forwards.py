"""`keep`, towers apart and `once` save forwards, and change nothing else."""

import logging
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mpcl
from mpcl.losses import reference
from tests.harness.batches import make_batch
from tests.harness.compare import TOLERANCE, assert_equal
from tests.harness.counts import counting_handshakes
from tests.harness.engines import ENGINES
from tests.harness.models import Function
from tests.harness.ranks import run_ranks
from tests.layouts.table import CASES, ONCE_CASES, STEPS
from tests.layouts.towers import CLIP, Batch, OneProcess, Towers, failing

SIGLIP = CASES[1]


@contextmanager
def counting(towers):
    """How often each tower ran, a replay counting under its capital letter."""
    counts = Counter()

    def hook(_, inputs):
        names = [name for name, x in zip("ab", inputs[0], strict=False) if x is not None]
        counts.update(name.upper() if mpcl.is_replay() else name for name in names)

    with towers[0].register_forward_pre_hook(hook):
        yield counts


def check(engine, reference, batch, loss, chunks, **options):
    before = engine.weights()
    with counting(engine.module) as counts:
        value, gradients = engine.step(loss, chunks, **options)
    expected, expected_gradients = reference.solve(batch, before)
    assert_equal(value, expected, TOLERANCE[engine.dtype], "value")
    for name, gradient in gradients.items():
        assert_equal(gradient, expected_gradients[name], TOLERANCE[engine.dtype], name)
    return counts


@pytest.mark.parametrize("name", ENGINES)
def test_once_and_towers_apart_with_ids_and_uneven_ranks(name):
    def work(rank):
        a_sizes, b_sizes = ([3, 0, 1, 3], [4])[rank], ([5, 2], [1, 2, 1])[rank]
        # Where forward communicates, a rank fills its missing turns with replays.
        pads = name in ("FSDP2", "ZeRO 3")
        for case, keep in zip(ONCE_CASES, (0, 1, "all"), strict=True):
            engine, loss, reference = ENGINES[name](Towers(case)), case.loss(), OneProcess(case)
            for step in range(STEPS):
                batch = Batch([[7], [4]], step, engine.dtype)
                a, b = batch.tower("a", rank, a_sizes), batch.tower("b", rank, b_sizes)
                with counting_handshakes() as handshakes:
                    counts = check(engine, reference, batch, loss, b, once=a, keep=keep)
                turns = 3 if pads else len(b)
                replays = turns - len(b) + (0 if keep == "all" else turns - keep)
                assert counts == Counter(a=len(a), A=pads * (4 - len(a)), b=len(b), B=replays)
                assert len(handshakes) == 3 or case.name == "MatryoshkaLoss"

        engine, batch = ENGINES[name](Towers()), Batch([[7], [4]], 0, engine.dtype)
        a = batch.tower("a", rank, ([3, 4], [0, 4])[rank])
        with counting_handshakes() as handshakes:
            chunks = a + batch.tower("b", rank, b_sizes)
            counts = check(engine, OneProcess(), batch, CLIP.loss(), chunks, keep=2)
        assert counts["a"] == 2 and counts["A"] == 0 and len(handshakes) == 3

    run_ranks(2, work)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("SigLipLoss", {"given": ("image_ids", "text_ids")}),
        ("SigLipLoss", {"given": ("image_ids",), "duplicates": "ignore"}),
        ("RetrievalLoss", {"run": 1}),
        ("RetrievalLoss", {"given": ("query_ids",), "margin": 0.1}),
        (
            "RetrievalLoss",
            {"given": ("passage_counts", "query_ids", "passage_ids", "teacher_scores")},
        ),
    ],
    ids=str,
)
def test_once_gives_every_option_its_gradient_and_its_figures(loss, options):
    def work(rank):
        batch = make_batch(loss, [5, 0, 7], **options)
        module = getattr(mpcl, loss)(**batch.options, stats=True)
        arguments, first = batch.local(rank), module.positional[0]
        module(**arguments).backward()
        expected, stats = {n: x.grad for n, x in arguments.items()}, module.stats
        arguments = batch.local(rank)
        once = [{first: x} for x in arguments[first].split(3)]
        others = {name: x for name, x in arguments.items() if name != first}
        value = mpcl.cached_backward(Function(lambda _, **x: x), module, [others], once=once)
        assert_equal(value, batch.dense()[0], 1e-10)
        assert stats and stats.keys() == module.stats.keys()
        for name, x in [*stats.items(), *expected.items()]:
            if x is not None:
                assert_equal(
                    module.stats[name] if name in stats else arguments[name].grad, x, 1e-10, name
                )

    run_ranks(3, work)


def test_once_does_not_round_its_rows_to_the_other_sides_dtype_and_passes_on_nan():
    queries, passages = torch.randn(6, 8, requires_grad=True), torch.randn(6, 8).bfloat16()
    loss, model = mpcl.RetrievalLoss(margin=0.5), Function(lambda _, **x: x)

    def step():
        others, queries.grad = {"passages": passages, "logit_scale": 2.0}, None
        once = [{"queries": x} for x in queries.split(3)]
        return mpcl.cached_backward(model, loss, [others], once=once)

    expected = reference.retrieval_loss(queries.double(), passages.double(), 2.0, margin=0.5)
    assert_equal(step(), expected, 1e-5)
    assert_equal(queries.grad, torch.autograd.grad(expected, queries)[0], 1e-5)
    passages[0, 0] = torch.inf
    assert step().isnan() and queries.grad[:3].isnan().all()


def test_faults_with_once_reach_every_rank():
    def work(rank):
        engine, loss = ENGINES["DDP"](Towers(SIGLIP)), SIGLIP.loss()
        batch = Batch([[4], [4]])
        a, b = batch.tower("a", rank, 2), batch.tower("b", rank, 2)
        for wrong, message in (
            (a[:1], "gave 2 rows of image_features, and the other microbatches call for 4"),
            (a * 2, "gave 6 rows"),
            (batch.chunks(rank), "must return only image_features"),
            ([], "empty on some ranks only"),
        ):
            with pytest.raises(ValueError, match=message):
                engine.step(loss, b, once=wrong if rank else a)
        for call in range(6):
            with failing(engine.module[1], call, rank), pytest.raises(OSError, match="planted"):
                engine.step(loss, b, once=a)
        with pytest.raises(ValueError, match="only its microbatches may return image_features"):
            engine.step(loss, batch.chunks(rank), once=a)
        batch = Batch([[4], [4]], 1)
        a, b = batch.tower("a", rank, 2), batch.tower("b", rank, 2)
        check(engine, OneProcess(SIGLIP), batch, loss, b, once=a)

    run_ranks(2, work, timeout=60)


class Halved(mpcl.SigLipLoss):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) / 2


@pytest.mark.parametrize(
    "loss",
    [
        CLIP.loss(),
        CASES[2].loss(),
        CASES[4].loss(),
        Halved(),
        mpcl.MatryoshkaLoss(Halved(), [2]),
        sum,
    ],
)
def test_a_loss_that_cannot_be_split_refuses_once_and_names_keep(loss):
    with pytest.raises(ValueError, match="save their second forward with `keep`"):
        mpcl.cached_backward(nn.Linear(2, 2), loss, [torch.ones(1, 2)], once=[torch.ones(1, 2)])


@pytest.mark.parametrize(
    ("keep", "chunks", "replays"),
    [(0, 4, 4), (1, 4, 3), (9, 4, 0), ("all", 4, 0), ("0B", 4, 4), (0, 1, 0)],
)
def test_keep_saves_as_many_forwards(keep, chunks, replays):
    batch = Batch([[2] * chunks])
    with counting(model := Towers()) as counts:
        value = mpcl.cached_backward(model, CLIP.loss(), batch.chunks(0), keep=keep)
    assert counts == Counter(a=chunks, b=chunks, A=replays, B=replays)
    OneProcess().check(batch, value, model)


@pytest.mark.parametrize("keep", [-1, 1.5, True, None, "12", "12 giga", "ALL"])
def test_a_bad_keep_is_refused(keep):
    with pytest.raises(ValueError, match='"auto", a number of microbatches, "all", or a size'):
        mpcl.cached_backward(Towers(), CLIP.loss(), Batch([[2]]).chunks(0), keep=keep)


def wide_towers(replays):
    """A microbatch of 16 rows saves 64 KiB for each tower that learns, and a little more."""

    def forward(self, tower, x):
        replays.append(tower * mpcl.is_replay())
        return {f"{tower}_features": getattr(self, tower)(x), "logit_scale": 1.0}

    def tower():
        return nn.Sequential(nn.Linear(2, 1024), nn.ReLU(), nn.Linear(1024, 2))

    chunks = [(name, x) for name in ("text", "image") for x in torch.randn(4, 16, 2)]
    return Function(forward, image=tower(), text=tower()), chunks


@pytest.mark.parametrize(("size", "kept"), [("63KiB", 0), ("70 kB", 1), ("0.2MiB", 3), ("1GB", 8)])
def test_a_size_keeps_what_fits_and_the_first_step_says_so(size, kept, caplog):
    model, chunks = wide_towers(replays := [])
    with caplog.at_level(logging.INFO, "mpcl"):
        for _ in range(2):
            mpcl.cached_backward(model, mpcl.ClipLoss(), chunks, keep=size)
    assert sum(map(bool, replays)) == 2 * (8 - kept)
    (message,) = caplog.messages
    assert f"kept the graphs of {kept} of 8 microbatches, in {kept / 16:.1f} MiB" in message
    assert kept == 8 or f"the other {8 - kept} would take {(8 - kept) / 16:.1f} MiB more" in message


def test_under_any_size_a_frozen_tower_runs_once():
    model, chunks = wide_towers(replays := [])
    model.image.requires_grad_(False)
    mpcl.cached_backward(model, mpcl.ClipLoss(), chunks, keep="0B")
    assert "".join(replays) == "text" * 4


@pytest.mark.parametrize("keep", [0, 1, 2, "all", "600B"])
def test_buffers_and_generators_end_as_after_one_pass(keep):
    def run(step):
        torch.manual_seed(0)
        model = Function(
            lambda self, x: (self.norm(F.dropout(x)), x, 2.0), norm=nn.BatchNorm1d(4)
        ).double()
        # Under the size, the second is replayed between two that are kept.
        step(model, torch.randn(24, 4).double().split([3, 18, 3]))
        return [torch.rand(()), *model.buffers(), *(p.grad for p in model.parameters())]

    def plain(model, chunks):
        reference.clip_loss(
            torch.cat([model(x)[0] for x in chunks]), torch.cat(chunks), 2.0
        ).backward()

    found = run(lambda model, x: mpcl.cached_backward(model, mpcl.ClipLoss(), x, keep=keep))
    for x, expected in zip(found, run(plain), strict=True):
        assert_equal(x, expected, 1e-10)
