"""Keeps functions that communicate out of `torch.compile`'s graphs."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def never_compiled(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call
