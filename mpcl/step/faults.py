"""Holds a rank's error until the ranks meet, and decides whose error they all raise.

Of several errors, a rank's own exception is reported first, then a replay that differs, and then
the end of the data. If the data of all ranks ends between two steps, the pipelines raise
`StopIteration`. If one tensor-parallel rank fails alone inside forward, the ranks never meet, and
its partners wait until their group times out.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from mpcl.comm import Fault, Peers, Span, share_status
from mpcl.errors import RankMismatchError, RankTimeoutError, ReplayError

CALLER = "the step"
# A rank that times out in the loss must still find the others listening.
_GRACE_SECONDS = 5.0


class DataEnded(ValueError):
    """An iterator had no batch left when the step began."""


class Restart(Exception):
    """An adapter's loss raises it on all ranks, to have the model put back for another attempt."""


_ENDED, _MISMATCH, _FAILURE = 1, 2, 3


def _severity(error: Exception) -> int:
    """A failure on one rank causes mismatches on others, so it says more than they do."""
    if isinstance(error, DataEnded):
        return _ENDED
    return _MISMATCH if isinstance(error, RankMismatchError | ReplayError) else _FAILURE


class Faults:
    """A rank that raised alone would leave the others waiting, so it records and carries on."""

    def __init__(self, device: torch.device | None = None) -> None:
        """`device` is the model's, on which the ranks' messages travel."""
        self.device = device
        self._fault: Fault | None = None

    @property
    def error(self) -> Exception | None:
        return self._fault.error if self._fault else None

    def record(self, error: Exception, later_stages: int = 0) -> None:
        """A stage's first failure outranks those of the `later_stages`, which get placeholders."""
        severity = _severity(error)
        if self._fault is None:
            self._fault = Fault(error, severity + later_stages * (severity == _FAILURE))
        elif severity > self._fault.severity:
            self._fault = Fault(error, severity)

    def recording(self, later_stages: int = 0) -> "_Recording":
        return _Recording(self, later_stages)

    def clear(self) -> None:
        """An error's traceback holds this object, which must not hold the error in turn."""
        self._fault = None

    def share(
        self, groups: Sequence[Peers], numbers: Mapping[str, Any] | None = None
    ) -> dict[str, Span]:
        """Learn the worst error of the ranks that `groups` connect, and each number's range."""
        # After a timeout the others have waited as long, and are giving up too.
        gave_up = isinstance(self.error, RankTimeoutError)
        groups = [replace(x, timeout=_GRACE_SECONDS + x.timeout * (not gave_up)) for x in groups]
        try:
            self._fault, spans = share_status(
                self._fault, groups, CALLER, numbers or {}, self.device
            )
        except RankTimeoutError as timeout:
            self.record(timeout)
            return {}
        return spans

    def meet(
        self,
        groups: Sequence[Peers],
        numbers: Mapping[str, float] | None = None,
        has_data: bool = True,
    ) -> dict[str, Span]:
        """`share`, then raise. If no rank has data left the epoch is over, which is no fault."""
        spans = self.share(groups, {"has data": has_data, **(numbers or {})})
        if self._fault is None:
            return spans
        if self._fault.severity == _ENDED and not spans["has data"].high:
            raise StopIteration("the data iterator has ended on every rank")
        raise self._fault.error


class _Recording:
    """Not a generator, whose frame would tie the error and the failed forward into a cycle."""

    def __init__(self, faults: Faults, later_stages: int) -> None:
        self._faults, self._later_stages = faults, later_stages

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._faults.record(error, self._later_stages)
        return isinstance(error, Exception)


def fewest_groups(axes: Sequence[Peers]) -> list[Peers]:
    """Groups that connect the ranks of a layout. The world does so in one handshake."""
    axes = [peers for peers in axes if peers.size > 1]
    if len(axes) > 1 and math.prod(peers.size for peers in axes) == dist.get_world_size():
        return [Peers(dist.group.WORLD, dist.get_rank(), dist.get_world_size(), axes[0].timeout)]
    return axes
