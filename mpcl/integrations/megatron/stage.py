"""Runs the user's forward_step on one part of the model, and keeps the pipeline moving."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor, nn

from mpcl.integrations.megatron.message import Message
from mpcl.step import Faults, patched

logger = logging.getLogger(__name__)


class Part:
    """One of this rank's model chunks. It sends `message` on, unless no stage is later."""

    def __init__(self, model: nn.Module, index: int, message: Message, later_stages: int) -> None:
        self.model, self.index, self._message = model, index, message
        self._later_stages, self.feeds_loss = later_stages, not later_stages
        self._received: list[Tensor] = []
        self._kept_inputs: dict[int, list[Tensor]] = {}

    @contextmanager
    def watching_input(self) -> Iterator[None]:
        """The schedule shows the previous stage's tensor to the model alone."""
        set_input_tensor = get_attr_wrapped_model(self.model, "set_input_tensor")

        def watch(tensors: list[Tensor | None]) -> None:
            self._received = [x for x in tensors if x is not None]
            set_input_tensor(tensors)

        with patched(self.model, "set_input_tensor", watch):
            yield
        self._received = []

    def forward(self, forward_step: Callable[[], Any], faults: Faults) -> tuple[Any, Any]:
        """The output and the function that maps it to the loss's arguments, or placeholders."""
        with faults.recording(self._later_stages):
            try:
                output, to_arguments = forward_step()
            except Exception:
                # Peers inside one of the model's collectives may never hear of it, so say it now.
                if faults.error is None:
                    logger.exception("forward_step failed; every rank raises after this pass")
                raise
            if not self.feeds_loss:
                self._message.check(output)
            return output, to_arguments
        sent = self._message.blank()
        return sent + self.zero().to(sent), None

    def remember_input(self, microbatch: int) -> None:
        self._kept_inputs[microbatch] = self._received

    def reuse_input(self, microbatch: int, is_kept: bool) -> None:
        """A kept graph ends at the first pass's input, and the schedule reads the second's."""
        old_inputs = self._kept_inputs.pop(microbatch, ())
        for old, new in zip(old_inputs, self._received, strict=True) if is_kept else ():
            old.grad = new.grad = torch.zeros_like(new)  # backward adds to it in place

    def with_input_gradient(self, output: Any) -> Any:
        """The schedule skips the backward of an output without a graph, but sends its result."""
        if isinstance(output, Tensor) and not output.requires_grad:
            for x in self._received:
                x.grad = torch.zeros_like(x)
        return output

    def zero(self) -> Tensor:
        """A zero that gives the previous stage the gradient that it waits for."""
        zero = torch.zeros((), device=torch.cuda.current_device())
        return sum((x.flatten()[:0].sum() for x in self._received), zero)
