"""Runs DeepSpeed's own schedules on one stage of the step, by wrapping their instructions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed import PipelineEngine, checkpointing
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.utils import PartitionedTensor
from torch import Tensor

from mpcl.integrations.deepspeed import private
from mpcl.integrations.deepspeed.engine import replicated_gradients
from mpcl.integrations.deepspeed.reduction import fill_missing_gradients
from mpcl.step import Message, Stage, Step, patched
from mpcl.step.graph import with_graph
from mpcl.step.output import map_tensors, tensors_of
from mpcl.step.stage import specs_of

# What a stage sends when it fails before it has shown the next one any shapes.
_NO_OUTPUT_SHAPE = (1,) * 9

Instruction = Callable[[], None]


class Instructions:
    """One batch on this stage.

    Args:
        arguments: maps the last layer's output and the labels to the loss's arguments.
        features: a list to which the last stage adds each microbatch's arguments, in evaluation.
    """

    def __init__(
        self,
        engine: PipelineEngine,
        step: Step,
        batches: Sequence[Any],
        arguments: Callable[[Any, Any], Any] | None,
        features: list[Any] | None,
    ) -> None:
        self._features = features
        self._engine, self._step, self._faults = engine, step, step.faults
        self._batches, self._arguments, self._stage = batches, arguments, Stage(step)
        self._message: Message | None = None
        self._has_kept = False

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Surrounds one run of a schedule."""
        wrappers: dict[type, Callable[..., None]] = {
            schedule.LoadMicroBatch: self._unless_failed,
            schedule.ForwardPass: self._forward,
            schedule.BackwardPass: self._unless_failed,
            schedule.SendGrad: self._send_gradients,
            schedule.ReduceTiedGrads: self._conclude,
            schedule.ReduceGrads: self._unless_any_failed,
            schedule.OptimizerStep: self._check_and_step,
        }
        with (
            private.wrapping_instructions(self._engine, wrappers),
            patched(self._engine, "data_iterator", iter(self._batches)),
            patched(self._engine, "batch_fn", None),
        ):
            yield

    def _forward(self, run: Instruction, buffer_id: int) -> None:
        engine, step, is_last = self._engine, self._step, self._stage.feeds_loss
        buffers, layers = engine.pipe_buffers, engine.module.forward

        def forward(inputs: Any) -> Any:
            # The engine passes copies, and reads the gradients of the originals.
            received = [] if engine.is_first_stage() else tensors_of(buffers["inputs"][buffer_id])
            turn = self._stage.next_turn(received)
            while turn.is_due:
                with self._stage.running(turn):
                    turn.output = layers(inputs)
                    if is_last and self._arguments:
                        turn.output = self._arguments(turn.output, buffers["labels"][buffer_id])
                    if is_last and self._features is not None:
                        self._features.append(map_tensors(Tensor.clone, turn.output))
            if turn.has_failed and step.faults.error:
                raise step.faults.error
            if not step.has_loss:
                self._has_kept |= step.is_kept(turn.key)
                if not self._has_kept:
                    checkpointing.reset()  # no backward will free its buffers
                return turn.result
            if is_last:
                # The engine divides by the number of microbatches, and logs their mean.
                return turn.result * step.counts.first + step.value
            # The engine runs backward on every float, such as a mask or a frozen tower's output.
            if engine.is_pipe_partitioned and isinstance(turn.result, tuple):
                return with_graph(turn.result[0]), *turn.result[1:]  # it wants none on the rest
            return map_tensors(with_graph, turn.result)

        has_input = getattr(buffers["inputs"][buffer_id], "shape", None) != _NO_OUTPUT_SHAPE
        if self._faults.error is None and has_input:
            with self._faults.recording(), patched(engine.module, "forward", forward):
                run()
                if not is_last:
                    self._check_output(buffers["outputs"][buffer_id])
                return
        if is_last:
            engine.total_loss = torch.zeros((), device=engine.device)
        else:
            unknown = Message([(list(_NO_OUTPUT_SHAPE), torch.float32)], engine.device)
            buffers["outputs"][buffer_id] = (self._message or unknown).blank()

    def _check_output(self, output: Any) -> None:
        """It is checked as the engine sends it, which may be in parts."""
        engine, sender = self._engine, f"stage {self._engine.stage_id}"
        tensors = output if isinstance(output, tuple) else (output,)
        if not all(isinstance(x, Tensor) for x in tensors):
            raise ValueError(
                f"{sender} must return a tensor or a flat tuple of tensors; "
                f"got {[type(x).__name__ for x in tensors]}."
            )
        # A partitioned output begins with DeepSpeed's own integer header.
        floats = [x.is_floating_point() for x in tensors[engine.is_pipe_partitioned :]]
        if engine.num_stages > 2 and floats != sorted(floats, reverse=True):
            raise ValueError(
                f"{sender} returns an integer tensor before a floating-point one, which corrupts "
                "gradients in DeepSpeed from three stages on. Put the floats first."
            )
        if sum(floats) > 1 and private.checkpoints_reentrantly(engine):
            raise ValueError(
                "DeepSpeed's reentrant activation checkpointing fails on a stage with several "
                'floating-point outputs. Set "pipeline": {"use_reentrant": false}.'
            )
        if self._message and not engine.dynamic_shape:
            self._message.check(output)
        remedy = "Pad the microbatches alike, or pass dynamic_shape=True to the PipelineModule."
        self._message = Message(specs_of(tensors), engine.device, tensors is output, sender, remedy)

    def _send_gradients(self, run: Instruction, buffer_id: int) -> None:
        """After a fault the forward was skipped, and has left none."""
        engine, buffers = self._engine, self._engine.pipe_buffers["inputs"]
        inputs = buffers[buffer_id]
        if engine.is_pipe_partitioned and isinstance(inputs, tuple) and not inputs[0].requires_grad:
            # Nor has it put the header and this rank's part together.
            group = engine.grid.get_slice_parallel_group()
            shape = PartitionedTensor.from_meta(*inputs[:2], group).full_size()
            inputs = buffers[buffer_id] = (inputs[1].new_zeros(shape), *inputs[2:])
        for x in tensors_of(inputs):
            if x.is_floating_point() and x.grad is None:
                x.grad = torch.zeros_like(x)
        run()

    def _conclude(self, run: Instruction) -> None:
        """The first instruction after the last backward: from here on all ranks know alike."""
        with self._faults.recording():
            self._step.conclude()
            fill_missing_gradients(self._engine)
        self._unless_any_failed(run)

    def _check_and_step(self, run: Instruction) -> None:
        if self._faults.error is None:
            with self._faults.recording():
                self._step.check_gradients(replicated_gradients(self._engine))
        self._unless_any_failed(run)

    def _unless_failed(self, run: Instruction, **_: int) -> None:
        if self._faults.error is None:
            with self._faults.recording():
                run()

    def _unless_any_failed(self, run: Instruction) -> None:
        if self._faults.error is None:
            run()
