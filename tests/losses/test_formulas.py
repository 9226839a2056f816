"""The built-in losses that are formulas over `reduce_pairs`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mpcl
from mpcl.comm import metered
from mpcl.kernels import forced_route
from tests.harness.batches import PER_PASSAGE, every_formula, gradients, make_batch
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks


def test_a_backward_without_traffic_inference_mode_and_nan():
    def work(rank):
        for batch in every_formula([2, 3]):
            batch.check(rank, stats="all")
            names = [name for name, x in batch.local(0).items() if x.requires_grad]
            arguments = batch.local(rank)
            value = checkpoint(batch.call, arguments, use_reentrant=False)
            with metered() as traffic:
                value.backward()
            with torch.inference_mode():
                assert_equal(batch.call(batch.local(rank)), value, 1e-10)
            assert traffic.operations == 0

            for name in (n for n, x in arguments.items() if x.is_floating_point() and x.ndim):
                spoiled = batch.local(rank)
                spoiled[name].data[: 3 * rank] = torch.nan
                value = batch.call(spoiled)
                assert value.isnan() and gradients(value, spoiled)[names[0]].isnan().any(), name

    run_ranks(2, work)


@pytest.mark.parametrize("route", ["mm", "half"])
def test_half_precision_features_lose_only_their_gradients_last_rounding(route):
    for batch in every_formula([24], width=16, scale=30.0):
        with forced_route(route):
            batch.check(dtype=torch.bfloat16, tolerance=2**-8)


def test_stats_count_what_remains():
    batch = make_batch("GistLoss", [6], contrast_anchors=False, contrast_positives=False)
    x, loss = batch.arguments, mpcl.GistLoss(**batch.options, stats="all")
    loss(**x)
    logits, guided = 4 * x["queries"] @ x["passages"].T, x["guide_queries"] @ x["guide_passages"].T
    positive = logits[:, ::2].diagonal()
    negatives = logits.masked_fill(guided >= guided[:, ::2].diagonal()[:, None], -torch.inf)
    expected = {
        "positive_logit": positive.mean(),
        "negative_logit": negatives[negatives.isfinite()].mean(),
        "candidates": 1 + negatives.isfinite().sum().double() / 6,
        "recall@1": (positive > negatives.amax(1)).double().mean(),
        "logit_scale": 4,
    }
    assert loss.stats.keys() == expected.keys()
    for name, figure in expected.items():
        assert_equal(loss.stats[name], figure, 1e-10, name)

    loss = mpcl.DistillClipLoss(distill_weight=2, stats=True)
    value = loss(**make_batch("DistillClipLoss", [5]).arguments)
    assert_equal(loss.stats["contrastive_loss"] + 2 * loss.stats["distill_loss"], value, 1e-10)


def test_ranks_may_differ_in_tokens_and_padding_may_hold_anything():
    def work(rank):
        batch = make_batch("LateInteractionLoss", [3, 2], given=["query_mask", "passage_mask"])
        batch.arguments["passage_mask"][:6, 2:] = batch.arguments["query_mask"][3:, 1:] = False
        expected, whole = batch.dense()
        own = batch.local(rank)
        given, short = dict(own), [("passages", "passage_mask", 2), ("queries", "query_mask", 1)]
        for name, mask, _ in short:
            given[name] = own[name].masked_fill(~own[mask][..., None], torch.nan)
        *names, tokens = short[rank]
        value = batch.call(given | {name: given[name][:, :tokens] for name in names})
        assert_equal(value, expected, 1e-10)
        for name in ("queries", "passages"):
            (grad,) = torch.autograd.grad(value, own[name], retain_graph=True)
            assert_equal(grad, 2 * batch.share(name, whole[name], rank), 1e-10, name)

    run_ranks(2, work)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ("RetrievalLoss", {"directions": "query_to_doc"}, "directions must be a tuple that holds"),
        ("RetrievalLoss", {"directions": ["query_to_doc", "up"]}, "each of directions must be"),
        ("RetrievalLoss", {"hardness_strength": 1}, "needs a hardness_mode"),
        ("RetrievalLoss", {"hardness_mode": "hard"}, "hardness_mode must be None or"),
        (
            "RetrievalLoss",
            {"directions": ["query_to_doc", "doc_to_doc"], "partition_mode": "per_direction"},
            'Use partition_mode="joint"',
        ),
        (
            "RetrievalLoss",
            {"directions": ["query_to_doc", "doc_to_doc"], "all_pairs": True},
            "excludes directions",
        ),
        ("GistLoss", {"margin_strategy": "none"}, "margin_strategy must be 'absolute' or"),
        ("DistillClipLoss", {"distill_weight": -1}, "distill_weight must be from 0"),
        ("GistLoss", {"backend": "triton"}, 'no Triton programs. Leave backend at "auto"'),
    ],
)
def test_bad_options_are_named(loss, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(mpcl, loss)(**options)


def test_bad_shapes_on_one_rank_are_named_on_all():
    def work(rank):
        for loss, name, spoil, message in [
            (
                "GistLoss",
                "guide_queries",
                lambda x: x[1:],
                "queries has 3 rows and guide_queries has 2",
            ),
            ("GistLoss", "guide_passages", lambda x: x[:, 1:], "guide_passages has 2. Project"),
            ("GistLoss", "guide_passages", lambda x: None, "guide_passages must be a .* got None"),
            ("NTXentLoss", "view_b", lambda x: x[1:], "view_a has 3 rows and view_b has 2"),
            (
                "DistillClipLoss",
                "teacher_logit_scale",
                lambda x: x + 1,
                "teacher_logit_scale's value",
            ),
            (
                "LateInteractionLoss",
                "queries",
                lambda x: x[:, 0],
                r"a \[rows, tokens, width\] tensor",
            ),
            (
                "LateInteractionLoss",
                "passage_mask",
                lambda x: x.T,
                r"passage_mask must be .* \[6, 4\]",
            ),
        ]:
            batch = make_batch(loss, [2, 3], given=["passage_mask"] * loss.startswith("Late"))
            x = batch.local(rank)
            with pytest.raises(mpcl.RankMismatchError, match=message):
                batch.call(x | {name: spoil(x[name])} if rank else x)
            batch.check(rank)

    run_ranks(2, work)


def test_towers_apart_in_microbatches_of_their_own_sizes():
    class Rows(torch.nn.Module):
        def __init__(self, arguments):
            super().__init__()
            self.given = arguments
            self.learned = torch.nn.ParameterDict(
                {n: x for n, x in arguments.items() if x.requires_grad}
            )

        def forward(self, names, rows):
            chunk = {n: self.learned.get(n, self.given[n]) for n in names}
            chunk = {n: x[rows] if x.ndim else x for n, x in chunk.items()}
            if "passage_mask" in chunk:  # each microbatch is cut to its longest passage
                tokens = 1 + int(chunk["passage_mask"].nonzero()[:, 1].max())
                chunk |= {n: chunk[n][:, :tokens] for n in ("passages", "passage_mask")}
            return chunk

    for batch in every_formula([5]):
        if "passage_mask" in batch.arguments:
            batch.arguments["passage_mask"][:3] = torch.tensor([True, True, False, False])
            batch.arguments["passage_mask"][:, 0] = True
        model, (expected, grads) = Rows(batch.local(0)), batch.dense()
        second = [n for n in batch.arguments if n in PER_PASSAGE or "text" in n or n == "view_b"]
        first = [n for n in batch.arguments if n not in second]
        chunks = [
            (names, slice(start, start + size))
            for names, size in ((first, 2), (second, 3))
            for start in range(0, len(batch.arguments[names[0]]), size)
        ]
        loss = getattr(mpcl, batch.loss)(**batch.options)
        assert_equal(mpcl.cached_backward(model, loss, chunks), expected, 1e-10)
        for name, grad in grads.items():
            assert_equal(model.learned[name].grad, grad, 1e-10, f"{name} of {batch}")
        with pytest.raises(ValueError, match="`once` needs a loss that"):
            mpcl.cached_backward(model, loss, chunks, once=chunks)
