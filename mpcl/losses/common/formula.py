"""Terms of any score function, which are reduced and differentiated tile by tile.

A built-in loss's formula is plain autograd on detached copies of the inputs. It is differentiated
at once, so that as in the fused losses no collective runs in the engine's backward.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, Unpack

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpcl.comm import (
    Peers,
    RowCounts,
    Shard,
    Walker,
    all_or_none,
    handshake,
    holding_errors,
    zero_grad,
)
from mpcl.kernels import Score, ScoreTiles, Side, dots, nan_unless_finite
from mpcl.losses.common.base import Loss, Options
from mpcl.losses.common.call import Call, Share, Stats
from mpcl.losses.common.inputs import Features, Inputs, Scalar
from mpcl.losses.common.logits import mean_logits, recall

Batch = TypeVar("Batch")


class Term(NamedTuple):
    """`score(row tile, column tile, *shared)` on this rank's `rows` and every rank's `columns`.

    Tensors among `columns` need a gradient on all ranks or on none.
    """

    score: Score
    rows: Side
    columns: Side
    counts: RowCounts
    # For a logsumexp: each row's positive among the batch's columns, which is kept apart.
    target: Tensor | None = None


class TermReduction:
    """Reduces a term over every rank's columns. All ranks make the same calls.

    Args:
        caller: the function to which a user gave the term. Its score is then checked, and its
            backward, which runs in the engine's, shakes hands under this name.
    """

    def __init__(
        self,
        term: Term,
        shared: Sequence[Any],
        reduce: str,
        peers: Peers,
        exchange: str,
        caller: str | None = None,
    ) -> None:
        self._peers, self._caller = peers, caller
        sides: list[Mapping[Any, Any]] = [term.rows, term.columns, dict(enumerate(shared))]
        # By the index in `sides`, and the name within it.
        self._inputs = {
            (kind, name): x
            for kind, side in enumerate(sides)
            for name, x in side.items()
            if isinstance(x, Tensor)
        }
        is_double = any(x.dtype == torch.float64 for x in self._inputs.values())
        self._tiles = ScoreTiles(
            term.score,
            {name: _leaf(x) for name, x in term.rows.items()},
            [_leaf(x) if isinstance(x, Tensor) else x for x in shared],
            reduce,
            torch.float64 if is_double else torch.float32,
            probes=term.counts.total if caller else 0,
            in_float32=caller is not None and term.target is None,
        )
        self._shards = {name: Shard(x.detach(), term.counts) for name, x in term.columns.items()}
        self._learning = {name for name, x in term.columns.items() if x.requires_grad}
        self._columns = Walker(exchange, peers, list(self._shards.values()))
        self._target = None if term.target is None else self._columns.place_of(term.target)

    def totals(self) -> Tensor:
        """`[2, this rank's rows]`, as in `ScoreTiles`. Their backward communicates."""
        totals = self._tiles.identity()
        # Outside autograd's Function, whose no_grad would hide a parameter that `score` reads.
        for columns, target, _ in self._walk({}):
            with holding_errors(self._peers):  # so that the blocks still travel
                self._tiles.add_to(totals, columns, target)
        inputs, self._inputs = self._inputs, {}
        return _Reduced.apply((self, list(inputs), totals), *inputs.values())

    def negatives(self) -> Iterator[tuple[slice, Tensor]]:
        """One more pass, without a gradient: some rows, and a tile of their scores."""
        for columns, target, _ in self._walk({}):
            yield from self._tiles.negatives(columns, target)

    def backward(
        self, learning: Mapping[tuple[int, Any], Tensor], totals: Tensor, upstream: Tensor
    ) -> dict[tuple[int, Any], Tensor]:
        """The gradients of `learning`, whose keys are those of `_inputs`."""

        def work() -> dict[tuple[int, Any], Tensor]:
            grads = {key: zero_grad(x) for key, x in learning.items()}
            of_rows, of_columns, of_shared = (
                {name: grad for (kind, name), grad in grads.items() if kind == wanted}
                for wanted in range(3)
            )
            again = self._tiles.identity() if self._caller else None
            for columns, target, of_visited in self._walk(of_columns):
                all_grads = of_rows, of_visited, of_shared
                with holding_errors(self._peers):
                    self._tiles.backward(columns, target, totals, upstream, all_grads, again)
            if again is not None and self._peers.ledger.error is None:
                with holding_errors(self._peers):
                    self._tiles.check_repeated(totals, again)
            return {key: grad.to(learning[key].dtype) for key, grad in grads.items()}

        if self._caller is None:
            return work()
        # A rank that has failed since forward is elsewhere, and would never join the exchange.
        handshake(self._peers, f"the backward of {self._caller}", device=totals.device)
        return all_or_none(self._peers, self._caller, work, totals.device)

    def _walk(self, grads: Side) -> Iterator[tuple[Side, Tensor | None, Side]]:
        """Each visit's columns, the targets counted from its first, and its part of `grads`."""
        shards = self._shards
        for visit in self._columns.walk({shards[name]: x for name, x in grads.items()}):
            pieces = {name: visit[shard] for name, shard in shards.items()}
            start = next(iter(pieces.values())).start
            yield (
                {n: x.rows.detach().requires_grad_(n in self._learning) for n, x in pieces.items()},
                None if self._target is None else self._target - start,
                {name: x.grad for name, x in pieces.items() if x.grad is not None},
            )
        for name in grads:
            self._columns.exchange.take_grad(shards[name])


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[TermReduction, Any, Tensor], *inputs: Tensor) -> Tensor:
        ctx.reduction, ctx.keys, totals = known
        # The inputs are saved for autograd's check that nothing has written to them.
        ctx.save_for_backward(totals, *inputs)
        return totals.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        totals, *inputs = ctx.saved_tensors
        needed = zip(ctx.keys, inputs, ctx.needs_input_grad[1:], strict=True)
        grads = ctx.reduction.backward(
            {key: x for key, x, need in needed if need}, totals, upstream
        )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.reduction = None  # it may hold the gathered batch
        return None, *(grads.get(key) for key in ctx.keys)


def softmax_loss(positive: Tensor, negatives: Sequence[Tensor]) -> Tensor:
    """-log softmax of `positive`, from the logsumexps of the rest.

    A probability near 1 would round away a small loss and its gradient, so none is formed.
    """
    odds = [lse - positive for lse in negatives]
    return torch.stack([torch.zeros_like(positive), *odds]).logsumexp(0)


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


class Formula:
    """What a formula works with, for one call."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._leaves: dict[Features | Scalar, Tensor] = {}
        self.stats: Stats = {}

    def leaves(self, *inputs: Features | Scalar) -> list[Tensor]:
        """The inputs in float32 or better, as tensors whose gradient goes back to the caller."""
        for x in inputs:
            value = x.rows if isinstance(x, Features) else x.value
            self._leaves[x] = value.to(self._call.dtype).detach().requires_grad_(x.learns)
        return [self._leaves[x] for x in inputs]

    def index(self, features: Features) -> Tensor:
        """Where this rank's rows stand in the batch."""
        span = features.counts.span(self._call.peers.rank)
        return torch.arange(span.start, span.stop, device=features.rows.device)

    def most(self, size: str) -> int:
        """The largest that any rank put in `Inputs.sizes`."""
        return self._call.inputs.sizes[size]

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        """`a @ b.T` on leaves, multiplied in the dtype that the features came in."""
        return dots(a, b, self._call.inputs.dtype)

    def reduce(self, term: Term, scale: Tensor, reduce: str = "logsumexp") -> Tensor:
        return self._reduction(term, scale, reduce).totals()[0]

    def cross_entropy(
        self, positive: Tensor | None, terms: Sequence[Term], scale: Tensor
    ) -> Tensor:
        """Each row's -log softmax of its positive. The first call of a formula gives its stats.

        Args:
            positive: a logit that the terms drop; or None, for the first term's target.
        """
        reductions = [self._reduction(term, scale, "logsumexp") for term in terms]
        totals = [reduction.totals() for reduction in reductions]
        positive = totals[0][1] if positive is None else positive
        if self._call.options["stats"] and "candidates" not in self.stats:
            self._add_stats(positive.detach(), reductions, scale.detach())
        return softmax_loss(positive, [x[0] for x in totals])

    def share(self, losses: Tensor, count: int) -> Share:
        """This rank's share of Σ losses / count."""
        total = losses.sum()
        # A mask may have hidden a NaN.
        value = total.detach() + nan_unless_finite(*self._call.inputs.tensors.values())
        share = Share(value, max(count, 1), stats=self.stats)
        if learning := {x: leaf for x, leaf in self._leaves.items() if x.learns}:
            grads = torch.autograd.grad(total, list(learning.values()), materialize_grads=True)
            for x, grad in zip(learning, grads, strict=True):
                if isinstance(x, Features):
                    share.grads[x] = grad.contiguous()
                else:
                    share.scalar_grads[x] = grad
        return share

    def _reduction(self, term: Term, scale: Tensor, reduce: str) -> TermReduction:
        return TermReduction(term, [scale], reduce, self._call.peers, self._call.exchange)

    def _add_stats(self, positive: Tensor, reductions: list[TermReduction], scale: Tensor) -> None:
        (total, count), hardest = (
            self._call.zeros(2, len(positive)),
            torch.full_like(positive, -math.inf),
        )
        for rows, logits in (tile for reduction in reductions for tile in reduction.negatives()):
            is_kept = ~logits.isneginf()
            total[rows] += torch.where(is_kept, logits, 0).sum(1)
            count[rows] += is_kept.sum(1)
            hardest[rows] = hardest[rows].maximum(logits.amax(1))
        self.stats |= mean_logits(positive, torch.ones_like(positive), total, count)
        if self._call.options["stats"] == "all":
            self.stats |= recall(positive, hardest) | {"logit_scale": (scale, 1)}


class FormulaLoss(Loss, Generic[Batch]):
    """A subclass writes `_check` and `_formula`. `Batch` holds its checked arguments."""

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(options)
        if self.options["backend"] == "triton":
            raise ValueError(
                f'{type(self).__name__} has no Triton programs. Leave backend at "auto".'
            )

    def run(self, *args: Any, **kwargs: Any) -> Tensor:
        call = Call(self)
        with call.checking() as inputs:
            batch = self._check(inputs, *args, **kwargs)

        def work() -> Share:
            # The caller's hooks, such as activation checkpointing's, are not for this graph.
            own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            with torch.enable_grad(), own_hooks:
                return self._formula(Formula(call), batch)

        return call.solve(work)

    def _check(self, inputs: Inputs, *args: Any, **kwargs: Any) -> Batch:
        """Takes `forward`'s arguments, before the handshake."""
        raise NotImplementedError

    def _formula(self, formula: Formula, batch: Batch) -> Share:
        raise NotImplementedError
