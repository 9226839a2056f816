"""`cached_backward` gives the gradient of the whole batch, whatever the chunks hold."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpcl
from mpcl.losses import reference
from mpcl.step import RandomState
from tests.harness.batches import every_option
from tests.harness.compare import assert_equal, relative_error
from tests.harness.models import Function
from tests.harness.ranks import run_ranks
from tests.layouts.table import CASES, WIDTH
from tests.layouts.towers import CLIP, Batch, OneProcess, Towers


def assert_same_gradients(model, expected, tolerance=1e-10):
    for (name, p), twin in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert_equal(p.grad, twin.grad, tolerance, name)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.sampled_from(CASES), st.lists(st.integers(0, 4), max_size=5), st.integers(0, 99))
def test_any_split_into_chunks(case, sizes, seed):
    model, batch = Towers(case), Batch([[*sizes, 3]], seed)
    value = mpcl.cached_backward(model, case.loss(), (chunk for chunk in batch.chunks(0)))
    assert value.shape == () and not value.requires_grad
    OneProcess(case).check(batch, value, model)


@pytest.mark.parametrize("batch", every_option([2, 0, 4, 1]), ids=lambda batch: batch.loss)
def test_every_option_is_merged(batch):
    batch, options = copy.deepcopy(batch), dict(batch.options)
    batch.arguments.pop("queue_scores", None)
    if options.pop("hard", False):
        options["hard_assignment_steps"] = 1
    loss = getattr(mpcl, batch.loss.replace("swav_loss", "SwAVLoss"))(**options)
    expected, gradients = batch.dense()
    leaves = {name: x.requires_grad_(name in gradients) for name, x in batch.arguments.items()}
    model = Function(lambda _, i: {name: batch.share(name, x, i) for name, x in leaves.items()})
    assert_equal(mpcl.cached_backward(model, loss, range(4)), expected, 1e-10)
    for name, gradient in gradients.items():
        assert_equal(leaves[name].grad, gradient, 1e-10, name)


def test_passage_counts_may_be_lists():
    queries, passages = torch.randn(3, 4).double().requires_grad_(), torch.randn(6, 4).double()
    chunks = [(queries[:1], passages[:3], [3]), (queries[1:], passages[3:], [1, 2])]
    model = Function(
        lambda _, q, p, n: {"queries": q, "passages": p, "logit_scale": 2, "passage_counts": n}
    )
    value = mpcl.cached_backward(model, mpcl.RetrievalLoss(), chunks)
    expected = reference.retrieval_loss(queries, passages, 2, passage_counts=[3, 1, 2])
    assert_equal(value, expected, 1e-10)


def test_swav_with_several_heads():
    def heads(self, x):
        return [self.small(x.flatten(0, 1)), self.large(x.flatten(0, 1))]

    model = Function(heads, small=nn.Linear(4, 3, bias=False), large=nn.Linear(4, 5, bias=False))
    expected, crops = copy.deepcopy(model.double()), torch.randn(2, 7, 4).double()
    mpcl.cached_backward(model, mpcl.SwAVLoss(num_crops=2), crops.split(3, 1))
    (sum(reference.swav_loss(x, num_crops=2) for x in expected(crops)) / 2).backward()
    assert_same_gradients(model, expected)


def test_eight_microbatches_of_one_pair_give_the_loss_of_eight_pairs():
    model, batch = Towers(), Batch([[1] * 8])
    value = mpcl.cached_backward(model, CLIP.loss(), batch.chunks(0))
    OneProcess().check(batch, value, model)
    assert value > 1
    assert abs(CLIP.loss()(**model(*batch.chunks(0)[0]))) < 1e-12


def test_the_scale_and_bias_count_once_for_four_chunks_and_gradients_accumulate():
    case = CASES[1]
    model = Towers(case)
    for calls in (1, 2):
        batch = Batch([[2] * 4])
        value = mpcl.cached_backward(model, case.loss(), batch.chunks(0))
        OneProcess(case).check(batch, value, model, factor=calls)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.linear = nn.Embedding(128, 8), nn.Linear(8, 8)

    def forward(self, texts, extra):
        x = torch.stack([self.letters(torch.tensor(list(t.encode()))).mean(0) for t in texts])
        return self.linear(F.dropout(x, 0.5)), self.linear(F.dropout(extra["x"], 0.5)), 2.0


def words_and_their_gradient(autocast):
    """Chunks of strings and dicts, and a model that ran them all with one graph."""
    torch.manual_seed(0)
    texts = [["a cat", "dog"], ["it's $HOME"], ["x", "yy", "zzz"]]
    chunks = [{"texts": part, "extra": {"x": torch.randn(len(part), 8)}} for part in texts]
    model = Words()
    expected, start = copy.deepcopy(model), RandomState()
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        a, b, _ = zip(*(expected(**chunk) for chunk in chunks), strict=True)
    reference.clip_loss(torch.cat(a).double(), torch.cat(b).double(), 2.0).backward()
    next_draw = torch.rand(3)
    start.restore()
    return model, chunks, expected, next_draw


@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_is_replayed_on_strings_and_dicts_and_the_random_state_moves_on(autocast):
    model, chunks, expected, next_draw = words_and_their_gradient(autocast)
    with torch.autocast("cpu", enabled=autocast):
        mpcl.cached_backward(model, mpcl.ClipLoss(), chunks, replay_tolerance=0)
    assert torch.equal(torch.rand(3), next_draw)
    # Under autocast, a gradient may round to the next bfloat16.
    assert_same_gradients(model, expected, 2**-8 if autocast else 1e-5)


def test_control_without_the_random_state_the_gradient_is_wrong(monkeypatch):
    model, chunks, expected, _ = words_and_their_gradient(False)
    monkeypatch.setattr(RandomState, "restore", lambda _: None)
    mpcl.cached_backward(model, mpcl.ClipLoss(), chunks, replay_tolerance=None)
    assert relative_error(model.linear.weight.grad, expected.linear.weight.grad) > 0.1


def test_a_devices_generator_is_saved_too(monkeypatch):
    # Without a GPU, only the calls can be checked.
    device, states = torch.device("cuda", 1), {}
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[device])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda x, device: states.update({device: x}))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    states[device] = "before"
    saved = RandomState([device, torch.device("cpu")])
    states[device] = "after"
    saved.restore()
    assert states == {device: "before"}


def test_buffers_advance_once_per_chunk_and_are_replayed():
    def forward(self, x):
        return self.norm(self.linear(x)), x, 2.0

    linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4, bias=False))
    model = Function(forward, linear=linear, norm=nn.BatchNorm1d(4)).double()
    expected, chunks = copy.deepcopy(model), torch.randn(3, 5, 4).double()
    mpcl.cached_backward(model, mpcl.ClipLoss(), chunks)
    a = torch.cat([expected(chunk)[0] for chunk in chunks])
    reference.clip_loss(a, chunks.flatten(0, 1), 2.0).backward()
    assert_same_gradients(model, expected)
    assert model.norm.num_batches_tracked == 3
    for buffer, twin in zip(model.buffers(), expected.buffers(), strict=True):
        assert torch.equal(buffer, twin)


def test_a_swav_loss_inside_the_model_advances_once_per_step_at_any_world_size():
    case = CASES[3]

    def work(rank, split):
        model = Function(lambda self, *x: self.towers(*x), towers=Towers(case), loss=case.loss())
        model.towers.eval()
        wrapped = DistributedDataParallel(model)
        for step in range(3):
            mpcl.cached_backward(wrapped, model.loss, Batch(split, step).chunks(rank))
        return model.loss.steps.item(), model.loss.queue.tolist()

    ((steps, queue),) = run_ranks(1, work, [[5]])
    assert steps == 3 and torch.tensor(queue).shape == (2, 7, WIDTH)
    for other_steps, other_queue in run_ranks(2, work, [[1, 1, 1], [2]]):
        assert other_steps == 3
        assert_equal(other_queue, queue, 1e-10)


def test_a_microbatch_loss_is_the_mean_over_all_chunks_and_ranks():
    def forward(self, a, b, rows):
        output = self.towers(a, b, rows)
        terms = output["text_features"][rows % 3 > 0].square()
        return output | {"microbatch_loss": (terms.sum(), len(terms))}

    def work(rank):
        model, batch = Function(forward, towers=Towers().eval()), Batch([[3, 1, 2], [1], [5, 0]])
        expected, wrapped = copy.deepcopy(model), DistributedDataParallel(model)
        scaler = torch.amp.GradScaler("cpu", 4.0)
        value = mpcl.cached_backward(wrapped, CLIP.loss(), batch.chunks(rank), scaler=scaler)
        output = expected(*batch.whole)
        total, count = output.pop("microbatch_loss")
        dense = CLIP.dense()(**output) + total / count
        (4 * dense).backward()
        assert_equal(value, dense, 1e-10)
        assert_same_gradients(model, expected)

    run_ranks(3, work)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_plain_callable_gets_lists_and_may_own_a_parameter(by_name):
    def loss(scale, a, b):
        assert [len(part) for part in a] == [2, 3]
        return reference.clip_loss(torch.cat(a), torch.cat(b), scale)

    def forward(self, x):
        return {"b": x, "a": self.linear(x)} if by_name else (self.linear(x), x)

    model = Function(forward, linear=nn.Linear(4, 4), scale=nn.Parameter(torch.tensor(2.0)))
    expected, chunks = copy.deepcopy(model.double()), torch.randn(5, 4).double().split([2, 3])
    scaler = torch.amp.GradScaler("cpu", 8.0)
    mpcl.cached_backward(model, partial(loss, model.scale), chunks, scaler=scaler)
    (8 * loss(expected.scale, list(map(expected.linear, chunks)), chunks)).backward()
    assert_same_gradients(model, expected)


def test_cached_gradients_that_autograd_made_of_one_tensor_are_scaled_once():
    def loss(parts):
        return sum(part.reshape(()) for part in parts) * 3

    x = torch.ones(4, 1, requires_grad=True)
    scaler = torch.amp.GradScaler("cpu", 8.0)
    mpcl.cached_backward(Function(lambda _, part: part), loss, x, scaler=scaler)
    assert x.grad.flatten().tolist() == [24] * 4


def test_float16_gradients_stay_wide_until_the_loss_scale():
    a, b = torch.randn(2, 32, 8, generator=torch.Generator().manual_seed(0)).half()
    wide = a.double().requires_grad_()
    reference.clip_loss(wide, b.double(), 1e-6).backward()
    assert relative_error(wide.grad.half(), wide.grad) > 0.1, "unscaled, it must underflow"
    chunks = zip(a.requires_grad_().split(8), b.split(8), strict=True)
    model, scaler = Function(lambda _, a, b: (a, b, 1e-6)), torch.amp.GradScaler("cpu", 2.0**16)
    mpcl.cached_backward(model, mpcl.ClipLoss(), chunks, scaler=scaler)
    assert_equal(a.grad, wide.grad * 2**16, 2**-10)


def test_an_overflow_on_one_rank_is_no_replay_error_and_every_scaler_skips():
    def work(rank):
        model = DistributedDataParallel(Towers(dtype=torch.float32))
        optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu")
        for overflows in (True, False):
            batch = Batch([[2, 2], [3]], dtype=torch.float32)
            if overflows:
                batch.whole[0][0] = math.inf
            value = mpcl.cached_backward(model, CLIP.loss(), batch.chunks(rank), scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 2**15 and value.isfinite() != overflows
            if not overflows:  # at the first weights, so the other step was skipped
                OneProcess().check(batch, value, model, 1e-5)
            optimizer.zero_grad()

    run_ranks(2, work)


def test_no_graph_outlives_its_chunk():
    class Saved:
        alive = peak = 0

        def __init__(self, x):
            self.x = x.detach()
            Saved.alive += 1
            Saved.peak = max(Saved.peak, Saved.alive)

        def __del__(self):
            Saved.alive -= 1

    def most_saved_tensors(chunks):
        Saved.peak = 0
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.x):
            mpcl.cached_backward(Towers(), CLIP.loss(), Batch([[2] * chunks]).chunks(0))
        return Saved.peak

    assert most_saved_tensors(40) == most_saved_tensors(4) > 0


def test_a_cache_that_is_filled_on_first_use_survives():
    def forward(self, x):
        if not self.filled:
            self.table[:], self.filled = torch.arange(1.0, 3.0), 2
        return self.tower(x) * self.table + self.expanded, x, 1.0

    model = Function(forward, tower=nn.Linear(2, 2))
    model.register_buffer("table", torch.zeros(2), persistent=False)
    model.register_buffer("expanded", torch.ones(1).expand(2))
    model.filled = 0
    mpcl.cached_backward(model, mpcl.ClipLoss(), torch.randn(6, 2).split(3))
    assert model.table.tolist() == [1, 2]


def test_an_iterator_that_reuses_its_tensors():
    model, rows = (
        Function(lambda self, x: (self.tower(x), x, 1.0), tower=nn.Linear(2, 2)),
        torch.randn(6, 2),
    )
    staging = torch.empty(2, 2)
    value = mpcl.cached_backward(model, mpcl.ClipLoss(), map(staging.copy_, rows.split(2)))
    assert_equal(value, mpcl.ClipLoss()(*model(rows)), 1e-6)
