"""Runs DeepSpeed's own schedules twice on one stage, by wrapping some of their instructions.

A stage that fails records its error and keeps sending, so that the others can drain.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed import PipelineEngine, checkpointing
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.utils import PartitionedTensor
from torch import Tensor

from mpcl.cache import Buffers, RandomState, TwoPassStep
from mpcl.cache.step import CALLER
from mpcl.comm import raise_together, resolve
from mpcl.integrations.deepspeed.engine import axes, trackers

# What a stage sends when it fails before it has shown the next one any shapes.
_NO_OUTPUT_SHAPE = (1,) * 9

Instruction = Callable[..., None]


class Stage:
    def __init__(self, engine: PipelineEngine, step: TwoPassStep, batches: Sequence[Any]) -> None:
        self._engine, self._step, self._batches = engine, step, batches
        self._trackers = trackers()
        self._states: list[RandomState] = []
        self._replayed: int | None = None  # the microbatch, once the second pass has begun
        self._layout: list[tuple[torch.Size, torch.dtype]] = []
        self._sends_tuple = False

    def collect(self, count: int) -> None:
        engine, module = self._engine, self._engine.module
        buffers, offset = Buffers(module), module.micro_offset
        engine.reset_activation_shape()
        engine._compute_loss = True
        # Not `eval_batch`, which would turn dropout off and log a loss that is not known yet.
        with self._in_charge(), torch.no_grad():
            engine._exec_schedule(engine._inference_schedule(count))
        if module.training:
            buffers.restore()
            module.micro_offset = offset  # it seeds the layers under `seed_layers`
        torch.clear_autocast_cache()

    def replay(self) -> None:
        """The second pass and, if no rank has an error, the optimizer's step."""
        afterwards, self._replayed = RandomState(trackers=self._trackers), 0
        with self._in_charge():
            self._engine.train_batch()
        afterwards.restore()
        if self._step.error:
            self._engine.optimizer.zero_grad()
            raise self._step.error

    def loss_fn(self, arguments: Any) -> Tensor:
        if self._replayed is None:
            self._step.collect(arguments)
            return torch.zeros((), device=self._engine.device)
        assert self._step.value is not None
        # The engine divides by the number of microbatches, and logs their mean.
        surrogate = self._step.surrogate(self._replayed, arguments, self._engine.micro_batches)
        return surrogate + self._step.value

    @contextmanager
    def _in_charge(self) -> Iterator[None]:
        engine = self._engine
        wrappers: dict[type, Instruction] = {
            schedule.LoadMicroBatch: self._unless_failed,
            schedule.ForwardPass: self._forward,
            schedule.BackwardPass: self._unless_failed,
            schedule.SendGrad: self._send_gradients,
            schedule.ReduceTiedGrads: self._meet,
            schedule.ReduceGrads: self._unless_any_failed,
            schedule.OptimizerStep: self._unless_any_failed,
        }
        saved = engine._INSTRUCTION_MAP, engine.data_iterator, engine.batch_fn
        engine._INSTRUCTION_MAP = saved[0] | {
            kind: _wrapped(saved[0][kind], wrapper) for kind, wrapper in wrappers.items()
        }
        engine.data_iterator, engine.batch_fn = iter(self._batches), None
        try:
            yield
        finally:
            engine._INSTRUCTION_MAP, engine.data_iterator, engine.batch_fn = saved

    def _unless_failed(self, run: Instruction, **_: int) -> None:
        if self._step.error is None:
            with self._step.recording_errors():
                run()

    def _forward(self, run: Instruction, buffer_id: int) -> None:
        engine, outputs = self._engine, self._engine.pipe_buffers["outputs"]
        inputs = engine.pipe_buffers["inputs"][buffer_id]
        has_input = getattr(inputs, "shape", None) != _NO_OUTPUT_SHAPE
        if self._step.error is None and has_input:
            with self._step.recording_errors():
                self._run_with_random_state(run)
                if not engine.is_last_stage():
                    outputs[buffer_id] = self._checked(outputs[buffer_id])
                return
        if engine.is_last_stage():
            engine.total_loss = torch.zeros((), device=engine.device)
        else:
            outputs[buffer_id] = self._stand_in()

    def _run_with_random_state(self, run: Instruction) -> None:
        if self._replayed is None:
            self._states.append(RandomState([self._engine.device], self._trackers))
            run()
            checkpointing.reset()  # no backward will free its buffers
        else:
            self._states[self._replayed].restore()
            run()
            self._replayed += 1

    def _checked(self, output: Any) -> Any:
        engine = self._engine
        tensors = output if isinstance(output, tuple) else (output,)
        if not all(isinstance(x, Tensor) for x in tensors):
            raise ValueError(
                f"stage {engine.stage_id} must return a tensor or a flat tuple of tensors; "
                f"got {[type(x).__name__ for x in tensors]}."
            )
        # A partitioned output begins with DeepSpeed's own integer header.
        floats = [x.is_floating_point() for x in tensors[engine.is_pipe_partitioned :]]
        if engine.num_stages > 2 and floats != sorted(floats, reverse=True):
            raise ValueError(
                f"stage {engine.stage_id} returns an integer tensor before a floating-point one, "
                "which corrupts gradients in DeepSpeed from three stages on. Put the floats first."
            )
        if sum(floats) > 1 and engine._reentrant_activation_checkpointing():
            raise ValueError(
                "DeepSpeed's reentrant activation checkpointing fails on a stage with several "
                'floating-point outputs. Set "pipeline": {"use_reentrant": false}.'
            )
        layout = [(x.shape, x.dtype) for x in tensors]
        if self._layout and layout != self._layout and not engine.dynamic_shape:
            raise ValueError(
                f"stage {engine.stage_id} returned {self._layout} for one microbatch and {layout} "
                "for another. Pad them alike, or pass dynamic_shape=True to the PipelineModule."
            )
        self._layout, self._sends_tuple = layout, isinstance(output, tuple)
        if self._replayed is not None:
            # The engine runs backward on every float, such as a mask or a frozen tower's output.
            tensors = tuple(
                x.detach().requires_grad_() if x.is_floating_point() and not x.requires_grad else x
                for x in tensors
            )
        return tensors if self._sends_tuple else tensors[0]

    def _stand_in(self) -> Tensor | tuple[Tensor, ...]:
        layout: Sequence[Any] = self._layout or [(_NO_OUTPUT_SHAPE, torch.float32)]
        zeros = [torch.zeros(size, dtype=kind, device=self._engine.device) for size, kind in layout]
        return tuple(zeros) if self._sends_tuple else zeros[0]

    def _send_gradients(self, run: Instruction, buffer_id: int) -> None:
        engine, buffers = self._engine, self._engine.pipe_buffers["inputs"]
        inputs = buffers[buffer_id]
        if engine.is_pipe_partitioned and isinstance(inputs, tuple) and not inputs[0].requires_grad:
            # A forward that was skipped has not put the header and this rank's part together.
            group = engine.grid.get_slice_parallel_group()
            shape = PartitionedTensor.from_meta(*inputs[:2], group).full_size()
            inputs = buffers[buffer_id] = (inputs[1].new_zeros(shape), *inputs[2:])
        for x in inputs if isinstance(inputs, tuple) else (inputs,):
            if x.is_floating_point() and x.grad is None:
                x.grad = torch.zeros_like(x)
        run()

    def _meet(self, run: Instruction) -> None:
        """The first instruction after the last backward: from here on all ranks know alike."""
        step, groups = self._step, axes(self._engine)
        with step.recording_errors():
            # First the failures, since the stages after a failed one see a replay that differs.
            raise_together(step.error, [resolve(group, step.timeout) for group in groups], CALLER)
            step.raise_errors(groups)
        self._unless_any_failed(run)

    def _unless_any_failed(self, run: Instruction) -> None:
        if self._step.error is None:
            run()


def _wrapped(instruction: Instruction, wrapper: Instruction) -> Instruction:
    return lambda engine, **kwargs: wrapper(lambda: instruction(engine, **kwargs), **kwargs)
