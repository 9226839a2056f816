"""sentence-transformers' cached losses with two more choices, which only mpcl's trainers read."""

from typing import Any

from sentence_transformers.sentence_transformer import losses as originals

from mpcl.integrations.sentence_transformers import private
from mpcl.step import Keep
from mpcl.step import keep as keeping


class Choices:
    keep: Keep
    # Whether `gather_across_devices=False` was passed, and is not just the default.
    stays_local: bool

    def _choose(self, keep: Keep, gathers: object) -> None:
        keeping.limits(keep)
        self.keep, self.stays_local = keep, gathers is not None and not gathers


class CachedMultipleNegativesRankingLoss(Choices, originals.CachedMultipleNegativesRankingLoss):
    """The original, but under mpcl's trainer `gather_across_devices=False` keeps negatives local.

    Args:
        keep: stands for the trainer's.
    """

    def __init__(self, model: Any, *args: Any, keep: Keep = "auto", **kwargs: Any) -> None:
        with private.allowing_static_embeddings():
            super().__init__(model, *args, **kwargs)
        self._choose(keep, args[4] if len(args) > 4 else kwargs.get("gather_across_devices"))

    def forward(self, sentence_features: Any, labels: Any) -> Any:
        sentence_features = list(sentence_features)
        if any("offsets" in features for features in sentence_features):
            raise ValueError(
                "only mpcl's SentenceTransformerTrainer can run this loss on a StaticEmbedding. "
                "Import that trainer, or use MultipleNegativesRankingLoss."
            )
        return super().forward(sentence_features, labels)


class CachedGISTEmbedLoss(Choices, originals.CachedGISTEmbedLoss):
    """The original, but under mpcl's trainer `gather_across_devices=False` keeps negatives local.

    Args:
        keep: stands for the trainer's.
    """

    def __init__(
        self, model: Any, guide: Any, *args: Any, keep: Keep = "auto", **kwargs: Any
    ) -> None:
        super().__init__(model, guide, *args, **kwargs)
        self._choose(keep, args[8] if len(args) > 8 else kwargs.get("gather_across_devices"))
