"""Checks one rank's arguments, and notes what the handshake must compare."""

import functools
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from mpcl.kernels import compute_dtype

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def nan_unless_finite(x: Tensor) -> Tensor:
    """0, or NaN if `x` holds a NaN or an infinity. One pass, no temporary and no host sync."""
    return torch.stack(x.detach().aminmax()).mul(0).sum() if x.numel() else x.new_zeros(())


class Inputs:
    """A call's arguments. Each check raises ValueError, or files the detached, converted tensor."""

    device: torch.device | None = None
    dtype = torch.float32

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        self.tensors: dict[str, Tensor] = {}
        self.differentiable: dict[str, Tensor] = {}
        # Inputs in which any NaN or infinity reaches the value, and so needs no search.
        self.spoil_the_value: set[str] = set()
        # For the handshake: equal as text, equal in value, row counts, and problems to rule out.
        self.terms: dict[str, object] = {}
        self.shared: dict[str, Tensor] = {}
        self.row_counts: dict[str, int] = {}
        self.suspicions: dict[str, Tensor] = {}

    def features(self, first: str, second: str) -> None:
        """Two matrices of one width. They are brought to one dtype, as autocast may mix them."""
        a, b = self.matrix(first, self.given[first]), self.matrix(second, self.given[second])
        if a.shape[1] != b.shape[1]:
            raise ValueError(
                f"{first} has width {a.shape[1]} and {second} has {b.shape[1]}. "
                "Project both to the same width."
            )
        self.settle_dtype([a, b])
        self.terms["the width"] = a.shape[1]
        for name, x in ((first, a), (second, b)):
            self.differentiable[name] = x
            self.tensors[name] = x.detach().to(self.dtype)
            self.row_counts[name] = len(x)

    def matrix(self, name: str, x: Any) -> Tensor:
        if not (isinstance(x, Tensor) and x.ndim == 2 and x.shape[1] and x.dtype in FLOAT_DTYPES):
            raise ValueError(
                f"{name} must be a [rows, width] tensor in float16, bfloat16, float32 or float64, "
                f"with a width of at least 1; got {describe(x)}."
            )
        self.device = self.device or x.device
        self.terms["the device"] = self.device.type
        if x.device != self.device:
            raise ValueError(f"{name} is on {x.device}; move it to {self.device}, with the rest.")
        return x

    def settle_dtype(self, tensors: Sequence[Tensor]) -> None:
        dtypes = [x.dtype for x in tensors]
        self.dtype = self.terms["the dtype"] = functools.reduce(torch.promote_types, dtypes)

    def scalar(self, name: str) -> None:
        value, dtype = self.given[name], compute_dtype(self.dtype)
        if isinstance(value, Real):
            scalar = torch.full((), float(value), dtype=dtype, device=self.device)
        elif isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            self.differentiable[name] = value
            scalar = self._moved(value, dtype).reshape(())
        else:
            raise ValueError(
                f"{name} must be a number or a one-element tensor; got {describe(value)}."
            )
        self.tensors[name] = self.shared[name] = scalar

    def ids(self, name: str, rows_of: str) -> None:
        self._optional_vector(name, rows_of, INTEGER_DTYPES, torch.int64)

    def scores(self, name: str, rows_of: str) -> None:
        self._optional_vector(name, rows_of, FLOAT_DTYPES, compute_dtype(self.dtype))

    def rule_out(self, is_wrong: Tensor, problem: str) -> None:
        """A check on values. One on a device rides in the handshake, which spares a host sync."""
        if not is_wrong.is_cpu:
            self.suspicions[problem] = is_wrong
        elif is_wrong:
            raise ValueError(problem)

    def floats(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.tensors.items() if x.is_floating_point()}

    def _optional_vector(
        self, name: str, rows_of: str, accepted: Sequence[torch.dtype], dtype: torch.dtype
    ) -> None:
        x, rows = self.given[name], self.row_counts[rows_of]
        self.terms[name] = "absent" if x is None else "present"
        if x is None:
            return
        # An empty rank's `torch.tensor([])` is float32, and harmless.
        if not (isinstance(x, Tensor) and x.shape == (rows,) and (x.dtype in accepted or not rows)):
            raise ValueError(
                f"{name} must be a {dtype} tensor of shape [{rows}], one for each row of "
                f"{rows_of}; got {describe(x)}."
            )
        self.tensors[name] = self._moved(x, dtype)

    def _moved(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.detach().to(self.device, dtype, non_blocking=x.device.type == "cpu")
