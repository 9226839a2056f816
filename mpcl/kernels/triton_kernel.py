"""The Triton back end. Logits never reach memory: only their sums do, or a slab of their gradient.

The slab is multiplied by the features with cuBLAS. Accumulating those products in the program's
registers, as flash attention does, would spill at the widths that contrastive models use.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcl.kernels.interface import Block, ExpSums, Sinks, Slopes, Tally
from mpcl.kernels.matmul import Route, backpropagate_float16
from mpcl.kernels.triton_program import SIGMOID, SLOPES, SUMS, tile_program

# One launch covers a span of at most this side. A slab then takes 128 MiB, or 256 in float32.
_SLAB_SIDE, _SUMS_SIDE = 8192, 16384
# Triton tells apart pointers and integers that are multiples of this.
_ALIGNMENT = 16
_ROW_PLANES = ("peak", "total", "matches", "match_logits", "kept", "kept_logits")
_SLOPES = [f"{side}_{name}" for side in ("row", "column") for name in Slopes._fields]


class Config(NamedTuple):
    """A tile's shape, its step along the width, and how it is run."""

    HEIGHT: int
    LENGTH: int
    DEPTH: int
    num_warps: int
    num_stages: int


def config_for(dtype: torch.dtype, epilogue: Any, is_general: bool) -> Config:
    """A fixed choice, since one by timing would not repeat.

    Each is the largest tile that spills no register. In half precision two fit on a multiprocessor
    of an H100, so that one's epilogue can overlap the other's matmul.
    """
    if dtype == torch.float32:
        return Config(128, 32 if is_general else 64, 32, 8, 2)
    if is_general:
        return Config(64, 64, 64, 4, 3)
    return Config(128, 64, 64, 8, 3) if epilogue == SIGMOID else Config(64, 128, 64, 4, 3)


class TritonKernel:
    """Implements `interface.Kernel` for float16, bfloat16 and float32."""

    def __init__(self, features: Tensor, revisited_logits: int = 0) -> None:
        """No tile is kept: reading logits back would take about as long as computing them."""

    def softmax_sums(
        self, block: Block, rows: ExpSums, columns: ExpSums | None, tally: Tally
    ) -> None:
        launcher = _Launcher(block, SUMS, tally, owned=block.owners.logits)
        for span in launcher.spans(has_columns=int(columns is not None)):
            rows.part(span.rows).add_(_merged(span.row_parts))
            if columns is not None:
                columns.part(span.columns).add_(_merged(span.column_parts))

    def softmax_gradients(
        self,
        block: Block,
        rows: Slopes,
        columns: Slopes | None,
        owned: Tensor | None,
        match_gradient: float,
        sinks: Sinks,
    ) -> None:
        vectors = {
            f"{side}_{name}": x
            for side, slopes in (("row", rows), ("column", columns))
            if slopes is not None
            for name, x in slopes._asdict().items()
        }
        launcher = _Launcher(block, SLOPES, Tally(), owned=owned, **vectors)
        options = {"has_columns": int(columns is not None), "match_gradient": float(match_gradient)}
        for _ in launcher.spans(sinks, **options):
            pass

    def sigmoid(self, block: Block, bias: Tensor, tally: Tally, sinks: Sinks | None) -> Tensor:
        launcher = _Launcher(block, SIGMOID, tally, owned=block.owners.logits, bias=bias)
        total = bias.new_zeros(2)
        for span in launcher.spans(sinks):
            total += span.tile_sums.sum(0)
        return F.pad(total[:1], (0, 1)) if sinks is None else total


class _Span(NamedTuple):
    """What one launch leaves: each tile's part of its rows' sums, its columns' and the total."""

    rows: slice
    columns: slice
    row_parts: Tensor  # [planes, column tiles, rows]
    column_parts: Tensor  # [planes, row tiles, columns]
    tile_sums: Tensor  # [tiles, 2]


class _Launcher:
    """Runs the program over a block, span by span, and sees to the tally and the sinks."""

    def __init__(self, block: Block, epilogue: Any, tally: Tally, **given: Tensor | None) -> None:
        self._block, self._epilogue, self._tally = block, epilogue, tally
        given |= {"ceiling": block.ceiling, "origin": tally.origin}
        vectors = {name: x.contiguous() for name, x in given.items() if x is not None}
        of_matches = (tally.matches, tally.match_logits) if block.ids else ()
        self._tallies = any(x is not None for x in (tally.kept, tally.kept_logits, *of_matches))
        extras = vectors.keys() & {"ceiling", "row_offset", "column_offset"}
        is_general = bool(block.ids or extras or self._tallies)
        self._config = config_for(block.a.dtype, epilogue, is_general)

        owners = block.owners
        zeros = block.scale.new_zeros(max(len(block.a), len(block.b), len(owners.rows), 1))
        ids = [x.contiguous() for pair in block.ids for x in pair] or [owners.rows] * 2
        self._arguments: dict[str, Any] = {
            **dict.fromkeys(("bias", "origin", *_SLOPES), zeros),
            # Without a place for the owned logits they go to one that nothing reads.
            "owned": zeros if epilogue == SLOPES else torch.empty_like(zeros),
            "ceiling": zeros + torch.inf if is_general else zeros,
            **vectors,
            "scale": block.scale,
            "owner_rows": owners.rows.contiguous(),
            "owner_start": owners.start,
            "owner_count": len(owners.rows),
            "row_ids": ids[0],
            "column_ids": ids[1],
            "more_row_ids": ids[-2],
            "more_column_ids": ids[-1],
            "has_ids": int(bool(block.ids)),
            "drops_matches": int(block.drop_matches),
            "tallies": int(self._tallies),
            "has_columns": 0,
            "match_gradient": 0.0,
            "EPILOGUE": epilogue.value,
            "GENERAL": is_general,
            **self._config._asdict(),
            # A fused multiply-add would let a logit differ from the peak that was taken from it.
            "enable_fp_fusion": False,
        }

    def spans(self, sinks: Sinks | None = None, **options: float) -> Iterator[_Span]:
        self._arguments |= options
        sinks = None if sinks is None or (sinks.a is None and sinks.b is None) else sinks
        side = _SUMS_SIDE if self._epilogue == SUMS and not self._tallies else _SLAB_SIDE
        for rows, columns in self._block.tiles(side):
            span = self._run(rows, columns, sinks and sinks.part(rows, columns))
            if self._tallies:
                self._add_to_tally(span)
            yield span

    def _run(self, rows: slice, columns: slice, sinks: Sinks | None) -> _Span:
        a, b, config = self._block.a[rows], self._block.b[columns], self._config
        row_tiles, column_tiles = -(-len(a) // config.HEIGHT), -(-len(b) // config.LENGTH)
        height, length = row_tiles * config.HEIGHT, column_tiles * config.LENGTH
        like, planes = self._block.scale, 6 if self._tallies else 2
        slab_dtype = torch.float32 if a.dtype == torch.float32 else torch.float16
        outputs = {
            "row_parts": like.new_empty(planes, column_tiles, height),
            "column_parts": like.new_empty(min(planes, 3), row_tiles, length),
            "tile_sums": like.new_empty(row_tiles * column_tiles, 2),
            "slab": like.new_empty(height if sinks else 0, length, dtype=slab_dtype),
            "extent": like.new_zeros(2),
        }
        x, y = _aligned(a, config.DEPTH), _aligned(b, config.DEPTH)
        arguments = self._arguments | outputs | {"a": x, "b": y, "width": x.shape[1]}
        arguments |= {
            "a_stride": x.stride(0),
            "b_stride": y.stride(0),
            "has_slab": int(bool(sinks)),
        }
        arguments |= {"top": rows.start, "bottom": rows.stop}
        arguments |= {"left": columns.start, "right": columns.stop}
        _launch(row_tiles * column_tiles, arguments | {"is_retry": 0})

        parts = outputs["row_parts"][..., : len(a)], outputs["column_parts"][..., : len(b)]
        if sinks is not None:
            gradient = outputs["slab"][: len(a), : len(b)]
            if slab_dtype == torch.float32:
                Route().backpropagate(gradient, a, b, sinks)
            else:
                _launch(row_tiles * column_tiles, arguments | {"is_retry": 1})
                lost = [planes[0].sum(0) for planes in parts]
                backpropagate_float16(gradient, outputs["extent"][1], lost, a, b, sinks)
        return _Span(rows, columns, *parts, outputs["tile_sums"])

    def _add_to_tally(self, span: _Span) -> None:
        for name, parts in zip(_ROW_PLANES[2:], span.row_parts[2:], strict=True):
            if (sums := getattr(self._tally, name)) is not None:
                sums[span.rows] += parts.sum(0)
        if self._tally.column_kept_logits is not None:
            self._tally.column_kept_logits[span.columns] += span.column_parts[2].sum(0)


def _launch(programs: int, arguments: dict[str, Any]) -> None:
    with torch.cuda.device_of(arguments["a"]):  # Triton launches on the current device
        tile_program[(programs,)](**arguments)


def _aligned(features: Tensor, depth: int) -> Tensor:
    """The features, copied if need be so that rows are aligned and hold whole steps of `depth`."""
    (rows, width), (row_stride, step) = features.shape, features.stride()
    if step == 1 and not (width % depth or (row_stride | features.data_ptr()) % _ALIGNMENT):
        return features
    padded = features.new_zeros(rows, width + -width % depth)
    padded[:, :width] = features
    return padded


def _merged(parts: Tensor) -> ExpSums:
    peak = parts[0].amax(0)
    return ExpSums(peak, (parts[0] - peak).exp_().mul_(parts[1]).sum(0))
