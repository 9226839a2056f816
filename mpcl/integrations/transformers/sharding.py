"""Makes a Hugging Face model fit FSDP2 and ZeRO."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn

from mpcl.step import patched


def shardable(model: nn.Module) -> AbstractContextManager[None]:
    """Accelerate's FSDP2 takes any model for a language model, and shards its two ends apart."""
    if isinstance(model, nn.Sequential):
        # It would take a SentenceTransformer's Normalize, which cannot be sharded, for the end.
        return patched(model, "base_model_prefix", "none")
    # CLIPModel has no input embeddings, and SiglipModel's are sharded with their parent.
    has_towers = hasattr(model, "logit_scale")
    return patched(model, "get_input_embeddings", lambda: None) if has_towers else nullcontext()
