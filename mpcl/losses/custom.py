"""What a loss of your own is written with."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpcl.comm import (
    DEFAULT_TIMEOUT,
    EXCHANGES,
    GroupLike,
    Peers,
    RowCounts,
    all_sum,
    handshake,
    never_compiled,
    resolve,
)
from mpcl.errors import RankMismatchError
from mpcl.kernels import REDUCTIONS, Score, Side, compute_dtype
from mpcl.losses.common.inputs import describe
from mpcl.losses.common.options import one_of, positive
from mpcl.losses.common.reduction import PairReduction

# Which of them learn travels as the bits of one float64.
_MOST_TENSORS = 50
Rows = Tensor | Mapping[str, Tensor]


@never_compiled
def reduce_pairs(
    score: Score,
    rows: Rows,
    columns: Rows,
    *shared: Any,
    reduce: str = "logsumexp",
    group: GroupLike = None,
    exchange: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
) -> Tensor:
    """Reduce each of this rank's rows over the columns of all ranks, in bounded memory.

    On one process it equals `score(rows, columns, *shared).logsumexp(1)`, or `.sum(1)`. It is
    differentiable in `rows`, `columns` and `shared`. Its backward computes the tiles again and
    communicates, so every rank must run it.

    Args:
        score: takes some m of the rows, some n of the columns and `shared`, and returns `[m, n]`.
            An entry may depend only on its row and its column, and must be the same in backward.
            -inf drops a pair from a logsumexp.
        rows, columns: each a tensor, or a dict of tensors of one length, of any dtype and trailing
            shape. Ranks may differ in their lengths.
        shared: whatever else `score` reads and that needs a gradient, such as the scale.
        reduce: "logsumexp" or "sum".

    Returns:
        `[this rank's rows]`, in float32, or float64 if any input is.

    Example:
        >>> reduce_pairs(lambda a, b: a @ b.T, torch.eye(2), torch.ones(3, 2), reduce="sum")
        tensor([3., 3.])
    """
    peers, settings, numbers, problem, device = resolve(group), {}, {}, None, None
    try:
        peers = resolve(group, positive("timeout", timeout))
        if not callable(score):
            raise ValueError(f"score must be a function of (rows, columns); got {describe(score)}.")
        a, b = _side("rows", rows, peers), _side("columns", columns, peers)
        device = next(iter(a.values())).device
        if any(x.device != device for x in b.values()):
            raise ValueError(f"the rows are on {device}; move the columns there too.")
        settings = {
            "reduce": one_of("reduce", reduce, REDUCTIONS),
            "exchange": one_of("exchange", exchange, EXCHANGES),
            "columns": {name: f"{x.dtype} {['*', *x.shape[1:]]}" for name, x in b.items()},
        }
        numbers = {
            "columns": len(next(iter(b.values()))),
            "has a graph": torch.is_grad_enabled(),
            "learns": any(map(_learns, (*a.values(), *b.values(), *shared))),
            "learning columns": sum(_learns(x) << bit for bit, x in enumerate(b.values())),
        }
    except ValueError as error:
        problem = str(error)
    table = handshake(
        peers, "reduce_pairs", settings=settings, numbers=numbers, problem=problem, device=device
    )
    if any(table["learns"]):
        _require_graphs("reduce_pairs", peers, table["has a graph"])
        # A rank with frozen inputs must still take part in the others' backward.
        b = {
            name: x.detach().requires_grad_()
            if not x.requires_grad and any(int(n) >> bit & 1 for n in table["learning columns"])
            else x
            for bit, (name, x) in enumerate(b.items())
        }
        if not any(map(_learns, (*a.values(), *b.values(), *shared))):
            score, shared = _ignoring_last(score), (*shared, torch.zeros((), requires_grad=True))
    counts = RowCounts([int(count) for count in table["columns"]])
    return PairReduction(score, a, b, shared, counts, peers, exchange, "reduce_pairs").result(
        reduce
    )


@never_compiled
def global_index(x: Rows, group: GroupLike = None, timeout: float = DEFAULT_TIMEOUT) -> Tensor:
    """Where each of this rank's rows stands in the global batch, as int64. All ranks call it.

    Example:
        >>> global_index(torch.zeros(3, 8))
        tensor([0, 1, 2])
    """
    peers, problem, first = resolve(group), None, torch.empty(0)
    try:
        peers = resolve(group, positive("timeout", timeout))
        first = next(iter(_side("x", x, Peers()).values()))
    except ValueError as error:
        problem = str(error)
    numbers = {"rows": len(first)}
    table = handshake(peers, "global_index", numbers=numbers, problem=problem, device=first.device)
    start = int(sum(table["rows"][: peers.rank]))
    return torch.arange(start, start + len(first), device=first.device)


@never_compiled
def global_mean(
    values: Tensor, group: GroupLike = None, timeout: float = DEFAULT_TIMEOUT
) -> Tensor:
    """The mean of all ranks' values, on every rank; 0 if there are none.

    With W ranks each value gets W times its gradient, so that an engine which averages over the
    ranks has the true one. Backward communicates, so every rank must run it.

    Example:
        >>> global_mean(torch.tensor([1.0, 2.0]))
        tensor(1.5000)
    """
    peers = resolve(group)
    try:
        peers = resolve(group, positive("timeout", timeout))
        if not isinstance(values, Tensor) or values.is_complex():
            raise ValueError(f"values must be a tensor; got {describe(values)}.")
    except ValueError as error:
        handshake(peers, "global_mean", problem=str(error))
    total = values.sum(dtype=compute_dtype(values.dtype))
    if peers.size == 1:
        return total / max(values.numel(), 1)
    numbers: dict[str, Any] = {"total": total.detach(), "count": values.numel()}
    numbers |= {"has a graph": torch.is_grad_enabled(), "learns": _learns(total)}
    table = handshake(peers, "global_mean", numbers=numbers, device=values.device)
    if any(table["learns"]):
        _require_graphs("global_mean", peers, table["has a graph"])
        total.requires_grad_()  # a rank with frozen values must still take part in backward
    return _Mean.apply(total, sum(table["total"]), max(sum(table["count"]), 1), peers)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, total: float, count: float, peers: Peers) -> Tensor:
        ctx.count, ctx.peers = count, peers
        return own.new_full((), total / count)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # The ranks' upstreams differ where each sets its own rows against the mean.
        total = all_sum(ctx.peers, upstream.to(ctx.peers.device(upstream.device), copy=True))
        return total.to(upstream.device) / ctx.count, None, None, None


def _require_graphs(caller: str, peers: Peers, has_graph: Sequence[float]) -> None:
    if without := [rank for rank, has in enumerate(has_graph) if not has]:
        raise RankMismatchError(
            f"{caller}: some ranks need a gradient, but gradients are off on "
            f"{peers.name(without)}. Use torch.no_grad() on every rank or on none."
        )


def _side(name: str, side: Any, peers: Peers) -> Side:
    tensors = (
        dict(sorted(side.items(), key=_by_name)) if isinstance(side, Mapping) else {None: side}
    )
    is_valid = all(isinstance(x, Tensor) and x.ndim for x in tensors.values())
    if not (is_valid and len({(len(x), x.device) for x in tensors.values()}) == 1):
        found = {key: describe(x) for key, x in tensors.items()}
        raise ValueError(
            f"{name} must be a tensor with its rows first, or a dict of such tensors of one length "
            f"on one device; got {found.get(None, found)}. Pass what has no rows in `shared`."
        )
    if len(tensors) > _MOST_TENSORS:
        raise ValueError(f"{name} holds over {_MOST_TENSORS} tensors. Stack some of them.")
    for x in tensors.values():
        if x.is_complex():
            raise ValueError(f"{name} is complex. Pass torch.view_as_real of it.")
        if not peers.carries(x.device):
            raise ValueError(f"{name} is on {x.device}; move it to the group's {peers.device()}.")
    return tensors


def _by_name(item: tuple[Any, Any]) -> str:
    return str(item[0])


def _learns(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def _ignoring_last(score: Score) -> Score:
    return lambda *arguments: score(*arguments[:-1])
