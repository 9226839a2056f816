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
    """The loss of this name, with two more choices that only mpcl's trainer reads.

    Args:
        model: The model that you train.
        *args: The original's further positional arguments.
        keep: It takes the place of the trainer's `keep` for this loss.
        **kwargs: The original's keyword arguments. If you pass `gather_across_devices=False`
            explicitly, each rank has only its own negatives.

    Examples:
        ```python
        loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=32, keep=0)
        SentenceTransformerTrainer(model, args, data, loss=loss).train()
        ```
    """

    def __init__(self, model: Any, *args: Any, keep: Keep = "auto", **kwargs: Any) -> None:
        with private.allowing_static_embeddings():
            super().__init__(model, *args, **kwargs)
        self._choose(keep, args[4] if len(args) > 4 else kwargs.get("gather_across_devices"))

    def forward(self, sentence_features: Any, labels: Any) -> Any:
        """Run the original's `forward`, as sentence-transformers' own trainer does.

        Args:
            sentence_features: The tokenised batch of each column.
            labels: The batch's labels, which the loss ignores.
        """
        sentence_features = list(sentence_features)
        if any("offsets" in features for features in sentence_features):
            raise ValueError(
                "only mpcl's SentenceTransformerTrainer can run this loss on a StaticEmbedding. "
                "Import that trainer, or use MultipleNegativesRankingLoss."
            )
        return super().forward(sentence_features, labels)


class CachedGISTEmbedLoss(Choices, originals.CachedGISTEmbedLoss):
    """The loss of this name, with the choices of [`CachedMultipleNegativesRankingLoss`][].

    Args:
        guide: The model that finds the false negatives.

    Examples:
        ```python
        loss = CachedGISTEmbedLoss(model, guide, mini_batch_size=32, keep=0)
        SentenceTransformerTrainer(model, args, data, loss=loss).train()
        ```
    """

    def __init__(
        self, model: Any, guide: Any, *args: Any, keep: Keep = "auto", **kwargs: Any
    ) -> None:
        super().__init__(model, guide, *args, **kwargs)
        self._choose(keep, args[8] if len(args) > 8 else kwargs.get("gather_across_devices"))
