"""Reduces a score function over every rank's columns, once the ranks have shaken hands."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpcl.comm import Fault, Peers, RowCounts, Shard, open_exchange, share_status, zero_grad
from mpcl.kernels import Score, ScoreTiles, Side


class PairReduction:
    """All ranks make the same calls. Tensors among `columns` need a gradient on all or on none.

    Args:
        counts: every rank's number of columns.
        caller: if given, `score` may fail on one rank, and all then raise under this name. That
            takes a handshake after each pass.
    """

    def __init__(
        self,
        score: Score,
        rows: Side,
        columns: Side,
        shared: Sequence[Any],
        counts: RowCounts,
        peers: Peers,
        exchange: str,
        caller: str | None = None,
    ) -> None:
        self._peers, self._caller = peers, caller
        sides: list[Mapping[Any, Any]] = [rows, columns, dict(enumerate(shared))]
        # By the index in `sides`, and the name within it.
        self._inputs = {
            (kind, name): x
            for kind, side in enumerate(sides)
            for name, x in side.items()
            if isinstance(x, Tensor)
        }
        is_double = any(x.dtype == torch.float64 for x in self._inputs.values())
        self._tiles = ScoreTiles(
            score,
            {name: x.detach() for name, x in rows.items()},
            [x.detach() if isinstance(x, Tensor) else x for x in shared],
            torch.float64 if is_double else torch.float32,
            probes=caller is not None,
        )
        self._device = next(iter(rows.values())).device
        self._shards = {name: Shard(x.detach(), counts) for name, x in columns.items()}
        self._exchange = open_exchange(exchange, peers, list(self._shards.values()))

    def result(self, reduce: str) -> Tensor:
        """`[this rank's rows]`. Its backward communicates."""
        result = self._tiles.identity(reduce)
        # Outside autograd's Function, whose no_grad would hide a parameter that `score` reads.
        self._visit({}, lambda columns, _: self._tiles.add_to(result, columns, reduce))
        inputs, self._inputs = self._inputs, {}
        return _Reduced.apply((self, list(inputs), reduce, result), *inputs.values())

    def for_each_tile(self, use: Callable[[slice, Tensor], None]) -> None:
        """One more pass, without a gradient. `use` gets some rows, and a tile of their scores."""

        def visit(columns: Side, _: Side) -> None:
            for rows, scores in self._tiles.tiles(columns):
                use(rows, scores)

        self._visit({}, visit)

    def backward(
        self, learning: Mapping[tuple[int, Any], Tensor], upstream: Tensor, lse: Tensor | None
    ) -> dict[tuple[int, Any], Tensor]:
        """The gradients of `learning`, whose keys are those of `_inputs`."""
        grads = {key: zero_grad(x) for key, x in learning.items()}
        of_rows, of_columns, of_shared = (
            {name: grad for (kind, name), grad in grads.items() if kind == wanted}
            for wanted in range(3)
        )

        def visit(columns: Side, of_visited: Side) -> None:
            self._tiles.backward(columns, upstream, lse, (of_rows, of_visited, of_shared))

        self._visit(of_columns, visit)
        return grads

    def _visit(self, grads: Mapping[Hashable, Tensor], work: Callable[[Side, Side], None]) -> None:
        """`work(columns, their gradients)` for each visit. These are summed into `grads`."""
        shards, errors = self._shards, list[Exception]()
        for visit in self._exchange.visits({shards[name]: x for name, x in grads.items()}):
            pieces = {name: visit[shard] for name, shard in shards.items()}
            # After an error this rank goes on passing blocks, or the others would wait for them.
            if not errors:
                with self._catching(errors):
                    of_visited = {n: x.grad for n, x in pieces.items() if x.grad is not None}
                    work({name: piece.rows for name, piece in pieces.items()}, of_visited)
        for name in grads:
            self._exchange.take_grad(shards[name])
        if self._caller:
            own = Fault(errors[0], 1) if errors else None
            fault, _ = share_status(own, [self._peers], self._caller, {}, self._device)
            if fault:
                raise fault.error

    @contextmanager
    def _catching(self, errors: list[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._caller:
                raise
            errors.append(error)


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[PairReduction, Any, str, Tensor], *inputs: Tensor) -> Tensor:
        ctx.reduction, ctx.keys, reduce, result = known
        # The inputs are saved for autograd's check that nothing has written to them.
        ctx.save_for_backward(result if reduce == "logsumexp" else None, *inputs)
        return result.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        lse, *inputs = ctx.saved_tensors
        needed = zip(ctx.keys, inputs, ctx.needs_input_grad[1:], strict=True)
        grads = ctx.reduction.backward({key: x for key, x, need in needed if need}, upstream, lse)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.reduction = None  # it may hold the gathered batch
        return None, *(grads.get(key) for key in ctx.keys)
