"""An ordinary loss_func, for Megatron's unchanged schedule."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.pipeline_parallel import schedules
from torch import Tensor

from mpcl.integrations.megatron import settings
from mpcl.integrations.megatron.groups import data_parallel_group, refuse_model_parallel_peers
from mpcl.integrations.megatron.rerun import undo_if_rerun
from mpcl.integrations.megatron.schedule import logged
from mpcl.step import Faults, LossLike, Objective
from mpcl.step.objective import refuse_other_parameters
from mpcl.step.output import REPORT


def microbatch_loss_func(
    loss: LossLike,
) -> Callable[[Any], tuple[Tensor, Tensor, dict[str, Tensor]]]:
    """A one-pass loss_func whose negatives are one microbatch from each data-parallel rank.

    It takes the loss's arguments, as a tuple or a dict by name, and logs what
    `global_batch_schedule` does. The step's gradient is that of the mean over microbatches.
    """
    Objective(loss)  # refuses a bad loss now

    def loss_func(output: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        value, stats = one_microbatch(loss, output, counts_tokens=True)
        # With a count of 1, Megatron takes the mean over microbatches and ranks in either mode.
        return value, torch.ones((), dtype=torch.int), stats

    return loss_func


def one_microbatch(
    loss: LossLike, output: Any, counts_tokens: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss over the data-parallel group, which may be scaled in place, and what to log.

    Args:
        counts_tokens: the loss_func returns `(loss, count, stats)`, not `(loss, stats)`.
    """
    schedule = _running_schedule()
    training = torch.is_grad_enabled() and not schedule.get("forward_only")
    factor = 1.0
    if schedule and training:
        _refuse_wrong_gradients(schedule["config"], counts_tokens)
        # Megatron multiplies a loss without a count by cp, taking it for one rank's share.
        factor = 1.0 if counts_tokens else 1 / schedule["config"].context_parallel_size
    given = schedule.get("pg_collection")
    group = data_parallel_group(given, schedule.get("model"))
    cp = [] if given is None else [given.cp]
    objective, faults = Objective(loss, group, token_axes=cp), Faults()
    if group is not None:
        refuse_model_parallel_peers(objective.peers(), group)
    if training:
        undo_if_rerun(loss)
    outputs, arguments = [], {}
    with faults.recording():
        outputs = [objective.read(output)]
        arguments = objective.of_one(outputs[0])

    def work() -> Tensor:
        value = objective.with_microbatch_loss(objective.call(arguments), outputs)
        refuse_other_parameters(value, outputs[0].tensors().values())
        return value

    with nullcontext() if training else objective.evaluating():
        value, _ = objective.together(faults, outputs, work, trusts_ranks=True)
    if faults.error:
        raise faults.error
    assert value is not None
    stats = objective.stats(value, [outputs[0].arguments.get(REPORT, {})])
    surrogate = value.detach() + factor * (value - value.detach()) if factor != 1 else value.clone()
    return surrogate, logged(value, stats)


def _running_schedule() -> dict[str, Any]:
    """The variables of the schedule that is asking for the loss. It tells a loss_func nothing."""
    frame = inspect.currentframe()
    while frame is not None:
        is_megatrons = frame.f_globals is vars(schedules)
        if is_megatrons and frame.f_code.co_name.startswith("forward_backward_"):
            return frame.f_locals
        frame = frame.f_back
    return {}


def _refuse_wrong_gradients(config: Any, counts_tokens: bool) -> None:
    if config.calculate_per_token_loss and not counts_tokens:
        raise ValueError(
            "this loss returns no token count, so under calculate_per_token_loss nothing would "
            "average its gradients. Set calculate_per_token_loss=False."
        )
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
