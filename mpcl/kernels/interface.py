"""What a loss asks of a kernel.

Shapes: a block has m rows and n columns of width d. All but the features are in the compute dtype.
A block's results are added to tensors that the caller holds, so blocks can come in any order and
nothing of size m × n outlives a tile.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from mpcl.kernels.runs import Runs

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
