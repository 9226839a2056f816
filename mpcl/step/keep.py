"""Decides which microbatches keep their graph from the first pass."""

import logging
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple, TypeAlias
from weakref import WeakSet

import torch
from torch import nn

from mpcl.step.layout import Counts

# A count, "all", or a size such as "12GiB".
Keep: TypeAlias = int | str

logger = logging.getLogger("mpcl")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE)
_logged: WeakSet[nn.Module] = WeakSet()
_warned: WeakSet[nn.Module] = WeakSet()


class Limits(NamedTuple):
    graphs: float
    bytes: float = math.inf

    @property
    def code(self) -> float:
        """For the ranks to compare: the count, or -1 for a size."""
        return self.graphs if self.bytes == math.inf else -1


def limits(keep: object) -> Limits:
    if isinstance(keep, Integral) and not isinstance(keep, bool) and int(keep) >= 0:
        return Limits(int(keep))
    if isinstance(keep, str) and keep == "all":
        return Limits(math.inf)
    if isinstance(keep, str) and (size := _SIZE.fullmatch(keep)):
        power = " kmgt".index((size[2] or " ").lower())
        return Limits(math.inf, float(size[1]) * (1024 if size[3] else 1000) ** power)
    raise ValueError(
        f'keep must be a number of microbatches, "all", or a size such as "12GiB"; got {keep!r}.'
    )


@dataclass
class Budget:
    """What one rank may still keep in this step: graphs of the first `count`, in `room` bytes."""

    count: float = 0
    room: float = math.inf
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # Whether the first pass builds graphs at all.
    builds: bool = False
    # Whether this rank may keep a graph that it had not planned to.
    may_deviate: bool = True
    # Whether it keeps any output that has no graph.
    takes_free: bool = False
    # Other ranks may yet make this one drop a graph.
    settles: bool = False
    # Every graph is measured, for the log.
    logs: bool = False

    def is_certain(self, index: int) -> bool:
        """Whether this microbatch is kept whatever its graph takes."""
        return index < self.count and self.room == math.inf and not self.settles

    def measures(self, index: int) -> bool:
        return self.builds and (self.logs or (index < self.count and self.room < math.inf))

    def take(self, index: int, size: int, has_graph: bool) -> bool:
        """Make room for a graph, if there is any."""
        if self.takes_free and not has_graph:
            return True
        fits = index < self.count and size <= self.room
        self.room -= size * fits
        return fits


def is_due_to_log(model: nn.Module) -> bool:
    return model not in _logged and logger.isEnabledFor(logging.INFO)


def warn_once(model: nn.Module, obstacle: str) -> None:
    if model not in _warned:
        _warned.add(model)
        warnings.warn(
            f"no graph can be kept with {obstacle}, so `keep` has no effect and every microbatch "
            "runs forward twice.",
            RuntimeWarning,
            stacklevel=2,
        )


def log(model: nn.Module, counts: Counts, kept: Sequence[int], replayed: Sequence[int]) -> None:
    """What this step kept, and what more memory would buy, from the sizes of all parts' graphs."""
    _logged.add(model)
    twice = counts.first * len(replayed) / (len(kept) + len(replayed))
    message = (
        f"kept the graphs of {counts.first - twice:g} of {counts.first} microbatches, "
        f"in {_mebibytes(kept)}."
    )
    if counts.once:
        message += f" Another {counts.once} ran once."
    if replayed:
        # A forward costs 1 and a backward 2.
        saving = twice / (3 * sum(counts) + twice)
        message += (
            f' With keep="all" the other {twice:g} would take {_mebibytes(replayed)} more, and '
            f"save about {saving:.0%} of the step."
        )
    logger.info(message)


def _mebibytes(sizes: Sequence[int]) -> str:
    return f"{sum(sizes) / 2**20:,.1f} MiB"
