"""SimCLR's loss."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcl.comm import RowCounts, never_compiled
from mpcl.losses.common.call import Share
from mpcl.losses.common.formula import Formula, FormulaLoss, Term
from mpcl.losses.common.inputs import Features, Inputs, Scalar, check_same_rows


class _Batch(NamedTuple):
    a: Features
    b: Features
    scale: Scalar


class NTXentLoss(FormulaLoss[_Batch]):
    """Each of 2N views against the other 2N - 1 (Chen et al., 2020, arXiv:2002.05709).

    With V the views of both kinds, and S = logit_scale * V @ V.T without its diagonal,

        L = mean over the views of -logsoftmax(S)[the sample's other view].

    Its options are those common to the losses: see docs/losses.md.

    Shapes:
        view_a, view_b: [rows, width]. Ranks may differ in rows.
        logit_scale: a number or a one-element tensor, the reciprocal of the temperature.

    Example:
        >>> round(NTXentLoss()(torch.eye(2), torch.eye(2), 1.0).item(), 4)  # log(1 + 2/e)
        0.5514
    """

    positional = ("view_a", "view_b", "logit_scale")

    @never_compiled
    def forward(self, view_a: Tensor, view_b: Tensor, logit_scale: Tensor | float) -> Tensor:
        return self.run(view_a, view_b, logit_scale)

    def _formula(self, formula: Formula, batch: _Batch) -> Share:
        a, b, scale = formula.leaves(*batch)
        views = {"x": torch.cat([a, b]), "sample": formula.index(batch.a).repeat(2)}
        counts = RowCounts([2 * rows for rows in batch.a.counts.per_rank])

        def of_other_samples(row: Any, column: Any, scale: Tensor) -> Tensor:
            logits = scale * formula.dots(row["x"], column["x"])
            return logits.masked_fill_(row["sample"][:, None] == column["sample"], -math.inf)

        positive = (scale * (a * b).sum(1)).repeat(2)
        losses = formula.cross_entropy(
            positive, [Term(of_other_samples, views, views, counts)], scale
        )
        return formula.share(losses, counts.total)

    def _check(self, inputs: Inputs, view_a: Any, view_b: Any, logit_scale: Any) -> _Batch:
        a, b = inputs.features(view_a=view_a, view_b=view_b)
        check_same_rows("view_a", view_a, "view_b", view_b)
        return _Batch(a, b, inputs.scalar("logit_scale", logit_scale))
