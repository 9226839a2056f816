"""The tensor that one stage sends to the next."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mpcl.integrations.megatron import private
from mpcl.integrations.megatron.groups import Groups
from mpcl.step import Message
from mpcl.validation import describe


class MegatronMessage(Message):
    """What the schedule, given these keywords, receives between stages."""

    def __init__(
        self, config: Any, groups: Groups, keywords: Mapping[str, Any], device: torch.device
    ) -> None:
        self._config, self._keywords, self._is_sent = config, keywords, groups.pp.size() > 1
        self._shards = groups.cp.size() * (groups.tp.size() if config.sequence_parallel else 1)
        spec = (
            (list(self._shape()), config.pipeline_dtype) if self._is_sent else ([], torch.float32)
        )
        super().__init__([spec], device)

    def check(self, output: Any) -> None:
        """It receives into a buffer, so any shape with as many elements will do."""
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
        if config.variable_seq_lengths or config.mtp_standalone:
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
        if private.setting(config, "enable_mhc_connections"):
            width *= config.mhc_num_residual_streams
        shape = (length // self._shards, keywords["micro_batch_size"] or 1, width)
        if adjust := keywords.get("adjust_tensor_shapes_fn"):
            _, (shape, *_) = adjust([shape], [shape])
        return tuple(shape)
