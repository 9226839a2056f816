"""The names of sentence-transformers that its manual does not show."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from sentence_transformers.base.losses import gradcache, merged_forward
from sentence_transformers.sentence_transformer.losses import (
    adaptive_layer,
    cached_multiple_negatives_ranking,
    matryoshka,
)
from sentence_transformers.util import distributed
from torch import Tensor, nn

from mpcl.extras import require
from mpcl.step import patched

for _owner, _names in (
    (gradcache, "_create_minibatch _get_batch_size _minibatch_ranges"),
    (merged_forward, "column_merging_disabled"),
    (adaptive_layer, "TransformerDecorator"),
    (matryoshka, "CachedLossDecorator shrink"),
    (cached_multiple_negatives_ranking, "has_static_embedding_input"),
    (distributed, "all_gather"),
):
    require("sentence-transformers", _owner, _names)

count_rows = gradcache._get_batch_size
microbatch_ranges = gradcache._minibatch_ranges
# What AdaptiveLayerLoss puts in place of the transformer's forward.
LayerChoice = adaptive_layer.TransformerDecorator
# What MatryoshkaLoss puts in place of a cached loss's calculate_loss.
PrefixLoop = matryoshka.CachedLossDecorator


def slice_rows(features: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    """It knows packed texts and images' patches, and would trim padding if it saw the mask."""
    rows, mask = count_rows(features), features.get("attention_mask")
    cut = {n: x[start:stop] for n, x in features.items() if isinstance(x, list) and len(x) == rows}
    if mask is not None and "cu_seq_lens_q" not in features:
        features = features | {"attention_mask": mask.new_ones(len(mask))}
        cut["attention_mask"] = mask[start:stop]
    return gradcache._create_minibatch(features, start, stop) | cut


def count_media(model: nn.Module) -> None:
    """`slice_rows` needs each row's number of images, which 6.0 notes only for cached losses."""
    module: Any
    for module in model.modules():
        if hasattr(module, "track_media_counts"):
            module.track_media_counts = True


def shrinking_only_tensors() -> Any:
    """In 6.0 MatryoshkaLoss also cuts the token embeddings, even if no loss reads them."""
    shrink = matryoshka.shrink
    return patched(matryoshka, "shrink", lambda x, n: shrink(x, n) if isinstance(x, Tensor) else x)


def allowing_static_embeddings() -> Any:
    return patched(cached_multiple_negatives_ranking, "has_static_embedding_input", lambda _: False)


@contextmanager
def as_one_process() -> Iterator[None]:
    """For a loss that has all ranks' rows already. It also embeds each column by itself."""
    with (
        patched(dist, "is_initialized", lambda: False),
        patched(distributed, "all_gather", lambda tensor, with_grad=False: tensor),
        merged_forward.column_merging_disabled(),
    ):
        yield
