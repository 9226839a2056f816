"""`RetrievalLoss` with several directions or with hardness, as in sentence-transformers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcl.kernels import Runs
from mpcl.losses.common.call import Share
from mpcl.losses.common.formula import Formula, Term
from mpcl.losses.common.inputs import Features, Scalar
from mpcl.losses.common.masks import margin_threshold
from mpcl.losses.common.options import number, one_of

DIRECTIONS = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")
HARDNESS_MODES = (None, "in_batch_negatives", "hard_negatives", "all_negatives")


class RetrievalBatch(NamedTuple):
    queries: Features
    passages: Features
    scale: Scalar
    query_ids: Tensor | None
    passage_ids: Tensor | None
    teacher_scores: Tensor | None
    runs: Runs


@dataclass(frozen=True)
class Directions:
    """`RetrievalLoss` describes the fields. With the defaults it takes the fused kernels."""

    directions: Sequence[str] = DIRECTIONS[:1]
    partition_mode: str = "joint"
    hardness_mode: str | None = None
    hardness_strength: float = 0.0

    def __post_init__(self) -> None:
        given = self.directions
        if not isinstance(given, tuple | list | set) or "query_to_doc" not in given:
            raise ValueError(
                'directions must be a tuple that holds "query_to_doc", which has the positive; '
                f"got {given!r}."
            )
        known = {one_of("each of directions", x, DIRECTIONS) for x in given}
        object.__setattr__(self, "directions", tuple(x for x in DIRECTIONS if x in known))
        one_of("partition_mode", self.partition_mode, ("joint", "per_direction"))
        one_of("hardness_mode", self.hardness_mode, HARDNESS_MODES)
        if number("hardness_strength", self.hardness_strength, 0) and not self.hardness_mode:
            raise ValueError(
                "hardness_strength needs a hardness_mode, which says where it applies."
            )
        if self.partition_mode != "joint" and known & {"query_to_query", "doc_to_doc"}:
            raise ValueError(
                'partition_mode="per_direction" needs the positive in every direction, which '
                '"query_to_query" and "doc_to_doc" lack. Use partition_mode="joint".'
            )

    @property
    def is_plain(self) -> bool:
        return len(self.directions) == 1 and not self.hardness_strength

    def formula(
        self, formula: Formula, batch: RetrievalBatch, margin: float | None, distill_weight: float
    ) -> Share:
        q, p, scale = formula.leaves(batch.queries, batch.passages, batch.scale)
        runs, index = batch.runs, formula.index(batch.queries)
        # A text's "query" is the one in whose run it is. "is_first" is false for hard negatives.
        queries = {"x": q, "query": index, "is_first": torch.ones_like(index, dtype=torch.bool)}
        passages = {"x": p, "query": runs.spread(index), "is_first": runs.is_first}
        if batch.query_ids is not None:
            queries["query_id"], passages["query_id"] = (
                batch.query_ids,
                runs.spread(batch.query_ids),
            )
        if batch.passage_ids is not None:
            passages["passage_id"] = batch.passage_ids
        positives = {name: runs.first_rows(x) for name, x in passages.items()}
        if margin is not None:
            positives["limit"] = margin_threshold(q.detach(), positives["x"].detach(), margin)

        def term(direction: str) -> Term:
            def score(row: Any, column: Any, scale: Tensor) -> Tensor:
                dots = formula.dots(row["x"], column["x"])
                return self._logits(direction, row, column, dots, scale)

            rows = positives | {"x": q} if direction.startswith("query") else positives
            if direction.endswith("doc"):
                return Term(score, rows, passages, batch.passages.counts)
            return Term(score, rows, queries, batch.queries.counts)

        positive, terms = scale * (q * positives["x"]).sum(1), list(map(term, self.directions))
        if self.partition_mode == "joint":
            copies = 1 + ("doc_to_query" in self.directions)
            losses = formula.cross_entropy(positive, terms, scale, copies)
        else:
            losses = torch.stack([formula.cross_entropy(positive, [x], scale) for x in terms]).mean(
                0
            )
        if batch.teacher_scores is not None:
            teacher = runs.log_softmax(batch.teacher_scores)
            student = runs.log_softmax(scale * (runs.spread(q.T).T * p).sum(1))
            losses = losses + distill_weight * runs.sum(teacher.exp() * (teacher - student))
        return formula.share(losses, batch.queries.counts.total)

    def _logits(self, direction: str, row: Any, column: Any, dots: Tensor, scale: Tensor) -> Tensor:
        """A tile of one direction's negatives."""

        def same(name: str) -> Tensor:
            return row[name][:, None] == column[name]

        logits, is_own = scale * dots, same("query")
        dropped = is_own & column["is_first"] if direction == "query_to_doc" else is_own.clone()
        if "query_id" in column:
            dropped |= same("query_id") & column["is_first"]
        if "passage_id" in column:
            dropped |= same("passage_id")
        if "limit" in row:
            dropped |= (dots > row["limit"][:, None]) & ~is_own
        if direction == "query_to_doc" and self.hardness_strength:
            penalty = self.hardness_strength * dots.detach()
            if self.hardness_mode != "all_negatives":
                penalty *= is_own if self.hardness_mode == "hard_negatives" else ~is_own
            logits += penalty
        return logits.masked_fill_(dropped, -math.inf)
