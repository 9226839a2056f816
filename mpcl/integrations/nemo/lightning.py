"""NeMo 2.7's loss reductions, and the callback that makes the whole batch their negatives."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import Peers, resolve
from mpcl.extras import MissingExtraError
from mpcl.integrations.megatron import global_batch_schedule, mixed_dtype_optimizer
from mpcl.integrations.megatron.finder import ModelFinder
from mpcl.integrations.nemo.losses import loss_and_stats
from mpcl.losses import clip, siglip
from mpcl.losses.common.base import Loss
from mpcl.step import Keep, LossLike, Outputs, ReplayTolerance, check_outputs
from mpcl.step.loss_state import load_saved_state, state_to_save

try:
    from lightning.pytorch import Callback
    from megatron.core import parallel_state
    from nemo.lightning.megatron_parallel import MegatronLossReduction
except ModuleNotFoundError as error:
    raise MissingExtraError(
        f"this part of mpcl needs NeMo, and {error.name!r} is not installed. "
        "Run: pip install 'nemo_toolkit[core]==2.7.3'",
        name=error.name,
    ) from error


class _Reduction(MegatronLossReduction):
    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss
        self._model: ModelFinder | None = None

    def setup(self, batch: Any, forward_module: Any = None) -> None:
        """NeMo calls this for each microbatch, with the arguments that it names."""
        super().setup(batch)
        if forward_module is not None:
            self._model = ModelFinder(forward_module)

    def forward(self, batch: Any, forward_out: Any) -> tuple[Tensor, dict[str, Tensor]]:
        # Inside a reduction of the user's, NeMo does not set this one up.
        self._model = self._model or ModelFinder()
        value, stats = loss_and_stats(self.loss, forward_out, self._model.find())
        return value, _as_nemos(stats)

    def reduce(self, losses_reduced_per_micro_batch: Sequence[Mapping[str, Tensor]]) -> Tensor:
        if not losses_reduced_per_micro_batch:
            return torch.zeros((), device=torch.cuda.current_device())
        return torch.cat([stats["avg"] for stats in losses_reduced_per_micro_batch]).mean()


class ClipMegatronLoss(_Reduction):
    """NeMo 2.7's loss reduction for CLIP, over the data-parallel group.

    The model returns `(image_features, text_features, logit_scale)`, with features `[rows, width]`.
    The reduction returns `(loss, {"avg": the loss with the shape [1]})`. Without
    `GlobalBatchCallback`, the negatives are one microbatch from each data-parallel rank.

    Args:
        local_loss: It has no effect, as every rank gets the loss of all ranks.
        gather_with_grad: It has no effect, as the gradient is always the true one.
        cache_labels: It has no effect.

    Examples:
        ```python
        @property
        def training_loss_reduction(self):
            return ClipMegatronLoss()
        ```
    """

    def __init__(
        self, local_loss: bool = False, gather_with_grad: bool = True, cache_labels: bool = False
    ) -> None:
        super().__init__(clip.ClipLoss())
        self.local_loss, self.gather_with_grad = local_loss, gather_with_grad
        self.cache_labels = cache_labels


class SigLipMegatronLoss(_Reduction):
    """A loss reduction for SigLIP, which otherwise works as [`ClipMegatronLoss`][] does.

    The model returns `(image_features, text_features, logit_scale, logit_bias)`, with features
    `[rows, width]`.

    Args:
        bidir: Whether the texts travel around the ring of ranks in both directions.

    Examples:
        ```python
        @property
        def training_loss_reduction(self):
            return SigLipMegatronLoss()
        ```
    """

    def __init__(self, *, bidir: bool = True) -> None:
        super().__init__(siglip.SigLipLoss(exchange="bidir" if bidir else "ring"))


class GlobalBatchCallback(Callback):
    """A callback for NeMo 2.7's trainer that makes the whole batch the negatives.

    It runs each training, validation and test step through
    [`global_batch_schedule`][mpcl.integrations.megatron.global_batch_schedule], whose other
    arguments it takes. The model's last stage returns the loss's arguments. `loss` takes the place
    of the model's loss reduction, whose `reduce` still gets one `{"avg": the loss}` for each
    microbatch. The model, and other callbacks' `on_megatron_microbatch_start` and `_end`, run again
    for each microbatch that is replayed.

    Args:
        once: How many microbatches, the last of each step, give only the loss's first argument.
        outputs: A function `outputs(output, microbatch)` that returns the loss's arguments, for a
            last stage that returns something else.

    Examples:
        ```python
        callback = GlobalBatchCallback(mpcl.ClipLoss())
        trainer = nl.Trainer(strategy=nl.MegatronStrategy(), callbacks=[callback])
        ```
    """

    def __init__(
        self,
        loss: LossLike,
        *,
        keep: Keep = "auto",
        once: int = 0,
        outputs: Outputs = None,
        replay_tolerance: ReplayTolerance = "auto",
    ) -> None:
        self.loss, self.keep, self.once, self.outputs = loss, keep, once, check_outputs(outputs)
        self.replay_tolerance = replay_tolerance
        self._schedule()  # refuses bad arguments now
        self._patches = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning calls this before the strategy builds the optimizer."""
        self._patches.enter_context(mixed_dtype_optimizer())

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Lightning then skips `teardown`."""
        self._patches.close()

    # Not on_megatron_step_start: NeMo's data sampler answers that later, with a copy of the step.
    def on_megatron_microbatches_start(self, step: Any) -> None:
        if not getattr(getattr(step.pl_module, "_trainer", None), "predicting", False):
            step.forward_backward_func = self._forward_backward

    def state_dict(self) -> dict[str, Any]:
        """The loss's state. Every rank calls this, as Lightning's checkpoints do."""
        replicas, stages = _groups()
        return state_to_save(self.loss, replicas, stages)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        load_saved_state(self.loss, state_dict, _groups()[0])

    def _schedule(self) -> Any:
        return global_batch_schedule(
            self.loss, keep=self.keep, once=self.once, replay_tolerance=self.replay_tolerance
        )

    def _forward_backward(self, *, forward_step_func: Any, **keywords: Any) -> list[Any]:
        def forward_step(*arguments: Any) -> tuple[Any, Any]:
            output, reduction = forward_step_func(*arguments)
            if (outputs := self.outputs) is None:
                return output, None
            # NeMo has just given its loss reduction the microbatch.
            return output, lambda output: outputs(output, reduction.batch)

        schedule = self._schedule()
        return [_as_nemos(x) for x in schedule(forward_step_func=forward_step, **keywords)]


def _groups() -> tuple[Peers, Peers]:
    """A checkpoint keeps rank 0's callbacks, but only the last stage runs the loss."""
    if not parallel_state.is_initialized():
        return Peers(), Peers()
    replicas = resolve(parallel_state.get_data_parallel_group)
    return replicas, resolve(parallel_state.get_pipeline_model_parallel_group)


def _as_nemos(stats: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"avg" if name == "loss" else name: stat for name, stat in stats.items()}
