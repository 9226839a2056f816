"""The blocks of logits in a query's denominator, and the masks on each."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from mpcl.comm import Part, Visit
from mpcl.kernels import Block, Owners, Sinks, row_dots
from mpcl.losses.call import Call
from mpcl.losses.runs import Runs

# Each block of `all_pairs`: what its rows are, what its columns are, and the ids that mask it.
_ALL_PAIRS = (
    ("positives", "queries", ("query_ids",)),
    ("queries", "queries", ("query_ids",)),
    ("positives", "positives", ("query_ids", "positive_ids")),
)


def passage_columns(call: Call, runs: Runs) -> dict[str, Part]:
    columns = {name: x for name in ("passages", "passage_ids") if (x := call.get(name)) is not None}
    if (query_ids := call.get("query_ids")) is not None:
        columns["owners"] = torch.stack([query_ids[runs.owner], runs.is_first.long()], 1)
    return {name: call.part(x, "passages") for name, x in columns.items()}


class RetrievalBlocks:
    """This rank's queries against every rank's passages, and the further terms of `all_pairs`."""

    def __init__(self, call: Call, runs: Runs, all_pairs: bool, margin: float | None) -> None:
        self._call, self._runs, self._all_pairs = call, runs, all_pairs
        queries, query_ids, passage_ids = map(call.get, ("queries", "query_ids", "passage_ids"))
        assert queries is not None
        self._diagonal = torch.arange(len(queries), device=queries.device)
        # Filled by the first pass: each passage's logit with the query that owns it.
        self.own_logits = call.zero.new_zeros(len(runs.owner))

        self._per_query = {"queries": queries}
        if all_pairs or margin is not None:
            self._per_query["positives"] = call["passages"][runs.first]
        if passage_ids is not None:
            self._per_query["positive_ids"] = passage_ids[runs.first]
        if query_ids is not None:
            self._per_query["query_ids"] = query_ids
            self._unused_id = _unused(query_ids)
        self._ceiling = None if margin is None else self._ceiling_for(margin)

        more = {name: call.part(x, "queries") for name, x in self._per_query.items() if all_pairs}
        self._exchange = call.exchange(lambda call: passage_columns(call, runs) | more)

    def logit_count(self) -> int:
        columns = self._call.total("passages") + 3 * self._all_pairs * self._call.total("queries")
        return len(self._diagonal) * columns

    def visits(
        self, buffers: Mapping[str, Tensor] | None = None
    ) -> Iterator[tuple[Block, bool, Sinks]]:
        """Each block, whether its columns are the passages, and where its gradients go."""
        homes = dict(buffers or {})
        if self._all_pairs and "passages" in homes:
            homes["positives"] = homes["passages"].new_zeros(self._per_query["positives"].shape)
        travelling = {name: x for name, x in homes.items() if self._all_pairs or name == "passages"}
        for visit in self._exchange.visits(travelling):
            sinks = Sinks(homes.get("queries"), visit.gradients.get("passages"))
            yield self._passage_block(visit), True, sinks
            for rows, columns, id_names in _ALL_PAIRS if self._all_pairs else ():
                ids = [(self._per_query[n], visit.rows[n]) for n in id_names if n in visit.rows]
                owners = Owners(self._own_start("queries", visit), self._diagonal)
                block = self._block(self._per_query[rows], visit.rows[columns], owners, ids)
                yield block, False, Sinks(homes.get(rows), visit.gradients.get(columns))
        if "positives" in homes:
            homes["passages"].index_add_(0, self._runs.first, homes["positives"])

    def _passage_block(self, visit: Visit) -> Block:
        ids = []
        if "passage_ids" in visit.rows:
            ids.append((self._per_query["positive_ids"], visit.rows["passage_ids"]))
        if "owners" in visit.rows:
            # A query's id masks the positives of its twins, but not their hard negatives.
            owner_ids, is_positive = visit.rows["owners"].unbind(1)
            column_ids = torch.where(is_positive.bool(), owner_ids, self._unused_id)
            ids.append((self._per_query["query_ids"], column_ids))
        owners = Owners(self._own_start("passages", visit), self._runs.owner, self.own_logits)
        return self._block(self._per_query["queries"], visit.rows["passages"], owners, ids)

    def _block(
        self, a: Tensor, b: Tensor, owners: Owners, ids: list[tuple[Tensor, Tensor]]
    ) -> Block:
        scale = self._call["logit_scale"]
        return Block(a, b, scale, owners, ids, drop_matches=True, ceiling=self._ceiling)

    def _own_start(self, name: str, visit: Visit) -> int:
        return self._call.span(name).start - visit.starts[name]

    def _ceiling_for(self, margin: float) -> Tensor:
        dtype = self._call.zero.dtype
        queries, positives = self._per_query["queries"], self._per_query["positives"]
        # A copy of the positive must not exceed it just because a matmul rounds differently.
        norms = (row_dots(queries, queries, dtype) * row_dots(positives, positives, dtype)).sqrt()
        rounding = (4 + queries.shape[1] ** 0.5) * torch.finfo(dtype).eps * norms
        return row_dots(queries, positives, dtype) + margin + rounding


def _unused(ids: Tensor) -> Tensor:
    """An id that is not among `ids`: n ids cannot cover all of 0 to n."""
    taken = ids.new_zeros(len(ids) + 2)
    return taken.index_fill_(0, ids.clamp(-1, len(ids) + 1) % len(taken), 1)[:-1].argmin()
