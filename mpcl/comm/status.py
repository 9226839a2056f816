"""Makes an error that some ranks met the error of all."""

import builtins
from collections.abc import Sequence

from mpcl import errors
from mpcl.comm.groups import Peers
from mpcl.comm.handshake import gather_objects, handshake
from mpcl.comm.presence import failure_of


def raise_together(error: Exception | None, groups: Sequence[Peers], caller: str) -> None:
    """Raise on every rank if any has an `error`; every rank must call this.

    The news crosses `groups` in turn, so the groups along each axis of a parallel layout reach
    the whole model. A rank raises its own error, or a copy of the first that it hears of.
    """
    for peers in groups:
        if peers.size == 1 or (error is not None and failure_of(peers)):
            continue
        try:
            if any(handshake(peers, caller, figures={"failed": error is not None})["failed"]):
                reports = gather_objects(peers, None if error is None else _report(error, peers))
                error = error or _rebuild(*next(report for report in reports if report))
        except errors.RankTimeoutError as timeout:
            error = error or timeout
            break  # the ranks along the later axes have waited as long, and are giving up too
    if error is not None:
        raise error


def _report(error: Exception, peers: Peers) -> tuple[str, str]:
    kind = next(kind for kind in type(error).__mro__ if _known_type(kind.__name__) is kind)
    origin = f"{type(error).__name__} on {peers.name([peers.rank])}: "
    return kind.__name__, getattr(error, "_mpcl_report", origin + str(error))


def _rebuild(kind: str, message: str) -> Exception:
    try:
        error = (_known_type(kind) or RuntimeError)(message)
    except TypeError:  # its constructor wants more than a message
        error = RuntimeError(message)
    vars(error)["_mpcl_report"] = message
    return error


def _known_type(name: str) -> type[Exception] | None:
    # A StopIteration would end the caller's training loop in silence.
    if name == "StopIteration":
        return None
    return getattr(errors, name, None) or getattr(builtins, name, None)
