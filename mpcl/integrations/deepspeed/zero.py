"""The step under ZeRO stages 0 to 3."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine, PipelineEngine
from deepspeed.moe.utils import is_moe_param
from torch import Tensor

from mpcl.comm import Span
from mpcl.integrations.deepspeed import private
from mpcl.integrations.deepspeed.checkpoints import carrying_state
from mpcl.integrations.deepspeed.engine import (
    check_engine,
    layout_of,
    log_stats,
    loss_scale,
    replicated_gradients,
)
from mpcl.integrations.deepspeed.reduction import (
    OrderedReduction,
    drop_gradients,
    fill_missing_gradients,
)
from mpcl.integrations.deepspeed.towers import (
    as_tower,
    force_overflow,
    own_gradients,
    refuse_plain_saves,
)
from mpcl.step import Keep, Key, LossLike, Outputs, ReplayTolerance, Step, patched
from mpcl.step.private import own_parameters
from mpcl.step.sequential import Engine, run_step


def cached_backward(
    engine: DeepSpeedEngine,
    loss: LossLike,
    chunks: Iterable[Any],
    *,
    keep: Keep = "auto",
    once: Iterable[Any] = (),
    outputs: Outputs = None,
    replay_tolerance: ReplayTolerance = "auto",
) -> Tensor:
    """Take the place of the forward, the loss and `engine.backward`, for the whole batch.

    Call `engine.step()` after each call. DeepSpeed sees all of a rank's microbatches as one, so
    `gradient_accumulation_steps` counts calls, each with negatives of its own. An error in the
    second pass drops all the gradients since the last optimizer step.

    The loss and `loss.stats` go to DeepSpeed's monitor. Under stages 1 and 2, ranks may use
    different parameters, or use them in another order. Stage 2 reduces every parameter after each
    microbatch, so separate microbatches for each tower cost more traffic.

    `engine.save_checkpoint` stores the loss's state with the optimizer's, and the first step after
    `load_checkpoint` hands it back to the loss. An engine may have several losses, of which one has
    state.

    The other arguments, and the result, are those of [`mpcl.cached_backward`][].

    Args:
        engine: What `deepspeed.initialize` returned, at any ZeRO stage and without a pipeline.

    Examples:
        ```python
        microbatches = zip(images.split(16), texts.split(16))
        value = cached_backward(engine, mpcl.ClipLoss(), microbatches)
        engine.step()
        ```
    """
    options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
    zero = Zero(engine)
    with carrying_state(engine, loss):
        step = run_step(zero, loss, chunks, once, outputs, **options)
    if step.has_overflowed:
        force_overflow(engine)
    log_stats(engine, step.stats)
    return step.value


class Zero(Engine):
    def __init__(self, engine: DeepSpeedEngine) -> None:
        check_engine(engine)
        if isinstance(engine, PipelineEngine):
            raise ValueError("the engine is a pipeline. Use PipelineLoss and its train_batch.")
        self.engine, self._stage, layout = (
            engine,
            engine.zero_optimization_stage(),
            layout_of(engine),
        )
        layout.lockstep_axes, layout.outside_kinds = layout.model_axes, (Tensor,)
        if self._stage == 3:
            layout.stored = {name: p.ds_tensor for name, p in engine.module.named_parameters()}
        elif hasattr(engine.optimizer, "bit16_groups"):  # it reduces only what it optimises
            layout.reduced = [p for group in engine.optimizer.bit16_groups for p in group]
        super().__init__(engine, layout)
        if self._stage == 3 or engine.has_moe_layers:
            self.run_in_lockstep()
        self.sharded_root, self.reduces_every_backward = engine.module, self._stage >= 2
        self._reduction = OrderedReduction(engine) if self._stage == 2 else None
        self._has_gradients = self._has_reduced = False
        # The modules that stage 3 has run in this forward, and in each of the first pass.
        self._order: list[Any] = []
        self._orders: dict[Key, list[Any]] = {}

    @contextmanager
    def running(self, step: Step) -> Iterator[None]:
        try:
            with (
                self._noting_gathers() if self._stage == 3 else ExitStack(),
                as_tower(self.engine) if step.towers else ExitStack(),
            ):
                yield
        except Exception:
            if self._has_gradients:
                drop_gradients(self.engine)
            raise

    def loss_scale(self) -> float:
        return loss_scale(self.engine)

    def after_first_forward(self, key: Key) -> None:
        self._orders[key], self._order = self._order, []

    def before_backward(self, key: Key, is_kept: bool) -> None:
        self._order = []
        if is_kept and self._stage == 3:
            private.repeat_forward_order(self.engine, self._orders[key])

    def backward(self, step: Step, surrogate: Tensor | None, is_last: bool) -> None:
        engine, self._has_gradients = self.engine, True
        if surrogate is None:
            if not (is_last or self._reduction):
                return
            surrogate = self._placeholder()
        if hasattr(engine.optimizer, "clear_backward_seen_flag"):
            engine.optimizer.clear_backward_seen_flag()  # as the forward of a kept graph did not
        with ExitStack() as stack:
            # Unmanaged, the boundary is the caller's `step`.
            if not is_last and engine.managed_gradient_accumulation():
                callers_choice = private.forced_boundary(engine)
                stack.callback(engine.set_gradient_accumulation_boundary, callers_choice)
                engine.set_gradient_accumulation_boundary(False)
            if self._reduction:
                stack.enter_context(self._reduction.in_order(step.faults))
            elif is_last:
                fill_missing_gradients(engine)
            self._has_reduced = engine.is_gradient_accumulation_boundary()
            # DeepSpeed's monitor logs the sum of what it is given.
            engine.backward(surrogate + step.value if is_last else surrogate)

    def own_rows_parameters(self) -> Iterable[Tensor]:
        return (p for p in self.engine.module.parameters() if not is_moe_param(p))

    def finish(self, step: Step, spans: Mapping[str, Span]) -> Mapping[str, Tensor | None]:
        if self._reduction:
            self._reduction.learn_order()
        if step.towers:
            step.gradients = own_gradients(self.engine)
            refuse_plain_saves(self.engine)
        is_reduced = self._has_reduced and self.engine.enable_backward_allreduce
        is_reduced &= not self.engine.inside_no_sync_ctxt
        return replicated_gradients(self.engine) if step.checks.audits and is_reduced else {}

    def _noting_gathers(self) -> Any:
        """Stage 3 must gather the same modules on every rank."""
        hooks = self.engine.optimizer.parameter_offload
        gather = hooks.pre_sub_module_forward_function
        places = {m: (i, name) for i, (name, m) in enumerate(self.engine.module.named_modules())}

        def noted(module: Any) -> None:
            parameters, (index, path) = (
                own_parameters(module),
                places.get(module, (len(places), "")),
            )
            if parameters:
                self.collectives.note(index)
            self._order.append(module)
            gather(module)
            self.collectives.note_gathered(
                (f"{path}.{n}".lstrip("."), p) for n, p in parameters.items()
            )

        return patched(hooks, "pre_sub_module_forward_function", noted)

    def _placeholder(self) -> Tensor:
        """A loss that reaches no parameter, but starts the engine's backward as an output would."""

        def start(_: Tensor) -> None:
            private.begin_backward(self.engine)
            if hasattr(self.engine.optimizer, "setup_buckets"):
                self.engine.optimizer.setup_buckets()

        value = torch.zeros((), device=self.layout.device, requires_grad=True).clone()
        value.register_hook(start)
        return value
