"""Drawn shapes, splits, ids and options against the dense definitions."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.harness.batches import DENSE, every_option, make_batch
from tests.harness.ranks import run_ranks


def some_of(*names):
    return st.lists(st.sampled_from(names), unique=True).map(tuple)


PAIRS = {
    "given": some_of("image_ids", "text_ids"),
    "duplicates": st.sampled_from(["positive", "ignore"]),
}
OPTIONS = {
    "ClipLoss": PAIRS | {"label_smoothing": st.sampled_from([0.0, 0.1, 0.7, 1.0])},
    "SigLipLoss": PAIRS,
    "RetrievalLoss": {
        "given": some_of("passage_counts", "query_ids", "passage_ids", "teacher_scores"),
        "run": st.integers(1, 4),
        "all_pairs": st.booleans(),
        "margin": st.sampled_from([None, 0.0, 0.25, -0.1]),
        "distill_weight": st.sampled_from([0.0, 0.3, 1.0]),
    },
    "swav_loss": {
        "given": some_of("queue_scores"),
        "num_crops": st.integers(3, 5),
        "crops_for_assign": st.lists(st.integers(0, 2), min_size=1, unique=True),
        "epsilon": st.sampled_from([0.01, 0.05, 1.0]),
        "temperature": st.sampled_from([0.1, 1.0]),
        "sinkhorn_iters": st.integers(0, 8),
    },
}


@st.composite
def cases(draw, size):
    loss = draw(st.sampled_from(list(DENSE)))
    batch = make_batch(
        loss,
        draw(st.lists(st.integers(0, 7), min_size=size, max_size=size)),
        width=draw(st.integers(1, 9)),
        seed=draw(st.integers(0, 2**16)),
        scale=draw(st.sampled_from([0.0, 1.0, 3.0, -2.0])),
        **draw(st.fixed_dictionaries(OPTIONS[loss])),
    )
    exchanges = st.sampled_from(["gather", "sliced", "ring", "bidir"])
    return batch, draw(exchanges), draw(st.sampled_from(["mean", "sum"]))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_drawn_cases(size):
    drawn = []

    # Drawn first, so that one set of processes runs them all.
    @settings(
        max_examples=300 // size,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(size))
    def draw(case):
        drawn.append(case)

    def work(rank):
        for batch, exchange, reduction in drawn:
            batch.check(rank, exchange=exchange, grad_reduction=reduction)

    draw()
    assert {batch.loss for batch, *_ in drawn} == set(DENSE)
    run_ranks(size, work)


@pytest.mark.parametrize("batch", every_option([4], width=3), ids=repr)
def test_gradcheck(batch):
    arguments = batch.local(0)
    if batch.loss == "swav_loss":
        # The assignments get no gradient, so only the last crop may move.
        fixed, last = arguments["scores"].detach().split(8)
        call = lambda x: batch.call(arguments | {"scores": torch.cat([fixed, x])})  # noqa: E731
        assert torch.autograd.gradcheck(call, last.clone().requires_grad_())
        return
    names = [name for name, x in arguments.items() if x.requires_grad]
    assert torch.autograd.gradcheck(
        lambda *xs: batch.call(arguments | dict(zip(names, xs, strict=True))),
        [arguments[name] for name in names],
    )
