"""Checks one rank's arguments, and collects what the handshake must carry."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcl.comm import Peers, RowCounts, Shard
from mpcl.kernels import compute_dtype, nan_unless_finite
from mpcl.validation import describe

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(eq=False)
class Features(Shard):
    """A matrix argument, detached. The handshake fills in all ranks' `counts` and `learns`."""

    # Whether any rank needs its gradient.
    learns: bool
    # The tensor in the caller's graph, if this rank needs its gradient.
    source: Tensor | None

    @classmethod
    def of(cls, x: Tensor, dtype: torch.dtype) -> "Features":
        source = _if_learning(x)
        return cls(x.detach().to(dtype), RowCounts([len(x)]), source is not None, source)


@dataclass(eq=False)
class Scalar:
    """The scale or the bias, as a detached 0-dim tensor. The other fields are as in `Features`."""

    value: Tensor
    learns: bool
    source: Tensor | None


@dataclass(frozen=True)
class Prefixes:
    """Matryoshka's prefixes, laid side by side so that one exchange carries them all."""

    dims: tuple[int, ...]
    weights: tuple[float, ...]

    def normalized(self, features: Tensor) -> list[Tensor]:
        """Each prefix with unit rows, in float32 or better."""
        width, longest = features.shape[-1], max(self.dims)
        if width < longest:
            raise ValueError(f"the features have width {width}. Keep dims={self.dims} within it.")
        if width > longest:  # a NaN past the longest prefix is still a non-finite input
            features = features[..., :longest] + nan_unless_finite(features[..., longest:])
        features = features.to(compute_dtype(features.dtype))
        return [F.normalize(features[..., :dim], dim=-1) for dim in self.dims]

    def spans(self) -> list[slice]:
        """Where each prefix lies along the width, once they are concatenated."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(self.dims)])]


class Inputs:
    """Each method checks an argument and returns it ready for use, or raises ValueError."""

    def __init__(self, prefixes: Prefixes | None = None) -> None:
        self.prefixes = prefixes
        self.device: torch.device | None = None
        self.dtype = torch.float32
        # By name, for error messages and `dump_dir`.
        self.tensors: dict[str, Tensor] = {}
        # What must be equal on all ranks: as text, and as the values of 0-dim tensors.
        self.settings: dict[str, object] = {}
        self.equal_values: dict[str, Tensor] = {}
        # What the handshake completes with the other ranks' row counts and `learns`.
        self.sharded: dict[str, Features] = {}
        self.scalars: list[Scalar] = []
        # Sizes that may differ between ranks. The handshake leaves the largest of each.
        self.sizes: dict[str, int] = {}
        # Error messages, each with a flag on the device that says whether it applies.
        self.deferred_checks: dict[str, Tensor] = {}

    def features(self, ndim: int = 2, /, **sides: Any) -> list[Features]:
        """Matrices of one width, which will be multiplied. They are brought to one dtype."""
        (first, a), *others = ((name, self.matrix(name, x, ndim)) for name, x in sides.items())
        for name, x in others:
            check_same_width(first, a, name, x)
        self.settle_dtype(list(sides.values()))
        if self.prefixes:
            self.dtype = compute_dtype(self.dtype)
            self.settings |= {"dims": self.prefixes.dims, "weights": self.prefixes.weights}
        self.dtype = _under_autocast(self.dtype, a.device)
        self.settings |= {"the dtype": self.dtype, "the width": a.shape[-1]}
        for name, x in sides.items():
            self.tensors[name], self.sharded[name] = x.detach(), self.converted(x)
        return [self.sharded[name] for name in sides]

    def constant_features(self, **sides: Any) -> list[Tensor]:
        """Another model's features for the rows of `features`, in order. They get no gradient."""
        (first, a), (second, b) = ((name, self.matrix(name, x)) for name, x in sides.items())
        check_same_width(first, a, second, b)
        dtype = _under_autocast(torch.promote_types(a.dtype, b.dtype), a.device)
        self.settings[f"{first}'s dtype and width"] = dtype, a.shape[1]
        for (name, x), rows_of in zip(sides.items(), self.sharded, strict=True):
            check_same_rows(rows_of, self.tensors[rows_of], name, x)
            self.tensors[name] = x.detach().to(dtype)
        return [self.tensors[name] for name in sides]

    def converted(self, x: Tensor) -> Features:
        """A checked matrix in the form that is multiplied."""
        wide = compute_dtype(self.dtype)
        if self.prefixes:
            x = torch.cat(self.prefixes.normalized(x.to(wide)), 1)
        # The rows of `once` come after the dtype was settled, and may be more precise than it.
        dtype = self.dtype if x.dtype == self.dtype else _under_autocast(wide, x.device)
        return Features.of(x, dtype)

    def matrix(self, name: str, x: Any, ndim: int = 2) -> Tensor:
        """With `ndim=3`, a matrix for each row."""
        is_shaped = isinstance(x, Tensor) and x.ndim == ndim and all(x.shape[1:])
        if not (is_shaped and x.dtype in FLOAT_DTYPES):
            shape, sizes = ("width", "a width") if ndim == 2 else ("tokens, width", "both")
            raise ValueError(
                f"{name} must be a [rows, {shape}] tensor in float16, bfloat16, float32 or "
                f"float64, with {sizes} of at least 1; got {describe(x)}."
            )
        self.device = self.device or x.device
        self.settings["the device"] = self.device.type
        if x.device != self.device:
            raise ValueError(f"{name} is on {x.device}; move it to {self.device}, with the rest.")
        return x

    def settle_dtype(self, tensors: Sequence[Tensor]) -> None:
        dtypes = {x.dtype for x in tensors}
        self.dtype = self.settings["the dtype"] = functools.reduce(torch.promote_types, dtypes)

    def scalar(self, name: str, x: Any) -> Scalar:
        dtype, source = compute_dtype(self.dtype), None
        if isinstance(x, Real):
            value = torch.full((), float(x), dtype=dtype, device=self.device)
        elif isinstance(x, Tensor) and x.numel() == 1 and not x.is_complex():
            value, source = self._moved(x, dtype).reshape(()), _if_learning(x)
        else:
            raise ValueError(f"{name} must be a number or a one-element tensor; got {describe(x)}.")
        self.tensors[name] = self.equal_values[name] = value
        self.scalars.append(Scalar(value, source is not None, source))
        return self.scalars[-1]

    def ids(self, name: str, x: Any, rows_of: str) -> Tensor | None:
        return self._optional_vector(name, x, rows_of, INTEGER_DTYPES, torch.int64)

    def scores(self, name: str, x: Any, rows_of: str) -> Tensor | None:
        return self._optional_vector(name, x, rows_of, FLOAT_DTYPES, compute_dtype(self.dtype))

    def check_values(self, is_wrong: Tensor, message: str) -> None:
        """A flag on a GPU is read in the handshake, which saves a host sync."""
        if not is_wrong.is_cpu:
            self.deferred_checks[message] = is_wrong
        elif is_wrong:
            raise ValueError(message)

    def _optional_vector(
        self, name: str, x: Any, rows_of: str, accepted: Sequence[torch.dtype], dtype: torch.dtype
    ) -> Tensor | None:
        rows = len(self.tensors[rows_of])
        self.settings[name] = "absent" if x is None else "present"
        if x is None:
            return None
        # An empty rank's `torch.tensor([])` is float32, and harmless.
        if not (isinstance(x, Tensor) and x.shape == (rows,) and (x.dtype in accepted or not rows)):
            raise ValueError(
                f"{name} must be a {dtype} tensor of shape [{rows}], one for each row of "
                f"{rows_of}; got {describe(x)}."
            )
        self.tensors[name] = self._moved(x, dtype)
        return self.tensors[name]

    def _moved(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.detach().to(self.device, dtype, non_blocking=x.device.type == "cpu")


def check_same_width(first: str, a: Tensor, second: str, b: Tensor) -> None:
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"{first} has width {a.shape[-1]} and {second} has {b.shape[-1]}. "
            "Project both to the same width."
        )


def check_same_rows(first: str, a: Tensor, second: str, b: Tensor) -> None:
    if len(a) != len(b):
        raise ValueError(
            f"{first} has {len(a)} rows and {second} has {len(b)}. "
            "Pass one row of each for every pair."
        )


def check_device(name: str, x: Tensor, peers: Peers) -> torch.device:
    if not peers.carries(x.device):
        raise ValueError(f"{name} is on {x.device}; move it to the group's {peers.device()}.")
    return x.device


def _if_learning(x: Tensor) -> Tensor | None:
    return x if x.requires_grad and torch.is_grad_enabled() else None


def _under_autocast(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype that `a @ b.T` would multiply in. A CPU gains nothing from half precision."""
    has_autocast = device.type != "cpu" and torch.amp.is_autocast_available(device.type)
    if has_autocast and torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        return torch.get_autocast_dtype(device.type)
    return dtype
