"""Tells every rank the worst error that any rank has met."""

import builtins
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from mpcl import errors
from mpcl.comm.groups import Peers
from mpcl.comm.handshake import gather_objects, handshake
from mpcl.comm.presence import failure_of


class Span(NamedTuple):
    """The range of a number over the ranks."""

    low: float
    high: float

    @property
    def varies(self) -> bool:
        return self.low != self.high


class Fault(NamedTuple):
    """`report` is set on a copy of another rank's error, and names that rank."""

    error: Exception
    severity: int
    report: str | None = None


def share_status(
    fault: Fault | None,
    groups: Sequence[Peers],
    caller: str,
    numbers: Mapping[str, float],
    device: torch.device | None = None,
) -> tuple[Fault | None, dict[str, Span]]:
    """The most severe fault of any rank, this rank's own on a tie, and each number's range.

    Every rank must call this. It makes one handshake in each of `groups` in turn, so the
    groups along each axis of a parallel layout reach the whole model.
    """
    spans = {name: Span(x, x) for name, x in numbers.items()}
    for peers in groups:
        if peers.size == 1 or (fault and failure_of(peers)):
            continue
        message: dict[str, float] = {"severity": fault.severity if fault else 0}
        for name, span in spans.items():
            message |= {f"lowest {name}": span.low, f"highest {name}": span.high}
        table = handshake(peers, caller, numbers=message, device=device)
        spans = {n: Span(min(table[f"lowest {n}"]), max(table[f"highest {n}"])) for n in spans}
        if worst := int(max(table["severity"])):
            own = fault if fault and fault.severity == worst else None
            reports = gather_objects(peers, own and _report(own, peers), device)
            kind, report = next(report for report in reports if report)
            fault = own or Fault(_rebuild(kind, report), worst, report)
    return fault, spans


def _report(fault: Fault, peers: Peers) -> tuple[str, str]:
    error = fault.error
    kind = next(kind for kind in type(error).__mro__ if _known_type(kind.__name__) is kind)
    source = f"{type(error).__name__} on {peers.name([peers.rank])}"
    return kind.__name__, fault.report or f"{source}: {error}"


def _rebuild(kind: str, message: str) -> Exception:
    try:
        return (_known_type(kind) or RuntimeError)(message)
    except TypeError:  # its constructor wants more than a message
        return RuntimeError(message)


def _known_type(name: str) -> type[Exception] | None:
    # A StopIteration would end the caller's training loop in silence.
    if name == "StopIteration":
        return None
    found = (getattr(owner, name, None) for owner in (errors, builtins, torch))
    return next((x for x in found if isinstance(x, type) and issubclass(x, Exception)), None)
