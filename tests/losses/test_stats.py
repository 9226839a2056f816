import torch

import mpcl
from tests.harness.batches import make_batch
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks

SPLIT = [4, 0, 5]


def check(rank, batch, logits, positive, negative):
    expected = {
        "positive_logit": logits[positive].mean(),
        "negative_logit": logits[negative].mean(),
        "candidates": (positive | negative).sum().double() / len(logits),
    }
    for exchange in ("gather", "bidir"):
        loss = getattr(mpcl, batch.loss)(**batch.options, stats=True, exchange=exchange)
        assert_equal(loss(**batch.local(rank)), batch.dense()[0], 1e-10)
        assert loss.stats.keys() == expected.keys()
        for name, figure in loss.stats.items():
            assert not figure.requires_grad
            assert_equal(figure, expected[name], 1e-10, name)


def test_pairs():
    def work(rank):
        for loss in ("ClipLoss", "SigLipLoss"):
            for duplicates in ("positive", "ignore"):
                batch = make_batch(loss, SPLIT, given=["text_ids"], duplicates=duplicates)
                x = batch.arguments
                logits = 4 * x["image_features"] @ x["text_features"].T + x.get("logit_bias", 0)
                same = x["text_ids"][:, None] == x["text_ids"]
                positive = same if duplicates == "positive" else torch.eye(9).bool()
                check(rank, batch, logits, positive, ~same)

    run_ranks(3, work)


def test_retrieval_counts_only_the_candidates_that_remain():
    def work(rank):
        batch = make_batch("RetrievalLoss", SPLIT, given=["passage_ids"], margin=0.2)
        x = batch.arguments
        dots, columns = x["queries"] @ x["passages"].T, torch.arange(18)
        own = torch.arange(9)[:, None] == columns // 2
        positive = own & (columns % 2 == 0)
        too_close = (dots > dots[positive][:, None] + 0.2) & ~own
        same = x["passage_ids"][::2, None] == x["passage_ids"]
        check(rank, batch, 4 * dots, positive, ~same & ~too_close)

        loss = mpcl.RetrievalLoss(all_pairs=True, stats=True)
        loss(**make_batch("RetrievalLoss", SPLIT).local(rank))
        assert loss.stats["candidates"] == 18 + 3 * 8

    run_ranks(3, work)


def test_no_figures_unless_asked_for():
    loss = mpcl.ClipLoss()
    loss(torch.eye(2), torch.eye(2), 1.0)
    assert loss.stats == {}


def test_all_adds_the_recall_the_scale_and_the_bias():
    def work(rank):
        ids = ["passage_ids", "query_ids", "passage_counts"]
        for batch, exchange in (
            (make_batch("ClipLoss", SPLIT, given=["text_ids"]), "ring"),
            (make_batch("SigLipLoss", SPLIT, given=["image_ids"]), "bidir"),
            (make_batch("RetrievalLoss", SPLIT, given=ids, all_pairs=True, margin=0.0), "sliced"),
        ):
            x = batch.arguments
            rows, columns = list(x.values())[:2]
            counts = x.get("passage_counts", torch.ones(9, dtype=torch.int64))
            first = counts.cumsum(0) - counts
            rows += 0.7 * columns[first]
            column_ids = next(x[name] for name in x if name.endswith("_ids"))
            is_negative = column_ids[first, None] != column_ids
            if "query_ids" in x:
                is_negative[:, first] &= x["query_ids"][:, None] != x["query_ids"]
            dots = rows @ columns.T
            hardest = dots.masked_fill(~is_negative, -torch.inf).amax(1)
            recall = (dots[:, first].diagonal() > hardest).double().mean()
            assert 0 < recall < 1

            batch.check(rank, stats="all", exchange=exchange)
            loss = getattr(mpcl, batch.loss)(**batch.options, stats="all", exchange=exchange)
            loss(**batch.local(rank))
            assert_equal(loss.stats["recall@1"], recall, 1e-10)
            assert (loss.stats["logit_scale"], loss.stats.get("logit_bias", -2)) == (4, -2)

    run_ranks(3, work)
    collapsed = mpcl.MatryoshkaLoss(mpcl.ClipLoss(stats="all"), [2, 3])
    collapsed(torch.ones(4, 3), torch.ones(4, 3), 1.0)
    assert collapsed.stats["recall@1/2"] == collapsed.stats["recall@1/3"] == 0
