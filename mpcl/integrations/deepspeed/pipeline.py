"""The two-pass step in DeepSpeed's pipeline."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from deepspeed import PipelineEngine
from torch import Tensor

from mpcl.cache import LossLike, ReplayTolerance, TwoPassStep, copy_batch
from mpcl.cache.replay_check import check_tolerance
from mpcl.cache.step import CALLER
from mpcl.comm import gather_objects, raise_together, resolve
from mpcl.integrations.deepspeed.engine import (
    axes,
    check_engine,
    clips_unwrapped_gradients,
    log_stats,
    loss_scale,
    new_step,
)
from mpcl.integrations.deepspeed.stage import Stage
from mpcl.losses.base import Loss
from mpcl.losses.swav import SwAVLoss


class PipelineLoss:
    """A `PipelineModule`'s `loss_fn` whose negatives are all microbatches of all replicas.

    Call its `train_batch` and `eval_batch` in place of the engine's, on every rank.

    Args:
        loss: an mpcl loss, or a callable that takes a list of microbatches for each argument.
        arguments: maps the last layer's output and the microbatch's labels to the loss's
            arguments. By default the last layer returns them, and the labels are ignored.
        replay_tolerance: the relative difference between the passes that raises `ReplayError`.
    """

    def __init__(
        self,
        loss: LossLike,
        *,
        arguments: Callable[[Any, Any], Any] | None = None,
        replay_tolerance: ReplayTolerance = "auto",
    ) -> None:
        check_tolerance(replay_tolerance)
        self._loss, self._arguments, self._tolerance = loss, arguments, replay_tolerance
        self._stage: Stage | None = None
        self._has_trained = False

    def __call__(self, outputs: Any, labels: Any) -> Tensor:
        if self._stage is None:
            raise RuntimeError(
                "a PipelineLoss needs the whole batch. Call pipeline_loss.train_batch(engine, "
                "data_iter) or its eval_batch, not the engine's."
            )
        return self._stage.loss_fn(self._arguments(outputs, labels) if self._arguments else outputs)

    def train_batch(self, engine: PipelineEngine, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Take one optimizer step, and return the global loss on every rank.

        It reads `gradient_accumulation_steps` pairs (inputs, labels) once, on the first and the
        last stage, from `data_iter` or else from the engine's own training data. It raises
        StopIteration if no rank has data left, and a ValueError if only some have.
        """
        step = self._new_step(engine)
        with step.recording_errors():
            check_engine(engine)
            if not torch.is_grad_enabled():
                raise ValueError("train_batch needs gradients. Use eval_batch to evaluate.")
            if not self._has_trained and engine.is_last_stage():
                self._refuse_lost_state(engine)
        if clips_unwrapped_gradients(engine):
            _count_every_stage_in_the_norm(engine)
        source = engine.data_iterator if data_iter is None else data_iter
        value = self._run(engine, step, source, engine.micro_batches, training=True)
        self._has_trained = True
        log_stats(engine, step.stats)
        return value

    def eval_batch(
        self,
        engine: PipelineEngine,
        data_iter: Iterator[Any] | None,
        *,
        num_micro_batches: int | None = None,
    ) -> Tensor:
        """The global loss in evaluation mode, on every rank. It takes one pass."""
        step = self._new_step(engine)
        count = engine.micro_batches if num_micro_batches is None else num_micro_batches
        return self._run(engine, step, data_iter, count, training=False)

    def _new_step(self, engine: PipelineEngine) -> TwoPassStep:
        if not isinstance(engine, PipelineEngine):
            raise ValueError(
                "the engine is not a pipeline. Use mpcl.integrations.deepspeed.cached_backward."
            )
        step = new_step(engine, self._loss, self._tolerance)
        if engine.is_last_stage() and engine.module.loss_fn is not self:
            step.error = ValueError("pass this PipelineLoss as the PipelineModule's loss_fn.")
        return step

    def _run(
        self, engine: PipelineEngine, step: TwoPassStep, source: Any, count: int, training: bool
    ) -> Tensor:
        batches = _read_together(engine, step, source, count)
        engine.module.train(training)
        self._stage = Stage(engine, step, batches)
        try:
            self._stage.collect(count)
            # A failed stage's stand-ins must not reach a loss that has a state.
            step.raise_errors(axes(engine))
            if engine.is_last_stage():
                step.solve(training=training, loss_scale=loss_scale(engine))
            step.raise_errors(axes(engine))
            if training:
                self._stage.replay()
        finally:
            self._stage = None
        return self._share_results(engine, step)

    def _share_results(self, engine: PipelineEngine, step: TwoPassStep) -> Tensor:
        """The last stage's value and figures, on every stage."""
        results = None
        if step.value is not None:
            results = step.value.item(), {name: x.item() for name, x in step.stats.items()}
        peers = resolve(engine.grid.get_pipe_parallel_group(), step.timeout)
        value, stats = gather_objects(peers, results)[-1]
        step.stats = {name: torch.tensor(x, device=engine.device) for name, x in stats.items()}
        if isinstance(self._loss, Loss):
            self._loss.stats = step.stats
        return torch.tensor(value, device=engine.device)

    def _refuse_lost_state(self, engine: PipelineEngine) -> None:
        loss = self._loss
        if (
            isinstance(loss, SwAVLoss)
            and (loss.queue_length or loss.hard_assignment_steps)
            and engine.global_steps > engine.skipped_steps
            and not loss.steps
        ):
            raise ValueError(
                f"the engine is at step {engine.global_steps} and the SwAVLoss at step 0: a "
                "pipeline's checkpoint leaves out the loss's state. Save it with client_state="
                '{"loss": loss.state_dict()}, and load it from what load_checkpoint returns.'
            )


def _read_together(engine: PipelineEngine, step: TwoPassStep, source: Any, count: int) -> list[Any]:
    batches, reads = [], engine.is_first_stage() or engine.is_last_stage()
    with step.recording_errors():
        batches = _read(engine, source, count) if reads else []
    is_idle = step.error is None and not batches
    if reads and len(batches) < count:
        step.error = step.error or ValueError(
            f"data_iter ended after {len(batches)} of this batch's {count} microbatches. Give "
            "every rank the same number of them, a multiple of gradient_accumulation_steps."
        )
    with step.recording_errors():
        step.raise_errors(axes(engine))
    if step.error is None:
        return batches
    groups = [resolve(group, step.timeout) for group in axes(engine)]
    raise_together(None if is_idle else step.error, groups, CALLER)
    # As from the engine's own `train_batch`, for loops that end an epoch by it.
    raise StopIteration("data_iter has ended on every rank")


def _read(engine: PipelineEngine, source: Any, count: int) -> list[Any]:
    if source is None and engine.batch_fn is None:
        raise ValueError("data_iter is None. The first and the last stage each need an iterator.")
    if source is not None and not isinstance(source, Iterator):
        raise ValueError(f"data_iter is a {type(source).__name__}. Pass iter() of it, made once.")
    batches = [None] * count if source is None else islice(source, count)
    # The source may yield the same tensors each time, filled anew.
    return [copy_batch(engine.batch_fn(batch) if engine.batch_fn else batch) for batch in batches]


def _count_every_stage_in_the_norm(engine: PipelineEngine) -> None:
    """Beyond the first stage, the engine's own clipping counts only parameters with this mark."""
    if engine.grid.get_slice_parallel_rank() == 0:
        for parameter in engine.module.parameters():
            if not getattr(parameter, "ds_pipe_replicated", False):
                parameter.model_parallel = True
