"""ColBERT's loss, on a feature for each token."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcl.comm import never_compiled
from mpcl.kernels import Runs
from mpcl.losses.common import tokens
from mpcl.losses.common.base import Arguments
from mpcl.losses.common.call import Share
from mpcl.losses.common.formula import Formula, FormulaLoss, Term
from mpcl.losses.common.inputs import Features, Inputs, Scalar
from mpcl.losses.common.options import one_of
from mpcl.losses.common.run_lengths import checked_runs, with_joinable_counts


class _Batch(NamedTuple):
    """A masked token of a query is zero. One of a passage is a copy of a real one."""

    queries: Features
    passages: Features
    scale: Scalar
    query_lengths: Tensor
    runs: Runs


class LateInteractionLoss(FormulaLoss[_Batch]):
    """InfoNCE on ColBERT's scores (Khattab and Zaharia, 2020, arXiv:2004.12832).

        S[i, j] = logit_scale * Σ over query i's tokens of the best dot product with passage j's,
        L = mean over queries of -logsoftmax(S)[its positive].

    Args:
        normalize_scores: divides a query's scores by its number of tokens.
        common: the options of docs/losses.md.

    Shapes:
        queries, passages: [rows, tokens, width], the passages run by run as in `RetrievalLoss`.
            Ranks and microbatches may differ in rows and in tokens.
        query_mask, passage_mask: [rows, tokens], true on the tokens that take part. A text
            without one scores 0.

    Example:
        >>> tokens = torch.eye(4).view(2, 2, 4)
        >>> round(LateInteractionLoss()(tokens, tokens, 0.5).item(), 4)  # log(1 + 1/e)
        0.3133
    """

    positional = ("queries", "passages", "logit_scale")

    def __init__(self, *, normalize_scores: bool = False, **common: Any) -> None:
        super().__init__(**common)
        self.normalize_scores = one_of("normalize_scores", normalize_scores, (True, False))

    @never_compiled
    def forward(
        self,
        queries: Tensor,
        passages: Tensor,
        logit_scale: Tensor | float,
        *,
        query_mask: Tensor | None = None,
        passage_mask: Tensor | None = None,
        passage_counts: Tensor | Sequence[int] | None = None,
    ) -> Tensor:
        return self.run(queries, passages, logit_scale, query_mask, passage_mask, passage_counts)

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        microbatches = tokens.padded_alike(microbatches, "queries", "query_mask")
        microbatches = tokens.padded_alike(microbatches, "passages", "passage_mask")
        return super().merge(with_joinable_counts(microbatches))

    def _formula(self, formula: Formula, batch: _Batch) -> Share:
        q, p, scale = formula.leaves(batch.queries, batch.passages, batch.scale)
        runs, index = batch.runs, formula.index(batch.queries)
        weight = 1 / batch.query_lengths.clamp(min=1).to(q.dtype)
        weight = weight if self.normalize_scores else torch.ones_like(weight)
        queries = {"x": q, "weight": weight, "of": index}
        passages = {
            "x": tokens.repeating_first(p, formula.most("passage tokens")),
            "of": torch.where(runs.is_first, runs.spread(index), -1),
        }

        def max_sim(row: Any, column: Any, scale: Tensor) -> Tensor:
            dots = formula.dots(row["x"].flatten(0, 1), column["x"].flatten(0, 1))
            best = dots.view(*row["x"].shape[:2], *column["x"].shape[:2]).amax(3)
            logits = scale * row["weight"][:, None] * best.sum(1)
            return logits.masked_fill_(row["of"][:, None] == column["of"], -math.inf)

        positive = scale * weight * (q @ runs.first_rows(p).mT).amax(2).sum(1)
        negatives = Term(max_sim, queries, passages, batch.passages.counts)
        losses = formula.cross_entropy(positive, [negatives], scale)
        return formula.share(losses, batch.queries.counts.total)

    def _check(
        self, inputs: Inputs, q: Any, p: Any, scale: Any, q_mask: Any, p_mask: Any, counts: Any
    ) -> _Batch:
        inputs.settings["normalize_scores"] = self.normalize_scores
        tokens.check(inputs, "queries", q, "query_mask", q_mask)
        tokens.check(inputs, "passages", p, "passage_mask", p_mask)
        q, lengths = tokens.zeroed(q, q_mask)
        queries, passages = inputs.features(3, queries=q, passages=tokens.filled(p, p_mask))
        inputs.sizes["passage tokens"] = p.shape[1]
        runs = checked_runs(inputs, counts, len(q), len(p))
        return _Batch(queries, passages, inputs.scalar("logit_scale", scale), lengths, runs)
