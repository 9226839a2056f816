"""What a loss asks of a kernel.

Shapes: a block has m rows and n columns of width d. All but the features are in the compute dtype.
Every result is added to, or written into, a tensor that the caller owns, so blocks can be visited
in any order and nothing of size m × n outlives a tile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# In sides of a square tile. This bounds the copies that are made of a tile's features.
_LONGEST_TILE = 4


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Owners(NamedTuple):
    """Column `start + k` is paired with row `rows[k]`. The range may reach outside the block.

    Owned entries stay out of the tile sums: a well-trained loss is tiny beside its positives and
    would be lost to rounding. The first pass writes their logits to `logits[k]`, if given.
    """

    start: int
    rows: Tensor
    logits: Tensor | None = None


@dataclass(frozen=True)
class Block:
    """The logits `scale * a @ b.T`, and the role of each.

    An entry is *owned* (see `owners`), or else it *matches* if its row's and its column's ids are
    equal in any pair of `ids`. An entry that is not owned is *kept* unless it matches under
    `drop_matches`, or its unscaled dot product exceeds its row's `ceiling`.
    """

    a: Tensor  # [m, d]
    b: Tensor  # [n, d]
    scale: Tensor  # []
    owners: Owners
    ids: Sequence[tuple[Tensor, Tensor]] = ()  # at most two pairs of int64 [m] and [n]
    drop_matches: bool = False
    ceiling: Tensor | None = None  # [m]

    def tiles(self, side: int) -> Iterator[tuple[slice, slice]]:
        """Rows and columns of tiles of at most side² entries, longer where the block is thin."""
        m, n = len(self.a), len(self.b)
        height = max(min(m, side * min(max(side // max(n, 1), 1), _LONGEST_TILE)), 1)
        width = side * min(max(side // height, 1), _LONGEST_TILE)
        for top in range(0, m, height):
            for left in range(0, n, width):
                yield slice(top, min(top + height, m)), slice(left, min(left + width, n))


class ExpSums(NamedTuple):
    """Σ exp(logit) for each row or column, held as `total * exp(peak)`.

    `peak` lies between the largest logit and the logarithm of the sum, up to rounding.
    """

    peak: Tensor
    total: Tensor

    @classmethod
    def of_nothing(cls, length: int, like: Tensor) -> "ExpSums":
        return cls(like.new_full((length,), torch.finfo(like.dtype).min), like.new_zeros(length))

    def part(self, span: slice) -> "ExpSums":
        return ExpSums(self.peak[span], self.total[span])

    def add_(self, more: "ExpSums") -> None:
        peak = torch.maximum(self.peak, more.peak)
        self.total.mul_((self.peak - peak).exp_()).addcmul_(more.total, (more.peak - peak).exp_())
        self.peak.copy_(peak)


class Slopes(NamedTuple):
    """A row's or column's term in a logit's gradient: `exp(logit - peak + log_weight) - offset`.

    `peak` and `log_weight` stay apart because their sum would round away the weight of a large
    logit. The exponent is at most the log of a row's number of positives.
    """

    peak: Tensor
    log_weight: Tensor
    offset: Tensor | None = None

    def part(self, span: slice) -> "Slopes":
        offset = None if self.offset is None else self.offset[span]
        return Slopes(self.peak[span], self.log_weight[span], offset)


class Tally(NamedTuple):
    """Counts, and sums of logits, that the first pass adds to. None is not computed."""

    matches: Tensor | None = None  # [m]
    match_logits: Tensor | None = None  # [m]
    kept: Tensor | None = None  # [m]
    kept_logits: Tensor | None = None  # [m]
    column_kept_logits: Tensor | None = None  # [n]
    # Not a result: each logit is summed as its distance from its row's origin, if there is one.
    origin: Tensor | None = None  # [m]


class Sinks(NamedTuple):
    """With G the gradient of the logits, G @ b is added to `a` and G.T @ a to `b`, unscaled."""

    a: Tensor | None  # [m, d]
    b: Tensor | None  # [n, d]

    def part(self, rows: slice, columns: slice) -> "Sinks":
        return Sinks(
            None if self.a is None else self.a[rows], None if self.b is None else self.b[columns]
        )


class Kernel(Protocol):
    """One call's arithmetic. It may hold a workspace, so it lives only as long as the call."""

    def __init__(self, features: Tensor, revisited_logits: int = 0) -> None:
        """`revisited_logits` is how many logits `softmax_gradients` will see again.

        It then gets the blocks that `softmax_sums` got, in the same order.
        """

    def softmax_sums(
        self, block: Block, rows: ExpSums, columns: ExpSums | None, tally: Tally
    ) -> None:
        """Add exp(logit) of the kept entries to their rows' and columns' sums."""

    def softmax_gradients(
        self,
        block: Block,
        rows: Slopes,
        columns: Slopes | None,
        owned: Tensor | None,
        match_gradient: float,
        sinks: Sinks,
    ) -> None:
        """Backpropagate G into `sinks`.

        On kept entries G is the row's slope plus the column's, plus `match_gradient` on matches.
        On owned entries it is `owned[k]`, or 0 without `owned`. Elsewhere it is 0.
        """

    def sigmoid(self, block: Block, bias: Tensor, tally: Tally, sinks: Sinks | None) -> Tensor:
        """Backpropagate Σ softplus(-y * logit) into `sinks`; return that sum and Σ G, shape [2].

        Here logits include `bias`. y is +1 on owned entries and kept matches, and -1 on the other
        kept entries. With `sinks=None` no gradient is computed, and Σ G is 0.
        """
