"""The main Triton program: one tile of a matmul, with a loss's arithmetic as its epilogue.

A launch covers a span of a block: the rows `top:bottom` and the columns `left:right`. `a`, `b` and
the outputs hold only that span, whereas the input vectors hold the whole block. The outputs are:

- `row_partials` [planes, column tiles, rows] and `column_partials` [planes, row tiles, columns],
  each tile's own sums, which a later program merges. So no two programs add to one address, and
  results repeat bit for bit.
- `slab` [rows, columns], the gradient G of the logits, for cuBLAS to multiply by the features.

They are padded to whole tiles, so stores need no mask.
"""

# Triton gives annotations a meaning of its own, so only its compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

# The epilogues, named after the methods of `interface.Kernel`.
LOGSUMEXP, SOFTMAX_BACKWARD, SIGMOID_LOSS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
LOWEST = tl.constexpr(-3.4028234663852886e38)
# Programs go down this many rows of tiles before they move right, so features stay in L2.
_GROUP = tl.constexpr(8)
# The planes of the partials. An `Lse` takes 0 and 1, and a float16 slab's residual takes 0.
NUM_MATCHES, MATCH_SUM, NUM_DROPPED, KEPT_SUM = (tl.constexpr(plane) for plane in range(2, 6))
COLUMN_KEPT_SUM = tl.constexpr(2)
# The first guess at a float16 slab's scale. It fits if the largest |G| is below what would overflow
# (65,504 times it) and leaves float16's normal range enough room for the small entries.
_GUESSED_SCALE = tl.constexpr(2.0**-14)
_SMALLEST_THAT_FITS, _LARGEST_THAT_FITS = tl.constexpr(2.0**-16), tl.constexpr(3.9)

# Only the features and the outputs have a known alignment. Nothing else causes a new compilation.
UNSPECIALISED = (
    *("top", "bottom", "left", "right", "scale", "bias", "match_grad", "slab_range"),
    *("label_rows", "run_length", "label_offset", "label_left", "label_right", "label_values"),
    *("row_ids", "column_ids", "more_row_ids", "more_column_ids", "threshold", "shift"),
    *("row_max", "row_log_weight", "row_offset", "has_row_offset"),
    *("column_max", "column_log_weight", "column_offset", "has_column_offset", "has_columns"),
    *("has_label_values", "has_ids", "drops_matches", "has_threshold", "has_sums", "has_shift"),
    *("has_slab", "is_retry"),
)


@triton.jit(do_not_specialize=UNSPECIALISED)
def tile_program(
    a, b, a_stride, b_stride, width, top, bottom, left, right, scale, bias,
    label_rows, run_length, label_offset, label_left, label_right, label_values, has_label_values,
    row_ids, column_ids, more_row_ids, more_column_ids, has_ids, drops_matches,
    threshold, has_threshold, shift, has_shift, has_sums,
    row_max, row_log_weight, row_offset, has_row_offset,
    column_max, column_log_weight, column_offset, has_column_offset, has_columns, match_grad,
    row_partials, column_partials, tile_totals, slab, has_slab, slab_range, is_retry,
    EPILOGUE: tl.constexpr, HAS_OPTIONS: tl.constexpr, TMA: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Without HAS_OPTIONS (ids, a threshold, `LogitSums`, offsets) it needs fewer registers.

    The columns `label_left:label_right` have labels, and column c is column c + `label_offset` of
    the runs. `label_values` takes their logits, or under SOFTMAX_BACKWARD gives their gradient.

    A float16 slab holds G / slab_range[1]. The first launch guesses that scale, and records the
    largest |G| in slab_range[0]. The retry ends at once if the guess was good, and otherwise runs
    with a scale that fits. Plane 0 of the partials takes the residual of rounding to float16.
    """
    IS_FLOAT16: tl.constexpr = EPILOGUE != LOGSUMEXP and slab.dtype.element_ty == tl.float16
    slab_scale = tl.full((), _GUESSED_SCALE, tl.float32)
    if IS_FLOAT16:  # noqa: SIM102 (this test is made by the compiler, the next by the program)
        if is_retry:
            largest = tl.load(slab_range)
            fits = (largest >= _SMALLEST_THAT_FITS) & (largest < _LARGEST_THAT_FITS)
            if fits | (largest == 0):
                return
            slab_scale = tl.maximum(largest, 2.0**-100) * 2.0**-15  # the largest becomes 2¹⁵

    m, n = bottom - top, right - left
    row_tiles, column_tiles = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    i, j = _tile_of_program(row_tiles, column_tiles)
    rows, columns = i * BLOCK_M + tl.arange(0, BLOCK_M), j * BLOCK_N + tl.arange(0, BLOCK_N)
    # Indices into the block. The padding repeats the last row and column, so loads need no mask.
    row_at, column_at = tl.minimum(top + rows, bottom - 1), tl.minimum(left + columns, right - 1)
    if TMA:
        dots = _dots_by_tma(a, b, i * BLOCK_M, j * BLOCK_N, width, BLOCK_M, BLOCK_N, BLOCK_K)
    else:
        dots = _dots(a, b, row_at - top, column_at - left, a_stride, b_stride, width, BLOCK_K)
    logits = dots * tl.load(scale)
    if EPILOGUE == SIGMOID_LOSS:
        logits += tl.load(bias)

    # Each column's label's row, or -1 if it has none in this tile.
    in_runs = left + columns + label_offset
    has_label = (left + columns >= label_left) & (left + columns < tl.minimum(label_right, right))
    if run_length == 0:
        label_row = tl.load(label_rows + in_runs, has_label, 0).to(tl.int32) - top
    else:
        label_row = in_runs // run_length - top
    has_label &= (label_row >= i * BLOCK_M) & (label_row < tl.minimum((i + 1) * BLOCK_M, m))
    label_row = tl.where(has_label, label_row, -1)
    # Most tiles have no label and no padding. Masks are made only in the branches that need them.
    has_labels = tl.max(label_row) >= 0
    is_masked = has_labels | ((i + 1) * BLOCK_M > m) | ((j + 1) * BLOCK_N > n)
    if EPILOGUE != SOFTMAX_BACKWARD:  # noqa: SIM102
        if has_labels & (has_label_values != 0):
            picked = tl.where(rows[:, None] == label_row[None, :], logits, 0.0)
            tl.store(label_values + in_runs, tl.sum(picked, 0), has_label)

    padded_rows, padded_columns = row_tiles * BLOCK_M, column_tiles * BLOCK_N
    row_partials += j * padded_rows + rows
    column_partials += i * padded_columns + columns
    row_plane, column_plane = column_tiles * padded_rows, row_tiles * padded_columns
    matches = tl.zeros((BLOCK_M, BLOCK_N), tl.int1)
    dropped = tl.zeros((BLOCK_M, BLOCK_N), tl.int1)
    if HAS_OPTIONS:
        is_masked = tl.full((), 1, tl.int1)
        is_label, others = _roles(rows, columns, m, n, label_row)
        if has_ids:
            matches = _equal(row_ids + row_at, column_ids + column_at)
            matches |= _equal(more_row_ids + row_at, more_column_ids + column_at)
            matches &= others
        above = dots > _optional(threshold + row_at, has_threshold, float("inf"))[:, None]
        dropped = (matches & (drops_matches != 0)) | above
        if EPILOGUE != SOFTMAX_BACKWARD:  # noqa: SIM102
            if has_sums:
                shifted = logits - _optional(shift + row_at, has_shift, 0.0)[:, None]
                kept = tl.where(others & ~dropped, shifted, 0.0)
                tl.store(row_partials + NUM_MATCHES * row_plane, tl.sum(matches.to(tl.float32), 1))
                match_sum = tl.sum(tl.where(matches, shifted, 0.0), 1)
                tl.store(row_partials + MATCH_SUM * row_plane, match_sum)
                num_dropped = tl.sum((others & dropped).to(tl.float32), 1)
                tl.store(row_partials + NUM_DROPPED * row_plane, num_dropped)
                tl.store(row_partials + KEPT_SUM * row_plane, tl.sum(kept, 1))
                tl.store(column_partials + COLUMN_KEPT_SUM * column_plane, tl.sum(kept, 0))

    if EPILOGUE == LOGSUMEXP:
        if is_masked:
            is_label, others = _roles(rows, columns, m, n, label_row)
            logits = tl.where(others & ~dropped, logits, float("-inf"))
        _store_lse(row_partials, row_plane, logits, 1)
        if has_columns:
            _store_lse(column_partials, column_plane, logits, 0)
    else:
        if EPILOGUE == SOFTMAX_BACKWARD:
            if has_columns:
                grad = _softmax(logits, column_max, column_log_weight, column_at, 0)
                grad += _softmax(logits, row_max, row_log_weight, row_at, 1)
            else:
                grad = _softmax(logits, row_max, row_log_weight, row_at, 1)
            if HAS_OPTIONS:
                grad -= _optional(row_offset + row_at, has_row_offset, 0.0)[:, None]
                grad -= _optional(column_offset + column_at, has_column_offset, 0.0)[None, :]
                grad += tl.where(matches, match_grad, 0.0).to(tl.float32)
            if is_masked:
                is_label, others = _roles(rows, columns, m, n, label_row)
                label_grad = tl.zeros((1, BLOCK_N), tl.float32)
                if has_label_values:
                    label_grad = tl.load(label_values + in_runs, has_label, 0.0)[None, :]
                grad = tl.where(others & ~dropped, grad, tl.where(is_label, label_grad, 0.0))
        else:
            # With x = -y * logit, the loss is softplus(x) and G is -y * sigmoid(x).
            x = logits
            if is_masked:
                is_label, others = _roles(rows, columns, m, n, label_row)
                x = tl.where(others & ~dropped, logits, float("-inf"))
                # Adding 0 * logit turns an infinite positive into NaN.
                x = tl.where(is_label | (matches & ~dropped), tl.fma(logits, 0.0, -logits), x)
            terms, grad = _softplus_and_sigmoid(x)
            tl.store(tile_totals + 2 * tl.program_id(0), tl.sum(tl.sum(terms, 1)))
            if is_masked:
                is_label = rows[:, None] == label_row[None, :]
                grad = tl.where(is_label | (matches & ~dropped), -grad, grad)
            tl.store(tile_totals + 2 * tl.program_id(0) + 1, tl.sum(tl.sum(grad, 1)))
        if has_slab:
            if IS_FLOAT16:
                _record_range(slab_range, grad, slab_scale, is_retry)
                scaled = tl.clamp(grad * (1 / slab_scale), -65504.0, 65504.0)
                residual = scaled - scaled.to(tl.float16).to(tl.float32)
                tl.store(row_partials, tl.sum(residual, 1) * slab_scale)
                tl.store(column_partials, tl.sum(residual, 0) * slab_scale)
                grad = scaled
            entries = slab + rows[:, None] * padded_columns + columns[None, :]
            tl.store(entries, grad.to(slab.dtype.element_ty))


@triton.jit
def _tile_of_program(row_tiles, column_tiles):
    first = tl.program_id(0) // (_GROUP * column_tiles) * _GROUP
    within = tl.program_id(0) % (_GROUP * column_tiles)
    height = tl.minimum(row_tiles - first, _GROUP)
    return first + within % height, within // height


@triton.jit
def _dots(a, b, rows, columns, a_stride, b_stride, width, BLOCK_K: tl.constexpr):
    steps = tl.arange(0, BLOCK_K)
    a += rows.to(tl.int64)[:, None] * a_stride + steps[None, :]
    b += columns.to(tl.int64)[None, :] * b_stride + steps[:, None]
    dots = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for k in range(0, width, BLOCK_K):
        dots = _add_dot(dots, tl.load(a + k), tl.load(b + k))
    return dots


@triton.jit
def _dots_by_tma(
    a, b, row, column, width, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """`a` and `b` are tensor descriptors, which give zeros for the padding."""
    dots = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, width, BLOCK_K):
        dots = _add_dot(dots, a.load([row, k]), b.load([column, k]).T)
    return dots


@triton.jit
def _add_dot(dots, x, y):
    if INTERPRETED:  # the interpreter's bfloat16 product is wrong
        x, y = x.to(tl.float32), y.to(tl.float32)
    # For float32, three TF32 products give nearly every bit. Half precision ignores the option.
    return tl.dot(x, y, dots, input_precision="tf32x3")


@triton.jit
def _roles(rows, columns, m, n, label_row):
    """The labels, and the other entries that are not padding."""
    is_label = rows[:, None] == label_row[None, :]
    return is_label, (rows < m)[:, None] & (columns < n)[None, :] & ~is_label


@triton.jit
def _optional(pointers, is_given, default):
    values = tl.full(pointers.shape, default, tl.float32)
    if is_given:
        values = tl.load(pointers)
    return values


@triton.jit
def _equal(row_ids, column_ids):
    return tl.load(row_ids)[:, None] == tl.load(column_ids)[None, :]


@triton.jit
def _store_lse(partials, plane, logits, AXIS: tl.constexpr):
    maximum = tl.maximum(tl.max(logits, AXIS), LOWEST)
    tl.store(partials, maximum)
    tl.store(partials + plane, tl.sum(tl.exp(logits - tl.expand_dims(maximum, AXIS)), AXIS))


@triton.jit
def _softmax(logits, maxima, log_weights, at, AXIS: tl.constexpr):
    shifted = logits - tl.expand_dims(tl.load(maxima + at), AXIS)
    return tl.exp(shifted + tl.expand_dims(tl.load(log_weights + at), AXIS))


@triton.jit
def _softplus_and_sigmoid(x):
    """With e = exp(-|x|) and z = e / (2 + e) ≤ 1/3, log1p(e) = 2 atanh(z) = 2 (z + z³/3 + ...).

    Unlike log(1 + e), the series keeps a tiny term. One division serves both results.
    """
    e = tl.exp(-tl.abs(x))
    reciprocal = 1 / ((1 + e) * (2 + e))
    z = e * ((1 + e) * reciprocal)
    series = tl.full(x.shape, 2 / 13, tl.float32)
    for power in tl.static_range(11, 0, -2):
        series = tl.fma(series, z * z, 2 / power)
    return tl.fma(series, z, tl.maximum(x, 0.0)), tl.where(x < 0, e, 1.0) * (2 + e) * reciprocal


@triton.jit
def _record_range(slab_range, grad, slab_scale, is_retry):
    if is_retry == 0:  # A maximum does not depend on the order of the programs.
        tl.atomic_max(slab_range, tl.max(tl.max(tl.abs(grad), 1)), sem="relaxed")
    if tl.program_id(0) == 0:
        tl.store(slab_range + 1, slab_scale)
