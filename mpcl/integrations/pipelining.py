"""The step under `torch.distributed.pipelining`, as two runs of the user's schedule."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import schedules
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from mpcl.comm import GroupLike, all_sum, resolve
from mpcl.step import Counts, Engine, Keep, LossLike, ReplayTolerance, Step, patched
from mpcl.step.chunks import Outputs, check_outputs
from mpcl.step.ddp import Replicas
from mpcl.step.fsdp import Shards
from mpcl.step.output import map_tensors

__all__ = ["global_batch_step"]


def global_batch_step(
    schedule: Any,
    loss: LossLike,
    *inputs: Any,
    group: GroupLike = None,
    keep: Keep = 0,
    target: Tensor | None = None,
    outputs: Outputs = None,
    replay_tolerance: ReplayTolerance = "auto",
    **kwargs: Any,
) -> Tensor | None:
    """Stands for `schedule.step`. The last stage gets the loss of all replicas' microbatches.

    The schedule's own `loss_fn` and `scale_grads` are not used. The gradients end up averaged over
    the replicas, by the stages' DDP or FSDP2 if they have one.

    Args:
        inputs, kwargs: as for `schedule.step`.
        group: the data-parallel group. None is that of the stages' DDP or FSDP2.
        target, outputs: `outputs(output, the microbatch's rows of target)` maps what the last
            stage returns to the loss's arguments.
        keep, replay_tolerance: as in `mpcl.cached_backward`.
    """
    if not isinstance(schedule, schedules._PipelineSchedule):
        raise ValueError(
            f"schedule must be one of torch's schedules; got {type(schedule).__name__}."
        )
    if not hasattr(schedule, "_initialize_pp_stages"):
        raise ValueError(f"this adapter needs torch 2.13 or later; this is {torch.__version__}.")
    engine = _Pipeline(schedule, inputs, kwargs, group, target, outputs)
    step = Step(engine, loss, keep=keep, replay_tolerance=replay_tolerance)
    step.run()
    return step.value if engine.runs_loss else None


class _Pipeline(Engine):
    def __init__(
        self,
        schedule: Any,
        inputs: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        group: GroupLike,
        target: Tensor | None,
        outputs: Outputs,
    ) -> None:
        self._schedule, self._inputs, self._kwargs = schedule, inputs, kwargs
        self._target, self._outputs, self._count = target, outputs, schedule._n_microbatches
        is_single = isinstance(schedule, schedules.PipelineScheduleSingle)
        self._initializer = "_initialize_stage" if is_single else "_initialize_stages"
        given = [schedule._stage] if is_single else schedule._stages
        self._stages = [_Stage(x) for x in sorted(given, key=lambda x: x.stage_index)]
        self.parts = [stage.module for stage in self._stages]
        self.runs_loss, first = self._stages[-1].torch.is_last, self._stages[0]
        self.model_axes = [first.torch.group or dist.group.WORLD]
        self.group = group or first.group
        if self.group is None and first.torch.group_size == dist.get_world_size():
            self.group = "local"
        if self.group is None:
            raise ValueError(
                "the pipeline has replicas, but no DDP or FSDP2 that names them. "
                "Pass the data-parallel group as `group`."
            )
        self.lockstep_axes = [self.group] if first.is_sharded else []

    def prepare(self, step: Step) -> Counts:
        check_outputs(self._outputs)
        peers, stages = resolve(self.group), [x.torch for x in self._stages]
        for wrapped in (x.group for x in self._stages if x.group):
            if dist.get_process_group_ranks(wrapped) != [
                *map(peers.global_rank, range(peers.size))
            ]:
                raise ValueError("`group` is not that of the stages' DDP or FSDP2. Leave it out.")
        actions = itertools.chain(*(self._schedule.pipeline_order or {}).values())
        if any(x and x.computation_type == schedules.BACKWARD_INPUT for x in actions):
            raise ValueError(
                "this schedule splits its backward, which loses the gradient of any parameter that "
                "a stage's float inputs do not lead to, such as a second tower's. Use 1F1B, "
                "interleaved 1F1B or GPipe."
            )
        if stages[0].is_first and not self._inputs:
            raise ValueError("the first stage has no inputs. Pass the batch after the loss.")
        self._args, self._keywords = self._schedule._split_inputs(self._inputs, self._kwargs)
        if len(self._args) != self._count:
            raise ValueError(f"the batch has fewer rows than the {self._count} microbatches.")
        target = self._target
        self._targets = [None] * self._count if target is None else target.tensor_split(self._count)
        return Counts(self._count)

    def first_pass(self, step: Step) -> None:
        def forward(part: int, index: int, run: Callable[..., Any], inputs: Any) -> Any:
            stage = self._stages[part]
            output = step.run_first(lambda: run(stage.own_inputs(index, inputs)), part)
            if not step.is_kept(index, part):
                stage.kept_inputs.pop(index, None)
            return map_tensors(Tensor.detach, output)

        self._learn_shapes()
        with ExitStack() as stack:
            for stage in self._stages:
                stage.replicas.begin()
                stack.enter_context(patched(stage.torch, "perform_reduce_grad", lambda _: None))
            self._run_schedule(step, forward, has_backward=False)

    def second_pass(self, step: Step) -> None:
        def forward(part: int, index: int, run: Callable[..., Any], inputs: Any) -> Any:
            stage = self._stages[part]
            kept = stage.kept_inputs.pop(index, ())
            for old, new in (
                zip(kept, inputs, strict=True) if kept and step.is_kept(index, part) else ()
            ):
                if new.requires_grad:
                    old.grad = new.grad = torch.zeros_like(new)  # backward adds to it in place
            output = step.run_again(index, lambda: run(inputs), part)
            is_blank = stage.torch.is_last and not output.requires_grad
            return output + _zero(inputs) if is_blank else output

        self._run_schedule(step, forward, has_backward=True)
        for stage in self._stages:
            stage.replicas.end(failed=False)
            if stage.group is None:
                _average_gradients(stage.module, self.group)

    def device(self) -> torch.device:
        return torch.device(self._stages[0].torch.device)

    def abandon(self) -> None:
        for stage in self._stages:
            stage.replicas.end(failed=True)

    def _learn_shapes(self) -> None:
        """The schedule's own first call. It would repeat that at each change between the passes."""

        def as_one_tensor(*args: Any, module: Any, **kwargs: Any) -> Tensor:
            leaves = tree_leaves(module(*args, **kwargs))
            return sum((x.sum() for x in leaves if _learns(x)), torch.zeros((), requires_grad=True))

        with self._in_mode(has_backward=True) as stack:
            if self.runs_loss:
                stack.enter_context(
                    patched(self._stages[-1].torch, "_compute_outputs", as_one_tensor)
                )
            initialize = getattr(self._schedule, self._initializer)
            initialize(self._args[0], self._keywords[0], torch.zeros(1))

    def _run_schedule(self, step: Step, forward: Callable[..., Any], has_backward: bool) -> None:
        def call(part: int, turns: Iterator[int], *inputs: Any, **kwargs: Any) -> Any:
            index = next(turns)
            run = functools.partial(self._forward, step, self._stages[part], index, kwargs)
            return forward(part, index, run, inputs)

        with self._in_mode(has_backward) as stack:
            stack.enter_context(patched(self._schedule, self._initializer, lambda *_: None))
            for part, stage in enumerate(self._stages):
                wrapper = functools.partial(call, part, itertools.count())
                stack.enter_context(patched(stage.torch, "forward_maybe_with_nosync", wrapper))
            target = torch.zeros(self._count)  # it must have one
            self._schedule.step(*self._inputs, target=target, return_outputs=False, **self._kwargs)

    def _forward(self, step: Step, stage: "_Stage", index: int, kwargs: Any, inputs: Any) -> Any:
        """After an error a stage sends zeros, so that the schedule drains."""
        own = stage.torch
        with step.faults.recording(own.num_stages - 1 - own.stage_index):
            output = stage.module(*inputs, **kwargs)
            if not own.is_last:
                stage.check(output)
            elif self._outputs:
                output = self._outputs(output, self._targets[index])
            return output
        zero = _zero(inputs)
        return zero if own.is_last else stage.blank(zero)

    @contextmanager
    def _in_mode(self, has_backward: bool) -> Iterator[ExitStack]:
        # The last stage's output is its surrogate.
        loss_fn = (lambda output, _: output) if has_backward else None
        settings = {"_loss_fn": loss_fn, "_has_backward": has_backward, "scale_grads": False}
        with ExitStack() as stack:
            for name, value in settings.items():
                stack.enter_context(patched(self._schedule, name, value))
            for stage in self._stages:
                stack.enter_context(stage.reducing_once())
            yield stack


class _Stage:
    """One of this rank's `PipelineStage`s."""

    def __init__(self, stage: Any) -> None:
        self.torch, self.module = stage, stage.submod
        shards = Shards(self.module)
        is_ddp, self.is_sharded = (
            isinstance(self.module, DistributedDataParallel),
            bool(shards.units),
        )
        self.replicas = Replicas([self.module] * is_ddp)
        self.group: Any = self.module.process_group if is_ddp else None
        if self.is_sharded:
            self.group = shards.group()
        self.kept_inputs: dict[int, tuple[Any, ...]] = {}

    def own_inputs(self, index: int, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Copies for a graph that may be kept: the second pass receives into the same buffers."""
        if self.torch.is_first or not torch.is_grad_enabled():
            return inputs
        learns = (meta.requires_grad for meta in self.torch._stage_meta.inputs)
        copies = (x.detach().clone().requires_grad_(y) for x, y in zip(inputs, learns, strict=True))
        self.kept_inputs[index] = tuple(copies)
        return self.kept_inputs[index]

    def check(self, output: Any) -> None:
        """A message of another size aborts gloo, and under NCCL hangs or arrives as garbage."""
        found, expected = (
            [(list(x.shape), x.dtype) for x in tensors]
            for tensors in (tree_leaves(output), self.torch._stage_meta.outputs)
        )
        if found != expected:
            raise ValueError(
                f"stage {self.torch.stage_index} returned {found}, but the next one receives "
                f"{expected}. Give every microbatch of every step the same shapes."
            )

    def blank(self, zero: Tensor) -> tuple[Tensor, ...]:
        metas = self.torch._stage_meta.outputs
        blanks = (torch.zeros(x.shape, dtype=x.dtype, device=self.torch.device) for x in metas)
        return tuple(
            x + zero.to(x) if y.requires_grad else x for x, y in zip(blanks, metas, strict=True)
        )

    @contextmanager
    def reducing_once(self) -> Iterator[None]:
        """torch's stage would leave DDP waiting for a parameter that the last microbatch missed."""
        if not self.replicas.wrappers:
            yield
            return
        stock = self.torch.backward_maybe_with_nosync

        def backward(*args: Any, last_backward: bool = False) -> Any:
            results: list[Any] = []
            if not last_backward:
                return stock(*args)
            self.replicas.reduce(lambda: results.append(stock(*args)))
            return results[0]

        with (
            self.replicas.deferring(),
            patched(self.torch, "submod", self.module.module),
            patched(self.torch, "backward_maybe_with_nosync", backward),
        ):
            yield


def _learns(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _zero(inputs: Any) -> Tensor:
    """A zero with a graph, which gives the previous stage the gradient that it waits for."""
    terms = (x.flatten()[:0].sum() for x in inputs if _learns(x))
    return sum(terms, torch.zeros((), requires_grad=torch.is_grad_enabled()))


def _average_gradients(module: torch.nn.Module, group: GroupLike) -> None:
    """As under DDP, a parameter that no replica used keeps `grad=None`."""
    peers, learned = resolve(group), [x for x in module.parameters() if x.requires_grad]
    if peers.size == 1 or not learned:
        return
    uses = torch.tensor([int(x.grad is not None) for x in learned], device=learned[0].device)
    for parameter in itertools.compress(learned, all_sum(peers, uses).tolist()):
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = grad.copy_(all_sum(peers, grad.contiguous()) / peers.size)
