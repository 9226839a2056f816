"""The step, as two runs of Megatron's own schedule."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_attr_wrapped_model, get_model_config
from torch import Tensor, nn

from mpcl.comm import all_sum, resolve
from mpcl.integrations.megatron import private, settings, tape
from mpcl.integrations.megatron.bridges import modules_of
from mpcl.integrations.megatron.buckets import (
    own_gradients,
    prefetching,
    reducing_in_order,
    replicated_gradients,
    replicated_weights,
)
from mpcl.integrations.megatron.groups import refuse_model_parallel_peers
from mpcl.integrations.megatron.once import Once, Plan, run_with_plan
from mpcl.integrations.megatron.signs import Watch
from mpcl.integrations.megatron.training_loop import TrainingLoop, undo_if_rerun
from mpcl.losses.common.base import Loss
from mpcl.step import (
    Keep,
    Key,
    Layout,
    LossLike,
    ReplayTolerance,
    Stage,
    Step,
    check_options,
    patched,
)
from mpcl.step.output import map_tensors
from mpcl.validation import whole

Results = list[dict[str, Tensor]]


def global_batch_schedule(
    loss: LossLike,
    *,
    keep: Keep = "auto",
    once: Once = 0,
    replay_tolerance: ReplayTolerance = "auto",
) -> Callable[..., Results]:
    """What `get_forward_backward_func()` returns, but with the whole batch as negatives.

    The schedule takes the same keywords as Megatron's. Your `forward_step_func` returns the model's
    output and a function. That function stands where `loss_func` stood, and maps the last stage's
    output to the loss's arguments: a tuple, or a dict by name, with features `[rows, width]`. An
    error on any rank is raised on all.

    The other arguments are those of [`mpcl.cached_backward`][]. Each stage may have its own `keep`.

    Args:
        once: How many microbatches, the last of each step, give only the loss's first argument:
            SigLIP's images or a retrieval loss's queries. They run once and keep nothing, and
            `num_microbatches` includes them. With `"split"`, `forward_step` gets each batch for one
            tower and later for the other, and asks
            [`runs_tower`][mpcl.integrations.megatron.runs_tower] which. Use that under
            `pretrain()`, which counts the microbatches itself.

    Returns:
        The schedule. On the last stage a call of it returns one dict for each microbatch, which
        holds the whole batch's `"loss"` and `loss.stats` as one-element tensors. On the other
        stages it returns `[]`.

    These details hold for a call of the schedule:

    - The data iterator is read once. It may draw random numbers, and `forward_step` may change a
      batch. A kept microbatch does not call `forward_step` again.
    - `forward_only=True` is one pass without a graph.
    - The data-parallel group is `pg_collection.dp` if you pass that, and otherwise
      `parallel_state`'s. In a `"microbatch_loss"`, context-parallel peers may each count their own
      tokens.
    - Under `once="split"` the step takes only one tower's arguments and terms from each call, and a
      stage without work for that tower may ignore its input. If the towers lie so unevenly on the
      stages that running both in one call would be over 5% faster, later steps do that.
    - Before megatron-core 0.21 it turns `batch_p2p_comm` off for a step with two stages and virtual
      stages, where Megatron would swap activations and gradients.
    - For a `MimoModel` it calls Megatron's `finalize_model_grads` for each module. If you pass
      another function, its calls of `scale_gradients` are ignored, as the gradients are already
      normalised.
    - Every microbatch is replayed under `fp8`, `fp4`, `use_kitchen` and `quant_recipe`, whose first
      microbatch overwrites the weights' gradient, and under `mtp_loss_early_backward`, which runs a
      backward inside forward. So it is under `cuda_graph_impl`, `cpu_offloading`,
      `fine_grained_activation_offloading`, `defer_embedding_wgrad_compute`, `moe_paged_stash` and
      `use_megatron_fsdp`, whose buffers each run of the schedule resets.

    Examples:
        ```python
        def forward_step(data_iterator, model):
            return model(next(data_iterator)), lambda output: output

        forward_backward = global_batch_schedule(mpcl.ClipLoss())
        results = forward_backward(
            forward_step_func=forward_step,
            data_iterator=data,
            model=model,
            num_microbatches=4,
            seq_length=seq_length,
            micro_batch_size=rows,
            forward_only=False,
        )
        optimizer.step()
        ```
    """
    if once != "split":
        whole('once, unless it is "split",', once, 0)
    check_options(loss, keep, replay_tolerance, bool(once))

    options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}

    def forward_backward(*, forward_only: bool = False, **keywords: Any) -> Results:
        if keywords.get("collect_non_loss_data"):
            return _Call(keywords, Plan(), training=False).schedule(forward_only=forward_only)
        if forward_only:
            return run_step(keywords, Plan(), training=False)
        undo_if_rerun(loss)
        return run_with_plan(once, keywords, run_step)

    def run_step(keywords: dict[str, Any], plan: Plan, training: bool = True) -> Results:
        call, given = _Call(keywords, plan, training), keywords["num_microbatches"]
        config, counts = call.config, call.counts
        with Step(loss, call.layout(), training=training, **options) as step, plan.trying(step):
            with step.faults.recording():
                call.check(step)
            tapes = tape.Tapes(keywords["data_iterator"], step, splits=given * plan.splits)
            step.start(counts, tapes.has_data)
            call.check_weights(step)
            call.modules.meet(step, call.loss_scale)

            with plan.weighing(step, call.parts, given), call.in_step(step, tapes) as forward_step:
                run = functools.partial(call.schedule, forward_step_func=forward_step)
                # A forward-only schedule enters no_sync and leaves its exit to the collector.
                with (
                    torch.no_grad(),
                    patched(config, "no_sync_func", None),
                    prefetching(call.modules.wrappers),
                ):
                    run(num_microbatches=counts.first, forward_only=True)
                call.check_signs(step)

                step.compute_loss(call.loss_scale() if training else 1.0)

                if training:
                    # The first pass has gathered the parameters, and a kept graph would not wait.
                    with (
                        patched(config, "param_sync_func", None),
                        reducing_in_order(call.parts, config, before_finalize=step.restore_state),
                    ):
                        call.prepare_backward(step)
                        run(num_microbatches=sum(counts), forward_only=False)
            if training:
                if step.most.once:
                    call.check_signs(step)
                step.conclude()
                step.check_gradients(replicated_gradients(call.modules.replicated))
                plan.learn(step)
                step.gradients = own_gradients(call.parts) if step.towers else None
        return [logged(step.value, step.stats) for _ in range(given * step.layout.runs_loss)]

    return forward_backward


def logged(value: Tensor, stats: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fresh tensors, since training loops reduce them in place."""
    return {name: x.detach().reshape(1).clone() for name, x in {"loss": value, **stats}.items()}


class _Call:
    """One call of the schedule, with the keywords that the training loop gave it."""

    def __init__(self, keywords: dict[str, Any], plan: Plan, training: bool) -> None:
        model, given = keywords["model"], keywords["num_microbatches"]
        self.parts: Sequence[nn.Module] = model if isinstance(model, list) else [model]
        self.config = get_model_config(self.parts[0])
        private.require_fields(self.config)
        self.counts = plan.counts(given)
        self._tower = functools.partial(plan.tower, given=given)
        self._keywords, self._training = keywords, training
        self._loop = TrainingLoop(keywords["forward_step_func"])
        self.modules, self._signs = modules_of(self.parts, keywords), Watch(self.counts)
        self._groups = self.modules.groups
        self._weighs_by_tokens = training and settings.weighs_by_tokens(self.config)
        self._tokens = 1
        self._factor: Tensor | float = 1.0

    def layout(self) -> Layout:
        config, groups, parts = self.config, self._groups, self.parts
        wrapped = self.modules.wrappers
        layout = Layout(
            parts=[part.module if part in wrapped else part for part in parts],  # type: ignore[misc]
            device=torch.empty(0, device=torch.cuda.current_device()).device,
            runs_loss=groups.is_last_stage(),
            stage=groups.pp.rank(),
            stages=groups.pp.size(),
            in_flight=groups.pp.size() - groups.pp.rank(),
            group=groups.dp,
            model_axes=[groups.tp, groups.cp, groups.pp],
            lockstep_axes=[
                groups.tp,
                groups.cp,
                *[groups.dp] * settings.replicas_communicate(config, wrapped),
            ],
            token_axes=[groups.cp],
            reduced=None if wrapped else [],
            float32_sums_remedy=settings.float32_sums_remedy(parts),
            skips_overflow=bool(config.fp16 and config.grad_scale_func),
            cannot_keep=settings.obstacle_to_keeping(config, parts),
            engine_attributes=["is_first_microbatch"],
            trackers=tape.trackers(),
            dtypes=settings.compute_dtypes(config),
        )
        if config.fp16 or config.calculate_per_token_loss:
            layout.outside_problem = "Megatron would not divide its gradient by the loss's factor"
        if settings.shards_parameters(wrapped):
            layout.stored, layout.outside_kinds = {}, ()
        elif any(part.ddp_config.overlap_param_gather for part in wrapped):
            # Their new values arrive during the first forward.
            parameters = layout.named_parameters().items()
            layout.stored = {name: p for name, p in parameters if not p.requires_grad}
        self.modules.adjust(layout)
        return layout

    def check(self, step: Step) -> None:
        keywords, groups = self._keywords, self._groups
        settings.refuse_unsupported(self.config, not self._training)
        self.modules.check(step)
        if self.counts.once:
            settings.refuse_short_first_pass(self.config, self.counts, len(self.parts))
        if self._training:
            replicas = groups.dp.size() * groups.cp.size() if self.modules.wrappers else 1
            settings.refuse_unfinished_gradients(self.config, self.parts, replicas)
            settings.refuse_unsaveable_optimizer(self.parts)
            if not step.layout.cannot_keep:
                settings.never_overwrite_gradients(self.parts)
        if step.layout.runs_loss:
            refuse_model_parallel_peers(step.objective.peers(), groups.dp)
        if self._weighs_by_tokens:
            self._tokens = keywords["seq_length"] * keywords["micro_batch_size"] // groups.cp.size()

    def check_weights(self, step: Step) -> None:
        """Unlike torch's DDP, Megatron's does not copy rank 0's weights."""
        step.check_weights(
            lambda: replicated_weights(self.modules.replicated),
            [self._groups.dp, self._groups.cp],
            "Build the model and its head from one seed on all replicas, or call "
            "broadcast_params() on Megatron's DDP before you make the optimizer.",
        )

    def check_signs(self, step: Step) -> None:
        with step.faults.recording():
            self._signs.check(resolve(self._groups.pp, step.objective.timeout), step.layout.device)

    def schedule(self, **changes: Any) -> Any:
        """Megatron's own."""
        virtual_stages = self.config.virtual_pipeline_model_parallel_size
        if len(self.parts) > 1:
            virtual_stages = len(self.parts)
        with self._loop.as_pass(), ExitStack() as stack:
            schedule = get_forward_backward_func(self._groups.pp.size(), virtual_stages)
            communicator = self._keywords.get("p2p_communicator")
            config = self.config if communicator is None else communicator.config
            if settings.swaps_messages(config):
                stack.enter_context(patched(config, "batch_p2p_comm", False))
            return self.modules.schedule(schedule)(**self._keywords | changes)

    @contextmanager
    def in_step(self, step: Step, tapes: tape.Tapes) -> Iterator[Callable[..., Any]]:
        """Yields the `forward_step_func` for both passes."""
        modules, layout = self.modules, step.layout
        message, depth = modules.message(layout.device), len(self.parts) * layout.stages
        stages = {
            part: Stage(step, index, message, depth - index * layout.stages - layout.stage - 1)
            for index, part in enumerate(self.parts)
        }
        received: dict[nn.Module, list[Tensor]] = {}

        def set_input_tensor(part: nn.Module, own: Any, tensors: list[Tensor | None]) -> None:
            """The schedule shows the previous stage's tensor to the model alone."""
            received[part] = modules.received(tensors)
            if self.config.distribute_saved_activations and not step.has_loss:
                # It would cut down the very tensor whose gradient a kept graph is to fill.
                with torch.enable_grad():
                    tensors = map_tensors(Tensor.clone, tensors)
            own(tensors)

        def loss_func(value: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            return value, torch.tensor(self._tokens, dtype=torch.int), {}

        def forward_step(iterator: Any, part: nn.Module, *more: Any) -> tuple[Any, Any]:
            stage = stages[part]
            turn = stage.next_turn(received.pop(part, ()))
            if stage.feeds_loss and step.has_loss and turn.key == Key(0, turn.key.part):
                step.finish_once()
                with step.faults.recording():
                    self._loop.validate(step.value)
            while turn.is_due:
                with stage.running(turn), self._as_turn(step, turn.key):
                    reader = tapes.reader(iterator, turn.key)
                    turn.output, to_arguments = self._keywords["forward_step_func"](
                        reader, part, *more
                    )
                    if stage.feeds_loss:
                        turn.output = self._arguments(step, turn.output, to_arguments)
                    modules.note_output(turn)
            if not stage.feeds_loss:
                return modules.sent(turn), loss_func
            return turn.result * self._factor if step.has_loss else turn.result, loss_func

        with modules.in_step(), self._signs.wrappers(self.parts), ExitStack() as stack:
            for part in self.parts:
                own = get_attr_wrapped_model(part, "set_input_tensor")
                watch = functools.partial(set_input_tensor, part, own)
                stack.enter_context(patched(part, "set_input_tensor", watch))
            if self._weighs_by_tokens:
                stack.enter_context(
                    settings.routers_must_see(self._tokens, self.parts, step.faults)
                )
            yield forward_step

    def loss_scale(self) -> Tensor | float:
        scale = self.config.grad_scale_func
        return scale(torch.ones(1, device=torch.cuda.current_device())) if scale else 1.0

    def prepare_backward(self, step: Step) -> None:
        """Finds the factor that undoes Megatron's division by microbatches or tokens, and leaves
        a mean over dp × cp.
        """
        self._factor = microbatches = sum(self.counts)
        if self.config.calculate_per_token_loss and self.modules.are_apart:
            self._factor = 1
        elif self.config.calculate_per_token_loss and step.layout.runs_loss:
            dp, cp = self._groups.dp, self._groups.cp
            total = torch.full(
                (1,), self._tokens * microbatches * cp.size(), device=step.layout.device
            )
            rounded_reciprocal = 1.0 / all_sum(resolve(dp), total)[0]  # as Megatron's
            self._factor = 1 / (rounded_reciprocal.double() * dp.size() * cp.size())

    @contextmanager
    def _as_turn(self, step: Step, key: Key) -> Iterator[None]:
        """Says which tower runs, and keeps a replay out of the loop's counters and logs."""
        is_replay = step.has_loss and not key.once
        with (
            tape.running_tower(self._tower(key)),
            self._signs.microbatch(key),
            self._loop.not_counting() if is_replay else nullcontext(),
            # Routers log only a forward that builds a graph.
            private.not_logging_moe()
            if is_replay and not step.layout.cannot_keep
            else nullcontext(),
        ):
            yield

    def _arguments(self, step: Step, output: Any, to_arguments: Any) -> Any:
        # Megatron calls a loss_func outside its autocast.
        with step.faults.recording(), settings.outside_autocast(self.config):
            arguments = output if to_arguments is None else to_arguments(output)
            _refuse_a_loss_func(arguments, step.objective.spec)
            return tape.of_running_tower(arguments, step.objective.spec)
        return output


def _refuse_a_loss_func(arguments: Any, loss: Loss | None) -> None:
    """Megatron's returns `(loss, report)` or `(loss, tokens, report)`."""
    if loss is None or not isinstance(arguments, tuple) or len(arguments) not in (2, 3):
        return
    first, report = arguments[0], arguments[-1]
    is_scalar = isinstance(first, Tensor) and first.ndim < 2 and first.numel() == 1
    if is_scalar and isinstance(report, Mapping) and not set(loss.positional[:1]) & {*loss.shared}:
        raise ValueError(
            "forward_step still returns a loss_func, which gave a loss and a report. Under mpcl's "
            "schedule its second result maps the last stage's output to the loss's arguments, "
            f"({', '.join(loss.positional)}), as in `lambda output: output`."
        )
