"""The terms of a microbatch_loss, with and without `once`, under every engine."""

from collections import Counter

import pytest
import torch
from torch import nn

import mpcl
from mpcl.losses import reference
from mpcl.step.output import map_tensors
from tests.harness.compare import assert_equal
from tests.harness.engines import ENGINES
from tests.harness.models import Function
from tests.harness.ranks import run_ranks
from tests.step.twin import check


def captioner(announces=0, calls=None):
    """A chunk is (images, texts, lengths), with None for a tower that does not run."""

    def forward(self, images, texts, lengths):
        if calls is not None:
            calls["images" if texts is None else "texts"] += 1
        features, output, terms = self.linear(texts if images is None else images), {}, {}
        if images is None:
            output = {"text_features": features, "logit_scale": 2.0, "logit_bias": -1.0}
            terms["spread"] = features.square().sum(), len(features)
            terms["caption"] = (None, announces * lengths.sum()) if announces else None
        else:
            output["image_features"] = features
            terms["caption"] = (features.sum(1).square() * lengths).sum(), lengths.sum()
        return output | {"microbatch_loss": terms}

    torch.manual_seed(0)
    return Function(forward, linear=nn.Linear(3, 4))


def means(outputs):
    pairs = {"caption": [], "spread": []}
    for name, pair in (item for x in outputs for item in x["microbatch_loss"].items()):
        pairs[name] += [pair] if pair and pair[0] is not None else []
    return {name: sum(x for x, _ in xs) / sum(n for _, n in xs) for name, xs in pairs.items()}


def dense(outputs):
    a, b = (
        torch.cat([x[n] for x in outputs if n in x]) for n in ("image_features", "text_features")
    )
    return reference.siglip_loss(a, b, 2.0, -1.0) + sum(means(outputs).values())


def chunks_of(rank):
    generator = torch.Generator().manual_seed(rank)
    images, texts = torch.randn(2, 5 + rank, 3, generator=generator).double()
    lengths = torch.randint(9, (5 + rank,), generator=generator)
    first = [(None, *x) for x in zip(texts.split(3), lengths.split(3), strict=True)]
    return first, [(x, None, n) for x, n in zip(images.split(2), lengths.split(2), strict=True)]


@pytest.mark.parametrize("name", ENGINES)
def test_terms_are_means_over_the_whole_batch_also_under_once(name):
    def work(rank):
        class WithOnce:
            """`check` sees all the chunks, of which the images go to `once`."""

            def __init__(self, model):
                self.engine = ENGINES[name](model)
                self.dtype, self.weights = self.engine.dtype, self.engine.weights

            def step(self, loss, chunks):
                calls.clear()
                found = self.engine.step(loss, chunks[:2], once=chunks[2:], keep=0)
                counted.append(dict(calls))
                return found

        chunks, loss = [a + b for a, b in map(chunks_of, range(2))], mpcl.SigLipLoss()
        for announces, images in ((1, 3), (0, 6)):
            calls, counted = Counter(), []
            check(WithOnce, captioner(announces, calls), chunks, loss, dense)
            assert counted[1] == {"texts": 4, "images": images}
            assert loss.stats.keys() == {"caption", "spread"}
        if name in ("FSDP2", "ZeRO 3"):
            engine = ENGINES[name](captioner())
            first, once = map_tensors(lambda x: x.to(engine.dtype), chunks_of(rank))
            with pytest.raises(mpcl.RankMismatchError, match="equally many `chunks`"):
                engine.step(loss, first + first[:rank], once=once)

    run_ranks(2, work)


def test_each_term_is_logged_and_a_wrong_count_is_refused():
    first, once = chunks_of(0)
    model, loss = captioner(1).double(), mpcl.SigLipLoss()
    for options in ({"chunks": first + once}, {"chunks": first, "once": once}):
        mpcl.cached_backward(model, loss, **options)
        for name, mean in means([model(*x) for x in first + once]).items():
            assert_equal(loss.stats[name], mean, 1e-10, name)

    with pytest.raises(ValueError, match="announced for caption"):
        mpcl.cached_backward(captioner(2).double(), loss, first, once=once)

    def without(chunks):
        def outputs(output, chunk):
            return output | {"microbatch_loss": None} if any(chunk is x for x in chunks) else output

        return outputs

    with pytest.raises(ValueError, match="no microbatch gave a sum for caption"):
        mpcl.cached_backward(model, loss, first + once, outputs=without(once))
    late = captioner().double()
    with pytest.raises(ValueError, match="that the first one lacked"):
        mpcl.cached_backward(late, loss, first, once=once, outputs=without(once[:1]))
    value = mpcl.cached_backward(late, loss, first, once=once)
    assert_equal(value, dense([late(*x) for x in first + once]), 1e-10)
    for terms, message in (({"loss": (1, 1)}, "logged by its name"), ({"a": 1}, "sum, count")):
        with pytest.raises(ValueError, match=message):
            mpcl.cached_backward(
                model, loss, first, outputs=lambda x, _, terms=terms: x | {"microbatch_loss": terms}
            )
