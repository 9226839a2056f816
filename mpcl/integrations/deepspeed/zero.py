"""The two-pass step under ZeRO stages 0 to 3."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from deepspeed import DeepSpeedEngine, PipelineEngine
from torch import Tensor

from mpcl.cache import LossLike, ReplayTolerance, TwoPassStep
from mpcl.cache.chunks import ChunkRunner
from mpcl.integrations.deepspeed.engine import (
    axes,
    check_engine,
    log_stats,
    loss_scale,
    new_step,
    trackers,
)

# ZeRO stage 2 has no way to drop the gradients that it has already reduced.
_spoiled: WeakSet[DeepSpeedEngine] = WeakSet()


def cached_backward(
    engine: DeepSpeedEngine,
    loss: LossLike,
    chunks: Iterable[Any],
    *,
    replay_tolerance: ReplayTolerance = "auto",
) -> Tensor:
    """Stands for one `engine.backward` on the loss of all ranks' chunks, and returns that loss.

    Call `engine.step()` after each call. To DeepSpeed a rank's chunks are one micro-batch, so
    `gradient_accumulation_steps` counts calls, each with negatives of its own. The arguments are
    those of `mpcl.cached_backward`. An error in the second pass drops all the gradients since the
    last optimizer step; at ZeRO stage 2, which cannot drop them, the engine is then refused.
    """
    check_engine(engine)
    if isinstance(engine, PipelineEngine):
        raise ValueError("the engine is a pipeline. Use PipelineLoss and its train_batch.")
    if engine in _spoiled:
        raise RuntimeError(
            "an earlier error left a part of a gradient in this ZeRO stage 2 engine, which "
            "cannot be cleared. Make a new engine from the last checkpoint."
        )
    step = new_step(engine, loss, replay_tolerance)
    value = _ZeroRunner(engine, step).run(chunks)
    log_stats(engine, step.stats)
    return value


class _ZeroRunner(ChunkRunner):
    def __init__(self, engine: DeepSpeedEngine, step: TwoPassStep) -> None:
        self._engine, self.trackers = engine, trackers()
        self.forward_communicates = engine.zero_optimization_stage() == 3 or engine.has_moe_layers
        self.backward_communicates = engine.zero_optimization_stage() >= 2
        self._has_gradients = False
        super().__init__(engine, step, axes(engine))

    def run(self, chunks: Iterable[Any]) -> Tensor:
        try:
            return super().run(chunks)
        except Exception:
            if self._has_gradients:
                self._engine.optimizer.zero_grad()
                if self._engine.zero_optimization_stage() == 2:
                    _spoiled.add(self._engine)
            raise

    def solve(self) -> None:
        self.step.solve(loss_scale=loss_scale(self._engine))

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        engine, self._has_gradients = self._engine, True
        # Unmanaged, the boundary is the caller's `step`.
        if is_last or not engine.managed_gradient_accumulation():
            yield
            return
        callers_choice = engine._is_gradient_accumulation_boundary
        engine.set_gradient_accumulation_boundary(False)
        try:
            yield
        finally:
            engine.set_gradient_accumulation_boundary(callers_choice)

    def backward(self, surrogate: Tensor, is_last: bool) -> None:
        assert self.step.value is not None
        # DeepSpeed's monitor logs the sum of what it is given.
        self._engine.backward(surrogate + self.step.value if is_last else surrogate)
