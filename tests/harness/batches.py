"""Seeded global batches, their split over ranks, and their dense float64 results."""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

import mpcl
from mpcl.losses import reference
from tests.harness.compare import TOLERANCE, assert_equal

SCALARS = ("logit_scale", "logit_bias", "teacher_logit_scale")
FEATURES = ("image_features", "text_features", "queries", "passages", "view_a", "view_b", "scores")
LEARNABLE = (*FEATURES, *SCALARS[:2])
PER_PASSAGE = ("passages", "passage_ids", "teacher_scores", "guide_passages", "passage_mask")
DENSE = {
    "ClipLoss": reference.clip_loss,
    "SigLipLoss": reference.siglip_loss,
    "RetrievalLoss": reference.retrieval_loss,
    "swav_loss": reference.swav_loss,
}
FORMULAS = {
    "GistLoss": reference.gist_loss,
    "DistillClipLoss": reference.distill_clip_loss,
    "LateInteractionLoss": reference.late_interaction_loss,
    "NTXentLoss": reference.ntxent_loss,
}


@dataclass
class Batch:
    """A loss, its own options, and the global arguments, of which rank r holds `split[r]` rows."""

    loss: str
    arguments: dict
    split: list
    options: dict = field(default_factory=dict)
    # With these, a MatryoshkaLoss is around the loss: each prefix's weight, by its width.
    prefixes: dict | None = None

    def __repr__(self):
        return f"{self.loss}({self.options}) on {list(self.arguments)}, split {self.split}"

    def share(self, name, x, rank):
        """Rank `rank`'s part of the argument `name`, or of its gradient."""
        start, stop = sum(self.split[:rank]), sum(self.split[: rank + 1])
        if name in SCALARS:
            return x
        if name == "scores":
            crops = self.options["num_crops"]
            return x.unflatten(0, (crops, sum(self.split)))[:, start:stop].flatten(0, 1)
        if name == "queue_scores":
            return x.tensor_split(len(self.split), 1)[rank]
        if name in PER_PASSAGE:
            run = len(x) // max(sum(self.split), 1)
            counts = self.arguments.get("passage_counts", torch.full((sum(self.split),), run))
            start, stop = int(counts[:start].sum()), int(counts[:stop].sum())
        return x[start:stop]

    def local(self, rank, dtype=torch.float64, frozen=(), device="cpu"):
        shares = {name: self.share(name, x, rank) for name, x in self.arguments.items()}
        return leaves(shares, dtype, frozen, device)

    def call(self, arguments, **common):
        if self.loss == "swav_loss":
            common.pop("exchange", None)
            return mpcl.swav_loss(**arguments, **self.options, **common)
        loss = getattr(mpcl, self.loss)(**self.options, **common)
        if self.prefixes:
            loss = mpcl.MatryoshkaLoss(loss, [*self.prefixes], [*self.prefixes.values()])
        return loss(**arguments)

    def dense(self, dtype=torch.float64):
        """The value and gradients in float64, from the inputs as they round to `dtype`."""
        arguments = leaves(leaves(self.arguments, dtype), torch.float64)
        function = partial((DENSE | FORMULAS)[self.loss], **self.options)
        if self.prefixes:
            features, value = list(arguments.items())[:2], 0
            for width, weight in self.prefixes.items():
                cut = {name: F.normalize(x[:, :width]) for name, x in features}
                value += weight * function(**arguments | cut)
        else:
            value = function(**arguments)
        return value.detach(), gradients(value, arguments)

    def check(self, rank=0, dtype=torch.float64, frozen=(), tolerance=None, **common):
        """Assert that this rank gets the dense value and its share of every dense gradient."""
        arguments = self.local(rank, dtype, frozen)
        value = self.call(arguments, **common)
        tolerance, what = tolerance or TOLERANCE[dtype], f"{self} {dtype} {common}"
        expected, expected_gradients = self.dense(dtype)
        assert value.shape == () and value.dtype == torch.promote_types(dtype, torch.float32)
        assert_equal(value, expected, tolerance, f"value of {what}")
        size = len(self.split)
        for name, gradient in gradients(value, arguments).items():
            factor = 1 if name in SCALARS else size
            factor /= size if common.get("grad_reduction") == "sum" else 1
            whole = factor * expected_gradients[name]
            # Relative to the whole gradient: one rank's share can be zero but for rounding.
            error = (gradient - self.share(name, whole, rank)).norm() / (whole.norm() or 1)
            assert error <= tolerance, f"gradient of {name} is off by {error:.3g} in {what}"


def leaves(arguments, dtype, frozen=(), device="cpu"):
    return {
        name: x.detach()
        .to(device, dtype if x.is_floating_point() else x.dtype, copy=True)
        .requires_grad_(name in LEARNABLE and name not in frozen)
        for name, x in arguments.items()
    }


def gradients(value, arguments):
    learning = {name: x for name, x in arguments.items() if x.requires_grad}
    if not learning:
        return {}
    return dict(zip(learning, torch.autograd.grad(value, list(learning.values())), strict=True))


def make_batch(loss, split, *, width=5, seed=0, given=(), run=2, scale=4.0, **options):
    """Different, unnormalised rows on every rank. `given` names the optional arguments."""
    generator, rows = torch.Generator().manual_seed(seed), sum(split)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def features(*shape, width=width):
        return F.normalize(normal(*shape, width), dim=-1) * (1 + 0.2 * normal(*shape, 1))

    def ids(count):
        return torch.randint(-1, count // 2 + 1, (count,), generator=generator)

    if loss == "swav_loss":
        defaults = {"num_crops": 3, "crops_for_assign": (0, 1), "sinkhorn_iters": 3}
        options = defaults | {"temperature": 0.1, "epsilon": 0.05} | options
        arguments = {"scores": 0.3 * normal(options["num_crops"] * rows, width)}
        optional = {"queue_scores": 0.3 * normal(len(options["crops_for_assign"]), 5, width)}
    elif loss in ("RetrievalLoss", "GistLoss", "LateInteractionLoss"):
        counts = torch.randint(1, run + 2, (rows,), generator=generator)
        passages = int(counts.sum()) if "passage_counts" in given else rows * run
        arguments = {"queries": features(rows), "passages": features(passages)}
        optional = {
            "passage_counts": counts,
            "query_ids": ids(rows),
            "passage_ids": ids(passages),
            "teacher_scores": normal(passages),
        }
        if loss == "GistLoss":
            arguments["guide_queries"] = features(rows, width=3)
            arguments["guide_passages"] = features(passages, width=3)
        if loss == "LateInteractionLoss":
            arguments = {"queries": features(rows, 3), "passages": features(passages, 4)}
            optional["query_mask"], optional["passage_mask"] = (
                normal(*x.shape[:2]) > 0 for x in arguments.values()
            )
    elif loss == "NTXentLoss":
        arguments, optional = {"view_a": features(rows), "view_b": features(rows)}, {}
    else:
        arguments = {"image_features": features(rows), "text_features": features(rows)}
        optional = {"image_ids": ids(rows), "text_ids": ids(rows)}
    if loss != "swav_loss":
        arguments["logit_scale"] = torch.tensor(scale, dtype=torch.float64)
    if loss == "DistillClipLoss":
        for name in ("teacher_image_features", "teacher_text_features"):
            arguments[name] = features(rows, width=3)
        arguments["teacher_logit_scale"] = torch.tensor(6.0, dtype=torch.float64)
    if loss == "SigLipLoss":
        arguments["logit_bias"] = torch.tensor(-2.0, dtype=torch.float64)
    return Batch(loss, arguments | {name: optional[name] for name in given}, list(split), options)


_IDS = ("image_ids", "text_ids")
_EXTRAS = ("passage_counts", "query_ids", "passage_ids", "teacher_scores")
# Each loss bare, and with all its options at once.
OPTIONS = [
    *((loss, {}) for loss in DENSE),
    ("ClipLoss", {"given": _IDS, "label_smoothing": 0.1}),
    ("ClipLoss", {"given": _IDS, "label_smoothing": 0.2, "duplicates": "ignore"}),
    ("SigLipLoss", {"given": _IDS}),
    ("SigLipLoss", {"given": _IDS, "duplicates": "ignore"}),
    ("RetrievalLoss", {"given": _EXTRAS, "all_pairs": True, "margin": 0.3}),
    ("swav_loss", {"given": ("queue_scores",), "hard": True, "sinkhorn_iters": 7}),
]


def every_option(split, seed=0, **shape):
    return [make_batch(loss, split, seed=seed, **shape, **options) for loss, options in OPTIONS]


def every_formula(split, seed=0, **shape):
    """The same for the other losses, and for retrieval's directions and hardness."""
    every_way = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")
    masks = ("query_mask", "passage_mask", "passage_counts", "passage_ids")

    def hardness(mode):
        return {"hardness_mode": f"{mode}_negatives", "hardness_strength": 2.5}

    both_ways = {"directions": every_way[::2], "partition_mode": "per_direction"}
    relative = {"margin": 0.2, "margin_strategy": "relative", "contrast_anchors": False}
    settings = [
        *((loss, {}) for loss in FORMULAS),
        ("RetrievalLoss", {"directions": every_way, **hardness("in_batch")}),
        ("RetrievalLoss", both_ways | hardness("hard")),
        (
            "RetrievalLoss",
            {"directions": every_way, "given": _EXTRAS, "margin": 0.3, **hardness("all")},
        ),
        ("GistLoss", relative | {"given": ["passage_counts"]}),
        ("GistLoss", {"margin": 0.1, "contrast_positives": False}),
        ("DistillClipLoss", {"contrastive_weight": 0.3, "distill_weight": 2.0}),
        ("LateInteractionLoss", {"given": masks, "normalize_scores": True}),
    ]
    return [make_batch(loss, split, seed=seed, **shape, **options) for loss, options in settings]
