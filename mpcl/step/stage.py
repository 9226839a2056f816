"""One stage of any pipeline, whose schedule runs twice: forward only, and then with backward.

A stage that fails records its error and goes on sending placeholders, so that the others drain.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mpcl.step.graph import with_graph
from mpcl.step.layout import Key
from mpcl.step.output import map_tensors, tensors_of
from mpcl.step.step import Step

logger = logging.getLogger("mpcl")

Spec = tuple[list[int], torch.dtype]


@dataclass
class Message:
    """What the next stage receives. Another size aborts gloo, and hangs NCCL or is garbage."""

    specs: Sequence[Spec]
    device: torch.device
    is_tuple: bool = False
    sender: str = "this stage"
    remedy: str = ""

    def check(self, output: Any) -> None:
        if (found := specs_of(tensors_of(output))) != list(self.specs):
            raise ValueError(
                f"{self.sender} returned {found}, but the next one receives {list(self.specs)}. "
                + self.remedy
            )

    def blank(self) -> Tensor | tuple[Tensor, ...]:
        zeros = [torch.zeros(shape, dtype=dtype, device=self.device) for shape, dtype in self.specs]
        return tuple(zeros) if self.is_tuple else zeros[0]


def specs_of(tensors: Sequence[Any]) -> list[Spec]:
    return [(list(x.shape), x.dtype) for x in tensors]


@dataclass
class Turn:
    """One call of the stage by the schedule.

    Unless `is_kept`, the block runs the forward and sets `output`. After the block, `result` is
    what to send on, or on the last stage the loss.
    """

    key: Key
    is_kept: bool = False
    output: Any = None
    result: Any = None
    has_failed: bool = True


class Stage:
    """One of this rank's parts of the model.

    Args:
        message: None where the adapter checks what is sent, and stands in for it.
        later_stages: how many follow, whose errors may only be echoes of this one's.
    """

    def __init__(
        self, step: Step, part: int = 0, message: Message | None = None, later_stages: int = 0
    ) -> None:
        self._step, self._part, self._later_stages = step, part, later_stages
        self.feeds_loss = step.feeds_loss(part)
        self._message = None if self.feeds_loss else message
        self._keys = iter(step.forward_order() + step.backward_order())
        self._kept_inputs: dict[Key, Sequence[Tensor]] = {}

    @contextmanager
    def turn(self, received: Sequence[Tensor] = ()) -> Iterator[Turn]:
        """`received` are the leaves whose `.grad` the schedule sends to the previous stage."""
        step, turn = self._step, Turn(next(self._keys)._replace(part=self._part))
        received = [x for x in received if x.requires_grad]
        if step.has_loss:
            self._await_gradients(turn.key, received)
        with step.faults.recording(self._later_stages), ExitStack() as stack:
            with step.faults.recording(self._later_stages):
                if step.has_loss:
                    turn.is_kept = step.is_kept(turn.key)
                    turn.output = stack.enter_context(step.second_pass(turn.key))
                else:
                    stack.enter_context(step.first_pass(turn.key))
            try:
                yield turn
            except Exception:
                # Peers inside one of the model's collectives may never hear of it, so say it now.
                if step.faults.error is None and step.layout.lockstep_axes:
                    logger.exception("forward failed; every rank raises after this pass")
                raise
            if self._message:
                self._message.check(turn.output)
            result = self._hand_over(turn.key, turn.output)
            stack.close()
            turn.result, turn.has_failed = result, False
        turn.output = None
        if turn.has_failed:
            turn.result = self._placeholder()
        elif step.has_loss:
            tensors = [x for x in tensors_of(turn.result) if x.requires_grad]
            hook = step.backward_hook(turn.key)
            torch.autograd.graph.register_multi_grad_hook(tensors, hook, mode="any")
        elif step.is_kept(turn.key):
            self._kept_inputs[turn.key] = received

    def _hand_over(self, key: Key, output: Any) -> Any:
        step = self._step
        if not step.has_loss:
            step.add(key, output)
            # The schedule may free the tensor that it has sent.
            return self._zero() if self.feeds_loss else map_tensors(Tensor.detach, output)
        if self.feeds_loss:
            return with_graph(step.surrogate(key, output))
        step.inspect(key, output)
        return output

    def _await_gradients(self, key: Key, received: Sequence[Tensor]) -> None:
        """The previous stage waits for them, even if this one fails or ignores its input."""
        for x in received:
            x.grad = torch.zeros_like(x)
        # A kept graph ends at the first pass's inputs. Backward adds to their `.grad` in place.
        kept = self._kept_inputs.pop(key, ())
        for old, new in zip(kept, received, strict=False) if self._step.is_kept(key) else ():
            old.grad = new.grad

    def _placeholder(self) -> Any:
        blank = self._message.blank() if self._message else self._zero()
        return map_tensors(with_graph, blank) if self._step.has_loss else blank

    def _zero(self) -> Tensor:
        return torch.zeros((), device=self._step.layout.device)
