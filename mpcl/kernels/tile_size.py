"""Sizes the tiles of a user's score function by what it allocates."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A CPU's tile stays near its cache. A GPU's is large, to hide launch overhead.
CPU_TILE_BYTES, GPU_TILE_BYTES = 8 * 2**20, 512 * 2**20
# The reduction's own two float32 tiles.
_OWN_BYTES_PER_PAIR = 8
_PROBED_SIDES = (2, 4, 6)


class TileCost(NamedTuple):
    """The bytes that a tile needs, in forward and backward."""

    per_pair: float
    # For one more row and one more column.
    per_side: float

    @classmethod
    def measure(cls, score_square: Callable[[int], object], device: torch.device) -> "TileCost":
        """Fits a parabola to what `score_square(side)` allocates. Backward takes as much again."""
        one_pair = _allocated(score_square, 1)
        if one_pair * _PROBED_SIDES[-1] ** 2 > _budget(device):  # measuring would exceed it
            return cls(2 * one_pair, 0)
        small, middle, large = (_allocated(score_square, side) for side in _PROBED_SIDES)
        per_pair = max(large - 2 * middle + small, 0) / 8
        per_side = max((middle - small) / 2 - 6 * per_pair, 0)
        return cls(2 * per_pair + _OWN_BYTES_PER_PAIR, 2 * per_side)

    def tiles(self, m: int, n: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
        """Square where the block allows, and of at least one pair whatever that takes."""
        budget = _budget(device)
        # The pairs get the budget. The sides' copies get as much, and matter only in thin tiles.
        pairs, longest = budget / self.per_pair, budget / max(self.per_side, 1)
        height = _even_split(m, min(max(math.sqrt(pairs), pairs / max(n, 1)), longest))
        width = _even_split(n, min(pairs / height, longest))
        for top in range(0, m, height):
            for left in range(0, n, width):
                yield slice(top, min(top + height, m)), slice(left, min(left + width, n))


def _budget(device: torch.device) -> int:
    return CPU_TILE_BYTES if device.type == "cpu" else GPU_TILE_BYTES


def _even_split(length: int, most: float) -> int:
    parts = max(-(-length // max(int(most), 1)), 1)
    return max(-(-length // parts), 1)


def _allocated(run: Callable[[int], object], side: int) -> int:
    with _Allocations() as allocations:
        run(side)
    return allocations.bytes


class _Allocations(TorchDispatchMode):
    """Adds up the results of the operations in its block, but for views and in-place ones."""

    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attention has this tag even without dropout.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            raise ValueError(
                f"score draws random numbers ({func.name()}), but backward must compute the same "
                "tiles again. Draw them outside, and pass them with the rows or the columns."
            )
        result = func(*args, **kwargs or {})
        if all(x.alias_info is None for x in func._schema.returns):
            # This one is a view, though its schema does not say so.
            is_view = func is torch.ops.aten._unsafe_view.default
            tensors = (x for x in tree_leaves(result) if isinstance(x, Tensor) and not is_view)
            self.bytes += sum(x.numel() * x.element_size() for x in tensors)
        return result
