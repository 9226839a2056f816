"""Hugging Face's `Trainer`, with the whole accumulation window of all ranks as one batch."""

from mpcl.extras import needs_extra

with needs_extra("transformers"):
    from mpcl.integrations.transformers.trainer import ContrastiveTrainer

__all__ = ["ContrastiveTrainer"]
