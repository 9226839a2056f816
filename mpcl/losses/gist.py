"""InfoNCE whose false negatives a guide model takes out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from mpcl.comm import never_compiled
from mpcl.kernels import Runs, dots, margin_threshold
from mpcl.losses.common.base import Arguments, Options
from mpcl.losses.common.call import Share
from mpcl.losses.common.formula import Formula, FormulaLoss, Term
from mpcl.losses.common.inputs import Features, Inputs, Scalar
from mpcl.losses.common.run_lengths import checked_runs, with_joinable_counts
from mpcl.validation import number, one_of


class _Batch(NamedTuple):
    queries: Features
    passages: Features
    scale: Scalar
    guide_queries: Tensor
    guide_passages: Tensor
    runs: Runs


class GistLoss(FormulaLoss[_Batch]):
    """GISTEmbed (Solatorio, 2024, arXiv:2402.16829), as sentence-transformers' `GISTEmbedLoss`.

        L = mean over queries of -log(exp(positive) / (exp(positive) + Σ exp(term))).

    A query's terms are its logits against all other passages, and optionally against the other
    queries. A second model, the guide, finds the false negatives: a term is dropped where the
    guide's dot product exceeds that of the guide's positive less the margin.

    Args:
        margin: How far below the guide's positive a term must score in order to stay.
        margin_strategy: `"absolute"` takes the margin as it is, and `"relative"` multiplies it by
            the absolute value of the guide's positive.
        contrast_anchors: Whether the query also stands against the other queries.
        contrast_positives: Whether its positive also stands against the other positives.
        **options: The [common options][Options].

    Examples:
        >>> x, same = torch.eye(2), torch.ones(2, 1)  # to this guide all texts are alike
        >>> mpcl.GistLoss(margin=0.1)(x, x, 1.0, guide_queries=same, guide_passages=same)
        tensor(0.)
    """

    positional = ("queries", "passages", "logit_scale")

    def __init__(
        self,
        *,
        margin: float = 0.0,
        margin_strategy: str = "absolute",
        contrast_anchors: bool = True,
        contrast_positives: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.margin = number("margin", margin)
        self.margin_strategy = one_of("margin_strategy", margin_strategy, ("absolute", "relative"))
        self.contrast_anchors = one_of("contrast_anchors", contrast_anchors, (True, False))
        self.contrast_positives = one_of("contrast_positives", contrast_positives, (True, False))

    @never_compiled
    def forward(
        self,
        queries: Tensor,
        passages: Tensor,
        logit_scale: Tensor | float,
        *,
        guide_queries: Tensor,
        guide_passages: Tensor,
        passage_counts: Tensor | Sequence[int] | None = None,
    ) -> Tensor:
        """Return the loss of all ranks' queries, as a scalar.

        Args:
            queries: This rank's queries, `[Q, width]`. Ranks may differ in Q.
            passages: `[P, width]`, in runs: a query's positive, and then its hard negatives.
            logit_scale: The multiplier of the dot products, as a number or a one-element tensor.
            guide_queries: The guide's features of the queries, `[Q, guide's width]`. They get no
                gradient.
            guide_passages: The guide's features of the passages, `[P, guide's width]`. They get no
                gradient either.
            passage_counts: The length of each query's run, as a list or a tensor `[Q]`. By default
                the runs are equally long.
        """
        return self.run(
            queries, passages, logit_scale, guide_queries, guide_passages, passage_counts
        )

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        return super().merge(with_joinable_counts(microbatches))

    def _formula(self, formula: Formula, batch: _Batch) -> Share:
        q, p, scale = formula.leaves(batch.queries, batch.passages, batch.scale)
        runs, index, counts = batch.runs, formula.index(batch.queries), batch.queries.counts
        # "of" is the query that a text is, or is the positive of.
        queries = {"x": q, "guide": batch.guide_queries, "of": index}
        of_passages = torch.where(runs.is_first, runs.spread(index), -1)
        passages = {"x": p, "guide": batch.guide_passages, "of": of_passages}
        positives = {name: runs.first_rows(x) for name, x in passages.items()}
        limit = margin_threshold(queries["guide"], positives["guide"], 0.0)
        limit -= self.margin * (limit.abs() if self.margin_strategy == "relative" else 1)

        def guided(row: Any, column: Any, scale: Tensor) -> Tensor:
            is_false_negative = dots(row["guide"], column["guide"]) > row["limit"][:, None]
            is_own = row["of"][:, None] == column["of"]
            logits = scale * formula.dots(row["x"], column["x"])
            return logits.masked_fill_(is_false_negative | is_own, -math.inf)

        terms = [Term(guided, queries | {"limit": limit}, passages, batch.passages.counts)]
        if self.contrast_anchors:
            terms.append(Term(guided, queries | {"limit": limit}, queries, counts))
        if self.contrast_positives:
            terms.append(Term(guided, positives | {"limit": limit}, positives, counts))
        positive = scale * (q * positives["x"]).sum(1)
        return formula.share(formula.cross_entropy(positive, terms, scale), counts.total)

    def _check(
        self, inputs: Inputs, q: Any, p: Any, scale: Any, guide_q: Any, guide_p: Any, counts: Any
    ) -> _Batch:
        for name in ("margin", "margin_strategy", "contrast_anchors", "contrast_positives"):
            inputs.settings[name] = getattr(self, name)
        queries, passages = inputs.features(queries=q, passages=p)
        guide_q, guide_p = inputs.constant_features(guide_queries=guide_q, guide_passages=guide_p)
        runs = checked_runs(inputs, counts, len(q), len(p))
        return _Batch(
            queries, passages, inputs.scalar("logit_scale", scale), guide_q, guide_p, runs
        )
