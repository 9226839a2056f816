"""The options that all losses share, and the checks on every loss's options."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from mpcl.comm import DEFAULT_TIMEOUT, EXCHANGES, GroupLike
from mpcl.kernels import BACKENDS

Folder = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """See docs/losses.md for what each means."""

    group: GroupLike = None
    exchange: str = "auto"
    grad_reduction: str = "mean"
    backend: str = "auto"
    handshake: bool = True
    timeout: float = DEFAULT_TIMEOUT
    on_nonfinite: str = "propagate"
    dump_dir: Folder = None
    stats: bool | str = False

    def __post_init__(self) -> None:
        one_of("exchange", self.exchange, EXCHANGES)
        one_of("grad_reduction", self.grad_reduction, ("mean", "sum"))
        one_of("backend", self.backend, BACKENDS)
        one_of("handshake", self.handshake, (True, False))
        one_of("on_nonfinite", self.on_nonfinite, ("propagate", "raise"))
        one_of("stats", self.stats, (True, False, "all"))
        positive("timeout", self.timeout)
        if isinstance(self.group, str):
            one_of("group, as a string,", self.group, ("local",))
        if not isinstance(self.dump_dir, str | os.PathLike | None):
            raise ValueError(f"dump_dir must be a path or None; got {self.dump_dir!r}.")
        if not self.handshake and (self.on_nonfinite == "raise" or self.dump_dir is not None):
            raise ValueError(
                'handshake=False excludes on_nonfinite="raise" and dump_dir, which must read '
                "the device's values on the host. Drop one or the other."
            )

    def __deepcopy__(self, memo: Any) -> "Options":
        # Lets a model that holds a loss be copied, though a process group cannot be.
        return self

    def settings(self) -> dict[str, object]:
        """The options that all ranks must share."""
        shared = ("exchange", "grad_reduction", "on_nonfinite", "stats")
        dumps = "unset" if self.dump_dir is None else "set"
        return {name: getattr(self, name) for name in shared} | {"dump_dir": dumps}


def one_of(name: str, value: Any, choices: Sequence[object]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}; got {value!r}.")
    return value


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number; got {value!r}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}; got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be greater than 0; got {value!r}.")
    return float(value)


def whole(name: str, value: Any, low: int) -> int:
    if not isinstance(value, Integral) or int(value) < low:
        raise ValueError(f"{name} must be an integer of at least {low}; got {value!r}.")
    return int(value)
