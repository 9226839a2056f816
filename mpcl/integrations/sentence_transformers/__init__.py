"""sentence-transformers' cached losses and its trainer, under their own names, on mpcl's step."""

from mpcl.extras import needs_extra

with needs_extra("sentence-transformers"):
    from mpcl.integrations.sentence_transformers.losses import (
        CachedGISTEmbedLoss,
        CachedMultipleNegativesRankingLoss,
    )
    from mpcl.integrations.sentence_transformers.trainer import SentenceTransformerTrainer

__all__ = [
    "CachedGISTEmbedLoss",
    "CachedMultipleNegativesRankingLoss",
    "SentenceTransformerTrainer",
]
