"""Several towers' activations as the one tensor that pipeline stages exchange."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class TowerPacking:
    """Carries several towers in the one tensor that pipeline stages exchange.

    The towers may have any lengths, row counts and widths. Pass the packing's attributes
    `seq_length` and `micro_batch_size` to the schedule.

    Args:
        config: Megatron's `TransformerConfig`, which gives the hidden size and says how sequences
            are split over ranks.
        shapes: Each tower's `[sequence, rows, width]` in one microbatch. The sequence is the whole
            one, before context or sequence parallelism splits it.

    Examples:
        >>> from megatron.core.transformer import TransformerConfig
        >>> from mpcl.integrations.megatron import TowerPacking
        >>> config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=1)
        >>> packing = TowerPacking(config, [(5, 4, 16), (3, 4, 32)])
        >>> packed = packing.pack(torch.randn(5, 4, 16), torch.randn(3, 4, 32))
        >>> packed.shape
        torch.Size([11, 4, 16])
        >>> images, texts = packing.unpack(packed)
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
        """Return one tensor `[sequence, micro_batch_size, hidden_size]` for the next stage.

        Args:
            *towers: This rank's activations of each tower, `[sequence, rows, width]`.
        """
        _check("the towers", [tuple(x.shape) for x in towers], self._shapes)
        parts = []
        for x, length in zip(towers, self._lengths, strict=True):
            if padding := length * math.prod(self._position) - x.numel():
                x = F.pad(x.flatten(), (0, padding))
            parts.append(x.reshape(length, *self._position))
        return torch.cat(parts)

    def unpack(self, packed: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return each tower's activations, `[sequence, rows, width]`.

        Args:
            packed: What `set_input_tensor` was given: a tensor
                `[sequence, micro_batch_size, hidden_size]`, or a list of one.
        """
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
