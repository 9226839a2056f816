"""What an adapter tells the step about its engine."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from mpcl.comm import GroupLike, Span
from mpcl.step.state import Tracker

if TYPE_CHECKING:
    from mpcl.step.step import Step


class Counts(NamedTuple):
    """The microbatches that take the first pass, and those that run only once, in the second."""

    first: int
    once: int = 0


class Engine:
    """One step's view of an engine. An adapter writes `prepare` and the two passes, and sets what
    differs from these defaults. `ChunkEngine` has the passes of any engine without a pipeline.
    """

    # This rank's parts of the model. There are several under virtual pipeline stages.
    parts: Sequence[nn.Module]
    # Whether the last of them gives the loss's arguments.
    runs_loss = True
    # The data-parallel group, which a loss's `group=None` stands for. None leaves it to the loss.
    group: GroupLike = None
    # Whether the engine is known to average the gradients over that group.
    averages = True
    # The layout's other axes: with `group`, they connect all the ranks of the model.
    model_axes: Sequence[GroupLike] = ()
    # The axes along which ranks communicate inside forward, and so must keep the same graphs.
    lockstep_axes: Sequence[GroupLike] = ()
    # Axes whose ranks hold the same rows but other tokens of a `microbatch_loss`.
    token_axes: Sequence[GroupLike] = ()
    # Whether ranks with fewer microbatches run their last one again, with no weight.
    pads = False
    # Whether this rank has an iterator that has not ended. `prepare` may set it.
    has_data = True
    # The setting under which no graph can be kept, if there is one.
    cannot_keep: str | None = None
    # If the engine adds up the microbatches' gradients in bfloat16, how to make it use float32.
    float32_sums_remedy: str | None = None

    def prepare(self, step: "Step") -> Counts:
        """Refuse bad settings and read the data. It must not communicate."""
        raise NotImplementedError

    def first_pass(self, step: "Step") -> None:
        """Call `step.run_first` for each microbatch and part, without a backward."""
        raise NotImplementedError

    def second_pass(self, step: "Step") -> None:
        """Call `step.run_once`, then `step.run_again`, for each microbatch, with its backward.

        After a fault, keep communicating with placeholders. Do not step the optimizer before
        `step.conclude`, which otherwise follows this.
        """
        raise NotImplementedError

    def loss_scale(self) -> Tensor | float:
        """What the engine multiplies a loss by."""
        return 1.0

    def reduced_parameters(self) -> Sequence[Tensor] | None:
        """Those that a loss may reach only through the model's output. None stands for any."""
        return None

    def trackers(self) -> Sequence[Tracker]:
        return ()

    def device(self) -> torch.device:
        """Where the activations are."""
        devices = (parameter.device for parameter in self.parts[0].parameters())
        return next(devices, torch.device("cpu"))

    def dtypes(self) -> set[torch.dtype]:
        """What the model computes in, which an "auto" replay tolerance allows for."""
        return {parameter.dtype for part in self.parts for parameter in part.parameters()}

    def numbers(self) -> dict[str, float]:
        """Numbers to compare between the ranks in the step's last handshake."""
        return {}

    def finish(self, numbers: Mapping[str, Span]) -> None:
        """Runs when every rank has finished the second pass without a fault."""

    def abandon(self) -> None:
        """Runs when the step raises, to leave the engine ready for another."""
