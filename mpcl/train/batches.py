"""Nested batches: moving them to the device, and splitting them between towers."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mpcl.train.data import Batch


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Copies from pinned memory are only queued, so the host runs on."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def with_prefix(batch: Batch, prefix: str) -> Batch:
    """`{"text_tokens": t, "image_pixels": p}` with the prefix "text" is `{"tokens": t}`."""
    start = f"{prefix}_"
    return {key.removeprefix(start): batch[key] for key in batch if key.startswith(start)}
