"""Matrix products, always accumulated in the compute dtype, by the fastest route that torch has.

The route follows from the hardware by a fixed rule. A choice by timing could differ between two
runs, and a resumed job would then not repeat the original bit for bit.
"""

import functools
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from mpcl.kernels.interface import Sinks

HALF_DTYPES = (torch.float16, torch.bfloat16)
_CHUNK_ELEMENTS = 2**16


class Route:
    """torch.mm on operands that are widened to the compute dtype."""

    name = "mm"
    largest_side: int | None = None  # of a tile

    @staticmethod
    def takes(dtype: torch.dtype) -> bool:
        return True

    def dots(self, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        """a @ b.T in the dtype of `out`, which may be used to hold it."""
        return torch.mm(a.to(out.dtype), b.to(out.dtype).T, out=out)

    def backpropagate(self, gradient: Tensor, a: Tensor, b: Tensor, sinks: Sinks) -> None:
        """`gradient` may be overwritten."""
        if sinks.a is not None:
            sinks.a.addmm_(gradient, b.to(gradient.dtype))
        if sinks.b is not None:
            sinks.b.addmm_(gradient.T, a.to(gradient.dtype))


class OneDnnRoute(Route):
    """oneDNN, for AMD's processors, on which the MKL behind torch.mm does not use AVX-512."""

    name = "onednn"
    # It allocates every result, and larger or more varied ones fragment the heap.
    largest_side = 1024

    def __init__(self) -> None:
        self._last_transposed: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def takes(dtype: torch.dtype) -> bool:
        return dtype != torch.float64 and _onednn_works()

    def dots(self, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        # A weight that is neither contiguous nor a transpose would get a slow reference kernel.
        return _linear(a.float(), b.float().contiguous())

    def backpropagate(self, gradient: Tensor, a: Tensor, b: Tensor, sinks: Sinks) -> None:
        if sinks.a is not None:
            sinks.a.add_(_linear(gradient, b.float().contiguous().T))
        if sinks.b is not None:
            # A transposed weight is free, but a transposed input is copied, so it is the smaller.
            product = _linear(self._transposed(a), gradient.T).T
            sinks.b.add_(product.contiguous())  # only a copy transposes in cache-sized blocks

    def _transposed(self, a: Tensor) -> Tensor:
        """torch transposes on one thread, so a row of tiles shares one copy."""
        if self._last_transposed is None or not self._last_transposed[0].is_set_to(a):
            self._last_transposed = a, a.T.contiguous().float()
        return self._last_transposed[1]


class HalfRoute(Route):
    """Half-precision operands with float32 results, which keeps a GPU on its tensor cores."""

    name = "half"

    @staticmethod
    def takes(dtype: torch.dtype) -> bool:
        return dtype in HALF_DTYPES

    def dots(self, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        return _half_product(a, b.T)

    def backpropagate(self, gradient: Tensor, a: Tensor, b: Tensor, sinks: Sinks) -> None:
        narrow, unit = _as_float16(gradient)
        lost = gradient.addcmul_(narrow, unit, value=-1)
        backpropagate_float16(narrow, unit, (lost.sum(1), lost.sum(0)), a, b, sinks)


ROUTES = {route.name: route for route in (Route, OneDnnRoute, HalfRoute)}
_forced: list[type[Route]] = []


def choose_route(device: torch.device, dtype: torch.dtype) -> Route:
    route = Route
    if _forced:
        route = _forced[-1]
    elif device.type == "cuda" and dtype in HALF_DTYPES and _half_works(device, dtype):
        route = HalfRoute
    elif device.type == "cpu" and is_amd():
        route = OneDnnRoute if torch.backends.mkldnn.enabled else Route
    return route() if route.takes(dtype) else Route()


@contextmanager
def forced_route(name: str) -> Iterator[None]:
    """For benchmarks and tests: take this route for every dtype that it can take."""
    _forced.append(ROUTES[name])
    try:
        yield
    finally:
        _forced.pop()


def backpropagate_float16(
    gradient: Tensor, unit: Tensor, lost: Sequence[Tensor], a: Tensor, b: Tensor, sinks: Sinks
) -> None:
    """Backpropagate `gradient * unit`, a float16 matrix and its float32 scale.

    A row of the gradient sums to about zero and cancels what the features have in common, which
    magnifies its rounding errors. So it is never bfloat16, and bfloat16 features are converted.
    And `lost`, what rounding took from each row's and each column's sum, goes to the mean feature.
    """
    for sink, matrix, features, rest in zip(
        sinks, (gradient, gradient.T), (b, a), lost, strict=True
    ):
        if sink is not None:
            sink.addr_(rest, features.mean(0, dtype=torch.float32))
            features, feature_unit = _as_float16(features)
            sink.addcmul_(_half_product(matrix, features), unit * feature_unit)


def row_dots(x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """(x * y).sum(1) in `dtype`, without a temporary of their size."""
    rows = max(1, _CHUNK_ELEMENTS // x.shape[1]) if x.device.type == "cpu" else 2**14
    # Results that were allocated chunk by chunk would fragment the heap between the temporaries.
    dots = x.new_empty(len(x), dtype=dtype)
    for p, q, out in zip(x.split(rows), y.split(rows), dots.split(rows), strict=True):
        torch.sum(p.to(dtype) * q.to(dtype), 1, out=out)
    return dots


@functools.cache
def processor() -> str:
    """The system's description of the first processor, which names its vendor and model."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            return file.read(512)
    except OSError:
        return platform.processor()


def is_amd() -> bool:
    """Whether the processor is one on which MKL, behind torch.mm and torch.exp, is slow."""
    return "AuthenticAMD" in processor()


def _as_float16(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` as float16 values times a unit, a power of two that puts the largest just below 2¹⁵."""
    if x.dtype == torch.float16:
        return x, torch.ones((), dtype=torch.float32, device=x.device)
    largest = torch.linalg.vector_norm(x, torch.inf).float().clamp_(min=2.0**-100)
    exponent_bits = largest.view(torch.int32) & 0x7F800000
    unit = exponent_bits.view(torch.float32) * 2.0**-14
    return torch.div(x, unit, out=x.new_empty(x.shape, dtype=torch.float16)), unit


def _half_product(x: Tensor, y: Tensor) -> Tensor:
    if x.is_cuda:
        return torch.mm(x, y, out_dtype=torch.float32)
    return torch.mm(x.float(), y.float())  # the same arithmetic, where torch has no such kernel


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@functools.cache
def _onednn_works() -> bool:
    """The operator is private, so any torch may lack it or change it."""
    x = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        with torch.autocast("cpu", enabled=False):
            return torch.equal(_linear(x, x), x @ x.T)
    except (AttributeError, RuntimeError, TypeError):
        return False


@functools.cache
def _half_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Older GPUs, and older torches on ROCm, have no float32 result from half precision."""
    try:
        for operand in (dtype, torch.float16):
            x = torch.zeros(8, 8, dtype=operand, device=device)
            _half_product(x, x)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True
