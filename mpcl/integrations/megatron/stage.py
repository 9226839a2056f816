"""Runs the user's forward_step in both passes, and keeps the pipeline moving if it fails."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor, nn

from mpcl.cache import RandomState, TwoPassStep
from mpcl.integrations.megatron.groups import Groups
from mpcl.integrations.megatron.patch import patched
from mpcl.integrations.megatron.tape import random_state

logger = logging.getLogger(__name__)


class Chunk:
    """One model chunk of this rank.

    Args:
        sent: a tensor of the shape, dtype and device that the next stage expects.
    """

    def __init__(self, model: nn.Module, step: TwoPassStep, sent: Callable[[], Tensor]) -> None:
        self.model, self._step, self._sent = model, step, sent
        self._generators: deque[RandomState] = deque()
        self._received: Sequence[Tensor | None] = ()

    @contextmanager
    def watching_input(self) -> Iterator[None]:
        """The schedule shows the previous stage's tensor to the model alone."""
        set_input_tensor = get_attr_wrapped_model(self.model, "set_input_tensor")

        def watch(tensors: Sequence[Tensor | None]) -> None:
            self._received = tensors
            set_input_tensor(tensors)

        with patched(self.model, "set_input_tensor", watch):
            yield
        self._received = ()

    def forward(self, forward_step: Callable[[], Any], replaying: bool) -> tuple[Any, Any]:
        """The output and the function that maps it to the loss's arguments, or stand-ins."""
        if replaying:
            self._generators.popleft().restore()
        else:
            self._generators.append(random_state())
        with self._step.recording_errors():
            try:
                output, to_arguments = forward_step()
                return output, to_arguments
            except Exception:
                # Peers inside one of the model's collectives may never hear of it, so say it now.
                if self._step.error is None:
                    logger.exception("forward_step failed; every rank raises after this pass")
                raise
        return self._sent() + self.zero(), None

    def zero(self) -> Tensor:
        """A zero with a gradient for all that waits for one: the previous stage, and DDP."""
        waiting = [x for x in (*self._received, *self.model.parameters()) if x is not None]
        return sum((x.flatten()[:0].sum() for x in waiting), torch.zeros(())).to(self._sent())


def blank_message(config: Any, groups: Groups, keywords: Mapping[str, Any]) -> Tensor:
    """Zeros of the shape that the schedule, given these keywords, receives between stages."""
    device = torch.cuda.current_device()
    if groups.pp.size() == 1:
        return torch.zeros((), device=device)
    shards = groups.cp.size() * (groups.tp.size() if config.sequence_parallel else 1)
    length = keywords.get("decoder_seq_length") or keywords["seq_length"] or shards
    width = config.hidden_size
    if getattr(config, "enable_mhc_connections", False):
        width *= config.mhc_num_residual_streams
    shape = (length // shards, keywords["micro_batch_size"] or 1, width)
    if adjust := keywords.get("adjust_tensor_shapes_fn"):
        _, (shape, *_) = adjust([shape], [shape])
    return torch.zeros(shape, dtype=config.pipeline_dtype, device=device)
