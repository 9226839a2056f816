"""`reduce_pairs`, `global_index` and `global_mean`."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import mpcl
from mpcl.kernels import tile_size
from mpcl.step import patched
from tests.harness.batches import gradients, leaves, make_batch
from tests.harness.compare import assert_equal
from tests.harness.docs import blocks
from tests.harness.ranks import run_ranks


def info_nce(queries, passages, logit_scale, group=None, **options):
    log_z = mpcl.reduce_pairs(
        lambda q, p, s: s * q @ p.T, queries, passages, logit_scale, group=group, **options
    )
    return mpcl.global_mean(log_z - logit_scale * (queries * passages).sum(1), group)


def check_info_nce(rank, split, frozen=(), **options):
    batch = make_batch("RetrievalLoss", split, run=1)
    arguments, (expected, whole) = batch.local(rank, frozen=frozen), batch.dense()
    value = info_nce(**arguments, **options)
    value.backward()
    assert_equal(value, expected, 1e-10)
    for name in {"queries", "passages"} - {*frozen}:
        assert_equal(arguments[name].grad, len(split) * batch.share(name, whole[name], rank), 1e-10)
    if "logit_scale" not in frozen:
        mean = mpcl.global_mean(arguments["logit_scale"].grad, options.get("group"))
        assert_equal(mean, whole["logit_scale"], 1e-10)


def test_five_lines_are_exact_on_any_ranks():
    def work(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        for exchange in ("auto", "gather", "sliced", "ring", "bidir"):
            for split in ([3, 0, 5, 1], [0, 0, 0, 0]):
                check_info_nce(rank, split, exchange=exchange)
            check_info_nce(rank // 2, [4, 1 + rank % 2], group=groups[rank % 2], exchange=exchange)
            with patched(tile_size, "CPU_TILE_BYTES", 200):
                check_info_nce(rank, [7, 5, 0, 3], frozen=["passages"] * rank, exchange=exchange)
        check_info_nce(0, [5], group="local")
        assert (
            mpcl.global_index({"x": torch.zeros(rank)}).tolist()
            == [[], [0], [1, 2], [3, 4, 5]][rank]
        )

    run_ranks(4, work)


def test_a_mean_that_each_row_is_set_against():
    def skew(x, mean):
        return mean((x - mean(x.square())) ** 3)

    def work(rank):
        whole = torch.linspace(-1, 2, 7, dtype=torch.float64, requires_grad=True)
        (expected,) = torch.autograd.grad(skew(whole, torch.mean), whole)
        own = whole.detach().tensor_split([2, 3])[rank].requires_grad_(rank != 1)
        skew(own, mpcl.global_mean).backward()
        if own.requires_grad:
            assert_equal(own.grad, 3 * expected.tensor_split([2, 3])[rank], 1e-10)

    run_ranks(3, work)


def test_dicts_of_any_dtype_and_shape_with_dropped_rows():
    def score(row, column, weight, shift):
        logits = torch.einsum("isd,de,jte->ijst", row["x"], weight, column["x"]).amax((2, 3))
        is_kept = (row["id"][:, None] > column["id"]) & column["is_real"]
        return (logits + shift).masked_fill(~is_kept, -math.inf)

    def work(rank):
        torch.manual_seed(0)
        x, y, weight, upstream = (
            torch.randn(s).double() for s in ((7, 2, 3), (9, 4, 3), (3, 3), 7)
        )
        whole = [t.requires_grad_() for t in (x, y, weight)]
        sides = [
            {"x": x, "id": torch.arange(7, dtype=torch.int16)},
            {"x": y, "id": torch.arange(9, dtype=torch.int16), "is_real": torch.arange(9) != 2},
        ]
        own = [{n: t.tensor_split([2])[rank] for n, t in side.items()} for side in sides]
        own[1] = dict(reversed(own[1].items())) if rank else own[1]
        for reduce, function, exchange in (
            ("logsumexp", score, "bidir"),
            ("sum", lambda *a: score(*a).exp(), "sliced"),
            ("amax", score, "ring"),
        ):
            found = mpcl.reduce_pairs(
                function, *own, weight, 0.5, reduce=reduce.lstrip("a"), exchange=exchange
            )
            dense = getattr(
                function({n: t[1:] for n, t in sides[0].items()}, sides[1], weight, 0.5), reduce
            )(1)
            found_whole = mpcl.all_gather(found.detach())
            assert found_whole[0] == (0 if reduce == "sum" else -math.inf)
            assert_equal(found_whole[1:], dense, 1e-10)
            grads = torch.autograd.grad(
                found, whole, upstream.tensor_split([2])[rank], retain_graph=True
            )
            for grad, expected in zip(
                grads, torch.autograd.grad(dense, whole, upstream[1:]), strict=True
            ):
                dist.all_reduce(grad := grad.contiguous())
                assert_equal(grad, expected, 1e-10)

    run_ranks(2, work)


def test_the_losses_in_the_docs():
    written, further = (
        {"__name__": "own_loss"},
        {
            "info_nce": {},
            "masked_info_nce": {"passage_ids": torch.arange(9) % 6},
            "with_spread_out": {},
            "weighted_info_nce": {"weights": torch.arange(9.0).double()},
        },
    )
    for block in blocks("docs/own-loss.md"):
        exec(block.code, written)
        if block.marker.endswith(Path(__file__).name):
            defined = set(re.findall(r"^def (\w+)", block.code, re.MULTILINE))
            assert defined and defined <= further.keys(), f"nothing here runs line {block.line}"

    def dense(name, queries, passages, logit_scale, passage_ids=None, weights=None):
        dots, each = queries @ passages.T, torch.arange(len(queries))
        losses = F.cross_entropy(logit_scale * dots, each, reduction="none")
        others = each[:, None] != each
        if name == "masked_info_nce":
            differs = passage_ids[:, None] != passage_ids
            terms = torch.cat([dots, queries @ queries.T, passages @ passages.T], 1)
            kept = torch.cat([differs, others, differs], 1) & (terms <= dots.diag()[:, None] + 0.1)
            kept[each, each] = True
            return F.cross_entropy((logit_scale * terms).masked_fill(~kept, -math.inf), each)
        if name == "with_spread_out":
            return losses.mean() + (queries @ queries.T)[others].square().mean()
        return losses.mean() if weights is None else (weights * losses).sum() / weights.sum()

    def work(rank):
        for name, more in further.items():
            batch = make_batch("RetrievalLoss", [4, 0, 5], run=1)
            batch.arguments |= more
            own, whole = batch.local(rank), leaves(batch.arguments, torch.float64)
            value, expected = written[name](**own), dense(name, **whole)
            assert_equal(value, expected, 1e-10, name)
            found, wanted = gradients(value, own), gradients(expected, whole)
            assert_equal(mpcl.global_mean(found.pop("logit_scale")), wanted["logit_scale"], 1e-10)
            for side, grad in found.items():
                assert_equal(grad, 3 * batch.share(side, wanted[side], rank), 1e-10, name)

    run_ranks(3, work)


def test_tiles_shrink_with_what_score_allocates():
    def largest_tile(tokens):
        sizes = []

        def score(a, b):
            dots = torch.einsum("isd,jtd->ijst", a, b)
            sizes.append(dots.nbytes)
            return dots.amax(3).sum(2)

        x = torch.randn(2048 // tokens * 2, tokens, 2, requires_grad=True)
        mpcl.reduce_pairs(score, x, x).sum().backward()
        return max(sizes)

    for tokens in (1, 16, 128):  # whole, each would take 64 MiB
        assert tile_size.CPU_TILE_BYTES / 16 < largest_tile(tokens) <= tile_size.CPU_TILE_BYTES / 2


def test_cross_entropy_repeats_the_autocast_of_forward_in_backward():
    batch = make_batch("RetrievalLoss", [6], run=1)
    x = leaves(batch.arguments, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = mpcl.cross_entropy(lambda q, p, s: s * q @ p.T, *x.values()).sum()
        logits = x["logit_scale"] * x["queries"] @ x["passages"].T
        expected = F.cross_entropy(logits, torch.arange(6), reduction="sum")
    assert_equal(gradients(found, x)["passages"], gradients(expected, x)["passages"], 1e-5)


def test_a_bad_score_or_argument_on_one_rank_raises_on_all():
    x, parameter = torch.randn(3, 2, requires_grad=True), torch.ones((), requires_grad=True)

    class NoBackward(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

    def dots(a, b):
        return a @ b.T

    def work(rank):
        good = {"score": dots, "rows": x, "columns": x}
        for bad, kind, message in [
            (
                {"score": lambda a, b: dots(a, b).sum(1)},
                ValueError,
                r"must return \[rows, columns\]",
            ),
            ({"score": lambda a, b: a[99]}, IndexError, "out of bounds"),
            ({"score": lambda a, b: parameter.exp() * dots(a, b)}, ValueError, "in `shared`"),
            ({"score": lambda a, b: dots(a, b).bernoulli_()}, ValueError, "draws random numbers"),
            ({"score": lambda a, b: NoBackward.apply(dots(a, b))}, NotImplementedError, "backward"),
            ({"score": lambda a, b: dots(a, b).fill_diagonal_(99)}, ValueError, "global_index"),
            ({"score": lambda a, b: dots(a, b).log_softmax(0)}, ValueError, "different tiles"),
            ({"score": lambda a, b: dots(a, b) / len(b)}, ValueError, "different tiles"),
            ({"score": None}, ValueError, "score must be a function"),
            ({"reduce": "min"}, ValueError, "reduce must be 'logsumexp' or 'sum' or"),
            ({"rows": {"a": x, "b": x[1:]}}, ValueError, "rows must be .* of one length"),
            ({"columns": x[:, :1]}, ValueError, "the ranks disagree on columns"),
        ]:
            for exchange in ("gather", "bidir"):
                with pytest.raises(kind, match=message):
                    arguments = good | bad if rank == 1 else good
                    mpcl.reduce_pairs(**arguments, exchange=exchange).sum().backward()
        for call in (lambda: mpcl.reduce_pairs(**good), lambda: mpcl.global_mean(x)):
            with (
                pytest.raises(ValueError, match="are off on rank 1"),
                torch.set_grad_enabled(rank != 1),
            ):
                call()
        scale = 1.0
        result = mpcl.reduce_pairs(lambda a, b: scale * dots(a, b), x, x)
        scale += rank
        with pytest.raises(ValueError, match="other values in backward"):
            result.sum().backward()
        for function, name in ((mpcl.global_mean, "values"), (mpcl.global_index, "x")):
            with pytest.raises(ValueError, match=f"rank 1: {name} must be a tensor"):
                function([1.0] if rank == 1 else x)
        # A rank with nothing to learn still takes part in backward.
        mpcl.reduce_pairs(dots, x if rank else x.detach(), x.detach()).sum().backward()
        check_info_nce(rank, [2, 3, 1])

    run_ranks(3, work)
