"""Several towers' activations as the one tensor that pipeline stages exchange."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class TowerPacking:
    """Packs towers of any lengths, row counts and widths along the sequence dimension.

    Pass `seq_length` and `micro_batch_size` on to the schedule.

    Args:
        config: Megatron's config, for `hidden_size` and for how sequences are split over ranks.
        shapes: each tower's `[sequence, rows, width]` in one microbatch. The sequence is the whole
            one, before context or sequence parallelism splits it.
    """

    def __init__(self, config: Any, shapes: Sequence[Sequence[int]]) -> None:
        shards = config.context_parallel_size
        shards *= config.tensor_model_parallel_size if config.sequence_parallel else 1
        if not shapes or any(len(s) != 3 or min(s) < 1 or s[0] % shards for s in shapes):
            raise ValueError(
                "shapes must hold each tower's [sequence, rows, width], with sequences that the "
                f"{shards} context- and sequence-parallel ranks can split; got {shapes}."
            )
        self._shapes = [(length // shards, rows, width) for length, rows, width in shapes]
        self._position = (shapes[0][1], config.hidden_size)
        self._lengths = [-(-math.prod(s) // math.prod(self._position)) for s in self._shapes]
        self.seq_length: int = sum(self._lengths) * shards
        self.micro_batch_size: int = shapes[0][1]

    def pack(self, *towers: Tensor) -> Tensor:
        """One `[sequence, micro_batch_size, hidden_size]` tensor, from this rank's activations."""
        _check("the towers", [tuple(x.shape) for x in towers], self._shapes)
        parts = []
        for x, length in zip(towers, self._lengths, strict=True):
            if padding := length * math.prod(self._position) - x.numel():
                x = F.pad(x.flatten(), (0, padding))
            parts.append(x.reshape(length, *self._position))
        return torch.cat(parts)

    def unpack(self, packed: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The towers, from the tensor or the list of one that `set_input_tensor` was given."""
        packed = packed if isinstance(packed, Tensor) else packed[0]
        _check("the packed tensor", tuple(packed.shape), (sum(self._lengths), *self._position))
        return tuple(
            part.flatten()[: math.prod(shape)].view(shape)
            for part, shape in zip(packed.split(self._lengths), self._shapes, strict=True)
        )


def _check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(
            f"TowerPacking expects {what} as {expected} on this rank; got {found}. Pad each "
            "microbatch to the stated shapes, and give the schedule the packing's seq_length and "
            "micro_batch_size."
        )
