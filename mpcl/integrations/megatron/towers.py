"""Under `once="split"`, tells `forward_step` which tower to run, and takes its arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mpcl.losses.common.base import Loss
from mpcl.step.output import REPORT, Output

_tower: ContextVar[int | None] = ContextVar("mpcl_tower", default=None)


def runs_tower(index: int) -> bool:
    """Whether this call of `forward_step` must give the loss's first argument (0) or second (1).

    Both are true, except in a training step under `once="split"`.
    """
    if index not in (0, 1):
        raise ValueError(
            f"index must be 0 or 1, for the loss's first two arguments; got {index!r}."
        )
    return _tower.get() in (None, index)


@contextmanager
def running(tower: int | None) -> Iterator[None]:
    token = _tower.set(tower)
    try:
        yield
    finally:
        _tower.reset(token)


def of_running_tower(arguments: Any, loss: Loss | None) -> Any:
    """The first tower gives only the first argument, and the second all the others."""
    if (tower := _tower.get()) is None or loss is None:
        return arguments
    named, first = Output.of(arguments, loss).arguments, loss.positional[0]
    return {name: x for name, x in named.items() if name == REPORT or (name != first) == tower}
