"""The losses that every row of the layout test runs."""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

import mpcl
from mpcl.losses import reference

STEPS = 2
WIDTH = 6
PROTOTYPES = F.normalize(torch.arange(5.0 * WIDTH, dtype=torch.float64).square().sin().view(5, -1))


@dataclass(frozen=True)
class Case:
    """A loss on two towers' outputs `a` and `b`, [rows, WIDTH], a scale, a bias and ids, [rows].

    Every case gives all of `a`, `b`, `scale` and `bias` a gradient.
    """

    name: str
    options: dict = field(default_factory=dict)
    # What each rank keeps in the layout test. The ranks take these in turn.
    keeps: tuple = (0,)
    # What a MatryoshkaLoss wraps.
    inner: "Case | None" = None

    def keep(self):
        return self.keeps[dist.get_rank() % len(self.keeps)]

    def __repr__(self):
        return self.name

    def loss(self, **common):
        if self.name == "MatryoshkaLoss":
            return mpcl.MatryoshkaLoss(self.inner.loss(**common), **self.options)
        return getattr(mpcl, self.name)(**self.options, **common)

    def arguments(self, a, b, scale, bias, ids):
        """What the model returns for one microbatch."""
        if self.inner:
            return self.inner.arguments(a, b, scale, bias, ids)
        if self.name == "SigLipLoss":
            pair = {"image_features": a, "text_features": b, "text_ids": ids}
            return pair | {"logit_scale": scale, "logit_bias": bias}
        a = a + bias
        if self.name == "SwAVLoss":
            embeddings, prototypes = torch.cat([a, b]), PROTOTYPES.to(a)
            scores = 0.1 * scale * embeddings @ prototypes.T
            return {"scores": scores, "embeddings": 0.2 * embeddings, "prototypes": prototypes}
        if self.name == "RetrievalLoss":
            passages = torch.stack([b, b.roll(1, 1)], 1).flatten(0, 1)
            return {"queries": a, "passages": passages, "logit_scale": scale, "query_ids": ids}
        return {"image_features": a, "text_features": b, "logit_scale": scale, "image_ids": ids}

    def of_towers(self, a, b, *rest):
        """Without `b`, only the first argument; without `a`, all the others."""
        first, *others = self.arguments(b if a is None else a, a if b is None else b, *rest).items()
        return dict([first] * (a is not None) + others * (b is not None))

    def dense(self):
        """A new dense loss, to be called once a step with the whole batch's `arguments`."""
        if self.name == "SwAVLoss":
            return _DenseSwAV(**self.options)
        if self.name == "MatryoshkaLoss":
            return partial(_dense_matryoshka, self.inner.dense(), **self.options)
        function = getattr(reference, self.name.removesuffix("Loss").lower() + "_loss")
        return lambda **arguments: function(**arguments, **self.options)


class _DenseSwAV:
    def __init__(self, queue_length, **options):
        self.length, self.options = queue_length, options
        self.queue = torch.zeros(2, 0, WIDTH, dtype=torch.float64)

    def __call__(self, scores, embeddings, prototypes):
        value = reference.swav_loss(scores, queue_scores=self.queue @ prototypes.T, **self.options)
        rows = embeddings.detach().unflatten(0, (2, -1))
        self.queue = torch.cat([self.queue, rows], 1)[:, -self.length :]
        return value


def _dense_matryoshka(inner, image_features, text_features, dims, weights, **rest):
    def prefix_loss(dim):
        a, b = (F.normalize(x[:, :dim]) for x in (image_features, text_features))
        return inner(image_features=a, text_features=b, **rest)

    return sum(weight * prefix_loss(dim) for dim, weight in zip(dims, weights, strict=True))


_PREFIXES = {"dims": (3, WIDTH), "weights": (0.5, 1.0)}
CASES = [
    Case("ClipLoss", {"label_smoothing": 0.1}),
    Case("SigLipLoss", keeps=(1,)),
    Case("RetrievalLoss", {"all_pairs": True}, keeps=("all",)),
    Case("SwAVLoss", {"num_crops": 2, "queue_length": 7, "epsilon": 0.2}, keeps=(2, 0, 1)),
    Case("MatryoshkaLoss", _PREFIXES, keeps=("9KiB", "4KiB"), inner=Case("ClipLoss")),
]
# The losses that take `once`.
ONCE_CASES = [CASES[1], Case("RetrievalLoss"), Case("MatryoshkaLoss", _PREFIXES, inner=CASES[1])]
