"""An ordinary loss_func, for Megatron's unchanged schedule."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules
from megatron.core.utils import get_model_config
from torch import Tensor

from mpcl.cache import LossLike, TwoPassStep
from mpcl.integrations.megatron import settings
from mpcl.integrations.megatron.groups import refuse_model_parallel_peers
from mpcl.integrations.megatron.schedule import logged


def microbatch_loss_func(
    loss: LossLike,
) -> Callable[[Any], tuple[Tensor, Tensor, dict[str, Tensor]]]:
    """A one-pass loss_func whose negatives are one microbatch from each data-parallel rank.

    It takes the loss's arguments, as a tuple or a dict by name, and logs what
    `global_batch_schedule` does. The step's gradient is that of the mean over microbatches.
    """
    TwoPassStep(loss)  # refuses a bad loss now

    def loss_func(output: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        model = _running_model()
        if model is not None:
            _refuse_wrong_gradients(get_model_config(model))
        group = getattr(model, "dp_group", None) or parallel_state.get_data_parallel_group()
        training = torch.is_grad_enabled() and getattr(model, "training", True)

        step = TwoPassStep(loss, group=group, replay_tolerance=None)
        refuse_model_parallel_peers(step.peers(), group)
        step.collect(output)
        step.solve(training=torch.is_grad_enabled()) if training else _solve_frozen(step, loss)
        step.raise_errors([])
        assert step.value is not None
        value = step.value + step.surrogate(0, output) if torch.is_grad_enabled() else step.value
        step.raise_errors([])
        # With a count of 1, Megatron takes the mean over microbatches and ranks in either mode.
        return value.clone(), torch.ones((), dtype=torch.int), logged(step)

    return loss_func


def _solve_frozen(step: TwoPassStep, loss: LossLike) -> None:
    """A model in `eval()` may still want gradients, but must leave the loss's state alone."""
    was_training = getattr(loss, "training", False)
    if was_training:
        loss.eval()  # type: ignore[attr-defined]
    step.solve(training=torch.is_grad_enabled())
    if was_training:
        loss.train()  # type: ignore[attr-defined]


def _running_model() -> Any:
    """The chunk whose loss Megatron is asking for. A loss_func is told nothing of it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not schedules.forward_step_calc_loss.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["model"]


def _refuse_wrong_gradients(config: Any) -> None:
    if settings.swaps_messages(config):
        raise ValueError(
            "with two stages and virtual stages, this version of megatron-core swaps activations "
            "and gradients under batch_p2p_comm=True. Set batch_p2p_comm=False."
        )
    if settings.weighs_by_tokens(config):
        raise ValueError(
            "under calculate_per_token_loss, MoE's auxiliary loss needs the routers' token count, "
            "which microbatch_loss_func does not know. Set calculate_per_token_loss=False, or use "
            "global_batch_schedule."
        )
