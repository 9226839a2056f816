"""A user's own loss is right, or is refused: in half precision, tile by tile, and with a queue."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mpcl
from mpcl.kernels import tile_size
from mpcl.losses import reference
from mpcl.step import patched
from tests.harness.batches import make_batch
from tests.harness.compare import assert_equal, relative_error
from tests.harness.memory import largest_tensor
from tests.harness.ranks import run_ranks
from tests.layouts.formulas import info_nce


def scaled_dots(a, b, scale):
    return scale * a @ b.T


def taught(queries, passages, logit_scale):
    return mpcl.global_mean(mpcl.cross_entropy(scaled_dots, queries, passages, logit_scale))


def dense(queries, passages, logit_scale):
    return F.cross_entropy(logit_scale * queries @ passages.T, torch.arange(len(queries)))


def pairs_at(loss):
    """256 pairs of width 128 whose loss at a scale of 20 is about `loss`."""
    generator = torch.Generator().manual_seed(0)
    queries, noise = F.normalize(torch.randn(2, 256, 128, generator=generator).double(), dim=2)
    low, high = 0.0, 50.0
    for _ in range(20):
        passages = F.normalize(queries + (middle := (low + high) / 2) * noise)
        low, high = (middle, high) if dense(queries, passages, 20.0) < loss else (low, middle)
    return queries, passages


def gradient_error(function, features, dtype, given, in_step=False):
    """Under autocast to `dtype`, on features in `given`, with a loss scale as float16 needs."""
    x = torch.stack(features).to(given).requires_grad_()
    exact = x.detach().double().requires_grad_()
    dense(*exact, 20.0).backward()
    with torch.autocast("cpu", dtype):
        value = (mpcl.whole_batch(function) if in_step else function)(*x, 20.0)
    (value * 4096).backward()
    return relative_error(x.grad.double() / 4096, exact.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("function", [info_nce, taught])
def test_under_autocast_the_error_is_at_most_twice_dense_cross_entropys(function, dtype):
    for loss in (5, 0.5, 0.05, 0.001):
        features = pairs_at(loss)
        for given, in_step in ((torch.float32, False), (dtype, True)):
            bound = 2 * gradient_error(dense, features, dtype, given)
            assert gradient_error(function, features, dtype, given, in_step) <= bound, (loss, given)


def test_outside_a_step_half_precision_features_are_refused_once_the_terms_cancel():
    dtype = torch.bfloat16
    for function, loss in ((info_nce, 5), (taught, 0.001)):
        features = pairs_at(loss)
        bound = 2 * gradient_error(dense, features, dtype, dtype)
        assert gradient_error(function, features, dtype, dtype) <= bound

    def work(rank):
        own = [x.chunk(2)[rank].to(dtype).requires_grad_(rank == 0) for x in pairs_at(0.001)]
        with pytest.raises(ValueError, match=r"mostly rounding. Use mpcl.cross_entropy"):
            info_nce(*own, 20.0).backward()

    run_ranks(2, work)


@pytest.mark.parametrize("rows", [64, 2048])
def test_a_score_that_reads_its_tile_is_refused_at_any_size(rows):
    def steadied(a, b):
        s = a @ b.T
        return s - s.max(1, keepdim=True).values.detach()

    def hardest(a, b, dim):
        s = a @ b.T
        least = s.topk(min(16, s.shape[dim]), dim).values.amin(dim, keepdim=True)
        return s.masked_fill(s < least, -torch.inf)

    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(0))
    for score, *shared in ((steadied,), (hardest, 0), (hardest, 1)):
        with pytest.raises(ValueError, match="different values in different tiles"):
            mpcl.reduce_pairs(score, x, x, *shared)


def test_a_half_precision_scale_with_a_dimension_reaches_a_function_as_it_is():
    x, scale = F.normalize(torch.randn(8, 4)).bfloat16(), torch.full((1,), 3.0).bfloat16()
    model, loss = nn.Linear(4, 4).bfloat16(), mpcl.whole_batch(taught)
    value = mpcl.cached_backward(model, loss, x.split(4), outputs=lambda y, x: (y, x, scale))
    assert_equal(value, taught(model(x), x, scale), 1e-6)


def test_queues_that_a_function_takes_in_turn_must_be_held_by_a_module():
    queues = [mpcl.Queue(2), mpcl.Queue(2)]
    loss = mpcl.whole_batch(lambda x, task: queues[task].push(x) or x.sum())
    loss(torch.ones(1), 0)
    with pytest.raises(ValueError, match=r"could not tell them apart. Make it an nn.Module"):
        loss(torch.ones(1), 1)


@pytest.mark.parametrize("reduce", ["logsumexp", "sum"])
def test_a_score_that_changes_before_backward_is_refused(reduce):
    dropped = -torch.inf if reduce == "logsumexp" else 0.0

    def thresholded(a, b):
        return (5 * a @ b.T).masked_fill(a @ b.T > limit, dropped)

    def thinned(a, b):
        is_dropped = torch.from_numpy(random.random((len(a), len(b))) < 0.02)
        return (5 * a @ b.T).masked_fill(is_dropped, dropped)

    for seed in range(50):
        random = np.random.default_rng(seed)
        a, b = F.normalize(torch.from_numpy(random.normal(size=(2, 64, 32))).float(), dim=2)
        limit = 0.4
        result = mpcl.reduce_pairs(thresholded, a.requires_grad_(), b, reduce=reduce)
        limit = 0.6
        with pytest.raises(ValueError, match="other values in backward"):
            result.sum().backward()
        with pytest.raises(ValueError, match=r"other values in backward|different values"):
            mpcl.reduce_pairs(thinned, a, b, reduce=reduce).sum().backward()


def test_the_positive_term_of_late_interaction_is_tiled():
    queries, passages = (torch.randn(32, n, 2, requires_grad=True) for n in (320, 1800))
    with largest_tensor() as largest:
        mpcl.LateInteractionLoss()(queries[:8], passages[:8], 1.0).backward()
    assert largest.bytes <= tile_size.CPU_TILE_BYTES


def test_targets_maxima_means_and_assignments_on_uneven_ranks():
    def work(rank):
        def own(x, split):
            return x.split(split)[rank]

        def check(function, dense_function, what):
            """Each gets this rank's or all rows and columns, and gives a value for each row."""
            whole = [x.clone().requires_grad_() for x in (rows, columns)]
            mine = [own(x, n).requires_grad_() for x, n in ((rows, of_rows), (columns, of_columns))]
            found, expected = function(*mine), dense_function(*whole)
            assert_equal(found, own(expected, of_rows), 1e-10, what)
            found.sin().sum().backward()
            expected.sin().sum().backward()
            for x, y, split in zip(mine, whole, (of_rows, of_columns), strict=True):
                assert_equal(x.grad, own(y.grad, split), 1e-10, what)

        torch.manual_seed(0)
        of_rows, of_columns = [5, 0, 4], [2, 9, 3]
        rows, columns = torch.randn(9, 3).double(), torch.randn(7, 3).double().repeat(2, 1)  # ties
        target = torch.randint(14, (9,))
        for exchange in ("gather", "sliced", "ring", "bidir"):
            mine = {"target": own(target, of_rows), "exchange": exchange}
            with patched(tile_size, "CPU_TILE_BYTES", 200):
                check(
                    lambda a, b, x=mine: checkpoint(
                        mpcl.cross_entropy, scaled_dots, a, b, 2.0, use_reentrant=False, **x
                    ),
                    lambda a, b: F.cross_entropy(2 * a @ b.T, target, reduction="none"),
                    exchange,
                )
                check(
                    lambda a, b, x=exchange: mpcl.reduce_pairs(
                        lambda a, b: (a[:, None] * b).sum(2), a, b, reduce="max", exchange=x
                    ),
                    lambda a, b: (a[:, None] * b).sum(2).amax(1),
                    exchange,
                )
        check(lambda a, b: a @ mpcl.global_mean(b, dim=0), lambda a, b: a @ b.mean(0), "mean")

        plan = (rows / 0.5).exp()
        for _ in range(5):
            plan = F.normalize(F.normalize(plan, 1, 0), 1, 1)
        found = mpcl.sinkhorn(own(rows, of_rows).requires_grad_(), epsilon=0.5, iters=5)
        assert not found.requires_grad
        assert_equal(found, own(plan, of_rows), 1e-10)

        a, b = own(rows, of_rows), own(columns, of_columns)
        for call, message in [
            (lambda: mpcl.cross_entropy(scaled_dots, a, b, 1.0), "Pass target"),
            (
                lambda: mpcl.cross_entropy(scaled_dots, a, b, 1.0, target=own(target, of_rows) + 9),
                "must index the 14 columns",
            ),
            (lambda: mpcl.global_mean(a, dim=1), "disagree on the result's shape"),
            (lambda: mpcl.global_mean(a, dim=2 * (rank == 1)), "rank 1: dim=2 names no"),
            (lambda: mpcl.sinkhorn(a, epsilon=1.0 + rank), "disagree on epsilon"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()

    run_ranks(3, work)


@pytest.mark.parametrize("is_list", [False, True])
def test_negatives_are_each_querys_run(is_list):
    batch = make_batch("RetrievalLoss", [6], run=3, given=("passage_ids", "teacher_scores"))

    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries = nn.Parameter(batch.arguments["queries"].clone())
            self.passages = nn.Parameter(batch.arguments["passages"].clone())

        def forward(self, rows):
            runs = self.passages.view(6, 3, -1)[rows]
            negatives = list(runs[:, 1:].unbind(1)) if is_list else runs[:, 1:]
            given = {
                n: batch.arguments[n].view(6, 3)[rows] for n in ("passage_ids", "teacher_scores")
            }
            pair = {"queries": self.queries[rows], "passages": runs[:, 0], "logit_scale": 4.0}
            return pair | given | {"negatives": negatives}

    hooked = mpcl.RetrievalLoss()
    hooked.register_forward_hook(lambda *_: None)
    for loss in (
        mpcl.RetrievalLoss(),
        *(mpcl.MatryoshkaLoss(x, [2, 5]) for x in (mpcl.RetrievalLoss(), hooked)),
    ):
        model, twin = Split(), Split()
        value = mpcl.cached_backward(model, loss, torch.arange(6).split(4))
        expected = loss(**batch.arguments | dict(twin.named_parameters()))
        expected.backward()
        assert_equal(value, expected, 1e-10)
        for found, wanted in zip(model.parameters(), twin.parameters(), strict=True):
            assert_equal(found.grad, wanted.grad, 1e-10)
    assert_equal(
        mpcl.RetrievalLoss()(**Split()(slice(6))),
        reference.retrieval_loss(**batch.arguments),
        1e-10,
    )
    x = torch.ones(4, 2)
    with pytest.raises(ValueError, match=r"negatives must be a tensor of shape \[4, k, 2\]"):
        mpcl.RetrievalLoss()(x, x, 1.0, negatives=x)
    with pytest.raises(ValueError, match=r"passage_ids must have shape \[4, 2\]"):
        mpcl.RetrievalLoss()(x, x, 1.0, negatives=[x], passage_ids=torch.arange(8))


def with_queue(queue):
    """A function that only closes over its queue."""

    def function(x):
        columns = torch.cat([x.detach(), queue.share()])
        queue.push(x)
        return mpcl.global_mean(mpcl.reduce_pairs(lambda a, b: a @ b.T, x, columns))

    return mpcl.whole_batch(function)


def test_a_queue_advances_once_in_each_step_that_counts():
    def work(rank):
        torch.manual_seed(0)
        model, batches = nn.Linear(3, 2).double(), torch.randn(4, 5, 3).double()
        loss, stored = with_queue(queue := mpcl.Queue(7)), torch.empty(0, 2).double()
        for number, batch in enumerate(batches):
            chunks = batch.split([1, 4])[rank].split(2)
            spoiled = mpcl.whole_batch(lambda x, loss=loss: loss(x) * torch.nan)
            assert mpcl.cached_backward(model, spoiled, chunks).isnan()
            model.zero_grad()
            with pytest.raises(ZeroDivisionError):
                mpcl.cached_backward(
                    model, mpcl.whole_batch(lambda x, loss=loss: loss(x) + 1 / rank), chunks
                )
            mpcl.step.Objective(loss).evaluate(model(chunks[0]))
            queue.push(torch.full((rank, 2), torch.nan).double())
            if number == 2:  # as a resumed job has it
                state, loss = copy.deepcopy(loss.state_dict()), with_queue(queue := mpcl.Queue(7))
                loss.load_state_dict(state)

            value, x = mpcl.cached_backward(model, loss, chunks), model(batch).detach()
            assert_equal(value, (x @ torch.cat([x, stored]).T).logsumexp(1).mean(), 1e-10)
            stored = torch.cat([stored, x])[-7:]
            assert_equal(mpcl.all_gather(queue.share()), stored, 1e-10)

    run_ranks(2, work)


def test_a_queues_stored_state_opens():
    queue = mpcl.Queue(4)
    queue.load_state_dict(torch.load(Path(__file__).with_name("queue-state-format-1.pt")))
    assert queue.share().tolist() == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(ValueError, match="the stored queue has length=4"):
        mpcl.Queue(5).load_state_dict(queue.state_dict())


def test_the_statistics_of_losses_in_a_function_reach_the_step():
    clip, siglip = mpcl.ClipLoss(stats=True), mpcl.SigLipLoss(stats=True)
    one = mpcl.whole_batch(lambda x: clip(x, x, 1.0))
    both = mpcl.whole_batch(lambda x: clip(x, x, 1.0) + siglip(x, x, 1.0, 0.0))
    for loss in (one, both):
        mpcl.cached_backward(nn.Linear(2, 2), loss, torch.randn(6, 2).split(2))
    assert one.stats["candidates"] == 6
    assert both.stats["ClipLoss/candidates"] == both.stats["SigLipLoss/candidates"] == 6
