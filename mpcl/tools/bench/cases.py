"""What is measured: each loss with its options, its seeded inputs and its dense definition."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mpcl
from mpcl.comm import Peers
from mpcl.losses import reference

Arguments = dict[str, Tensor]

FEATURES = ("image_features", "text_features", "queries", "passages", "scores")
SCALARS = ("logit_scale", "logit_bias")
QUERY_TOKENS, PASSAGE_TOKENS = 32, 1024
PROTOTYPES = 3000
SWAV: dict[str, Any] = {
    "num_crops": 8,
    "crops_for_assign": (0, 1),
    "temperature": 0.1,
    "epsilon": 0.05,
    "sinkhorn_iters": 3,
}
# A positive's cosine, in standard deviations of a negative's: the loss is neither 0 nor log N.
_SEPARATION = 3.5
_DENSE: dict[str, Callable[..., Tensor]] = {
    "clip": reference.clip_loss,
    "siglip": reference.siglip_loss,
    "retrieval": reference.retrieval_loss,
    "late-interaction": reference.late_interaction_loss,
    "swav": reference.swav_loss,
}


@dataclass(frozen=True)
class Case:
    family: str
    default_rows: int
    options: Mapping[str, Any] = field(default_factory=dict)
    has_ids: bool = False
    passages_per_query: int = 8

    def loss(self, **common: Any) -> Callable[..., Tensor]:
        kinds: dict[str, Any] = {
            "clip": mpcl.ClipLoss,
            "siglip": mpcl.SigLipLoss,
            "retrieval": mpcl.RetrievalLoss,
            "late-interaction": mpcl.LateInteractionLoss,
            "swav": mpcl.SwAVLoss,
        }
        return kinds[self.family](**self.options, **common)

    def dense(self, **arguments: Tensor) -> Tensor:
        return _DENSE[self.family](**arguments, **self.options)

    def columns(self, rows: int) -> int:
        """How many logits each of `rows` rows has."""
        if self.family == "swav":
            return SWAV["num_crops"] * PROTOTYPES
        if self.family == "retrieval":
            return rows * (self.passages_per_query + 3 * self.options.get("all_pairs", False))
        return rows * QUERY_TOKENS * PASSAGE_TOKENS if self.family == "late-interaction" else rows

    def inputs(
        self, rows: int, width: int, scale: float, dtype: torch.dtype, device: torch.device
    ) -> Arguments:
        """The global batch, the same on every rank."""
        generator = torch.Generator().manual_seed(0)

        def unit(count: int) -> Tensor:
            return F.normalize(torch.randn(count, width, generator=generator))

        def near(x: Tensor) -> Tensor:
            return F.normalize(unit(len(x)).add_(x, alpha=_SEPARATION / width**0.5))

        def ids(count: int) -> Tensor:  # about one row in five has a twin
            return torch.randint(4 * count, (count,), generator=generator)

        first = unit(rows)
        if self.family == "swav":
            crops = near(first.repeat(SWAV["num_crops"], 1))
            return {"scores": (crops @ unit(PROTOTYPES).T).to(device, dtype)}
        if self.family == "retrieval":
            passages = near(first.repeat_interleave(self.passages_per_query, 0))
            features = {"queries": first, "passages": passages}
            others = {"query_ids": ids(rows), "passage_ids": ids(len(passages))}
        elif self.family == "late-interaction":
            tokens = {"queries": QUERY_TOKENS, "passages": PASSAGE_TOKENS}
            features = {name: unit(rows * n).view(rows, n, width) for name, n in tokens.items()}
            others = {}
        else:
            features = {"image_features": first, "text_features": near(first)}
            others = {"image_ids": ids(rows), "text_ids": ids(rows)}
        others = (others if self.has_ids else {}) | {"logit_scale": torch.tensor(scale)}
        if self.family == "siglip":
            others["logit_bias"] = torch.tensor(-10.0)
        narrowed = {name: x.to(dtype) for name, x in features.items()}
        return {name: x.to(device) for name, x in (narrowed | others).items()}


CASES = {
    "clip": Case("clip", 8192),
    "siglip": Case("siglip", 8192),
    "retrieval": Case("retrieval", 2048),
    "swav": Case("swav", 1024, SWAV),
    "clip-ids": Case("clip", 8192, has_ids=True),
    "siglip-ids": Case("siglip", 8192, has_ids=True),
    "retrieval-all-pairs": Case("retrieval", 2048, {"all_pairs": True}, has_ids=True),
    "infonce": Case("retrieval", 8192, passages_per_query=1),
    "late-interaction": Case("late-interaction", 128, {"normalize_scores": True}),
}


def share(name: str, x: Tensor, peers: Peers) -> Tensor:
    """This rank's part of an argument, or of its gradient."""
    if name in SCALARS:
        return x
    crops = SWAV["num_crops"] if name == "scores" else 1
    return x.unflatten(0, (crops, peers.size, -1))[:, peers.rank].flatten(0, 1)


def leaves(arguments: Arguments, peers: Peers) -> Arguments:
    return {
        name: share(name, x, peers).detach().requires_grad_(x.is_floating_point())
        for name, x in arguments.items()
    }
