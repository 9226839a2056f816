"""The two gradient products of half-precision features, which run in scaled float16.

A row of the logits' gradient G sums to about zero, and so cancels what the features have in common.
That magnifies G's rounding errors. Two measures hold them down. G is float16, never bfloat16, so
bfloat16 features are converted too. And what rounding took from the sum of each of G's rows and
columns is added back, times the mean feature.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mpcl.kernels.interface import Operand


class Float16Features(NamedTuple):
    """Features as `values * scale`."""

    values: Tensor  # float16 [rows, d]
    scale: Tensor  # float32 [d]
    mean: Tensor  # float32 [d], of the features


def to_float16(operand: Operand) -> Float16Features:
    x = operand.features
    mean = x.mean(0, dtype=torch.float32)
    if x.dtype == torch.float16:
        return Float16Features(x, torch.ones_like(mean), mean)
    return Float16Features(*scaled_float16(x, dim=0), mean)


def scaled_float16(x: Tensor, dim: int | None = None) -> tuple[Tensor, Tensor]:
    """`x` as float16 values times a power of two, which puts the largest value just below 2¹⁵."""
    largest = torch.linalg.vector_norm(x, torch.inf, dim).float().clamp_(min=2.0**-100)
    exponent_bits = largest.view(torch.int32) & 0x7F800000
    scale = exponent_bits.view(torch.float32) * 2.0**-14
    return torch.div(x, scale, out=x.new_empty(x.shape, dtype=torch.float16)), scale


def half_product(x: Tensor, y: Tensor) -> Tensor:
    """x @ y in float32, from half-precision operands."""
    if x.is_cpu:  # the same arithmetic, where torch has no such kernel
        return torch.mm(x.float(), y.float())
    return torch.mm(x, y, out_dtype=torch.float32)
