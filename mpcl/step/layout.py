"""What an adapter tells the step about its engine. It is data: the step calls nobody back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mpcl.comm import GroupLike
from mpcl.step.replay import Tracker


class Counts(NamedTuple):
    """The microbatches that take the first pass, and those that run only once, in the second."""

    first: int
    once: int = 0


class Key(NamedTuple):
    """One microbatch in one part of the model. Those of `once` are numbered apart."""

    number: int
    part: int = 0
    once: bool = False


@dataclass(kw_only=True)
class Layout:
    # This rank's parts of the model. There are several under virtual pipeline stages.
    parts: Sequence[nn.Module]
    # Where the activations are.
    device: torch.device
    # Whether the last part gives the loss's arguments.
    runs_loss: bool = True
    # This rank's place in a pipeline, and how many ranks that has.
    stage: int = 0
    stages: int = 1
    # How many graphs of each part a plain step holds at once.
    in_flight: int = 1

    # The data-parallel group, which a loss's `group=None` stands for. None leaves it to the loss.
    group: GroupLike = None
    # The other axes: with `group`, they connect all the ranks of the model.
    model_axes: Sequence[GroupLike] = ()
    # All its ranks, if its modules have layouts of their own and so no axes connect them.
    everyone: GroupLike = None
    # The axes along which ranks communicate inside forward, and so must keep the same graphs.
    lockstep_axes: Sequence[GroupLike] = ()
    # Axes whose ranks hold the same rows but other tokens of a `microbatch_loss`.
    token_axes: Sequence[GroupLike] = ()
    # Whether ranks with fewer microbatches run their last one again, with no weight.
    pads: bool = False

    # Whether the engine is known to average the gradients over `group`.
    averages: bool = True
    # The parameters whose gradients are the engine's business. None stands for all the parts'.
    reduced: Collection[Tensor] | None = None
    # The kinds of leaf outside the parts that count as parameters.
    outside_kinds: tuple[type, ...] = (nn.Parameter,)
    # Why such a parameter's gradient would be wrong, if it would.
    outside_problem: str | None = None
    # Whether the loss may use parameters that are not `reduced`.
    loss_may_learn: bool = False
    # If the engine adds up the microbatches' gradients in bfloat16, how to make it use float32.
    float32_sums_remedy: str | None = None

    # Whether the engine scales the loss, and skips a step whose gradients have overflowed.
    skips_overflow: bool = False

    # The setting under which no graph can be kept, or built in the first pass, if there is one.
    cannot_keep: str | None = None
    # Whether forward may switch `requires_grad`.
    may_switch: bool = False
    # Where the engine moves parameters during a step, the tensors that hold their values. The
    # step then cannot put a written parameter back, and only checks these.
    stored: Mapping[str, Tensor] | None = None
    # Attributes of modules that are the engine's, and no part of the model's state.
    engine_attributes: Collection[str] = ()
    trackers: Sequence[Tracker] = ()
    # What the model computes in, besides its parameters' dtypes.
    dtypes: Collection[torch.dtype | None] = ()

    def named_parameters(self) -> dict[str, Tensor]:
        several = len(self.parts) > 1
        return {
            name: parameter
            for index, part in enumerate(self.parts)
            for name, parameter in part.named_parameters(f"part {index}" if several else "")
        }
