"""Cheaper arithmetic for a tile whose logits are moderate, as they are in training.

Each shortcut checks on the host that it is as accurate as the general form, and returns None if it
is not, so these serve the CPU alone. The check is local: ranks and tiles need not agree.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mpcl.kernels.interface import ExpSums, Slopes
from mpcl.kernels.matmul import is_amd

# Exponents are clamped here: results that underflow, and denormal operands, are far slower.
LOWEST_EXPONENT = {torch.float32: -75.0, torch.float64: -650.0}
# What was clamped must stay this many e-folds below what counts.
_HEADROOM = {torch.float32: 28.0, torch.float64: 50.0}
# The product of four terms 1 + exp(x) must fit in float32.
_LARGEST_SIGMOID_INPUT = 22.0
# Each thread's share of a strip, which with its scratch stays in the core's own cache.
_STRIP_BYTES = 2**19


def shared_sums(logits: Tensor, scratch: Tensor) -> tuple[ExpSums, ExpSums] | None:
    """The sums of a tile's rows and of its columns, from one exponential without a shift."""
    floor = LOWEST_EXPONENT[logits.dtype]
    of_rows, of_columns = [], logits.new_zeros(logits.shape[1])
    for _, strip, spare in _strips(logits, scratch):
        terms = _exp_(torch.clamp(strip, floor, -floor, out=spare))
        of_rows.append(terms.sum(1))
        of_columns += terms.sum(0)
    totals = torch.cat([*of_rows, of_columns])
    peaks = totals.log()
    low, high = map(float, peaks.aminmax())
    if not (floor + _HEADROOM[logits.dtype] < low and high < -floor - 1):
        return None
    sums = ExpSums(peaks, totals.div_(peaks.exp()))
    return sums.part(slice(len(logits))), sums.part(slice(len(logits), None))


def shared_slopes(logits: Tensor, rows: Slopes, columns: Slopes, scratch: Tensor) -> Tensor | None:
    """Overwrite `logits` with exp(logit) * (its row's weight + its column's), offsets aside."""
    floor = LOWEST_EXPONENT[logits.dtype]
    peaks = torch.cat([rows.peak, columns.peak])
    log_weights = torch.cat([rows.log_weight, columns.log_weight])
    lightest, heaviest = map(float, (log_weights - peaks).aminmax())
    # Logits are raised until no product is denormal. What that adds must not count.
    lowest_logit = floor - min(lightest, 0.0)
    largest_slope = min(float(log_weights.amax()), 0.0)
    fits = floor < lightest and float(peaks.amax()) < -floor
    if not (fits and lowest_logit + heaviest < largest_slope - _HEADROOM[logits.dtype]):
        return None
    of_rows, of_columns = log_weights.exp_().div_(peaks.exp_()).split(list(logits.shape))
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
    # A fused multiply-add recovers what that product rounded away, and exp(lost) = 1 + lost.
    lost = x.sub_(power, alpha=math.log(2))
    return torch.addcmul(power.exp2_(), power, lost, out=x)


def _strips(tile: Tensor, scratch: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of rows, a multiple of four long, each with the same start of `scratch`."""
    height = 4 * max(_STRIP_BYTES * torch.get_num_threads() // (4 * tile[0].nbytes), 1)
    for top in range(0, len(tile), height):
        strip = tile[top : top + height]
        yield slice(top, top + height), strip, scratch[: len(strip)]
