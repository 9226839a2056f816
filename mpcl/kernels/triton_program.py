"""The Triton program: one tile of a matmul, with a loss's arithmetic as its epilogue.

A launch covers the rows `top:bottom` and the columns `left:right` of a block. `a`, `b`, the slab
and the parts hold only that span, whereas the vectors hold the whole block. The slab and the parts
are padded to whole tiles, so stores need no mask. No two programs add to one address, so results
repeat bit for bit.
"""

# Triton gives annotations a meaning of its own, so only its compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

# What the epilogue does: the three methods of `interface.Kernel`.
SUMS, SLOPES, SIGMOID = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_LOWEST = tl.constexpr(-3.4028234663852886e38)
# This many rows of tiles go column by column together, so that their features stay in cache.
_GROUP = tl.constexpr(8)

# Only the features and the outputs have a known alignment. Nothing else causes a new compilation.
UNSPECIALISED = (
    *("top", "bottom", "left", "right", "scale", "bias", "match_gradient", "extent"),
    *("owner_rows", "owner_start", "owner_count", "owned"),
    *("row_ids", "column_ids", "more_row_ids", "more_column_ids", "ceiling", "origin"),
    *("row_peak", "row_log_weight", "row_offset"),
    *("column_peak", "column_log_weight", "column_offset"),
    *("has_ids", "drops_matches", "has_columns", "tallies", "has_slab", "is_retry"),
)


@triton.jit(do_not_specialize=UNSPECIALISED)
def tile_program(
    a, b, a_stride, b_stride, width, top, bottom, left, right, scale, bias,
    owner_rows, owner_start, owner_count, owned,
    row_ids, column_ids, more_row_ids, more_column_ids, has_ids, drops_matches, ceiling,
    row_peak, row_log_weight, row_offset,
    column_peak, column_log_weight, column_offset, has_columns, match_gradient,
    row_parts, column_parts, tile_sums, tallies, origin, slab, has_slab, extent, is_retry,
    EPILOGUE: tl.constexpr, GENERAL: tl.constexpr,
    HEIGHT: tl.constexpr, LENGTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Without GENERAL there are no ids, ceiling, tally or offsets, which frees their registers.

    `owned` takes the owned entries' logits, or under SLOPES gives their gradients. A float16 slab
    holds G / extent[1]. Its first launch guesses that unit and records the largest |G| in
    extent[0]. A retry ends at once if the guess was good, and otherwise fits the unit. The
    first plane of the parts then takes what rounding to float16 lost.
    """
    IS_NARROW: tl.constexpr = EPILOGUE != SUMS and slab.dtype.element_ty == tl.float16
    unit = tl.full((), 2.0**-14, tl.float32)
    if IS_NARROW:  # noqa: SIM102 (this test is made by the compiler, the next by the program)
        if is_retry:
            largest = tl.load(extent)
            if ((largest >= 2.0**-16) & (largest < 3.9)) | (largest == 0):
                return
            unit = tl.maximum(largest, 2.0**-100) * 2.0**-15

    row_tiles, column_tiles = tl.cdiv(bottom - top, HEIGHT), tl.cdiv(right - left, LENGTH)
    i, j = _place(row_tiles, column_tiles)
    rows, columns = i * HEIGHT + tl.arange(0, HEIGHT), j * LENGTH + tl.arange(0, LENGTH)
    # The padding repeats the last row and column, so loads need no mask either.
    row_at, column_at = tl.minimum(top + rows, bottom - 1), tl.minimum(left + columns, right - 1)
    dots = _dots(a, b, row_at - top, column_at - left, a_stride, b_stride, width, DEPTH)
    logits = dots * tl.load(scale)
    if EPILOGUE == SIGMOID:
        logits += tl.load(bias)

    places, real_rows, real_columns = left + columns - owner_start, bottom - top, right - left
    has_owner = (places >= 0) & (places < owner_count) & (columns < real_columns)
    owners = tl.load(owner_rows + places, has_owner, -1).to(tl.int32) - top
    has_owner = (owners >= i * HEIGHT) & (owners < tl.minimum((i + 1) * HEIGHT, real_rows))
    owners = tl.where(has_owner, owners, -1)
    # Most tiles are whole and own nothing. Masks are made only in the branches that need them.
    owns = tl.max(owners) >= 0
    is_masked = owns | ((i + 1) * HEIGHT > real_rows) | ((j + 1) * LENGTH > real_columns)
    if EPILOGUE != SLOPES:  # noqa: SIM102
        if owns:
            picked = tl.where(rows[:, None] == owners[None, :], logits, 0.0)
            tl.store(owned + places, tl.sum(picked, 0), has_owner)

    padded_rows, padded_columns = row_tiles * HEIGHT, column_tiles * LENGTH
    row_parts += j * padded_rows + rows
    column_parts += i * padded_columns + columns
    row_plane, column_plane = column_tiles * padded_rows, row_tiles * padded_columns
    matches = tl.zeros((HEIGHT, LENGTH), tl.int1)
    dropped = tl.zeros((HEIGHT, LENGTH), tl.int1)
    if GENERAL:
        is_masked = tl.full((), 1, tl.int1)
        is_owned, others = _roles(rows, columns, real_rows, real_columns, owners)
        if has_ids:
            matches = _equal(row_ids + row_at, column_ids + column_at)
            matches |= _equal(more_row_ids + row_at, more_column_ids + column_at)
            matches &= others
        dropped = (matches & (drops_matches != 0)) | (dots > tl.load(ceiling + row_at)[:, None])
        if EPILOGUE != SLOPES:  # noqa: SIM102
            if tallies:
                kept, distances = others & ~dropped, logits - tl.load(origin + row_at)[:, None]
                _count(row_parts + 2 * row_plane, row_plane, matches, distances)
                _count(row_parts + 4 * row_plane, row_plane, kept, distances)
                tl.store(column_parts + 2 * column_plane, tl.sum(tl.where(kept, distances, 0.0), 0))

    if EPILOGUE == SUMS:
        if is_masked:
            is_owned, others = _roles(rows, columns, real_rows, real_columns, owners)
            logits = tl.where(others & ~dropped, logits, float("-inf"))
        _exp_sums(row_parts, row_plane, logits, 1)
        if has_columns:
            _exp_sums(column_parts, column_plane, logits, 0)
    else:
        if EPILOGUE == SLOPES:
            if has_columns:
                gradient = _slope(logits, column_peak, column_log_weight, column_at, 0)
                gradient += _slope(logits, row_peak, row_log_weight, row_at, 1)
            else:
                gradient = _slope(logits, row_peak, row_log_weight, row_at, 1)
            if GENERAL:
                gradient -= tl.load(row_offset + row_at)[:, None]
                gradient -= tl.load(column_offset + column_at)[None, :]
                gradient += tl.where(matches, match_gradient, 0.0).to(tl.float32)
            if is_masked:
                is_owned, others = _roles(rows, columns, real_rows, real_columns, owners)
                given = tl.load(owned + places, has_owner, 0.0)[None, :]
                gradient = tl.where(others & ~dropped, gradient, tl.where(is_owned, given, 0.0))
        else:
            # With x = -y * logit, the loss is softplus(x) and G is -y * sigmoid(x).
            if is_masked:
                is_owned, others = _roles(rows, columns, real_rows, real_columns, owners)
                is_positive = is_owned | (matches & ~dropped)
                x = tl.where(others & ~dropped, logits, float("-inf"))
                terms, gradient = _softplus_and_sigmoid(tl.where(is_positive, -logits, x))
                losses, gradient = tl.sum(terms, 1), tl.where(is_positive, -gradient, gradient)
            else:
                terms, gradient = _softplus_and_sigmoid(logits)
                losses = tl.sum(terms, 1)
            tl.store(tile_sums + 2 * tl.program_id(0), tl.sum(losses))
            tl.store(tile_sums + 2 * tl.program_id(0) + 1, tl.sum(tl.sum(gradient, 1)))
        if has_slab:
            if IS_NARROW:
                _record(extent, gradient, unit, is_retry)
                scaled = tl.clamp(gradient * (1 / unit), -65504.0, 65504.0)
                lost = scaled - scaled.to(tl.float16).to(tl.float32)
                tl.store(row_parts, tl.sum(lost, 1) * unit)
                tl.store(column_parts, tl.sum(lost, 0) * unit)
                gradient = scaled
            entries = slab + rows[:, None] * padded_columns + columns[None, :]
            tl.store(entries, gradient.to(slab.dtype.element_ty))


@triton.jit
def _place(row_tiles, column_tiles):
    first = tl.program_id(0) // (_GROUP * column_tiles) * _GROUP
    within = tl.program_id(0) % (_GROUP * column_tiles)
    height = tl.minimum(row_tiles - first, _GROUP)
    return first + within % height, within // height


@triton.jit
def _dots(a, b, rows, columns, a_stride, b_stride, width, DEPTH: tl.constexpr):
    steps = tl.arange(0, DEPTH)
    a += rows.to(tl.int64)[:, None] * a_stride + steps[None, :]
    b += columns.to(tl.int64)[None, :] * b_stride + steps[:, None]
    dots = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, width, DEPTH):
        x, y = tl.load(a + start), tl.load(b + start)
        if INTERPRETED:  # whose bfloat16 product is wrong
            x, y = x.to(tl.float32), y.to(tl.float32)
        # For float32, three tensor-core products give nearly every bit. Half precision ignores it.
        dots = tl.dot(x, y, dots, input_precision="tf32x3")
    return dots


@triton.jit
def _roles(rows, columns, real_rows, real_columns, owners):
    """The owned entries, and the others that are not padding."""
    is_owned = rows[:, None] == owners[None, :]
    return is_owned, (rows < real_rows)[:, None] & (columns < real_columns)[None, :] & ~is_owned


@triton.jit
def _equal(row_ids, column_ids):
    return tl.load(row_ids)[:, None] == tl.load(column_ids)[None, :]


@triton.jit
def _count(parts, plane, chosen, values):
    tl.store(parts, tl.sum(chosen.to(tl.float32), 1))
    tl.store(parts + plane, tl.sum(tl.where(chosen, values, 0.0), 1))


@triton.jit
def _exp_sums(parts, plane, logits, AXIS: tl.constexpr):
    peak = tl.maximum(tl.max(logits, AXIS), _LOWEST)
    tl.store(parts, peak)
    tl.store(parts + plane, tl.sum(tl.exp(logits - tl.expand_dims(peak, AXIS)), AXIS))


@triton.jit
def _slope(logits, peak, log_weight, at, AXIS: tl.constexpr):
    below_peak = logits - tl.expand_dims(tl.load(peak + at), AXIS)
    return tl.exp(below_peak + tl.expand_dims(tl.load(log_weight + at), AXIS))


@triton.jit
def _softplus_and_sigmoid(x):
    """With e = exp(-|x|) and z = e / (2 + e) ≤ 1/3, log1p(e) = 2 atanh(z) = 2 (z + z³/3 + ...).

    Unlike log(1 + e), the series keeps a tiny term. One division serves both results.
    """
    e = tl.exp(-tl.abs(x))
    reciprocal = 1 / ((1 + e) * (2 + e))
    z = e * (1 + e) * reciprocal
    series = tl.full(x.shape, 2 / 13, tl.float32)
    for power in tl.static_range(11, 0, -2):
        series = tl.fma(series, z * z, 2 / power)
    return tl.fma(series, z, tl.maximum(x, 0.0)), tl.where(x < 0, e, 1.0) * (2 + e) * reciprocal


@triton.jit
def _record(extent, gradient, unit, is_retry):
    if is_retry == 0:  # A maximum does not depend on the order of the programs.
        tl.atomic_max(extent, tl.max(tl.max(tl.abs(gradient), 1)), sem="relaxed")
    if tl.program_id(0) == 0:
        tl.store(extent + 1, unit)
