"""What a loss asks of a kernel.

Shapes: a block has m rows and n columns of width d. All but the features are in the compute dtype.
A block's results are added to tensors that the caller holds, so blocks can come in any order and
nothing of size m × n outlives a tile.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

_Converted = TypeVar("_Converted")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Operand:
    """One side's features, [rows, d]. It caches conversions, so blocks that share it share them."""

    def __init__(self, features: Tensor) -> None:
        self.features = features
        self._converted: dict[Callable[[Operand], Any], Any] = {}

    def __len__(self) -> int:
        return len(self.features)

    def converted(self, convert: Callable[["Operand"], _Converted]) -> _Converted:
        if convert not in self._converted:
            self._converted[convert] = convert(self)
        return self._converted[convert]


class Runs:
    """Which columns each row labels: a run of them, with the row's positive first.

    Row i's run follows row i - 1's. In CLIP each is one text; in retrieval, a query's passages.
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


class Labels(NamedTuple):
    """The entries that pair a row with a column of its own run, such as CLIP's diagonal.

    The block's column `first_block_column + k` is column `run_columns[k]` of `runs`. Labels stay
    out of the tiles' sums: a well-trained loss is tiny beside its positives' terms, and would be
    lost to rounding.
    """

    runs: Runs
    run_columns: range
    first_block_column: int
    # [runs.columns]. `logsumexp` and `sigmoid_loss` write the labels' logits here, if given.
    logits: Tensor | None = None


@dataclass(frozen=True)
class Block:
    """The logits `scale * a @ b.T`, and the role of each.

    An entry that is no label *matches* if its row's and its column's ids are equal in any pair of
    `ids`. It is *dropped* if it matches under `drop_matches`, or if its unscaled dot product
    exceeds its row's `threshold`. Entries that are neither labels nor dropped are *kept*.
    """

    a: Operand  # [m, d]
    b: Operand  # [n, d]
    scale: Tensor  # []
    labels: Labels
    ids: Sequence[tuple[Tensor, Tensor]] = ()  # at most two pairs of int64 [m] and [n]
    drop_matches: bool = False
    threshold: Tensor | None = None  # [m]
    # Tells the blocks of a call apart, for a kernel that caches logits between its two passes.
    key: Hashable = None

    def tiles(self, side: int, longest: int) -> Iterator[tuple[slice, slice]]:
        """Rows and columns of tiles of at most side² entries, up to `longest` sides long."""
        m, n = len(self.a), len(self.b)
        height = max(min(m, side * min(max(side // max(n, 1), 1), longest)), 1)
        width = side * min(max(side // height, 1), longest)
        for top in range(0, m, height):
            for left in range(0, n, width):
                yield slice(top, min(top + height, m)), slice(left, min(left + width, n))


class Lse(NamedTuple):
    """A running logsumexp of each row or column, `max + log(sum)`, as in online softmax.

    `max` is the largest logit. In a pass over rows and columns at once, it may lie anywhere from
    there up to the logsumexp.
    """

    max: Tensor
    sum: Tensor

    @classmethod
    def empty(cls, shape: Sequence[int], like: Tensor) -> "Lse":
        return cls(like.new_full(shape, torch.finfo(like.dtype).min), like.new_zeros(shape))

    def part(self, index: Any) -> "Lse":
        return Lse(self.max[index], self.sum[index])

    def add_(self, more: "Lse") -> None:
        top = torch.maximum(self.max, more.max)
        self.sum.mul_((self.max - top).exp_()).addcmul_(more.sum, (more.max - top).exp_())
        self.max.copy_(top)


class Softmax(NamedTuple):
    """Each row's or column's term in a logit's gradient: `exp(logit - max + log_weight) - offset`.

    For plain cross-entropy that is the softmax probability. `max` and `log_weight` stay apart
    because their sum would round away the weight of a large logit.
    """

    max: Tensor
    log_weight: Tensor
    offset: Tensor | None = None

    def part(self, index: Any) -> "Softmax":
        offset = None if self.offset is None else self.offset[index]
        return Softmax(self.max[index], self.log_weight[index], offset)


class CrossEntropy(NamedTuple):
    """Each row's loss, and its gradient by the labels' logits and by the kept ones."""

    loss: Tensor  # [..., runs.rows]
    label_grad: Tensor  # [..., runs.columns]
    softmax: Softmax  # [..., runs.rows]


class LogitSums(NamedTuple):
    """Optional counts and sums that `logsumexp` and `sigmoid_loss` add to. None is not computed."""

    num_matches: Tensor | None = None  # [m]
    match_sum: Tensor | None = None  # [m]
    num_dropped: Tensor | None = None  # [m]
    kept_sum: Tensor | None = None  # [m]
    column_kept_sum: Tensor | None = None  # [n]
    # An input, [m]: the sums are of `logit - shift[row]`, which cancels less when it is small.
    shift: Tensor | None = None


class Grads(NamedTuple):
    """With G the gradient of the logits, G @ b is added to `a` and G.T @ a to `b`, unscaled.

    The two may overlap, where a side is multiplied by itself.
    """

    a: Tensor | None  # [m, d]
    b: Tensor | None  # [n, d]


class Kernel(Protocol):
    """One call's arithmetic. It may hold a workspace, so it lives only as long as the call."""

    def __init__(self, features: Tensor, revisited_logits: int = 0) -> None:
        """`revisited_logits` is how many of `logsumexp`'s logits `softmax_backward` will see."""

    def logsumexp(self, block: Block, rows: Lse, columns: Lse | None, sums: LogitSums) -> None:
        """Add the kept entries to their rows' and their columns' logsumexp."""

    def cross_entropy(self, label_logits: Tensor, kept: Lse, runs: Runs) -> CrossEntropy:
        """-log softmax of each row's first label, among its labels and its kept entries.

        `label_logits` is [K, runs.columns] and `kept` [K, runs.rows], for K separate softmaxes. A
        label's logit that is not finite makes the loss NaN.
        """

    def softmax_backward(
        self,
        block: Block,
        rows: Softmax,
        columns: Softmax | None,
        label_grad: Tensor | None,
        match_grad: float,
        grads: Grads,
    ) -> None:
        """Backpropagate G into `grads`.

        On kept entries G is the row's term plus the column's, plus `match_grad` on matches. On
        labels it is `label_grad`, [runs.columns], or 0 without that. On dropped entries it is 0.
        """

    def sigmoid_loss(
        self, block: Block, bias: Tensor, sums: LogitSums, grads: Grads | None
    ) -> Tensor:
        """Backpropagate Σ softplus(-y * logit) into `grads`; return that sum and Σ G, shape [2].

        Here logits include `bias`. y is +1 on labels and kept matches, and -1 on the other kept
        entries. A label's logit that is not finite makes the loss NaN. With `grads=None` only the
        loss is valid.
        """

    def inner_product(self, features: Tensor, grad: Tensor) -> Tensor:
        """(features * grad).sum(), with temporaries of a bounded size."""
