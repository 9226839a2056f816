"""This rank's rows against every rank's columns. Their dot products go to the fused kernels.

Shapes: m rows and P own columns on this rank, N columns in all, and K prefixes, which is 1 except
under `MatryoshkaLoss`. Each prefix has logits of its own, so results have K as their first axis.

Each row owns a *run* of columns, with its positive first, and those positives are the *labels*. An
entry with equal ids is a *match*, one that ids or a margin remove is *dropped*, and any other that
is no label is *kept*.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mpcl.comm import (
    Peers,
    Piece,
    Shard,
    Visit,
    Walker,
    zero_grad,
)
from mpcl.kernels import (
    Block,
    CrossEntropy,
    Grads,
    Labels,
    LogitSums,
    Lse,
    Operand,
    Runs,
    Softmax,
    choose_kernel,
    margin_threshold,
    nan_unless_finite,
    row_dots,
)
from mpcl.losses.common.call import Call, Share, Stats
from mpcl.losses.common.inputs import Features, Scalar


class Columns(Walker):
    """Every rank's columns, as the kernels take them."""

    def __init__(self, exchange: str, peers: Peers, shards: Sequence[Shard]) -> None:
        super().__init__(exchange, peers, shards)
        self._operands: dict[Hashable, tuple[Tensor, list[Operand]]] = {}

    def operands(
        self, shard: Shard, rows: Tensor, prefixes: Sequence[slice], dtype: torch.dtype
    ) -> list[Operand]:
        """A visit's rows, by prefix. A gather shows the same rows each time, and converts once."""
        key = shard, dtype
        if key not in self._operands or self._operands[key][0] is not rows:
            self._operands[key] = rows, [Operand(rows[:, x].to(dtype)) for x in prefixes]
        return self._operands[key][1]


@dataclass
class Ids:
    """An entry matches if its row's id equals its column's."""

    rows: Tensor
    columns: Shard
    # Of bools, if only some columns have an id.
    has_id: Shard | None = None
    _absent: Tensor | None = field(default=None, init=False)

    def shards(self) -> list[Shard]:
        return [self.columns] if self.has_id is None else [self.columns, self.has_id]

    def in_visit(self, visit: Visit) -> tuple[Tensor, Tensor]:
        """The rows' ids and the visited columns'."""
        columns = visit[self.columns].rows
        if self.has_id is None:
            return self.rows, columns
        if self._absent is None:
            self._absent = _an_id_not_among(self.rows)
        return self.rows, torch.where(visit[self.has_id].rows, columns, self._absent)


class Product(NamedTuple):
    """This rank's `a` times every rank's `b`, transposed, and the ids that mark its matches."""

    a: Features
    b: Features
    runs: Runs  # which of this rank's own columns each row labels
    ids: Sequence[Ids] = ()


class Reduction(NamedTuple):
    """What `Logits.logsumexp` finds. `kernels.Block` defines labels, matches and kept entries."""

    label_logits: Tensor  # [K, P]
    rows: Lse  # [K, m], of the kept entries
    # [K, P], of the kept entries in all ranks' rows; or [K, m], of the products that stand apart.
    columns: Lse
    sums: LogitSums  # [K, m], and [K, P] for the columns


class SigmoidLoss(NamedTuple):
    total: Tensor  # [K]
    bias_grad: Tensor  # [K]
    # Computed only for `stats`.
    label_logits: Tensor | None
    sums: LogitSums


@dataclass(eq=False)
class Logits:
    """`scale * a @ b.T + bias`, which is never held whole. All ranks call the same methods.

    Args:
        margin: drops an entry whose dot product exceeds the row's positive's by more than this.
        extra: products whose entries, but for their labels, join the same rows' logsumexp.
        extra_apart: they make a second softmax instead, which takes the place of the columns'.
        hardness: raises the scale of the first product's logits, and has no gradient.
        shared_columns, own_columns: given only by `window`. Its parent's exchange, and which of
            this rank's columns its rows label.
    """

    call: Call
    product: Product
    scale: Scalar
    bias: Scalar | None = None
    drop_matches: bool = False
    margin: float | None = None
    extra: Sequence[Product] = ()
    extra_apart: bool = False
    hardness: float = 0.0
    shared_columns: Columns | None = None
    own_columns: slice = field(default_factory=lambda: slice(0, None))

    def __post_init__(self) -> None:
        call, self._products = self.call, [self.product, *self.extra]
        self.runs = self.product.runs
        shards = [x for p in self._products for x in (p.b, *(s for i in p.ids for s in i.shards()))]
        self._columns = self.shared_columns or Columns(
            call.exchange, call.peers, list(dict.fromkeys(shards))
        )
        prefixes = call.inputs.prefixes
        self._prefixes = prefixes.spans() if prefixes else [slice(None)]
        self._operands = {
            a: [Operand(a.rows[:, prefix]) for prefix in self._prefixes] for a, *_ in self._products
        }
        self._learning = self._sides_that_need_a_gradient()
        self._row_grads: dict[Features, Tensor] = {}
        rows = self.product.a.rows
        width = sum(product.b.counts.total for product in self._products)
        revisited = len(self._prefixes) * len(rows) * width if self._learning else 0
        backend = "torch" if call.peers.ledger.error else call.options["backend"]
        self._kernel = choose_kernel(backend, rows.device, rows.dtype)(rows, revisited)

    def num_unlabelled(self) -> Tensor | int:
        """How many entries of each row's first softmax are no labels."""
        products = [self.product] if self.extra_apart else self._products
        return sum(b.counts.total - (x.length or x.lengths) for _, b, x, _ in products)  # type: ignore[operator,misc]

    def window(self, rows: slice, features: Features) -> "Logits":
        """The logits of some of this rank's rows, which are `features`. It must have gathered.

        A window does not communicate. The columns' gradient builds up here, for `take_grads`.
        """
        runs, own_columns = self.runs.part(rows)
        ids = [replace(x, rows=x.rows[rows]) for x in self.product.ids]
        a = replace(self.product.a, rows=features.rows, source=features.source)
        product = Product(a, self.product.b, runs, ids)
        return replace(self, product=product, shared_columns=self._columns, own_columns=own_columns)

    def positive_logits(self) -> Tensor:
        """[K, m], without the bias, before any pass. The tiles' may round differently."""
        dots = [row_dots(a, b, self.call.dtype) for a, b in self._rows_and_positives()]
        return self.scale.value * _stacked(dots)

    def label_dots(self) -> Tensor:
        """[K, P], unscaled. The tiles' may round differently."""
        a = self.runs.spread(self.product.a.rows.T).T
        b = self.product.b.rows[self.own_columns].to(a.dtype)
        return _stacked([row_dots(a[:, x], b[:, x], self.call.dtype) for x in self._prefixes])

    def logsumexp(
        self,
        *,
        with_columns: bool = False,
        sum_matches: bool = False,
        sum_kept: bool = False,
        shift: Tensor | None = None,
    ) -> Reduction:
        """The first of a softmax's two passes: each row's logsumexp, and optionally each column's.

        The last three arguments ask for `LogitSums`.
        """
        m = self.runs.rows
        n = self.product.b.counts.total if with_columns else m * self.extra_apart
        both = Lse.empty([len(self._prefixes), m + n], self.scale.value)
        row_lse, column_lse = both.part((..., slice(m))), both.part((..., slice(m, None)))
        label_logits = self._new_label_logits()
        sums = self._new_sums(sum_matches, sum_kept, shift)
        if with_columns and sum_kept:
            sums = sums._replace(column_kept_sum=self.call.zeros(len(self._prefixes), n))
        for k, span, block, _, is_extra in self._blocks(label_logits):
            if is_extra and self.extra_apart:
                self._kernel.logsumexp(block, column_lse.part(k), None, LogitSums())
            else:
                of_columns = column_lse.part((k, span)) if with_columns else None
                self._kernel.logsumexp(block, row_lse.part(k), of_columns, _part(sums, k, span))
        if sums.column_kept_sum is not None:
            sums = sums._replace(column_kept_sum=self._columns.own_sum(sums.column_kept_sum))
        own_lse = Lse(*self._columns.own_lse(*column_lse)) if with_columns else column_lse
        return Reduction(label_logits, row_lse, own_lse, sums)

    def cross_entropy(
        self, label_logits: Tensor, kept: Lse, runs: Runs | None = None
    ) -> CrossEntropy:
        """Each row's -log softmax of its positive. With runs of one it serves the columns too."""
        return self._kernel.cross_entropy(label_logits, kept, runs or self.runs)

    def softmax_backward(
        self,
        label_grad: Tensor,
        row_softmax: Softmax,
        column_softmax: Softmax | None = None,
        match_grad: float = 0.0,
    ) -> None:
        """The second pass: see `Kernel.softmax_backward`. `column_softmax` is [K, P]."""
        if not self._learning:
            return
        of_extra, all_columns = row_softmax, None
        if column_softmax and self.extra_apart:
            of_extra = column_softmax
        elif column_softmax:
            fields = [x for x in column_softmax if x is not None]
            all_columns = Softmax(*self._columns.of_all_ranks(fields))
        for k, span, block, grads, is_extra in self._blocks(with_grads=True):
            of_columns = all_columns and all_columns.part((k, span))
            # An extra product's labels are not in the loss.
            rows, of_labels = (of_extra, None) if is_extra else (row_softmax, label_grad[k])
            self._kernel.softmax_backward(
                block, rows.part(k), of_columns, of_labels, match_grad, grads
            )

    def sigmoid_loss(self) -> SigmoidLoss:
        """The loss and its gradient in one pass: see `Kernel.sigmoid_loss`."""
        assert self.bias is not None
        label_logits = self._new_label_logits() if self.call.options["stats"] else None
        sums, learns = self._new_sums(False, False, None), bool(self._learning) or self.bias.learns
        totals: list[list[Tensor]] = [[] for _ in self._prefixes]
        for k, span, block, grads, _ in self._blocks(label_logits, with_grads=True):
            totals[k].append(
                self._kernel.sigmoid_loss(
                    block, self.bias.value, _part(sums, k, span), grads if learns else None
                )
            )
        sums_of_blocks = (functools.reduce(torch.add, x or [self.call.zeros(2)]) for x in totals)
        total, bias_grad = _stacked(list(sums_of_blocks)).T
        return SigmoidLoss(total, bias_grad, label_logits, sums)

    def to_share(
        self,
        total: Tensor,
        count: Tensor | int,
        stats: Stats,
        bias_grad: Tensor | None = None,
    ) -> Share:
        """This rank's share of the loss Σ total / count, with the last pass's gradients.

        It may communicate, to sum the columns' gradient over the ranks.

        Args:
            total, bias_grad, stats: this rank's, each [K].
        """
        rows = self.runs.rows
        count = count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
        share = Share(self._weighted_sum(total), count, self.take_grads(), self.scale.value)
        if not rows:  # with no logits, nothing else would carry a NaN scale or bias into the loss
            scalars = [x.value for x in (self.scale, self.bias) if x is not None]
            share.total = share.total + nan_unless_finite(*scalars)
        if self.scale.learns:
            share.scalar_grads[self.scale] = self._scale_grad(share.grads)
        if self.bias is not None and bias_grad is not None and self.bias.learns:
            share.scalar_grads[self.bias] = self._weighted_sum(bias_grad)
        if self.call.inputs.prefixes and stats:
            # A stat is a sum and a count, so each prefix's loss is rescaled to a mean over rows.
            stats = {"loss": (total * self.product.a.counts.total / count, rows), **stats}
        share.stats = self.by_prefix(stats)
        return share

    def by_prefix(self, stats: Stats) -> Stats:
        """Stats of shape [K] as one entry for each prefix."""
        prefixes = self.call.inputs.prefixes
        return {
            name + suffix: (sums[k], counts[k] if torch.is_tensor(counts) else counts)
            for k, suffix in enumerate([f"/{dim}" for dim in prefixes.dims] if prefixes else [""])
            for name, (sums, counts) in stats.items()
        }

    def negatives_only(self) -> "Logits":
        """The same rows and columns, where all matches are dropped and nothing else is."""
        return Logits(
            self.call,
            self.product,
            self.scale,
            drop_matches=True,
            shared_columns=self._columns,
            own_columns=self.own_columns,
        )

    def take_grads(self) -> dict[Features, Tensor]:
        """G @ b and G.T @ a by side, unscaled. Except in a window, summed over the ranks."""
        grads, self._row_grads = self._row_grads, {}
        if self.shared_columns is None:
            for side in self._learning:
                if any(side is product.b for product in self._products):
                    grads[side] = self._columns.exchange.take_grad(side)
        if prefixes := self.call.inputs.prefixes:
            for grad in grads.values():
                for prefix, weight in zip(self._prefixes, prefixes.weights, strict=True):
                    grad[:, prefix].mul_(weight)
        return grads

    def _blocks(
        self, label_logits: Tensor | None = None, with_grads: bool = False
    ) -> Iterator[tuple[int, slice, Block, Grads, bool]]:
        """One pass. Yields a prefix's index, the block's slice of all N columns, the block, the
        buffers for its gradients, and whether it is of an extra product. The kernel writes the
        labels' logits into `label_logits`.
        """
        column_grads: dict[Shard, Tensor | None] = {}
        if with_grads:
            self._row_grads = {x: zero_grad(x.rows) for x in self._learning if x in self._operands}
            column_grads = {
                b: self._row_grads.get(b) for _, b, *_ in self._products if b in self._learning
            }
        first_scale = self.scale.value + self.hardness if self.hardness else self.scale.value
        for number, visit in enumerate(self._columns.walk(column_grads)):
            for index, (a, b, runs, all_ids) in enumerate(self._products):
                piece, ids = visit[b], [x.in_visit(visit) for x in all_ids]
                span = slice(piece.start, piece.start + len(piece.rows))
                labels = self._labels(piece, runs)
                operands = self._columns.operands(b, piece.rows, self._prefixes, a.rows.dtype)
                for k, operand in enumerate(operands):
                    if label_logits is not None and not index:
                        labels = labels._replace(logits=label_logits[k])
                    block = Block(
                        self._operands[a][k],
                        operand,
                        self.scale.value if index else first_scale,
                        labels,
                        ids,
                        self.drop_matches,
                        None if self.margin is None else self._thresholds[k],
                        key=(number, index, k),
                    )
                    both, prefix = (self._row_grads.get(a), piece.grad), self._prefixes[k]
                    grads = Grads(*(x if x is None else x[:, prefix] for x in both))
                    yield k, span, block, grads, index > 0

    def _labels(self, piece: Piece, runs: Runs) -> Labels:
        """Where `piece` overlaps the own columns that these rows label."""
        offset = self.own_columns.start
        first = max(piece.own.start, offset)
        last = max(min(piece.own.stop, offset + runs.columns), first)
        start = piece.own_start + first - piece.own.start
        return Labels(runs, range(first - offset, last - offset), start)

    def _sides_that_need_a_gradient(self) -> list[Features]:
        """Those that learn, and those that `_scale_grad` needs, though they may be frozen."""
        sides = list(dict.fromkeys(x for a, b, *_ in self._products for x in (a, b)))
        learning = [x for x in sides if x.learns]
        if not self.scale.learns:
            return learning
        return sides if self.extra else learning or [self.product.a]

    def _scale_grad(self, grads: dict[Features, Tensor]) -> Tensor:
        """Σ G ∘ (a @ b.T) equals ⟨a, G @ b⟩ and ⟨b, G.T @ a⟩, so it needs no pass of its own.

        With `extra` products a side's gradient mixes both kinds, and the sum over all sides counts
        every product twice.
        """
        terms = (self._kernel.inner_product(side.rows, grad) for side, grad in grads.items())
        return functools.reduce(torch.add, terms) / 2 if self.extra else next(terms)

    @functools.cached_property
    def _thresholds(self) -> list[Tensor]:
        assert self.margin is not None
        return [margin_threshold(a, b, self.margin) for a, b in self._rows_and_positives()]

    def _rows_and_positives(self) -> list[tuple[Tensor, Tensor]]:
        positives = self.runs.first_rows(self.product.b.rows[self.own_columns])
        positives = positives.to(self.product.a.rows.dtype)
        return [(self.product.a.rows[:, x], positives[:, x]) for x in self._prefixes]

    def _new_label_logits(self) -> Tensor:
        return self.scale.value.new_empty(len(self._prefixes), self.runs.columns)

    def _new_sums(self, matches: bool, kept: bool, shift: Tensor | None) -> LogitSums:
        stats = bool(self.call.options["stats"])

        def zeros(is_needed: bool) -> Tensor | None:
            return self.call.zeros(len(self._prefixes), self.runs.rows) if is_needed else None

        return LogitSums(
            num_matches=zeros(matches or stats),
            match_sum=zeros((matches or stats) and not self.drop_matches),
            num_dropped=zeros(stats),
            kept_sum=zeros(kept or stats),
            shift=shift,
        )

    def _weighted_sum(self, per_prefix: Tensor) -> Tensor:
        if not (prefixes := self.call.inputs.prefixes):
            return per_prefix[0]
        return torch.stack([w * x for w, x in zip(prefixes.weights, per_prefix, strict=True)]).sum()


def _stacked(per_prefix: Sequence[Tensor]) -> Tensor:
    return per_prefix[0][None] if len(per_prefix) == 1 else torch.stack(list(per_prefix))


def _part(sums: LogitSums, k: int, columns: slice) -> LogitSums:
    part = LogitSums._make(None if x is None else x[k] for x in sums)
    if part.column_kept_sum is None:
        return part
    return part._replace(column_kept_sum=part.column_kept_sum[columns])


def _an_id_not_among(ids: Tensor) -> Tensor:
    """The least of 0 to n that the n ids lack. Ids outside that range mark a spare last slot."""
    taken = ids.new_zeros(len(ids) + 2)
    return taken.index_fill_(0, ids.clamp(-1, len(ids) + 1) % len(taken), 1)[:-1].argmin()


def logit_stats(
    logits: Logits, label_logits: Tensor | None, sums: LogitSums, is_negative: Tensor | None = None
) -> Stats:
    """Empty unless the loss has `stats=True`.

    Args:
        is_negative: bool [P], the labels that count as negatives.
    """
    if not logits.call.options["stats"]:
        return {}
    assert label_logits is not None and sums.num_dropped is not None and sums.kept_sum is not None
    runs, shift = logits.runs, 0 if sums.shift is None else sums.shift
    num_kept = logits.num_unlabelled() - sums.num_dropped

    positives, num_positives = runs.first(label_logits), 0 * num_kept + 1
    negatives, num_negatives = sums.kept_sum + num_kept * shift, num_kept
    if sums.match_sum is not None and sums.num_matches is not None:  # the matches are positives
        matches = sums.match_sum + sums.num_matches * shift
        positives, num_positives = positives + matches, num_positives + sums.num_matches
        negatives, num_negatives = negatives - matches, num_negatives - sums.num_matches
    if is_negative is not None:
        negatives = negatives + runs.sum(label_logits * is_negative)
        num_negatives = num_negatives + runs.sum(is_negative.to(label_logits.dtype))
    return mean_logits(positives, num_positives, negatives, num_negatives)


def mean_logits(*sums_and_counts: Tensor) -> Stats:
    """From each row's sum and count of positives, and then of negatives."""
    positives, num_positives, negatives, num_negatives = (x.sum(-1) for x in sums_and_counts)
    return {
        "positive_logit": (positives, num_positives),
        "negative_logit": (negatives, num_negatives),
        "candidates": (num_positives + num_negatives, sums_and_counts[0].shape[-1]),
    }


def recall(positives: Tensor, hardest: Tensor) -> Stats:
    # A tie is a miss, or a collapsed model would have full recall.
    return {"recall@1": ((positives > hardest).sum(-1), positives.shape[-1])}


def ranking_stats(logits: Logits) -> Stats:
    """What `stats="all"` adds. Its pass must follow `to_share`, since it restarts the exchange."""
    runs, own = logits.runs, logits.own_columns
    label_logits, others, _, _ = logits.negatives_only().logsumexp()
    is_negative = ~runs.is_first
    for ids in logits.product.ids:
        differs = runs.spread(ids.rows) != ids.columns.rows[own]
        is_negative = is_negative & (
            differs if ids.has_id is None else differs | ~ids.has_id.rows[own]
        )
    hardest = others.max.maximum(runs.max(label_logits.masked_fill(~is_negative, -math.inf)))
    scalars = {"logit_scale": logits.scale, "logit_bias": logits.bias}
    values: Stats = {name: (x.value, 1) for name, x in scalars.items() if x is not None}
    return logits.by_prefix(recall(runs.first(label_logits), hardest)) | values
