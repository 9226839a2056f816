"""What a loss of your own is written with."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import (
    DEFAULT_TIMEOUT,
    EXCHANGES,
    GroupLike,
    Opening,
    Peers,
    all_or_none,
    handshake,
    never_compiled,
    resolve,
)
from mpcl.kernels import HALF_DTYPES, REDUCTIONS, Score, Side
from mpcl.losses.common.base import announce
from mpcl.losses.common.formula import Term, TermReduction, softmax_loss
from mpcl.losses.common.inputs import INTEGER_DTYPES, check_device
from mpcl.validation import describe, one_of

# Which of them learn travels as the bits of one float64.
_MOST_TENSORS = 50
Rows = Tensor | Mapping[str, Tensor]
# Announced on all ranks when a logsumexp's features are in half precision. See `_Cancellation`.
WANTS_FLOAT32 = object()


@never_compiled
def cross_entropy(
    score: Score,
    rows: Rows,
    columns: Rows,
    *shared: Any,
    target: Tensor | None = None,
    group: GroupLike = None,
    exchange: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
) -> Tensor:
    """Each of this rank's rows' softmax loss over the columns of all ranks, in bounded memory.

    On one process it equals `F.cross_entropy(score(rows, columns, *shared), target,
    reduction="none")`. It follows autocast, since it reads the positive from the same tile as the
    other columns. The arguments that are not listed here are those of [`mpcl.reduce_pairs`][].

    Args:
        target: An int64 tensor `[rows]`, with each row's positive as an index into all ranks'
            columns. [`mpcl.global_index`][] helps to make it. By default it is the row's own global
            index.

    Returns:
        The loss of each of this rank's rows, `[rows]`.

    Examples:
        >>> queries = passages = torch.eye(2)
        >>> mpcl.cross_entropy(lambda q, p: q @ p.T, queries, passages)  # log(1 + 1/e)
        tensor([0.3133, 0.3133])
    """
    with Opening("cross_entropy", resolve(group)) as opening:
        a, b = _check_term(opening, score, rows, columns, shared, exchange, timeout)
        target = note_target(opening, target)
    term, shared = _joined_term(opening, score, a, b, shared)
    check_targets(opening)
    peers, own = opening.peers, opening.counts("rows").span(opening.peers.rank)

    def work() -> Tensor:
        index = (
            torch.arange(own.start, own.stop, device=opening.device) if target is None else target
        )
        with_target = term._replace(target=index)
        lse, positives = TermReduction(
            with_target, shared, "logsumexp", peers, exchange, opening.caller
        ).totals()
        return softmax_loss(positives, [lse])

    return all_or_none(peers, opening.caller, work, opening.device)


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

    On one process it equals `score(rows, columns, *shared).logsumexp(1)`, `.sum(1)` or `.amax(1)`.
    It is differentiable in `rows`, `columns` and `shared`. Its backward computes the tiles again
    and communicates, so every rank must run it.

    A tile takes about 8 MiB on a CPU and 512 MiB on a GPU. `score` first runs on a few small tiles,
    to be checked and to measure what it allocates. It multiplies in float32 or better, whatever the
    autocast, so that a positive which you compute apart and subtract rounds alike. Half-precision
    features would still round the two terms' gradients apart, so a call with them is refused once
    those gradients cancel. [`mpcl.whole_batch`][] widens them for you.

    Args:
        score: A function that takes some m of the rows, some n of the columns and `shared`, and
            returns `[m, n]`. An entry may depend only on its row and its column, and must be the
            same in backward. An entry of -inf drops that pair from a logsumexp or a maximum, and a
            row with no pair left gives -inf and has no gradient.
        rows: This rank's rows: a tensor `[rows, ...]` of any dtype, or a dict of such tensors of
            one length. Ranks may differ in that length.
        columns: This rank's columns, `[columns, ...]`, in the same form.
        *shared: Whatever else `score` reads that needs a gradient, such as the scale.
        reduce: `"logsumexp"`, `"sum"` or `"max"`.
        group: The ranks that share the batch, as in the
            [common options][mpcl.losses.common.base.Options].
        exchange: How the ranks see each other's columns, as in the common options.
        timeout: How many seconds to wait for the other ranks.

    Returns:
        One value for each of this rank's rows, `[rows]`. It is float32, or float64 if any input is.

    Examples:
        >>> mpcl.reduce_pairs(lambda a, b: a @ b.T, torch.eye(2), torch.ones(3, 2), reduce="sum")
        tensor([3., 3.])
    """
    with Opening("reduce_pairs", resolve(group)) as opening:
        a, b = _check_term(opening, score, rows, columns, shared, exchange, timeout)
        opening.settings["reduce"] = one_of("reduce", reduce, REDUCTIONS)
        halves = [x for x in (*a.values(), *b.values()) if x.dtype in HALF_DTYPES and _learns(x)]
        opening.numbers["halves"] = len(halves) if reduce == "logsumexp" else 0
    term, shared = _joined_term(opening, score, a, b, shared)
    if may_cancel := any(opening.table["halves"]):
        announce(WANTS_FLOAT32)

    def work() -> Tensor:
        wide, check = term, _Cancellation(opening.peers, halves)
        if may_cancel:
            wide = term._replace(rows=check.widened(term.rows), columns=check.widened(term.columns))
        result = TermReduction(
            wide, shared, reduce, opening.peers, exchange, opening.caller
        ).totals()[0]
        if may_cancel:
            result.register_hook(check.start)
        return result

    return all_or_none(opening.peers, opening.caller, work, opening.device)


@never_compiled
def global_index(x: Rows, group: GroupLike = None, timeout: float = DEFAULT_TIMEOUT) -> Tensor:
    """Where each of this rank's rows stands in the global batch. Every rank calls it.

    Args:
        x: This rank's rows: a tensor `[rows, ...]`, or a dict of such tensors of one length.
        group: The ranks that share the batch, as in the
            [common options][mpcl.losses.common.base.Options].
        timeout: How many seconds to wait for the other ranks.

    Returns:
        An int64 tensor `[rows]`. The global batch is the ranks' rows in the order of the group.

    Examples:
        >>> mpcl.global_index(torch.zeros(3, 8))
        tensor([0, 1, 2])
    """
    with Opening("global_index", resolve(group)) as opening:
        opening.set_timeout(timeout)
        first = next(iter(_side("x", x, Peers()).values()))
        opening.device, opening.numbers["rows"] = first.device, len(first)
        index = torch.arange(len(first), device=first.device)
    return index.add_(opening.counts("rows").starts[opening.peers.rank])


class _Cancellation:
    """Refuses a gradient that half precision has lost.

    Autograd rounds the logsumexp's gradient and the positive's to the features' dtype before it
    adds them. Where the loss is small they nearly cancel, and the rounding is all that is left.
    """

    def __init__(self, peers: Peers, features: Sequence[Tensor]) -> None:
        self._peers, self._features, self._device = peers, features, torch.device("cpu")
        self._squares: dict[str, Any] = {"rounding": 0.0, "whole": 0.0}
        self._hooks: list[Any] = []

    def widened(self, side: Side) -> Side:
        return {name: self._widen(x) if x.dtype in HALF_DTYPES else x for name, x in side.items()}

    def start(self, gradient: Tensor) -> None:
        self._device = gradient.device
        torch.autograd.Variable._execution_engine.queue_callback(self._conclude)

    def _widen(self, x: Tensor) -> Tensor:
        def add(name: str, gradient: Tensor, weight: float = 1.0) -> None:
            self._squares[name] += (weight * gradient.to(x.dtype).float()).square().sum()

        def on_our_part(gradient: Tensor) -> None:
            add("rounding", gradient, 8 * torch.finfo(x.dtype).eps)
            self._hooks.append(x.register_hook(lambda whole: add("whole", whole)))

        wide = x.float()
        if any(x is given for given in self._features):
            wide.register_hook(on_our_part)
        return wide

    def _conclude(self) -> None:
        squares, self._squares = self._squares, dict.fromkeys(self._squares, 0.0)
        while self._hooks:
            self._hooks.pop().remove()
        table = handshake(self._peers, "reduce_pairs' check", numbers=squares, device=self._device)
        if sum(table["whole"]) < sum(table["rounding"]):
            raise ValueError(
                "the gradient of reduce_pairs' logsumexp nearly cancels against another term's, "
                "and the features are in half precision, so what is left is mostly rounding. Use "
                "mpcl.cross_entropy, or call .float() on the features before both terms."
            )


def _check_term(
    opening: Opening,
    score: Any,
    rows: Any,
    columns: Any,
    shared: Sequence[Any],
    exchange: str,
    timeout: float,
) -> tuple[Side, Side]:
    opening.set_timeout(timeout)
    if not callable(score):
        raise ValueError(f"score must be a function of (rows, columns); got {describe(score)}.")
    a, b = _side("rows", rows, opening.peers), _side("columns", columns, opening.peers)
    first_row, first_column = (next(iter(side.values())) for side in (a, b))
    opening.device = first_row.device
    if first_column.device != first_row.device:
        raise ValueError(f"the rows are on {first_row.device}; move the columns there too.")
    opening.settings["exchange"] = one_of("exchange", exchange, EXCHANGES)
    opening.settings["columns"] = {
        name: f"{x.dtype} {['*', *x.shape[1:]]}" for name, x in b.items()
    }
    opening.numbers |= {"rows": len(first_row), "columns": len(first_column)}
    opening.note_graphs([*b.values(), next(filter(_learns, (*a.values(), *shared)), None)])
    return a, b


def _joined_term(
    opening: Opening, score: Score, a: Side, b: Side, shared: tuple[Any, ...]
) -> tuple[Term, tuple[Any, ...]]:
    """A rank with frozen inputs must still take part in the others' backward."""
    b = dict(zip(b, opening.joining(list(b.values())), strict=True))
    if any(opening.table["learns"]) and not any(map(_learns, (*a.values(), *b.values(), *shared))):
        score, shared = _ignoring_last(score), (*shared, torch.zeros((), requires_grad=True))
    return Term(score, a, b, opening.counts("columns")), shared


def note_target(opening: Opening, target: Any) -> Tensor | None:
    """For `check_targets`, in an opening that has counted its "rows" and "columns"."""
    count = int(opening.numbers["rows"])
    opening.settings["target"] = "absent" if target is None else "present"
    if target is not None:
        is_shaped = isinstance(target, Tensor) and target.shape == (count,)
        if not (is_shaped and (target.dtype in INTEGER_DTYPES or not count)):
            raise ValueError(
                f"target must be {count} integers, one for each row; got {describe(target)}."
            )
        target = target.to(opening.device, torch.int64, non_blocking=target.is_cpu)
        ends = target.aminmax() if count else (0, -1)
        opening.numbers["lowest"], opening.numbers["highest"] = ends
    return target


def check_targets(opening: Opening) -> None:
    """All ranks find the same."""
    caller, rows, columns = opening.caller, opening.counts("rows"), opening.counts("columns")
    if "lowest" in opening.table:
        low, high = min(opening.table["lowest"]), max(opening.table["highest"])
        if low < 0 or high >= columns.total:
            raise ValueError(
                f"{caller}: target must index the {columns.total} columns of all ranks; got "
                f"{low if low < 0 else high:.0f}. Leave out the rows that have no positive."
            )
    elif rows.total > columns.total or (
        rows.total < columns.total and rows.starts[:-1] != columns.starts[:-1]
    ):
        raise ValueError(
            f"{caller}: the ranks hold {rows.total} rows and {columns.total} columns, so row "
            "i's positive need not be column i. Pass target. If each rank's first columns are its "
            "rows' positives, that is mpcl.global_index(columns)[: len(rows)]."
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
        check_device(name, x, peers)
    return tensors


def _by_name(item: tuple[Any, Any]) -> str:
    return str(item[0])


def _learns(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def _ignoring_last(score: Score) -> Score:
    return lambda *arguments: score(*arguments[:-1])
