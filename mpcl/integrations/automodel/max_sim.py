"""The loss of Automodel's multi-vector models."""

import math
from typing import Any

from torch import Tensor

from mpcl.comm import never_compiled
from mpcl.losses.common.call import Share
from mpcl.losses.common.formula import Formula, Term
from mpcl.losses.common.inputs import Inputs
from mpcl.losses.late_interaction import LateInteractionLoss, _repeating_first


class MaxSimLoss(LateInteractionLoss):
    """`LateInteractionLoss`, where no passage with the id of a query's positive is its negative."""

    @never_compiled
    def forward(  # type: ignore[override]
        self,
        queries: Tensor,
        passages: Tensor,
        logit_scale: float,
        *,
        query_mask: Tensor,
        passage_mask: Tensor,
        passage_counts: Any,
        passage_ids: Tensor,
    ) -> Tensor:
        masks = query_mask, passage_mask
        return self.run(queries, passages, logit_scale, *masks, passage_counts, ids=passage_ids)

    def _check(self, inputs: Inputs, *args: Any, ids: Any) -> Any:  # type: ignore[override]
        return super()._check(inputs, *args), inputs.ids("passage_ids", ids, "passages")

    def _formula(self, formula: Formula, checked: Any) -> Share:
        batch, ids = checked
        q, p, scale = formula.leaves(batch.queries, batch.passages, batch.scale)
        index = formula.index(batch.passages)
        target = batch.runs.first(index)
        queries: Any = {"x": q, "id": batch.runs.first(ids), "index": target}
        p = _repeating_first(p, formula.most("passage tokens"))
        passages: Any = {"x": p, "id": ids, "index": index}

        def max_sim(row: Any, column: Any, scale: Tensor) -> Tensor:
            dots = formula.dots(row["x"].flatten(0, 1), column["x"].flatten(0, 1))
            best = dots.view(*row["x"].shape[:2], *column["x"].shape[:2]).amax(3)
            is_other = row["index"][:, None] != column["index"]
            is_copy = is_other & (row["id"][:, None] == column["id"])
            return (scale * best.sum(1)).masked_fill(is_copy, -math.inf)

        term = Term(max_sim, queries, passages, batch.passages.counts, target)
        return formula.share(formula.cross_entropy(None, [term], scale), batch.queries.counts.total)
