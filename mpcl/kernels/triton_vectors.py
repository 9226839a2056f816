"""The small Triton programs around `tile_program`. Each replaces a dozen launches of torch's."""

# Triton gives annotations a meaning of its own, so only its compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from mpcl.kernels.triton_tile import LOWEST

# How many rows a program takes.
MERGE_ROWS, CROSS_ENTROPY_ROWS, ACCUMULATE_ROWS = (tl.constexpr(n) for n in (32, 128, 16))
# Features are converted in at most this many strips of rows, and by this many columns.
STRIPS, STRIP_WIDTH = tl.constexpr(64), tl.constexpr(64)
# How many rows or tiles a loop takes at a time.
STEP = tl.constexpr(64)
_ACCUMULATE_WIDTH = tl.constexpr(128)


def _never_recompiled(program):
    """No argument's value or alignment causes a new compilation."""
    return triton.jit(program, do_not_specialize=list(range(program.__code__.co_argcount)))


@_never_recompiled
def merge_lse_program(
    row_max, row_sum, row_partials, m, padded_rows, column_tiles,
    column_max, column_sum, column_partials, n, padded_columns, row_tiles,
):  # fmt: skip
    """Adds a span's partials to its rows' `Lse`, and with the later programs to its columns'."""
    index, row_programs = tl.program_id(0), tl.cdiv(m, MERGE_ROWS)
    if index < row_programs:
        _merge_lse(row_max, row_sum, row_partials, m, padded_rows, column_tiles, index)
    else:
        index -= row_programs
        _merge_lse(column_max, column_sum, column_partials, n, padded_columns, row_tiles, index)


@triton.jit
def _merge_lse(maxima, sums, partials, length, padded, tiles, index):
    at = index * MERGE_ROWS + tl.arange(0, MERGE_ROWS)
    is_real = at < length
    maximum, total = tl.load(maxima + at, is_real, 0.0), tl.load(sums + at, is_real, 0.0)
    for first in range(0, tiles, STEP):
        tile = first + tl.arange(0, STEP)[:, None]
        place, mask = partials + tile * padded + at[None, :], (tile < tiles) & is_real[None, :]
        tile_max, tile_sum = (
            tl.load(place, mask, LOWEST),
            tl.load(place + tiles * padded, mask, 0.0),
        )
        new_max = tl.maximum(maximum, tl.max(tile_max, 0))
        total *= tl.exp(maximum - new_max)
        total += tl.sum(tile_sum * tl.exp(tile_max - new_max[None, :]), 0)
        maximum = new_max
    tl.store(maxima + at, maximum, is_real)
    tl.store(sums + at, total, is_real)


@_never_recompiled
def cross_entropy_program(
    label_logits, kept_max, kept_sum, run_starts, run_lengths, run_length, m, columns,
    loss, label_grad, softmax_max, softmax_log_weight,
):  # fmt: skip
    """`TorchKernel.cross_entropy`. The grid's second axis is the softmax, of K."""
    rows = tl.program_id(0) * CROSS_ENTROPY_ROWS + tl.arange(0, CROSS_ENTROPY_ROWS)
    is_real, at = rows < m, tl.program_id(1) * m + rows
    start, length = rows * run_length, tl.zeros_like(rows) + run_length
    if run_length == 0:
        start = tl.load(run_starts + rows, is_real, 0).to(tl.int32)
        length = tl.load(run_lengths + rows, is_real, 0).to(tl.int32)
    start += tl.program_id(1) * columns
    longest = tl.max(tl.where(is_real, length, 0))

    positive = tl.load(label_logits + start, is_real, 0.0)
    nan_unless_finite = 0 * positive
    others_max = tl.load(kept_max + at, is_real, 0.0)
    others_sum = tl.load(kept_sum + at, is_real, 0.0)
    k = 1
    while k < longest:  # the hard negatives join the kept entries
        is_in_run = is_real & (k < length)
        negative = tl.load(label_logits + start + k, is_in_run, LOWEST)
        nan_unless_finite += 0 * negative
        new_max = tl.maximum(others_max, negative)
        others_sum *= tl.exp(others_max - new_max)
        others_sum += tl.where(is_in_run, tl.exp(negative - new_max), 0.0)
        others_max = new_max
        k += 1

    maximum = tl.maximum(positive, others_max)
    others_sum *= tl.exp(others_max - maximum)
    log_sum = _log1p(others_sum + (tl.exp(positive - maximum) - 1))
    log_weight = (others_max - maximum) - log_sum
    tl.store(loss + at, (maximum - positive) + log_sum + nan_unless_finite, is_real)
    tl.store(softmax_max + at, others_max, is_real)
    tl.store(softmax_log_weight + at, log_weight, is_real)
    tl.store(label_grad + start, -others_sum * tl.exp(-log_sum), is_real)
    k = 1
    while k < longest:
        is_in_run = is_real & (k < length)
        negative = tl.load(label_logits + start + k, is_in_run, LOWEST)
        tl.store(label_grad + start + k, tl.exp((negative - others_max) + log_weight), is_in_run)
        k += 1


@triton.jit
def _log1p(x):
    """Kahan's form: dividing by (1 + x) - 1 cancels the rounding error of 1 + x."""
    y = 1 + x
    return tl.where(y == 1, x, tl.log(y) * (x / (y - 1)))


@triton.jit(do_not_specialize=["rows", "strip_rows"])
def feature_stats_program(features, stride, rows, strip_rows, width, partials):
    """Each column's largest magnitude and sum in each strip, as `partials` [2, STRIPS, width]."""
    strip, columns = tl.program_id(0), tl.program_id(1) * STRIP_WIDTH + tl.arange(0, STRIP_WIDTH)
    largest = tl.zeros((STEP, STRIP_WIDTH), tl.float32)
    total = tl.zeros((STEP, STRIP_WIDTH), tl.float32)
    for step in range(0, strip_rows, STEP):
        at = (strip * strip_rows + step + tl.arange(0, STEP)[:, None]).to(tl.int64)
        x = tl.load(features + at * stride + columns[None, :], at < rows, 0.0).to(tl.float32)
        largest, total = tl.maximum(largest, tl.abs(x)), total + x
    tl.store(partials + strip * width + columns, tl.max(largest, 0))
    tl.store(partials + (STRIPS + strip) * width + columns, tl.sum(total, 0))


@triton.jit(do_not_specialize=["rows", "strip_rows"])
def to_float16_program(features, stride, rows, strip_rows, width, partials, values, scale, mean):
    """`float16.to_float16`, on the grid and the results of `feature_stats_program`."""
    strip, columns = tl.program_id(0), tl.program_id(1) * STRIP_WIDTH + tl.arange(0, STRIP_WIDTH)
    strips = tl.arange(0, STRIPS)[:, None]
    partials, is_strip = partials + strips * width + columns[None, :], strips < tl.num_programs(0)
    column_scale = tl.full((STRIP_WIDTH,), 1.0, tl.float32)
    if features.dtype.element_ty != tl.float16:
        largest = tl.maximum(tl.max(tl.load(partials, is_strip, 0.0), 0), 2.0**-100)
        exponent_bits = largest.to(tl.int32, bitcast=True) & 0x7F800000
        column_scale = exponent_bits.to(tl.float32, bitcast=True) * 2.0**-14
        for step in range(0, strip_rows, STEP):
            at = (strip * strip_rows + step + tl.arange(0, STEP)[:, None]).to(tl.int64)
            x = tl.load(features + at * stride + columns[None, :], at < rows, 0.0).to(tl.float32)
            narrow = (x * (1 / column_scale)[None, :]).to(tl.float16)
            tl.store(values + at * width + columns[None, :], narrow, at < rows)
    if strip == 0:
        total = tl.sum(tl.load(partials + STRIPS * width, is_strip, 0.0), 0)
        tl.store(scale + columns, column_scale)
        tl.store(mean + columns, total / rows)


@_never_recompiled
def accumulate_program(
    grad_a, grad_a_stride, product_a, b_scale, b_mean, row_partials, m, padded_rows, column_tiles,
    grad_b, grad_b_stride, product_b, a_scale, a_mean, column_partials, n, padded_columns,
    row_tiles, slab_range, width, padded_width,
):  # fmt: skip
    """Adds a float16 slab's products, unscaled, and its residual to the features' gradients."""
    index, row_programs = tl.program_id(0), tl.cdiv(m, ACCUMULATE_ROWS)
    slab_scale = tl.load(slab_range + 1)
    if index < row_programs:
        _accumulate(
            grad_a, grad_a_stride, product_a, b_scale, b_mean, row_partials, m, padded_rows,
            column_tiles, slab_scale, width, padded_width, index,
        )  # fmt: skip
    else:
        _accumulate(
            grad_b, grad_b_stride, product_b, a_scale, a_mean, column_partials, n, padded_columns,
            row_tiles, slab_scale, width, padded_width, index - row_programs,
        )  # fmt: skip


@triton.jit
def _accumulate(
    grad, stride, product, scale, mean, partials, length, padded, tiles,
    slab_scale, width, padded_width, index,
):  # fmt: skip
    at = index * ACCUMULATE_ROWS + tl.arange(0, ACCUMULATE_ROWS)
    residual = tl.zeros((ACCUMULATE_ROWS,), tl.float32)
    for first in range(0, tiles, STEP):
        tile = first + tl.arange(0, STEP)[:, None]
        residual += tl.sum(tl.load(partials + tile * padded + at[None, :], tile < tiles, 0.0), 0)
    rows = at.to(tl.int64)[:, None]
    for first in range(0, width, _ACCUMULATE_WIDTH):
        columns = first + tl.arange(0, _ACCUMULATE_WIDTH)[None, :]
        is_real = (rows < length) & (columns < width)
        term = tl.load(product + rows * padded_width + columns, is_real, 0.0)
        term *= slab_scale * tl.load(scale + columns, columns < width, 0.0)
        term += residual[:, None] * tl.load(mean + columns, columns < width, 0.0)
        place = grad + rows * stride + columns
        tl.store(place, tl.load(place, is_real, 0.0) + term, is_real)
