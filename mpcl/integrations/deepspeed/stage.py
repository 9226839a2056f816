"""Runs DeepSpeed's own schedules twice on one stage, by wrapping some of their instructions.

A stage that fails records its error and keeps sending, so that the others can drain.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed import PipelineEngine, checkpointing
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.utils import PartitionedTensor
from torch import Tensor

from mpcl.integrations.deepspeed.engine import EngineView
from mpcl.integrations.deepspeed.reduction import fill_missing_gradients
from mpcl.step import Counts, DataEnded, Step, copy_batch, patched
from mpcl.step.output import map_tensors

# What a stage sends when it fails before it has shown the next one any shapes.
_NO_OUTPUT_SHAPE = (1,) * 9

Instruction = Callable[..., None]
# Takes a microbatch's index and buffer, and its forward. Gives what the stage's module returns.
Forward = Callable[[int, int, Callable[[], Any]], Any]


class Stage(EngineView):
    """One stage's share of a step.

    Args:
        arguments: maps the last layer's output and the labels to the loss's arguments.
        check: refuses bad settings.
    """

    def __init__(
        self,
        engine: PipelineEngine,
        source: Any,
        count: int,
        arguments: Callable[[Any, Any], Any] | None,
        check: Callable[[], None],
    ) -> None:
        self.describe(engine)
        self.parts, self.runs_loss = [engine.module], engine.is_last_stage()
        if engine.grid.get_slice_parallel_world_size() > 1:
            self.lockstep_axes = [engine.grid.get_slice_parallel_group()]
        if engine.has_moe_layers:
            self.lockstep_axes = [*self.lockstep_axes, self.group]
        if engine.is_pipe_partitioned:
            self.cannot_keep = "activations partitioned over tensor-parallel ranks"
        elif checkpointing.CONTIGUOUS_CHECKPOINTING:
            self.cannot_keep = "contiguous_memory_optimization"
        self._source, self._count, self._arguments, self._check = source, count, arguments, check
        self._batches: list[Any] = []
        self._kept_inputs: dict[int, Any] = {}
        self._layout: list[tuple[torch.Size, torch.dtype]] = []
        self._sends_tuple = False
        # It seeds the layers under `seed_layers`.
        self._first_offset = engine.module.micro_offset

    def prepare(self, step: Step) -> Counts:
        engine, self._faults = self.engine, step.faults
        self._check()
        reads = engine.is_first_stage() or engine.is_last_stage()
        self._batches = _read(engine, self._source, self._count) if reads else []
        self.has_data = bool(self._batches)
        if reads and len(self._batches) < self._count:
            raise (ValueError if self._batches else DataEnded)(
                f"data_iter ended after {len(self._batches)} of this batch's {self._count} "
                "microbatches. Give every rank the same number of them, a multiple of "
                "gradient_accumulation_steps."
            )
        engine.module.train(step.training)
        return Counts(self._count)

    def first_pass(self, step: Step) -> None:
        engine = self.engine

        def forward(index: int, buffer_id: int, run: Callable[[], Any]) -> Any:
            output = step.run_first(run)
            if step.training and step.is_kept(index):
                self._kept_inputs[index] = engine.pipe_buffers["inputs"][buffer_id]
            elif not self._kept_inputs:
                checkpointing.reset()  # no backward will free its buffers
            if self.runs_loss:
                return torch.zeros((), device=engine.device)
            return map_tensors(Tensor.detach, output)

        engine.reset_activation_shape()
        engine._compute_loss = True
        # Not `eval_batch`, which would turn dropout off and log a loss that is not known yet.
        with self._in_charge(step, forward), torch.set_grad_enabled(step.training):
            engine._exec_schedule(engine._inference_schedule(self._count))

    def second_pass(self, step: Step) -> None:
        """It ends with the optimizer's step, if no rank has a fault."""
        engine = self.engine

        def forward(index: int, buffer_id: int, run: Callable[[], Any]) -> Any:
            inputs = self._kept_inputs.pop(index, None)
            if step.is_kept(index):  # its graph ends at the first pass's inputs
                engine.pipe_buffers["inputs"][buffer_id] = inputs
            output = step.run_again(index, run)
            if self.runs_loss:
                # The engine divides by the number of microbatches, and logs their mean.
                return _with_graph(output) * self._count + step.value
            # The engine runs backward on every float, such as a mask or a frozen tower's output.
            if engine.is_pipe_partitioned and isinstance(output, tuple):
                return _with_graph(output[0]), *output[1:]  # it wants no graph on the rest
            return map_tensors(_with_graph, output)

        with self._in_charge(step, forward):
            engine.train_batch()
        if step.faults.error:
            engine.optimizer.zero_grad()
            raise step.faults.error

    @contextmanager
    def _in_charge(self, step: Step, forward: Forward) -> Iterator[None]:
        engine = self.engine
        wrappers: dict[type, Instruction] = {
            schedule.LoadMicroBatch: self._unless_failed,
            schedule.ForwardPass: functools.partial(self._forward, forward, itertools.count()),
            schedule.BackwardPass: self._unless_failed,
            schedule.SendGrad: self._send_gradients,
            schedule.ReduceTiedGrads: functools.partial(self._conclude, step),
            schedule.ReduceGrads: self._unless_any_failed,
            schedule.OptimizerStep: self._unless_any_failed,
        }
        instructions = engine._INSTRUCTION_MAP
        instructions = instructions | {
            kind: _wrapped(instructions[kind], wrapper) for kind, wrapper in wrappers.items()
        }
        with ExitStack() as stack:
            stack.enter_context(patched(engine, "_INSTRUCTION_MAP", instructions))
            stack.enter_context(patched(engine, "data_iterator", iter(self._batches)))
            stack.enter_context(patched(engine, "batch_fn", None))
            yield

    def _unless_failed(self, run: Instruction, **_: int) -> None:
        if self._faults.error is None:
            with self._faults.recording():
                run()

    def _forward(
        self, forward: Forward, indices: Iterator[int], run: Instruction, buffer_id: int
    ) -> None:
        engine, module, index = self.engine, self.engine.module, next(indices)
        buffers, layers = engine.pipe_buffers, module.forward

        def through_layers(inputs: Any) -> Any:
            output = layers(inputs)
            if self.runs_loss and self._arguments:
                return self._arguments(output, buffers["labels"][buffer_id])
            return output

        def instead(inputs: Any) -> Any:
            module.micro_offset = self._first_offset + index
            output = forward(index, buffer_id, lambda: through_layers(inputs))
            module.micro_offset = self._first_offset + index + 1
            return output

        has_input = getattr(buffers["inputs"][buffer_id], "shape", None) != _NO_OUTPUT_SHAPE
        if self._faults.error is None and has_input:
            with self._faults.recording(), patched(module, "forward", instead):
                run()
                if not self.runs_loss:
                    self._check_output(buffers["outputs"][buffer_id])
                return
        if self.runs_loss:
            engine.total_loss = torch.zeros((), device=engine.device)
        else:
            buffers["outputs"][buffer_id] = self._placeholder()

    def _check_output(self, output: Any) -> None:
        engine = self.engine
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

    def _placeholder(self) -> Tensor | tuple[Tensor, ...]:
        layout: Sequence[Any] = self._layout or [(_NO_OUTPUT_SHAPE, torch.float32)]
        zeros = [torch.zeros(size, dtype=kind, device=self.engine.device) for size, kind in layout]
        return tuple(zeros) if self._sends_tuple else zeros[0]

    def _send_gradients(self, run: Instruction, buffer_id: int) -> None:
        engine, buffers = self.engine, self.engine.pipe_buffers["inputs"]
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

    def _conclude(self, step: Step, run: Instruction) -> None:
        """The first instruction after the last backward: from here on all ranks know alike."""
        with self._faults.recording():
            step.conclude()
            fill_missing_gradients(self.engine)
        self._unless_any_failed(run)

    def _unless_any_failed(self, run: Instruction) -> None:
        if self._faults.error is None:
            run()


def _read(engine: PipelineEngine, source: Any, count: int) -> list[Any]:
    if source is None and engine.batch_fn is None:
        raise ValueError("data_iter is None. The first and the last stage each need an iterator.")
    if source is not None and not isinstance(source, Iterator):
        raise ValueError(f"data_iter is a {type(source).__name__}. Pass iter() of it, made once.")
    batches = [None] * count if source is None else itertools.islice(source, count)
    # The source may yield the same tensors each time, filled anew.
    return [copy_batch(engine.batch_fn(batch) if engine.batch_fn else batch) for batch in batches]


def _with_graph(x: Tensor) -> Tensor:
    needs_one = x.is_floating_point() and not x.requires_grad
    return x.detach().requires_grad_().clone() if needs_one else x


def _wrapped(instruction: Instruction, wrapper: Instruction) -> Instruction:
    return lambda engine, **kwargs: wrapper(lambda: instruction(engine, **kwargs), **kwargs)
