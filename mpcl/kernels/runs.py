"""Which columns each row labels: a run of them, with the row's positive first."""

from functools import cached_property

import torch
from torch import Tensor


class Runs:
    """Row i's run follows row i - 1's. In CLIP each is one text; in retrieval, a query's passages.

    The methods work on the last dimension, deterministically and without a host sync.

    Args:
        lengths: int64 [rows], on `device`. Without it all runs are equally long.
    """

    def __init__(
        self, rows: int, columns: int, device: torch.device, lengths: Tensor | None = None
    ) -> None:
        self.rows, self.columns, self.device, self.lengths = rows, columns, device, lengths
        # Of every run, or 0 if they may differ.
        self.length = max(columns // max(rows, 1), 1) if lengths is None else 0

    @cached_property
    def starts(self) -> Tensor:
        """The first column of each row's run."""
        if self.lengths is None:
            return torch.arange(0, self.columns, self.length, device=self.device)
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def row_of(self) -> Tensor:
        """The row whose run each column is in."""
        if self.lengths is not None:
            return torch.repeat_interleave(self.lengths, output_size=self.columns)
        columns = torch.arange(self.columns, device=self.device)
        return columns if self.length == 1 else columns // self.length

    @cached_property
    def is_first(self) -> Tensor:
        return self.spread(self.starts) == torch.arange(self.columns, device=self.device)

    def first(self, per_column: Tensor) -> Tensor:
        return per_column[..., :: self.length] if self.length else per_column[..., self.starts]

    def first_rows(self, x: Tensor) -> Tensor:
        """`first` along the first dimension, which for features gives each row's positive."""
        return x[:: self.length] if self.length else x[self.starts]

    def spread(self, per_row: Tensor) -> Tensor:
        """Each row's value, repeated for the columns of its run."""
        return per_row if self.length == 1 else per_row[..., self.row_of]

    def sum(self, per_column: Tensor) -> Tensor:
        return self._split(per_column).sum(-1) if self.length else self._reduce(per_column, "sum")

    def max(self, per_column: Tensor) -> Tensor:
        return self._split(per_column).amax(-1) if self.length else self._reduce(per_column, "max")

    def log_softmax(self, per_column: Tensor) -> Tensor:
        shifted = per_column - self.spread(self.max(per_column))
        return shifted - self.spread(self.sum(shifted.exp()).log())

    def part(self, rows: slice) -> tuple["Runs", slice]:
        """The runs of those rows, and their columns. For unequal runs, the first call syncs."""
        if self.lengths is None:
            start, stop, lengths = rows.start * self.length, rows.stop * self.length, None
        else:
            start, stop = self._host_starts[rows.start], self._host_starts[rows.stop]
            lengths = self.lengths[rows]
        return Runs(rows.stop - rows.start, stop - start, self.device, lengths), slice(start, stop)

    @cached_property
    def _host_starts(self) -> list[int]:
        return [*self.starts.tolist(), self.columns]

    def _split(self, per_column: Tensor) -> Tensor:
        return per_column.unflatten(-1, (self.rows, self.length))

    def _reduce(self, per_column: Tensor, operation: str) -> Tensor:
        if not self.columns:
            return per_column
        by_column = per_column.movedim(-1, 0).contiguous()
        by_row = torch.segment_reduce(by_column, operation, lengths=self.lengths, unsafe=True)
        return by_row.movedim(0, -1)
