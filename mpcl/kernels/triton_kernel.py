"""The Triton back end. Logits never reach memory: only their sums do, or a slab of their gradient.

The slab is multiplied by the features with cuBLAS. Accumulating those products in the program's
registers, as flash attention does, would spill at the widths that contrastive models use.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from mpcl.kernels import triton_tile as tile
from mpcl.kernels import triton_vectors as vectors
from mpcl.kernels.float16 import Float16Features, half_product
from mpcl.kernels.interface import (
    Block,
    CrossEntropy,
    Grads,
    LogitSums,
    Lse,
    Operand,
    Runs,
    Softmax,
)
from mpcl.kernels.matmul import GPU_STRIP_ROWS, Route
from mpcl.kernels.triton_configs import choose_config
from mpcl.kernels.triton_tile import LOGSUMEXP, SIGMOID_LOSS, SOFTMAX_BACKWARD, tile_program

# One launch covers a span of at most side² entries. A slab then takes 128 MiB, or 256 in float32.
_SLAB_SIDE, _LSE_SIDE = 8192, 16384
# In multiples of those sides, so 1,024 rows against 65,536 columns are one span.
_LONGEST_SPAN = 8
# Triton specialises on pointers and strides that are multiples of this, and TMA requires them.
_ALIGNMENT = 16
# Every config's BLOCK_K divides this.
_WIDTH_MULTIPLE = 64
# With a fused multiply-add, `logit - max` would not be exactly 0 for the largest logit.
COMPILE_OPTIONS = {"enable_fp_fusion": False}


class TritonKernel:
    """Implements `interface.Kernel` for float16, bfloat16 and float32."""

    def __init__(self, features: Tensor, revisited_logits: int = 0) -> None:
        """No tile is cached: reading logits back would take about as long as computing them."""

    def logsumexp(self, block: Block, rows: Lse, columns: Lse | None, sums: LogitSums) -> None:
        launcher = _TileLauncher(block, LOGSUMEXP, block.labels.logits, sums)
        for span in launcher.spans(None, has_columns=int(columns is not None)):
            of_rows = (*rows.part(span.rows), *span.row_partials)
            of_columns = (*of_rows[:3], 0, 0, 0)
            if columns is not None:
                of_columns = (*columns.part(span.columns), *span.column_partials)
            _launch_on_both_sides(
                vectors.merge_lse_program, vectors.MERGE_ROWS, of_rows, of_columns
            )

    def cross_entropy(self, label_logits: Tensor, kept: Lse, runs: Runs) -> CrossEntropy:
        loss, *softmax = label_logits.new_empty(3, *kept.max.shape)
        label_grad = label_logits.new_empty(label_logits.shape)
        starts = lengths = _unused(label_logits, torch.int64)
        if runs.lengths is not None:
            starts, lengths = runs.starts, runs.lengths.contiguous()
        if runs.rows:
            _launch(
                vectors.cross_entropy_program,
                (cdiv(runs.rows, vectors.CROSS_ENTROPY_ROWS.value), len(label_logits)),
                *(x.contiguous() for x in (label_logits, *kept)),
                *(starts, lengths, runs.length, runs.rows, runs.columns),
                *(loss, label_grad, *softmax),
            )
        return CrossEntropy(loss, label_grad, Softmax(*softmax))

    def softmax_backward(
        self,
        block: Block,
        rows: Softmax,
        columns: Softmax | None,
        label_grad: Tensor | None,
        match_grad: float,
        grads: Grads,
    ) -> None:
        launcher = _TileLauncher(block, SOFTMAX_BACKWARD, label_grad, LogitSums(), rows, columns)
        launcher.run(grads, match_grad=float(match_grad))

    def sigmoid_loss(
        self, block: Block, bias: Tensor, sums: LogitSums, grads: Grads | None
    ) -> Tensor:
        launcher = _TileLauncher(block, SIGMOID_LOSS, block.labels.logits, sums)
        totals = [span.tile_totals.sum(0) for span in launcher.spans(grads, bias=bias)]
        return functools.reduce(torch.add, totals) if totals else bias.new_zeros(2)

    def inner_product(self, features: Tensor, grad: Tensor) -> Tensor:
        strips = zip(features.split(GPU_STRIP_ROWS), grad.split(GPU_STRIP_ROWS), strict=True)
        return functools.reduce(torch.add, ((x * y).sum() for x, y in strips))


class _Partials(NamedTuple):
    """Each tile's sums for one side of a span, as the small programs take them."""

    planes: Tensor  # [planes, tiles, padded]
    length: int
    padded: int
    tiles: int

    def total(self, plane: int) -> Tensor:
        return self.planes[plane, :, : self.length].sum(0)


class _Span(NamedTuple):
    """The part of a block that one launch covers, and its outputs."""

    rows: slice
    columns: slice
    row_partials: _Partials
    column_partials: _Partials
    tile_totals: Tensor  # [tiles, 2]


class _TileLauncher:
    """Runs `tile_program` over a block, span by span, and adds to its `LogitSums` and `Grads`."""

    def __init__(
        self,
        block: Block,
        epilogue: Any,
        label_values: Tensor | None,
        sums: LogitSums,
        rows: Softmax | None = None,
        columns: Softmax | None = None,
    ) -> None:
        self._block, self._epilogue, self._sums = block, epilogue, sums
        self._has_sums = any(x is not None for x in sums._replace(shift=None))
        offsets = [softmax.offset for softmax in (rows, columns) if softmax is not None]
        has_options = self._has_sums or bool(block.ids)
        has_options |= any(x is not None for x in (block.threshold, *offsets))
        self._config = choose_config(block.a.features, epilogue.value, has_options)

        # The program takes a pointer for every vector, and reads it only under its flag.
        no_floats, no_ids = _unused(block.scale, torch.float32), _unused(block.scale, torch.int64)

        def vector(x: Tensor | None) -> Tensor:
            return no_floats if x is None else x.contiguous()

        def optional(name: str, x: Tensor | None) -> dict[str, Any]:
            return {name: vector(x), f"has_{name}": int(x is not None)}

        def softmax_of(side: str, softmax: Softmax | None) -> dict[str, Any]:
            maximum, log_weight, offset = softmax or (None, None, None)
            both = {f"{side}_max": vector(maximum), f"{side}_log_weight": vector(log_weight)}
            return both | optional(f"{side}_offset", offset)

        labels, ids = block.labels, [x.contiguous() for pair in block.ids for x in pair]
        ids = ids or [no_ids, no_ids]
        self._arguments: dict[str, Any] = {
            "scale": block.scale,
            "bias": no_floats,
            "label_rows": no_ids if labels.runs.length else labels.runs.row_of,
            "run_length": labels.runs.length,
            "label_offset": labels.run_columns.start - labels.first_block_column,
            "label_left": labels.first_block_column,
            "label_right": labels.first_block_column + len(labels.run_columns),
            **optional("label_values", label_values),
            "row_ids": ids[0],
            "column_ids": ids[1],
            "more_row_ids": ids[-2],
            "more_column_ids": ids[-1],
            "has_ids": int(bool(block.ids)),
            "drops_matches": int(block.drop_matches),
            **optional("threshold", block.threshold),
            **optional("shift", sums.shift),
            "has_sums": int(self._has_sums),
            **softmax_of("row", rows),
            **softmax_of("column", columns),
            "has_columns": int(columns is not None),
            "match_grad": 0.0,
            "EPILOGUE": epilogue.value,
            "HAS_OPTIONS": has_options,
            **self._config._asdict(),
        }

    def run(self, grads: Grads, **arguments: Any) -> None:
        for _ in self.spans(grads, **arguments):
            pass

    def spans(self, grads: Grads | None, **arguments: Any) -> Iterator[_Span]:
        """`run`, yielding each span's outputs once it is launched."""
        self._arguments |= arguments
        if grads is not None and grads.a is None and grads.b is None:
            grads = None
        side = _LSE_SIDE if self._epilogue == LOGSUMEXP and not self._has_sums else _SLAB_SIDE
        for rows, columns in self._block.tiles(side, _LONGEST_SPAN):
            span, sums = self._run_span(rows, columns, grads), self._sums
            for total, where, partials, plane in (
                (sums.num_matches, rows, span.row_partials, tile.NUM_MATCHES),
                (sums.match_sum, rows, span.row_partials, tile.MATCH_SUM),
                (sums.num_dropped, rows, span.row_partials, tile.NUM_DROPPED),
                (sums.kept_sum, rows, span.row_partials, tile.KEPT_SUM),
                (sums.column_kept_sum, columns, span.column_partials, tile.COLUMN_KEPT_SUM),
            ):
                if total is not None:
                    total[where].add_(partials.total(plane.value))
            yield span

    def _run_span(self, rows: slice, columns: slice, grads: Grads | None) -> _Span:
        block, config, like = self._block, self._config, self._block.scale
        a, b = block.a.converted(_aligned)[rows], block.b.converted(_aligned)[columns]
        row_tiles, column_tiles = cdiv(len(a), config.BLOCK_M), cdiv(len(b), config.BLOCK_N)
        height, length = row_tiles * config.BLOCK_M, column_tiles * config.BLOCK_N
        row_planes = like.new_empty(6 if self._has_sums else 2, column_tiles, height)
        column_planes = like.new_empty(3 if self._has_sums else 2, row_tiles, length)
        span = _Span(
            rows,
            columns,
            _Partials(row_planes, len(a), height, column_tiles),
            _Partials(column_planes, len(b), length, row_tiles),
            like.new_empty(row_tiles * column_tiles, 2),
        )
        slab_dtype = torch.float32 if a.dtype == torch.float32 else torch.float16
        slab = like.new_empty(height if grads else 0, length, dtype=slab_dtype)
        may_retry = grads is not None and slab_dtype == torch.float16
        slab_range = like.new_zeros(2) if may_retry else like.new_empty(2)
        arguments = self._arguments | {
            "a": self._loadable(a, config.BLOCK_M),
            "b": self._loadable(b, config.BLOCK_N),
            "a_stride": a.stride(0),
            "b_stride": b.stride(0),
            "width": a.shape[1],
            "top": rows.start,
            "bottom": rows.stop,
            "left": columns.start,
            "right": columns.stop,
            "row_partials": row_planes,
            "column_partials": column_planes,
            "tile_totals": span.tile_totals,
            "slab": slab,
            "has_slab": int(grads is not None),
            "slab_range": slab_range,
        }
        for is_retry in range(1 + may_retry):
            _launch(tile_program, (row_tiles * column_tiles,), **arguments, is_retry=is_retry)
        if grads is not None:
            grad_logits = slab[: len(a), : len(b)]
            if may_retry:
                _backpropagate_float16(grad_logits, slab_range, block, span, grads)
            else:
                Route().backpropagate(grad_logits, block.a, block.b, rows, columns, grads)
        return span

    def _loadable(self, features: Tensor, rows: int) -> Any:
        if not self._config.TMA:
            return features
        return TensorDescriptor.from_tensor(features, [rows, self._config.BLOCK_K])


def _backpropagate_float16(
    slab: Tensor, slab_range: Tensor, block: Block, span: _Span, grads: Grads
) -> None:
    """What `HalfRoute.backpropagate` does, in two matmuls and one program."""

    def side(
        grad: Tensor | None, slab: Tensor, other: Operand, others: slice, partials: _Partials
    ) -> tuple[Any, ...]:
        if grad is None:
            return (slab_range, 0, *[slab_range] * 4, 0, 0, 0)
        values, scale, mean = other.converted(_to_float16)
        return (grad, grad.stride(0), half_product(slab, values[others]), scale, mean, *partials)

    grad_a = None if grads.a is None else grads.a[span.rows]
    grad_b = None if grads.b is None else grads.b[span.columns]
    launches = [(grad_a, grad_b)]
    storages = [x.untyped_storage() for x in (grad_a, grad_b) if x is not None]
    if len(storages) == 2 and storages[0] is storages[1]:  # two programs would add to one address
        launches = [(grad_a, None), (None, grad_b)]
    for grad_a, grad_b in launches:
        _launch_on_both_sides(
            vectors.accumulate_program,
            vectors.ACCUMULATE_ROWS,
            side(grad_a, slab, block.b, span.columns, span.row_partials),
            side(grad_b, slab.T, block.a, span.rows, span.column_partials),
            *(slab_range, block.a.features.shape[1], block.a.converted(_aligned).shape[1]),
        )


def _aligned(operand: Operand) -> Tensor:
    """The features, copied if need be so that rows are aligned and hold whole steps of BLOCK_K."""
    features = operand.features
    (rows, width), (row_stride, step) = features.shape, features.stride()
    is_aligned = not (width % _WIDTH_MULTIPLE or (row_stride | features.data_ptr()) % _ALIGNMENT)
    if is_aligned and step == 1 and row_stride >= width:
        return features
    padded = features.new_zeros(rows, width + -width % _WIDTH_MULTIPLE)
    padded[:, :width] = features
    return padded


def _to_float16(operand: Operand) -> Float16Features:
    """`float16.to_float16` of the aligned features, in two launches."""
    x = operand.converted(_aligned)
    (rows, width), most = x.shape, vectors.STRIPS.value
    strip_rows = cdiv(rows, most * vectors.STEP.value) * vectors.STEP.value
    grid = (cdiv(rows, strip_rows), width // vectors.STRIP_WIDTH.value)
    partials = x.new_empty(2, most, width, dtype=torch.float32)
    values = x if x.dtype == torch.float16 else x.new_empty(x.shape, dtype=torch.float16)
    result = Float16Features(values, *partials.new_empty(2, width))
    arguments = (x, x.stride(0), rows, strip_rows, width, partials)
    _launch(vectors.feature_stats_program, grid, *arguments)
    _launch(vectors.to_float16_program, grid, *arguments, *result)
    return result


def _launch_on_both_sides(
    program: Any, rows_per_program: Any, rows: tuple[Any, ...], columns: tuple[Any, ...], *rest: Any
) -> None:
    """Each side's arguments end with its `_Partials`. A side of length 0 gets no program."""
    lengths = (length for *_, length, _padded, _tiles in (rows, columns))
    programs = sum(cdiv(length, rows_per_program.value) for length in lengths)
    _launch(program, (programs,), *rows, *columns, *rest)


def _launch(program: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    # Triton launches on the current device.
    with torch.cuda.device_of(args[0] if args else kwargs["scale"]):
        program[grid](*args, **kwargs, **COMPILE_OPTIONS)


def _unused(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty(1, dtype=dtype)
