"""The step under ZeRO stages 0 to 3."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine, PipelineEngine
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mpcl.integrations.deepspeed.engine import EngineView, check_engine, log_stats
from mpcl.integrations.deepspeed.reduction import (
    OrderedReduction,
    drop_gradients,
    fill_missing_gradients,
)
from mpcl.step import Keep, LossLike, ReplayTolerance, Step, patched
from mpcl.step.chunks import ChunkEngine, Outputs


def cached_backward(
    engine: DeepSpeedEngine,
    loss: LossLike,
    chunks: Iterable[Any],
    *,
    keep: Keep = 0,
    once: Iterable[Any] = (),
    outputs: Outputs = None,
    replay_tolerance: ReplayTolerance = "auto",
) -> Tensor:
    """Stands for one `engine.backward` on the loss of all ranks' chunks, and returns that loss.

    Call `engine.step()` after each call. To DeepSpeed a rank's chunks are one micro-batch, so
    `gradient_accumulation_steps` counts calls, each with negatives of its own. The arguments are
    those of `mpcl.cached_backward`. An error in the second pass drops all the gradients since the
    last optimizer step.
    """
    return ZeroEngine(engine, chunks, once, outputs).run(loss, keep, replay_tolerance).value


class ZeroEngine(EngineView, ChunkEngine):
    def __init__(
        self, engine: DeepSpeedEngine, chunks: Iterable[Any], once: Iterable[Any], outputs: Outputs
    ) -> None:
        check_engine(engine)
        if isinstance(engine, PipelineEngine):
            raise ValueError("the engine is a pipeline. Use PipelineLoss and its train_batch.")
        self.describe(engine)
        super().__init__(engine, chunks, once, outputs)
        self._stage, self.sharded_root = engine.zero_optimization_stage(), engine.module
        self.lockstep_axes = self.lockstep_axes or self.model_axes
        if self._stage == 3 or engine.has_moe_layers:
            self.run_in_lockstep()
        self.reduces_every_backward = self._stage >= 2
        self._reduction = OrderedReduction(engine) if self._stage == 2 else None
        self._has_gradients = False

    def run(self, loss: LossLike, keep: Keep, replay_tolerance: ReplayTolerance) -> Step:
        step = super().run(loss, keep, replay_tolerance)
        log_stats(self.engine, step.stats)
        return step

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
                callers_choice = engine._is_gradient_accumulation_boundary
                stack.callback(engine.set_gradient_accumulation_boundary, callers_choice)
                engine.set_gradient_accumulation_boundary(False)
            if self._reduction:
                stack.enter_context(self._reduction.in_order(step.faults))
            elif is_last:
                fill_missing_gradients(engine)
            # DeepSpeed's monitor logs the sum of what it is given.
            engine.backward(surrogate + step.value if is_last else surrogate)

    def finish(self, numbers: Any) -> None:
        super().finish(numbers)
        if self._reduction:
            self._reduction.learn_order()

    def abandon(self) -> None:
        if self._has_gradients:
            drop_gradients(self.engine)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes which modules stage 3 gathers, which must be the same on every rank."""
        with ExitStack() as stack:
            if self._stage == 3:
                hooks = self.engine.optimizer.parameter_offload
                gather = hooks.pre_sub_module_forward_function
                places = {module: i for i, module in enumerate(self.engine.module.modules())}

                def noted(module: Any) -> None:
                    if module._parameters:
                        self.note_collective(places.get(module))
                    gather(module)

                stack.enter_context(patched(hooks, "pre_sub_module_forward_function", noted))
            yield

    def _forward(self, chunk: Any) -> Any:
        output = super()._forward(chunk)
        tensors = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
        if self._stage == 3 and tensors:
            # A module is sharded again when backward has counted down the inputs of its latest
            # forward, so a kept graph needs its own counts back.
            counts = {m: vars(m).get("ds_grads_remaining", 0) for m in self.engine.module.modules()}

            def restore(_: Any) -> None:
                for module, count in counts.items():
                    vars(module)["ds_grads_remaining"] = count

            torch.autograd.graph.register_multi_grad_hook(tensors, restore, mode="any")
        return output

    def _placeholder(self) -> Tensor:
        """A loss that reaches no parameter, but starts the engine's backward as an output would."""

        def start(_: Tensor) -> None:
            self.engine._backward_prologue()
            if hasattr(self.engine.optimizer, "setup_buckets"):
                self.engine.optimizer.setup_buckets()

        value = torch.zeros((), device=self.device(), requires_grad=True).clone()
        value.register_hook(start)
        return value
