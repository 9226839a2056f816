"""The tensor that one stage sends to the next."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mpcl.integrations.megatron.groups import Groups
from mpcl.losses.common.inputs import describe


class Message:
    """What the schedule, given these keywords, receives between stages."""

    def __init__(self, config: Any, groups: Groups, keywords: Mapping[str, Any]) -> None:
        self._config, self._keywords, self._is_sent = config, keywords, groups.pp.size() > 1
        self._shards = groups.cp.size() * (groups.tp.size() if config.sequence_parallel else 1)

    def blank(self) -> Tensor:
        device = torch.cuda.current_device()
        if not self._is_sent:
            return torch.zeros((), device=device)
        return torch.zeros(self._shape(), dtype=self._config.pipeline_dtype, device=device)

    def check(self, output: Any) -> None:
        """A message of another size aborts gloo, and under NCCL hangs or arrives as garbage."""
        if not self._is_sent:
            return
        config = self._config
        sent = output[0] if isinstance(output, list) and len(output) == 1 else output
        if not isinstance(sent, Tensor):
            raise ValueError(
                f"a stage before the last must return one tensor; got {describe(sent)}. "
                "Join several with TowerPacking."
            )
        if sent.dtype != config.pipeline_dtype:
            raise ValueError(
                f"this stage returned {sent.dtype}, but the next one receives pipeline_dtype="
                f"{config.pipeline_dtype}. Cast the output, or set pipeline_dtype."
            )
        if config.variable_seq_lengths or getattr(config, "mtp_standalone", False):
            if sent.ndim != 3:
                raise ValueError(
                    "under variable_seq_lengths a stage must return [sequence, rows, width]; got "
                    f"{list(sent.shape)}."
                )
        elif sent.numel() != math.prod(shape := self._shape()):
            remedy = f"Return [sequence, rows, {shape[2]}], as TowerPacking does"
            if sent.shape[2:] == shape[2:]:
                length, rows = len(sent) * self._shards, sent.shape[1]
                remedy = f"Give the schedule seq_length={length} and micro_batch_size={rows}"
            raise ValueError(
                f"this stage returned {list(sent.shape)}, but the next one receives {list(shape)}. "
                f"{remedy}, or set config.variable_seq_lengths=True if microbatches differ."
            )

    def _shape(self) -> tuple[int, ...]:
        config, keywords = self._config, self._keywords
        length = keywords.get("decoder_seq_length") or keywords["seq_length"] or self._shards
        width = config.hidden_size
        if getattr(config, "enable_mhc_connections", False):
            width *= config.mhc_num_residual_streams
        shape = (length // self._shards, keywords["micro_batch_size"] or 1, width)
        if adjust := keywords.get("adjust_tensor_shapes_fn"):
            _, (shape, *_) = adjust([shape], [shape])
        return tuple(shape)
