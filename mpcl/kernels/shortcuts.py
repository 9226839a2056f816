"""Cheaper arithmetic for a tile whose logits are moderate, as they are in training.

Each shortcut checks on the host that it is as accurate as the general form, and returns None if it
is not, so these serve the CPU alone. The check is local: ranks and tiles need not agree.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mpcl.kernels.interface import Lse, Softmax
from mpcl.kernels.matmul import is_amd

# Exponents are clamped here: results that underflow, and denormal operands, are far slower.
LOWEST_EXPONENT = {torch.float32: -75.0, torch.float64: -650.0}
# A clamped term must be at most exp(-headroom) times the terms that it is summed with.
_HEADROOM = {torch.float32: 28.0, torch.float64: 50.0}
# The product of four terms 1 + exp(x) must fit in float32.
_LARGEST_SIGMOID_INPUT = 22.0
# Each thread's share of a strip, which with its scratch stays in the core's own cache.
_STRIP_BYTES = 2**19


def shared_lse(logits: Tensor, scratch: Tensor) -> tuple[Lse, Lse] | None:
    """The logsumexp of a tile's rows and of its columns, from one exponential without a shift."""
    floor = LOWEST_EXPONENT[logits.dtype]
    of_rows, of_columns = [], logits.new_zeros(logits.shape[1])
    for _, strip, spare in _strips(logits, scratch):
        terms = _exp_(torch.clamp(strip, floor, -floor, out=spare))
        of_rows.append(terms.sum(1))
        of_columns += terms.sum(0)
    sums = torch.cat([*of_rows, of_columns])
    log_sums = sums.log()
    low, high = map(float, log_sums.aminmax())
    if not (floor + _HEADROOM[logits.dtype] < low and high < -floor - 1):
        return None
    lse = Lse(log_sums, sums.div_(log_sums.exp()))
    return lse.part(slice(len(logits))), lse.part(slice(len(logits), None))


def shared_softmax(
    logits: Tensor, rows: Softmax, columns: Softmax, scratch: Tensor
) -> Tensor | None:
    """Overwrite `logits` with exp(logit) * (its row's weight + its column's), offsets aside."""
    floor = LOWEST_EXPONENT[logits.dtype]
    maxima = torch.cat([rows.max, columns.max])
    log_weights = torch.cat([rows.log_weight, columns.log_weight])
    least, most = map(float, (log_weights - maxima).aminmax())
    # Logits are clamped from below, so that no product is denormal. A clamped entry's result must
    # be negligible beside the tile's largest.
    lowest_logit = floor - min(least, 0.0)
    log_largest = min(float(log_weights.amax()), 0.0)
    fits = floor < least and float(maxima.amax()) < -floor
    if not (fits and lowest_logit + most < log_largest - _HEADROOM[logits.dtype]):
        return None
    of_rows, of_columns = log_weights.exp_().div_(maxima.exp_()).split(list(logits.shape))
    for span, strip, spare in _strips(logits, scratch):
        weights = torch.add(of_rows[span, None], of_columns, out=spare)
        _exp_(strip.clamp_(lowest_logit, -floor)).mul_(weights)
    return logits


def shared_softplus(x: Tensor, scratch: Tensor) -> Tensor | None:
    """Return Σ softplus(x) and overwrite the clamped `x` with sigmoid(x), from one exponential.

    Four terms share a logarithm, since log1p(p) + log1p(q) = log1p(p + q * (1 + p)).
    """
    lowest = LOWEST_EXPONENT[x.dtype] + _HEADROOM[x.dtype] + math.log(x.numel())
    if x.numel() % 4 or not lowest < float(x.amax()) < _LARGEST_SIGMOID_INPUT:
        return None
    sums = []
    for _, strip, spare in _strips(x, scratch):
        terms = _exp_(strip).view(4, -1)
        denominators = torch.add(terms, 1, out=spare.view(4, -1))
        merged = torch.addcmul(terms[2], terms[3], denominators[2])
        for index in (1, 0):
            torch.addcmul(terms[index], merged, denominators[index], out=merged)
        terms.div_(denominators)
        sums.append(merged.log1p_().sum())
    return torch.stack(sums).sum()


def _exp_(x: Tensor) -> Tensor:
    """Overwrite the clamped `x` with exp(x), through exp2 where that is faster."""
    if x.dtype != torch.float32 or not is_amd():
        return x.exp_()
    power = x * math.log2(math.e)
    # A fused multiply-add recovers that product's rounding error, and exp(error) ≈ 1 + error.
    error = x.sub_(power, alpha=math.log(2))
    return torch.addcmul(power.exp2_(), power, error, out=x)


def _strips(tile: Tensor, scratch: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Strips of a multiple of four rows. All reuse the start of `scratch`, which stays in cache."""
    height = 4 * max(_STRIP_BYTES * torch.get_num_threads() // (4 * tile[0].nbytes), 1)
    for top in range(0, len(tile), height):
        strip = tile[top : top + height]
        yield slice(top, top + height), strip, scratch[: len(strip)]
