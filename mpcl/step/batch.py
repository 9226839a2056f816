"""Keeps a batch as it was read, until its replay."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def copy_batch(batch: Any) -> Any:
    """A copy that neither the model nor the batch's source can change.

    `deepcopy` would copy all that a slice was cut from.
    """
    return pytree.tree_map(_copy_leaf, batch)


def _copy_leaf(item: Any) -> Any:
    if isinstance(item, Tensor):
        if item.is_cpu and torch.cuda.is_initialized() and item.is_pinned():
            return torch.empty_like(item, pin_memory=True).copy_(item)
        with torch.enable_grad():
            return item.clone()
    if isinstance(item, MutableMapping):
        duplicate = copy.copy(item)
        for key, value in item.items():
            duplicate[key] = copy_batch(value)
        return duplicate
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        instance = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(instance, field.name, copy_batch(getattr(item, field.name)))
        return instance
    return copy.copy(item) if hasattr(item, "__array__") else item
