"""The step in DeepSpeed's pipeline."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed import PipelineEngine, checkpointing
from torch import Tensor

from mpcl.comm import gather_objects, resolve
from mpcl.integrations.deepspeed import private
from mpcl.integrations.deepspeed.checkpoints import carrying_state
from mpcl.integrations.deepspeed.engine import (
    check_engine,
    clips_unwrapped_gradients,
    layout_of,
    log_stats,
    loss_scale,
)
from mpcl.integrations.deepspeed.instructions import Instructions
from mpcl.losses.swav import SwAVLoss
from mpcl.step import (
    Counts,
    DataEnded,
    Keep,
    Layout,
    LossLike,
    ReplayTolerance,
    Step,
    check_options,
    copy_batch,
    patched,
)
from mpcl.validation import whole


class PipelineLoss:
    """A `PipelineModule`'s `loss_fn` whose negatives are all microbatches of all replicas.

    Call its `train_batch` and `eval_batch` in place of the engine's, on every rank. Both return
    float32, and set `loss.stats` on every rank. The loss's state is saved with the optimizer's.

    A float tensor without a gradient, such as a mask, may pass between stages. Float32 clipping at
    ZeRO 0 counts every stage's gradients, where DeepSpeed's own counts only the first stage's.

    The other arguments are those of [`mpcl.cached_backward`][], and each stage may have its own
    `keep`.

    Layers must return float tensors before integer ones. If shapes change within a batch, give the
    module `dynamic_shape=True`. Every microbatch is replayed if activations are partitioned over
    tensor-parallel ranks, where the engine cuts the graph, and under
    `contiguous_memory_optimization`, where checkpointed activations share one buffer.

    Args:
        arguments: A function `arguments(outputs, labels)` that maps the last layer's outputs and
            the microbatch's labels to the loss's arguments, with features `[rows, width]`. By
            default the last layer returns them, and the labels are ignored. A layer under
            activation checkpointing must return a tuple, not a dict.

    Examples:
        ```python
        pipeline_loss = PipelineLoss(mpcl.ClipLoss())
        module = PipelineModule(layers, num_stages=2, loss_fn=pipeline_loss)
        engine, *_ = deepspeed.initialize(model=module, config=config)
        value = pipeline_loss.train_batch(engine, data_iter)
        ```
    """

    def __init__(
        self,
        loss: LossLike,
        *,
        keep: Keep = "auto",
        arguments: Callable[[Any, Any], Any] | None = None,
        replay_tolerance: ReplayTolerance = "auto",
    ) -> None:
        check_options(loss, keep, replay_tolerance)
        self._loss, self._arguments = loss, arguments
        self._options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
        self._is_running = self._has_trained = False

    def __call__(self, outputs: Any, labels: Any) -> Tensor:
        if not self._is_running:
            raise RuntimeError(
                "a PipelineLoss needs the whole batch. Call pipeline_loss.train_batch(engine, "
                "data_iter) or its eval_batch, not the engine's."
            )
        return outputs  # `Instructions` has made the model return its loss

    def train_batch(self, engine: PipelineEngine, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Take one optimizer step, and return the whole batch's loss on every rank.

        It raises `StopIteration` if no rank has data left, and a `ValueError` if the data ends
        within a batch or on some ranks only.

        Args:
            engine: What `deepspeed.initialize` returned for the `PipelineModule`.
            data_iter: An iterator of pairs `(inputs, labels)`, by default over the engine's own
                training data. The first and the last stage each read `gradient_accumulation_steps`
                pairs from it, once.
        """
        _refuse_other_engines(engine)
        if clips_unwrapped_gradients(engine):
            _count_every_stage_in_the_norm(engine)
        source = engine.data_iterator if data_iter is None else data_iter
        value, stats = self._run(engine, source, engine.micro_batches, training=True)
        self._has_trained = True
        log_stats(engine, stats)
        return value

    def eval_batch(
        self,
        engine: PipelineEngine,
        data_iter: Iterator[Any] | None,
        *,
        num_micro_batches: int | None = None,
        return_features: bool = False,
    ) -> Any:
        """Return the whole batch's loss in evaluation mode, on every rank. It takes one pass.

        Args:
            engine: What `deepspeed.initialize` returned for the `PipelineModule`.
            data_iter: An iterator of pairs `(inputs, labels)`.
            num_micro_batches: How many pairs to read, for a last batch that is short. The default
                is `gradient_accumulation_steps`.
            return_features: Whether to return `(loss, features)`. On the last stage `features`
                lists the loss's arguments for each of this replica's microbatches, and on the
                others it is `[]`.
        """
        _refuse_other_engines(engine)
        count = engine.micro_batches if num_micro_batches is None else num_micro_batches
        whole("num_micro_batches", count, 1)
        features: list[Any] | None = [] if return_features else None
        value, _ = self._run(engine, data_iter, count, training=False, features=features)
        return (value, features) if return_features else value

    def _run(
        self,
        engine: PipelineEngine,
        source: Any,
        count: int,
        training: bool,
        features: list[Any] | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        step = Step(self._loss, _layout(engine), training=training, **self._options)
        with ExitStack() as stack, step, patched(self, "_is_running", True):
            batches = []
            with step.faults.recording():
                if engine.is_last_stage():
                    stack.enter_context(carrying_state(engine, self._loss))
                self._check(engine, training)
                if engine.is_first_stage() or engine.is_last_stage():
                    batches = _read(engine, source, count)
                    if len(batches) < count:
                        raise (ValueError if batches else DataEnded)(
                            f"data_iter ended after {len(batches)} of this batch's {count} "
                            "microbatches. Give every rank the same number of them, a multiple of "
                            "gradient_accumulation_steps."
                        )
                engine.module.train(training)
            step.start(Counts(count), has_data=bool(batches))
            instructions = Instructions(engine, step, batches, self._arguments, features)

            with instructions.in_charge(), torch.set_grad_enabled(training):
                private.run_forward_only(engine, count)

            step.compute_loss(loss_scale(engine))

            if training:
                with instructions.in_charge():
                    engine.train_batch()  # which concludes the step before the optimizer's
                if step.faults.error:
                    engine.optimizer.zero_grad()
                    raise step.faults.error
        return _results(engine, step)

    def _check(self, engine: PipelineEngine, training: bool) -> None:
        if engine.is_last_stage() and engine.module.loss_fn is not self:
            raise ValueError("pass this PipelineLoss as the PipelineModule's loss_fn.")
        if training:
            check_engine(engine)
            if not self._has_trained and engine.is_last_stage():
                self._refuse_lost_state(engine)

    def _refuse_lost_state(self, engine: PipelineEngine) -> None:
        loss = self._loss
        if (
            isinstance(loss, SwAVLoss)
            and loss.has_state
            and engine.global_steps > engine.skipped_steps
            and not loss.steps
        ):
            raise ValueError(
                f"the engine is at step {engine.global_steps} and the SwAVLoss at step 0. Its "
                "state comes with the optimizer's, so load that too; or, if you saved it in "
                "client_state, load it from what load_checkpoint returns."
            )


def _layout(engine: PipelineEngine) -> Layout:
    layout, grid = layout_of(engine), engine.grid
    layout.runs_loss = engine.is_last_stage()
    layout.stage, layout.stages = engine.stage_id, engine.num_stages
    layout.in_flight = layout.stages - layout.stage
    if grid.get_slice_parallel_world_size() > 1:
        layout.lockstep_axes = [grid.get_slice_parallel_group()]
    if engine.has_moe_layers:
        layout.lockstep_axes = [*layout.lockstep_axes, layout.group]
    if engine.is_pipe_partitioned:
        layout.cannot_keep = "activations partitioned over tensor-parallel ranks"
    elif checkpointing.CONTIGUOUS_CHECKPOINTING:
        layout.cannot_keep = "contiguous_memory_optimization"
    return layout


def _results(engine: PipelineEngine, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
    """The last stage's value and stats, on every stage."""
    results = None
    if engine.is_last_stage():
        results = torch.stack([x.double() for x in (step.value, *step.stats.values())]).tolist()
    peers = resolve(engine.grid.get_pipe_parallel_group(), step.objective.timeout)
    names, results = gather_objects(peers, (list(step.stats), results), engine.device)[-1]
    value, *numbers = torch.tensor(results, device=engine.device)
    stats = dict(zip(names, numbers, strict=True))
    if step.objective.spec is not None:
        step.objective.spec.stats = stats
    return value, stats


def _read(engine: PipelineEngine, source: Any, count: int) -> list[Any]:
    if source is None and engine.batch_fn is None:
        raise ValueError("data_iter is None. The first and the last stage each need an iterator.")
    if source is not None and not isinstance(source, Iterator):
        raise ValueError(f"data_iter is a {type(source).__name__}. Pass iter() of it, made once.")
    batches = [None] * count if source is None else itertools.islice(source, count)
    # The source may yield the same tensors each time, filled anew.
    return [copy_batch(engine.batch_fn(batch) if engine.batch_fn else batch) for batch in batches]


def _refuse_other_engines(engine: PipelineEngine) -> None:
    if not isinstance(engine, PipelineEngine):
        raise ValueError(
            "the engine is not a pipeline. Use mpcl.integrations.deepspeed.cached_backward."
        )
    private.require_names(engine)


def _count_every_stage_in_the_norm(engine: PipelineEngine) -> None:
    """Beyond the first stage, the engine's own clipping counts only parameters with this mark."""
    if engine.grid.get_slice_parallel_rank() == 0:
        for parameter in engine.module.parameters():
            if not getattr(parameter, "ds_pipe_replicated", False):
                parameter.model_parallel = True
