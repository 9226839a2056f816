"""Matrix products, always accumulated in the compute dtype, by the fastest route that torch has.

The route follows from the hardware by a fixed rule. A choice by timing could differ between two
runs, and a resumed job would then not repeat the original bit for bit.
"""

import functools
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpcl.kernels.float16 import half_product, scaled_float16, to_float16
from mpcl.kernels.interface import Grads, Operand, compute_dtype

HALF_DTYPES = (torch.float16, torch.bfloat16)
# Elementwise products are made a strip of rows at a time, which bounds their temporaries.
_CPU_STRIP_ELEMENTS, GPU_STRIP_ROWS = 2**16, 2**14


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

    def backpropagate(
        self, grad_logits: Tensor, a: Operand, b: Operand, rows: slice, columns: slice, grads: Grads
    ) -> None:
        """Add one tile's products to `grads`. `grad_logits` may be overwritten."""
        if grads.a is not None:
            grads.a[rows].addmm_(grad_logits, b.features[columns].to(grad_logits.dtype))
        if grads.b is not None:
            grads.b[columns].addmm_(grad_logits.T, a.features[rows].to(grad_logits.dtype))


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

    def backpropagate(
        self, grad_logits: Tensor, a: Operand, b: Operand, rows: slice, columns: slice, grads: Grads
    ) -> None:
        if grads.a is not None:
            grads.a[rows].add_(_linear(grad_logits, b.features[columns].float().contiguous().T))
        if grads.b is not None:
            # oneDNN reads a transposed weight in place but copies a transposed input, so the
            # larger matrix goes in as the weight.
            product = _linear(self._transposed(a.features[rows]), grad_logits.T).T
            # `contiguous` transposes in cache-sized blocks, which `add_` would not.
            grads.b[columns].add_(product.contiguous())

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
        return half_product(a, b.T)

    def backpropagate(
        self, grad_logits: Tensor, a: Operand, b: Operand, rows: slice, columns: slice, grads: Grads
    ) -> None:
        """See `float16` for why."""
        narrow, scale = scaled_float16(grad_logits)
        residual = grad_logits.addcmul_(narrow, scale, value=-1)
        if grads.a is not None:
            _add_half_product(grads.a[rows], narrow, scale, residual, b, columns)
        if grads.b is not None:
            _add_half_product(grads.b[columns], narrow.T, scale, residual.T, a, rows)


ROUTES = {route.name: route for route in (Route, OneDnnRoute, HalfRoute)}
_forced: list[type[Route]] = []


def choose_route(device: torch.device, dtype: torch.dtype) -> Route:
    route = Route
    if _forced:
        route = _forced[-1]
    elif device.type == "cuda" and dtype in HALF_DTYPES and _half_works(device, dtype):
        route = HalfRoute
    # Without AVX-512 oneDNN is the slower one, and torch 2.8's rounds a tile's edge differently.
    elif device.type == "cpu" and is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512":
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


def row_dots(x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """(x * y).sum(1) in `dtype`, without a temporary of their size."""
    rows = max(1, _CPU_STRIP_ELEMENTS // x.shape[1]) if x.is_cpu else GPU_STRIP_ROWS
    # Results that were allocated strip by strip would fragment the heap between the temporaries.
    dots = x.new_empty(len(x), dtype=dtype)
    for p, q, out in zip(x.split(rows), y.split(rows), dots.split(rows), strict=True):
        torch.sum(p * q.to(dtype), 1, out=out)
    return dots


def margin_threshold(rows: Tensor, positives: Tensor, margin: float) -> Tensor:
    """Each row's dot product with its positive, plus the margin."""
    dtype = compute_dtype(rows.dtype)
    # A copy of the positive must not exceed it just because a matmul rounds differently.
    norms = (row_dots(rows, rows, dtype) * row_dots(positives, positives, dtype)).sqrt()
    rounding = (4 + rows.shape[1] ** 0.5) * torch.finfo(dtype).eps * norms
    return row_dots(rows, positives, dtype) + margin + rounding


def nan_unless_finite(*tensors: Tensor) -> Tensor:
    """0, or NaN if any holds a NaN or an infinity. One pass, no temporary and no host sync."""
    searched = [x.detach() for x in tensors if x.is_floating_point() and x.numel()]
    if not searched:
        return tensors[0].new_zeros(())
    return torch.stack([extreme for x in searched for extreme in x.aminmax()]).mul(0).sum()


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


def _add_half_product(
    grad: Tensor, narrow: Tensor, scale: Tensor, residual: Tensor, other: Operand, span: slice
) -> None:
    features = other.converted(to_float16)
    grad.addr_(residual.sum(1), features.mean)
    grad.addcmul_(half_product(narrow, features.values[span]), scale * features.scale)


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
            half_product(x, x)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


_CPU_MATMUL = getattr(torch.backends.mkldnn, "matmul", None)


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, TF32 or float16 accumulation within the block.

    The scale's gradient is a sum that nearly cancels, so TF32's rounding can change it by a third.
    Under float16 accumulation, cuBLAS refuses a float32 result from float16 operands.
    """
    cuda = torch.backends.cuda.matmul
    with ExitStack() as stack:
        stack.enter_context(torch._C._DisableAutocast())
        stack.callback(setattr, cuda, "allow_fp16_accumulation", cuda.allow_fp16_accumulation)
        cuda.allow_fp16_accumulation = False
        # From torch 2.9 each back end has a setting, and the older, global one cannot be read while
        # they disagree with it.
        backends = [cuda, _CPU_MATMUL] if _CPU_MATMUL else []
        if not backends or any(x.fp32_precision not in ("none", "ieee") for x in backends):
            for backend in backends:
                stack.callback(_restore, backend, backend.fp32_precision)
                backend.fp32_precision = "ieee"
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def float32_products(device: torch.device) -> Iterator[None]:
    """`full_precision` for a user's code, whose half-precision operands are widened."""
    before = torch.get_autocast_dtype(device.type)
    with full_precision():
        # `torch.autocast` does not take float32 on a CPU.
        torch.set_autocast_dtype(device.type, torch.float32)
        torch.set_autocast_enabled(device.type, True)
        try:
            yield
        finally:
            torch.set_autocast_enabled(device.type, False)
            torch.set_autocast_dtype(device.type, before)


def _restore(backend: Any, precision: str) -> None:
    """A back end that inherited `torch.backends.fp32_precision` must go on following it."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision
