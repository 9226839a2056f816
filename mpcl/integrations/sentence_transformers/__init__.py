"""sentence-transformers' trainers under their own names, with the window as a loss's batch."""

from mpcl.extras import needs_extra

with needs_extra("sentence-transformers"):
    from mpcl.integrations.sentence_transformers.losses import (
        CachedGISTEmbedLoss,
        CachedMultipleNegativesRankingLoss,
    )
    from mpcl.integrations.sentence_transformers.trainer import (
        MultiVectorEncoderTrainer,
        SentenceTransformerTrainer,
        SparseEncoderTrainer,
    )

__all__ = [
    "CachedGISTEmbedLoss",
    "CachedMultipleNegativesRankingLoss",
    "MultiVectorEncoderTrainer",
    "SentenceTransformerTrainer",
    "SparseEncoderTrainer",
]
