"""The step under `torch.distributed.pipelining`, as two runs of the user's schedule."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import schedules

from mpcl.comm import GroupLike, resolve
from mpcl.integrations.pipelining import private
from mpcl.step import (
    Counts,
    Keep,
    Layout,
    LossLike,
    Message,
    Outputs,
    ReplayTolerance,
    Stage,
    Step,
    check_outputs,
    patched,
)
from mpcl.step.output import tensors_of
from mpcl.step.stage import specs_of
from mpcl.step.wrappers import Replicas, Shards

__all__ = ["global_batch_step"]


def global_batch_step(
    schedule: Any,
    loss: LossLike,
    *inputs: Any,
    group: GroupLike = None,
    keep: Keep = "auto",
    target: Tensor | None = None,
    outputs: Outputs = None,
    replay_tolerance: ReplayTolerance = "auto",
    **kwargs: Any,
) -> Tensor | None:
    """Take the place of `schedule.step`, with all replicas' microbatches as negatives.

    The gradients end up averaged over the replicas, by the stages' DDP or FSDP2 if they have one.
    It needs torch 2.13. The other arguments are those of [`mpcl.cached_backward`][].

    Args:
        schedule: A schedule of `torch.distributed.pipelining`. Its own `loss_fn` and `scale_grads`
            are not used. Zero-bubble and other schedules that split their backward are refused,
            because they lose the gradient of any parameter that a stage's float inputs do not lead
            to, such as a second tower's.
        *inputs: The first stage's inputs, as for `schedule.step`.
        group: The data-parallel group, by default that of the stages' DDP or FSDP2.
        target: On the last stage, a tensor `[rows, ...]` that is split into microbatches for
            `outputs`.
        outputs: A function `outputs(output, target)` that maps the last stage's output, and the
            microbatch's rows of `target`, to the loss's arguments.
        **kwargs: Keyword inputs, as for `schedule.step`.

    Returns:
        The whole batch's loss on the last stage, and `None` on the others.

    Examples:
        ```python
        if stage.is_first:
            global_batch_step(schedule, loss, rows)
        else:
            value = global_batch_step(schedule, loss, target=rows, outputs=lambda y, x: (y, x, 1.0))
        optimizer.step()
        ```
    """
    parts = [_Part(stage) for stage in private.stages_of(schedule)]
    layout, count = _layout(schedule, parts, group), private.microbatch_count(schedule)
    with (
        Step(loss, layout, keep=keep, replay_tolerance=replay_tolerance) as step,
        ExitStack() as stack,
    ):
        with step.faults.recording():
            check_outputs(outputs)
            _check(schedule, parts, layout.group, inputs)
            args, keywords = private.split(schedule, inputs, kwargs)
            if len(args) != count:
                raise ValueError(f"the batch has fewer rows than the {count} microbatches.")
            targets = [None] * count if target is None else target.tensor_split(count)
        step.start(Counts(count))
        for part in parts:
            stack.enter_context(part.reducing_once())
        with private.in_mode(schedule, has_backward=True):
            private.initialize(schedule, parts[-1].torch, args[0], keywords[0], _as_one_tensor)
        for index, part in enumerate(parts):
            stack.enter_context(part.in_step(step, index, outputs, targets))

        _run_schedule(schedule, parts, inputs, kwargs, has_backward=False)

        step.compute_loss()

        _run_schedule(schedule, parts, inputs, kwargs, has_backward=True)

        for part in parts:
            part.shards.reshard()
            step.checks.strays.ignore(part.shards.wholes())
        step.conclude()
        replicated = {p for part in parts for p in part.replicas.replicated()}
        parameters = layout.named_parameters().items()
        step.check_gradients({name: p.grad for name, p in parameters if p in replicated})
    return step.value if layout.runs_loss else None


class _Part:
    """One of this rank's `PipelineStage`s."""

    def __init__(self, stage: Any) -> None:
        self.torch, self.module = stage, stage.submod
        self.shards, self.replicas = Shards(self.module), Replicas(self.module)
        self.group: Any = self.shards.group() if self.shards.units else None
        if self.replicas.wrappers:
            self.group = self.replicas.wrappers[0].process_group

    @contextmanager
    def in_step(
        self, step: Step, index: int, outputs: Outputs, targets: Sequence[Any]
    ) -> Iterator[None]:
        own, metas = self.torch, private.metas(self.torch)
        remedy = "Give every microbatch of every step the same shapes."
        specs = [] if own.is_last else specs_of(metas.outputs)
        message = Message(specs, own.device, True, f"stage {own.stage_index}", remedy)
        stage = Stage(step, index, message, own.num_stages - 1 - own.stage_index)

        def forward(*inputs: Any, **kwargs: Any) -> Any:
            if not (own.is_first or step.has_loss):
                # For a graph that may be kept: the second pass receives into the same buffers.
                pairs = zip(inputs, metas.inputs, strict=True)
                inputs = tuple(x.detach().clone().requires_grad_(y.requires_grad) for x, y in pairs)
            turn = stage.next_turn([] if own.is_first else inputs)
            while turn.is_due:
                with stage.running(turn):
                    turn.output = self.module(*inputs, **kwargs)
                    if own.is_last and outputs:
                        turn.output = outputs(turn.output, targets[turn.key.number])
            return turn.result

        with patched(own, "forward_maybe_with_nosync", forward):
            yield

    @contextmanager
    def reducing_once(self) -> Iterator[None]:
        """torch's stage would leave DDP waiting for a parameter that the last microbatch missed."""
        if not self.replicas.wrappers:
            yield
            return
        stock, is_wrapped = (
            self.torch.backward_maybe_with_nosync,
            self.module in self.replicas.wrappers,
        )

        def backward(*args: Any, last_backward: bool = False) -> Any:
            results: list[Any] = []
            if not last_backward:
                return stock(*args)
            self.replicas.reduce(lambda: results.append(stock(*args)))
            return results[0]

        with (
            self.replicas.deferring(),
            patched(self.torch, "submod", self.module.module if is_wrapped else self.module),
            patched(self.torch, "backward_maybe_with_nosync", backward),
        ):
            yield


def _layout(schedule: Any, parts: Sequence[_Part], group: GroupLike) -> Layout:
    first = parts[0]
    group = group or first.group
    if group is None and first.torch.group_size != dist.get_world_size():
        raise ValueError(
            "the pipeline has replicas, but no DDP or FSDP2 that names them. "
            "Pass the data-parallel group as `group`."
        )
    layout = Layout(
        parts=[part.module for part in parts],
        device=torch.device(first.torch.device),
        runs_loss=parts[-1].torch.is_last,
        group=group or "local",
        model_axes=[first.torch.group or dist.group.WORLD],
        reduced=[p for x in parts for p in (*x.replicas.parameters(), *x.shards.parameters())],
    )
    stage, stages = first.torch.group_rank, first.torch.group_size
    # Other placements, such as a V, keep one graph of each part.
    if [x.torch.stage_index for x in parts] == [stage + stages * i for i in range(len(parts))]:
        layout.stage, layout.stages, layout.in_flight = stage, stages, stages - stage
    if isinstance(schedule, schedules.ScheduleGPipe):
        layout.in_flight = private.microbatch_count(schedule)
    if first.shards.units:
        layout.lockstep_axes, layout.stored = [group], layout.named_parameters()
    return layout


def _check(schedule: Any, parts: Sequence[_Part], group: GroupLike, inputs: Sequence[Any]) -> None:
    peers = resolve(group)
    ranks = [peers.global_rank(rank) for rank in range(peers.size)]
    if any(x.group and dist.get_process_group_ranks(x.group) != ranks for x in parts):
        raise ValueError("`group` is not that of the stages' DDP or FSDP2. Leave it out.")
    actions = itertools.chain(*(schedule.pipeline_order or {}).values())
    if any(x and x.computation_type == schedules.BACKWARD_INPUT for x in actions):
        raise ValueError(
            "this schedule splits its backward, which loses the gradient of any parameter that "
            "a stage's float inputs do not lead to, such as a second tower's. Use 1F1B, "
            "interleaved 1F1B or GPipe."
        )
    if parts[0].torch.is_first and not inputs:
        raise ValueError("the first stage has no inputs. Pass the batch after the loss.")


def _run_schedule(
    schedule: Any,
    parts: Sequence[_Part],
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any],
    has_backward: bool,
) -> None:
    with (
        private.in_mode(schedule, has_backward),
        private.without_initializing(schedule),
        ExitStack() as stack,
    ):
        for part in () if has_backward else parts:
            stack.enter_context(patched(part.torch, "perform_reduce_grad", lambda _: None))
        target = torch.zeros(private.microbatch_count(schedule))  # it must have one
        schedule.step(*inputs, target=target, return_outputs=False, **kwargs)


def _as_one_tensor(*args: Any, module: Any, **kwargs: Any) -> Tensor:
    terms = (x.sum() for x in tensors_of(module(*args, **kwargs)) if x.requires_grad)
    return sum(terms, torch.zeros((), requires_grad=True))
