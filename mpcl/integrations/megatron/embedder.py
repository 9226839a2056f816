"""Turns one of Megatron's language models into an embedding model."""

import functools
from typing import Any, TypeVar

from torch import Tensor

from mpcl.integrations.megatron.head import ContrastiveHead

_Model = TypeVar("_Model")


def as_embedder(
    model: _Model, embed_dim: int | None = None, *, pooling: str = "last", **head_options: Any
) -> _Model:
    """Put a `ContrastiveHead` in the place of the output layer, and return the same model.

    The last stage then returns `(features, logit_scale)`. On every stage `forward` also takes
    `pooling_mask` and `cu_seqlens`, which are the head's. The latter defaults to
    `packed_seq_params`. The other weights keep their names, so a language model's checkpoint loads.

    Args:
        model: a `GPTModel` or a list of its chunks, before DDP wraps it.
        head_options: those of `ContrastiveHead`.
    """
    chunks: list[Any] = model if isinstance(model, list) else [model]
    for chunk in chunks:
        _check(chunk)
        if chunk.post_process:
            config = chunk.config
            head_options = {"pg_collection": chunk.pg_collection, **head_options}
            head = ContrastiveHead(
                config, [config.hidden_size], embed_dim, pooling=pooling, **head_options
            )
            chunk.head = head.to(next(chunk.parameters(), Tensor()).device)
            del chunk.output_layer
        # The decoder has its own `post_process`, and so keeps its final norm.
        chunk.post_process = chunk.share_embeddings_and_output_weights = False
        chunk.forward = functools.partial(_embed, chunk)
    return model


def _check(chunk: Any) -> None:
    if not hasattr(chunk, "decoder") or hasattr(chunk, "module") or "forward" in vars(chunk):
        raise ValueError(
            "as_embedder takes a GPTModel, once, before DDP or Float16Module wraps it; got "
            f"{type(chunk).__name__}. Call it in the model provider, or as a pre-wrap hook."
        )
    for name in ("mtp_num_layers", "defer_embedding_wgrad_compute"):
        if getattr(chunk.config, name, None):
            raise ValueError(f"an embedder has no output layer, which {name} needs. Leave it out.")


def _embed(
    chunk: Any,
    *args: Any,
    pooling_mask: Tensor | None = None,
    cu_seqlens: Any = None,
    **kwargs: Any,
) -> Any:
    hidden = type(chunk).forward(chunk, *args, **kwargs)
    if not hasattr(chunk, "head"):
        return hidden
    packing = kwargs.get("packed_seq_params") if cu_seqlens is None else cu_seqlens
    return chunk.head(hidden, masks=[pooling_mask], cu_seqlens=[packing])
