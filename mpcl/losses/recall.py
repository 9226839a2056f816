"""Recall over the rows of all ranks, in bounded memory."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import (
    DEFAULT_TIMEOUT,
    GroupLike,
    Opening,
    Shard,
    Walker,
    all_gather,
    all_or_none,
    all_sum,
    holding_errors,
    never_compiled,
    resolve,
)
from mpcl.losses.common.formula import Term, TermReduction
from mpcl.losses.common.inputs import check_device
from mpcl.losses.custom import check_targets, global_index, note_target
from mpcl.validation import describe, whole

_PAIRS_AT_ONCE = 1024


@never_compiled
@torch.no_grad()
def recall_at_k(
    queries: Tensor,
    passages: Tensor,
    ks: Sequence[int] = (1, 5, 10),
    *,
    target: Tensor | None = None,
    group: GroupLike = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> dict[int, float]:
    """For each k, the share of all ranks' queries whose positive is among their k best passages.

    Every rank calls it with its own rows, and gets the same result. It works tile by tile, so no
    rank holds the matrix of all scores. A score is a dot product in float64, so normalise the
    features if you want cosines.

    Any passage that does not score below the positive comes before it. So a tie is a miss, and so
    is a NaN, and a model whose features have collapsed scores 0 and not 1.

    Args:
        queries: This rank's queries, `[Q, width]`. Ranks may differ in their rows, and may have
            none.
        passages: This rank's passages, `[P, width]`.
        ks: The values of k.
        target: An int64 tensor `[Q]`, with each query's positive as an index into all ranks'
            passages. [`mpcl.global_index`][] helps to make it. By default it is the query's own
            global index.
        group: The ranks that share the rows. Under model parallelism, call it on the last stage and
            pass the data-parallel group.
        timeout: How many seconds to wait for the other ranks.

    Returns:
        A dict from each k to its share, which is NaN if no rank has a query.

    Examples:
        >>> mpcl.recall_at_k(torch.eye(2), torch.tensor([[1.0, 1.0], [0.0, 1.0]]), ks=(1, 2))
        {1: 0.5, 2: 1.0}
    """
    with Opening("recall_at_k", resolve(group)) as opening:
        opening.set_timeout(timeout)
        ks = _check(opening, queries, passages, ks)
        target = note_target(opening, target)
    check_targets(opening)
    own = torch.arange(len(queries), device=queries.device)
    if target is None:
        target = own + opening.counts("rows").starts[opening.peers.rank]
    return _shares(opening, queries, passages, ks, torch.stack([own, target]))


@torch.no_grad()
def recall_by_id(
    queries: tuple[Tensor, Tensor],
    passages: tuple[Tensor, Tensor],
    answer_ids: Tensor,
    ks: Sequence[int] = (1, 5, 10),
    *,
    group: GroupLike = None,
) -> dict[int, float]:
    """`recall_at_k` for records that may repeat. Without any record it is empty.

    Rows with one id count once, and any of a repeated query's answers is right.

    Args:
        queries, passages: features and their ids.
        answer_ids: for each query, the id of its positive.
    """
    own_queries, query_ids, asking = _distinct(*queries, group)
    own_passages, passage_ids, _ = _distinct(*passages, group)
    with Opening("recall_at_k", resolve(group)) as opening:
        ks = _check(opening, own_queries, own_passages, ks)
    if not len(query_ids):
        return {}
    own = opening.counts("rows").span(opening.peers.rank)
    answers = _places(passage_ids, all_gather(answer_ids, group))
    pairs = torch.stack([_places(query_ids, asking) - own.start, answers])
    pairs = pairs[:, (pairs[0] >= 0) & (pairs[0] < len(own_queries))]
    # Numbered, so that a repeated pair counts once.
    numbers = (pairs[0] * len(passage_ids) + pairs[1]).unique()
    pairs = torch.stack([numbers // len(passage_ids), numbers % len(passage_ids)])
    return _shares(opening, own_queries, own_passages, ks, pairs)


def _check(opening: Opening, queries: Any, passages: Any, ks: Any) -> list[int]:
    for name, x in (("queries", queries), ("passages", passages)):
        if not (isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()):
            raise ValueError(f"{name} must be floats of shape [rows, width]; got {describe(x)}.")
        check_device(name, x, opening.peers)
    if queries.shape[1] != passages.shape[1] or queries.device != passages.device:
        raise ValueError(
            "queries and passages must have one width and one device; got widths of "
            f"{queries.shape[1]} on {queries.device} and {passages.shape[1]} on {passages.device}."
        )
    if not isinstance(ks, Iterable):
        raise ValueError(f"ks must be a sequence, such as (1, 5, 10); got {ks!r}.")
    ks = [whole("each of ks", k, 1) for k in ks]
    opening.device = queries.device
    opening.settings |= {"ks": ks, "passages": f"{passages.dtype} [*, {passages.shape[1]}]"}
    opening.numbers |= {"rows": len(queries), "columns": len(passages)}
    return ks


def _shares(
    opening: Opening, queries: Tensor, passages: Tensor, ks: Sequence[int], pairs: Tensor
) -> dict[int, float]:
    """`pairs` is [2, n]: one of this rank's queries, and one of its answers among all passages."""
    peers, counts, device = opening.peers, opening.counts("columns"), queries.device

    def count_hits() -> Tensor:
        hits = torch.zeros(len(ks), dtype=torch.int64, device=device)
        scores, errors = _pair_scores(Walker("auto", peers, [shard]), shard, queries, pairs)
        floor = scores.new_full((len(queries),), -math.inf)
        floor.scatter_reduce_(0, pairs[0], scores - errors, "amax")
        term = Term(_reaches, {"features": queries, "floor": floor}, {None: passages}, counts)
        reaching = TermReduction(term, (), "sum", peers, "auto").totals()[0]
        with holding_errors(peers):
            # The answers reach it too, and are no rivals.
            rivals = reaching.index_add(0, pairs[0], -(scores >= floor[pairs[0]]).double())
            for place, k in enumerate(ks):
                hits[place] = ((rivals < k) & floor.isfinite()).sum()
        return all_sum(peers, hits)

    shard, total = Shard(passages.detach(), counts), opening.counts("rows").total
    if not (total and ks):
        return dict.fromkeys(ks, math.nan)
    queries, passages = queries.detach(), passages.detach()
    hits = all_or_none(peers, opening.caller, count_hits, device).tolist()
    return {k: count / total for k, count in zip(ks, hits, strict=True)}


def _pair_scores(walker: Walker, shard: Shard, queries: Tensor, pairs: Tensor) -> Tensor:
    """[2, pairs]: each score, and a bound on how far two ways to sum it in float64 can differ.

    A copy of the positive rounds otherwise in a tile of another shape, and must tie all the same.
    """
    found = queries.new_zeros(2, pairs.shape[1], dtype=torch.float64)
    places, rounding = walker.place_of(pairs[1]), 2 * queries.shape[1] * 2.0**-52
    for visit in walker.walk({}):
        with holding_errors(walker.peers):
            piece = visit[shard]
            offsets = places - piece.start
            inside = ((offsets >= 0) & (offsets < len(piece.rows))).nonzero()[:, 0]
            for some in inside.split(_PAIRS_AT_ONCE):
                terms = queries[pairs[0, some]].double() * piece.rows[offsets[some]].double()
                found[:, some] = torch.stack([terms.sum(1), rounding * terms.abs().sum(1)])
    return found


def _reaches(queries: dict[str, Tensor], passages: Tensor) -> Tensor:
    """True also for a NaN."""
    return ~(queries["features"].double() @ passages.double().T < queries["floor"][:, None])


def _distinct(features: Tensor, ids: Tensor, group: GroupLike) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's rows that are the first with their id; those ids of all ranks; and all ids."""
    every = all_gather(ids, group)
    in_order, order = every.sort(stable=True)
    counts = in_order.unique_consecutive(return_counts=True)[1]
    is_first = torch.zeros_like(every, dtype=torch.bool)
    is_first[order[counts.cumsum(0) - counts]] = True
    return features[is_first[global_index(ids, group)]], every[is_first], every


def _places(distinct: Tensor, ids: Tensor) -> Tensor:
    in_order, order = distinct.sort()
    return order[torch.searchsorted(in_order, ids)]
