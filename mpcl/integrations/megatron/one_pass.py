"""An ordinary loss_func, for Megatron's unchanged schedule."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from megatron.core.utils import get_model_config
from torch import Tensor, nn

from mpcl.integrations.megatron import groups, private, settings
from mpcl.integrations.megatron.finder import ModelFinder
from mpcl.integrations.megatron.schedule import logged
from mpcl.integrations.megatron.training_loop import undo_if_rerun
from mpcl.step import Faults, LossLike, Objective
from mpcl.step.loss_state import Advances
from mpcl.step.objective import refuse_other_parameters
from mpcl.step.output import REPORT

# How often a backward has advanced each loss's state.
_advances: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def microbatch_loss_func(
    loss: LossLike, model: nn.Module | list[nn.Module] | None = None
) -> Callable[[Any], tuple[Tensor, Tensor, dict[str, Tensor]]]:
    """A `loss_func` for Megatron's own schedule, which runs each microbatch only once.

    The negatives are one microbatch from each data-parallel rank, and the step's gradient is that
    of the mean over microbatches. A loss's state advances in each microbatch's backward, so
    `forward_only=True` leaves it alone. An error stays on its own rank.

    Args:
        loss: An mpcl loss, or a function inside [`mpcl.whole_batch`][].
        model: The model that you give the schedule, from which the config and the groups are read.
            By default a forward hook finds the Megatron model that ran last before the first call,
            and the `loss_func` then serves only that model. The hook goes once it has found it, or
            after 10,000 module calls. So make the `loss_func` before the model first runs.

    Returns:
        A function that takes the loss's arguments, as a tuple or a dict by name, with features
        `[rows, width]`. It logs the loss and `loss.stats`.

    Examples:
        ```python
        loss_func = microbatch_loss_func(mpcl.ClipLoss(), model)

        def forward_step(data_iterator, model):
            return model(next(data_iterator)), loss_func
        ```
    """
    Objective(loss)  # refuses a bad loss now
    finder = ModelFinder(model)

    def loss_func(output: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        value, stats = one_microbatch(loss, output, finder.find(), counts_tokens=True)
        # With a count of 1, Megatron takes the mean over microbatches and ranks in either mode.
        return value, torch.ones((), dtype=torch.int), stats

    return loss_func


def one_microbatch(
    loss: LossLike, output: Any, parts: Sequence[nn.Module], counts_tokens: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss over the data-parallel group, which may be scaled in place, and what to log.

    Args:
        parts: the model's chunks, or none if it is unknown.
        counts_tokens: the loss_func returns `(loss, count, stats)`, not `(loss, stats)`. Those
            that return no count are NeMo's, which also serve programs without Megatron.
    """
    if parts:
        private.require_fields(get_model_config(parts[-1]))
    group, cp = groups.of_model(parts)
    objective, faults = Objective(loss, group, token_axes=[] if cp is None else [cp]), Faults()
    if group is not None:
        groups.refuse_model_parallel_peers(objective.peers(), group)
    elif parts or counts_tokens:
        _refuse_unknown_group(objective)
    has_graph = torch.is_grad_enabled()
    if has_graph:
        undo_if_rerun(loss)
    outputs, arguments = [], {}
    with faults.recording():
        outputs = [objective.read(output)]
        arguments = objective.of_one(outputs[0])

    def work(_: object) -> Tensor:
        value = objective.with_microbatch_loss(objective.call(arguments), outputs)
        refuse_other_parameters(value, outputs[0].tensors().values())
        return value

    # `forward_only` leaves grad mode on, so only a backward shows that this is training.
    with nullcontext() if has_graph else objective.evaluating():
        value, _ = objective.together(faults, outputs, work, trusts_ranks=True)
    state = _HeldBack(loss, objective.advances)
    if faults.error:
        raise faults.error
    assert value is not None
    stats = objective.stats(value, [outputs[0].arguments.get(REPORT, {})])
    # Megatron multiplies a loss without a count by cp, taking it for one rank's share.
    factor = 1 if counts_tokens or cp is None else 1 / cp.size()

    def on_backward(gradient: Tensor) -> Tensor:
        if parts:
            _refuse_wrong_gradients(get_model_config(parts[-1]), counts_tokens)
            settings.refuse_unsaveable_optimizer(parts)
        state.advance()
        return gradient * factor

    watched = value.clone()
    if watched.requires_grad:
        watched.register_hook(on_backward)
    return watched.clone(), logged(value, stats)


class _HeldBack:
    """What one call has done to a loss's state, undone until that call's backward."""

    def __init__(self, loss: object, state: Advances) -> None:
        self._loss: nn.Module | None = None
        if isinstance(loss, nn.Module) and next(loss.buffers(), None) is not None:
            self._loss, self._state, self._count = loss, state, _advances.get(loss, 0)
            state.toggle()

    def advance(self) -> None:
        if self._loss is None:
            return
        if _advances.get(self._loss, 0) != self._count:
            raise ValueError(
                "the loss has state, which advances in backward, but its loss_func ran for the "
                "next microbatch before this one's backward. Run each backward before the next "
                "call, or use global_batch_schedule."
            )
        _advances[self._loss] = self._count + 1
        self._state.toggle()
        self._loss = None


def _refuse_unknown_group(objective: Objective) -> None:
    is_named = objective.spec is not None and objective.spec.options["group"] is not None
    if not is_named and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            "the data-parallel group is unknown, as parallel_state is not initialized. Use "
            "microbatch_loss_func(loss, model), with the model that Megatron's DDP wraps."
        )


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
