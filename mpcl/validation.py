"""Checks of single arguments. Each returns the value, or raises a ValueError that names it."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from torch import Tensor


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


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
