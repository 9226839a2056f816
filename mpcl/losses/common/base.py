"""What the step and the adapters know of a loss."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mpcl.comm import Peers, resolve
from mpcl.losses.common.options import Options

Arguments = Mapping[str, Any]


class Scorer(Protocol):
    """Scores a loss's first argument a microbatch at a time, against all ranks' other side."""

    def score(self, rows: Tensor) -> Tensor:
        """A zero whose backward gives the next `rows` their gradient. It does not communicate."""

    def finish(self) -> Tensor:
        """The global loss, whose backward gives the other arguments theirs. All ranks call it."""

    def check_complete(self) -> None:
        """Raise if this rank has not scored all its rows."""


class Loss(nn.Module):
    # The names of `forward`'s positional arguments, and of those after them that may be None.
    positional: tuple[str, ...]
    optional: tuple[str, ...] = ()
    # Arguments without rows: averaged over the microbatches, or taken from the first.
    shared: tuple[str, ...] = ("logit_scale", "logit_bias")
    constant: tuple[str, ...] = ()

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.stats: dict[str, Tensor] = {}

    def peers(self) -> Peers:
        return resolve(self.options.group, self.options.timeout)

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.forward)

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        """Each argument's rows, joined over the microbatches that give it."""
        names = dict.fromkeys(name for arguments in microbatches for name in arguments)
        return {n: self._merge(n, [x[n] for x in microbatches if n in x]) for n in names}

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        return torch.cat(list(parts))

    @property
    def is_fused(self) -> bool:
        """Whether it runs on `Logits`, which takes all of Matryoshka's prefixes in one call."""
        return False

    def rows_stand_alone(self) -> bool:
        """Whether each row of the first argument can be scored without the others."""
        return False

    def scorer(self, others: Arguments) -> Scorer:
        """Open a call on every argument but the first, if `rows_stand_alone`. All ranks call it."""
        raise NotImplementedError


def overrides_forward(loss: nn.Module) -> bool:
    """Whether a user's subclass has its own `forward`, which mpcl must then not bypass."""
    return not type(loss).forward.__module__.startswith("mpcl.")
