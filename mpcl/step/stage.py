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
from torch.autograd.graph import register_multi_grad_hook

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
    """One call of the stage by the schedule."""

    key: Key
    # The leaves whose `.grad` the schedule sends to the previous stage.
    received: Sequence[Tensor]
    # Whether the model has to run. The adapter then sets `output`.
    is_due: bool = True
    output: Any = None
    # What to send on, or on the last stage the loss.
    result: Any = None
    has_failed: bool = False


class Stage:
    """One of this rank's parts of the model. Each time that the schedule calls it:

        turn = stage.next_turn(received)
        while turn.is_due:
            with stage.running(turn):
                turn.output = model(inputs)
        return turn.result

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

    def next_turn(self, received: Sequence[Tensor] = ()) -> Turn:
        step, key = self._step, next(self._keys)._replace(part=self._part)
        turn = Turn(key, [x for x in received if x.requires_grad])
        if step.has_loss:
            # The previous stage waits for them, even if this one fails or ignores its input.
            for x in turn.received:
                x.grad = torch.zeros_like(x)
            inputs = self._kept_inputs.pop(key, ())
            if step.is_kept(key):
                # Its graph ends at the first pass's inputs. Backward adds to `.grad` in place.
                for old, new in zip(inputs, turn.received, strict=False):
                    if old.shape == new.shape:  # which a failed stage's placeholder may not have
                        old.grad = new.grad
                with self.running(turn):
                    pass
        return turn

    @contextmanager
    def running(self, turn: Turn) -> Iterator[None]:
        step, key, turn.result = self._step, turn.key, None
        recording, is_done = step.faults.recording(self._later_stages), False
        with recording, ExitStack() as stack:
            stack.push(self._log_failure)
            with recording:
                this_pass = step.second_pass if step.has_loss else step.first_pass
                turn.output = stack.enter_context(this_pass(key))
            yield
            if self._message:
                self._message.check(turn.output)
            result = self._hand_over(turn)
            stack.close()
            turn.result, is_done = result, True
        turn.output, turn.is_due = None, not step.has_loss and step.is_due(key)
        turn.has_failed = not (is_done or turn.is_due)
        if turn.has_failed:
            blank = self._message.blank() if self._message else self._zero()
            turn.result = map_tensors(with_graph, blank) if step.has_loss else blank
        elif step.has_loss:
            tensors = [x for x in tensors_of(turn.result) if x.requires_grad]
            register_multi_grad_hook(tensors, step.backward_hook(key), mode="any")
        elif step.is_kept(key):
            self._kept_inputs[key] = turn.received

    def _hand_over(self, turn: Turn) -> Any:
        step, key, output = self._step, turn.key, turn.output
        if not step.has_loss:
            step.add(key, output, turn.received)
            # The schedule may free the tensor that it has sent.
            return self._zero() if self.feeds_loss else map_tensors(Tensor.detach, output)
        if self.feeds_loss:
            return with_graph(step.surrogate(key, output))
        step.inspect(key, output)
        return output

    def _log_failure(self, _: object, error: BaseException | None, __: object) -> None:
        """Peers inside one of the model's collectives may never hear of it, so say it now."""
        if error and self._step.faults.error is None and self._step.layout.lockstep_axes:
            logger.error("forward failed; every rank raises after this pass", exc_info=error)

    def _zero(self) -> Tensor:
        return torch.zeros((), device=self._step.layout.device)
