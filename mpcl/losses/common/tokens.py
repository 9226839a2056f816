"""Features with a row for each token, `[rows, tokens, width]`, and their masks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcl.losses.common.base import Arguments
from mpcl.losses.common.inputs import Inputs, describe


def check(inputs: Inputs, name: str, x: Any, mask_name: str, mask: Any) -> None:
    inputs.matrix(name, x, ndim=3)
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == x.shape[:2]):
        raise ValueError(
            f"{mask_name} must be a tensor of shape {list(x.shape[:2])}, one for each token of "
            f"{name}; got {describe(mask)}."
        )


def zeroed(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """With zeros for the masked tokens, which add nothing to a sum; and each row's real tokens."""
    if mask is None:
        return x, torch.full((len(x),), x.shape[1], device=x.device)
    mask = mask.to(x.device, torch.bool)
    return torch.where(mask[..., None], x, 0), mask.sum(1)


def filled(x: Tensor, mask: Tensor | None) -> Tensor:
    """With a row's first real token for its masked ones. A maximum over them then needs no mask."""
    if mask is None:
        return x
    mask = mask.to(x.device, torch.bool)
    first = x[torch.arange(len(x), device=x.device), mask.byte().argmax(1)]
    return torch.where(mask[..., None], x, torch.where(mask.any(1, True), first, 0)[:, None])


def repeating_first(x: Tensor, tokens: int) -> Tensor:
    """Padded to `tokens`, in a way that changes no maximum."""
    return (
        torch.cat([x, x[:, :1].expand(-1, tokens - x.shape[1], -1)], 1)
        if tokens > x.shape[1]
        else x
    )


def padded_alike(microbatches: Sequence[Arguments], name: str, mask_name: str) -> list[Arguments]:
    """The microbatches, with `name` padded to their most tokens and a mask that says so."""
    given = [x for x in microbatches if name in x]
    for x in given:
        check(Inputs(), name, x[name], mask_name, x.get(mask_name))
    counts = {x[name].shape[1] for x in given}
    if len(counts) <= 1 and len({mask_name in x for x in given}) <= 1:
        return list(microbatches)

    def padded(arguments: Arguments) -> Arguments:
        x, missing = arguments[name], max(counts) - arguments[name].shape[1]
        mask = arguments.get(mask_name, x.new_ones(x.shape[:2])).to(x.device, torch.bool)
        return {
            **arguments,
            name: F.pad(x, (0, 0, 0, missing)),
            mask_name: F.pad(mask, (0, missing)),
        }

    return [padded(x) if name in x else x for x in microbatches]
