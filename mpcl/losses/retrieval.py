"""InfoNCE for retrieval, with hard negatives, masks and distillation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import DEFAULT_TIMEOUT, GroupLike, Shard, never_compiled
from mpcl.kernels import CrossEntropy, Runs
from mpcl.losses.common.base import Arguments
from mpcl.losses.common.call import Call, Share
from mpcl.losses.common.formula import refuse_triton, solve
from mpcl.losses.common.inputs import Inputs
from mpcl.losses.common.logits import Logits, Product
from mpcl.losses.common.masks import Ids
from mpcl.losses.common.options import Folder, Options, number, one_of
from mpcl.losses.common.pairwise import PairwiseLoss
from mpcl.losses.common.run_lengths import checked_runs, with_joinable_counts
from mpcl.losses.common.stats import logit_stats
from mpcl.losses.retrieval_directions import Directions, RetrievalBatch


class RetrievalLoss(PairwiseLoss[RetrievalBatch]):
    """Each query against every passage of every rank (Wang et al., 2022, arXiv:2207.02578).

    A query owns a run of passages: its positive, then its hard negatives. With
    S = logit_scale * queries @ passages.T,

        L = mean over queries of -logsoftmax(S)[its positive].

    A term other than the positive is dropped when its other side is a query with this query's id,
    the positive of such a query, or a passage with the id of this query's positive.

    Args:
        directions: as in sentence-transformers. Beside "query_to_doc", the denominator may hold
            "query_to_query", the query against the other queries; "doc_to_query", its positive
            against all queries, which counts the positive a second time; and "doc_to_doc", its
            positive against every passage outside its own run.
        partition_mode: "joint" is one softmax, and "per_direction" the mean of one for each.
        hardness_mode, hardness_strength: adds the strength times the detached dot product to the
            query's logits of its "hard_negatives", of the "in_batch_negatives" or "all_negatives".
        all_pairs: SimLM's formula, which excludes those. It adds the positive against the other
            queries, the query against the other queries, and the positive against the other
            positives.
        margin: drops a term whose dot product exceeds the positive's by more than this, as a
            likely false negative. The query's own hard negatives always stay.
        distill_weight: with `teacher_scores`, the weight of the mean over queries of
            KL(softmax(teacher) ‖ softmax(S)), both over the query's own run.

    The other options are common to the losses: see docs/losses.md.

    Shapes:
        queries: [Q, width]. passages: [P, width], run by run. Ranks may differ in Q and P.
        logit_scale: a number or a one-element tensor, already exponentiated.
        passage_counts: Q run lengths, as a list or a tensor. By default the runs are equal.
        query_ids: int64 [Q]. passage_ids: int64 [P]. teacher_scores: [P]. Each is optional.

    Example:
        >>> passages = torch.eye(3)  # the first query has a hard negative, the second has none
        >>> loss = RetrievalLoss()(passages[[0, 2]], passages, 1.0, passage_counts=[2, 1])
        >>> round(loss.item(), 4)  # log(1 + 2/e)
        0.5514
    """

    positional = ("queries", "passages", "logit_scale")
    once_remedy = "Give passage_counts with the passages, unless each query has one passage."

    def __init__(
        self,
        *,
        all_pairs: bool = False,
        margin: float | None = None,
        distill_weight: float = 1.0,
        directions: Sequence[str] = ("query_to_doc",),
        partition_mode: str = "joint",
        hardness_mode: str | None = None,
        hardness_strength: float = 0.0,
        group: GroupLike = None,
        exchange: str = "auto",
        grad_reduction: str = "mean",
        backend: str = "auto",
        handshake: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        on_nonfinite: str = "propagate",
        dump_dir: Folder = None,
        stats: bool | str = False,
    ) -> None:
        options = Options(
            group=group,
            exchange=exchange,
            grad_reduction=grad_reduction,
            backend=backend,
            handshake=handshake,
            timeout=timeout,
            on_nonfinite=on_nonfinite,
            dump_dir=dump_dir,
            stats=stats,
        )
        super().__init__(options)
        self.all_pairs = bool(one_of("all_pairs", all_pairs, (True, False)))
        self.margin = None if margin is None else number("margin", margin)
        self.distill_weight = number("distill_weight", distill_weight, 0)
        self.recipe = Directions(directions, partition_mode, hardness_mode, hardness_strength)
        if not self.is_fused:
            refuse_triton(options, "RetrievalLoss with directions or hardness")
            if self.all_pairs:
                raise ValueError(
                    "all_pairs is SimLM's formula, and excludes directions and hardness. "
                    "Use one or the other."
                )

    @never_compiled
    def forward(
        self,
        queries: Tensor,
        passages: Tensor,
        logit_scale: Tensor | float,
        *,
        passage_counts: Tensor | Sequence[int] | None = None,
        query_ids: Tensor | None = None,
        passage_ids: Tensor | None = None,
        teacher_scores: Tensor | None = None,
    ) -> Tensor:
        return self.run(
            Call(self),
            queries,
            passages,
            logit_scale,
            passage_counts=passage_counts,
            query_ids=query_ids,
            passage_ids=passage_ids,
            teacher_scores=teacher_scores,
        )

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        return super().merge(with_joinable_counts(microbatches))

    @property
    def is_fused(self) -> bool:
        return self.recipe.is_plain

    def rows_stand_alone(self) -> bool:
        return self.is_fused and not self.all_pairs

    def run(self, call: Call, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_fused:
            return super().run(call, *args, **kwargs)
        batch = self._open(call, *args, **kwargs)
        return solve(
            call, lambda x: self.recipe.formula(x, batch, self.margin, self.distill_weight)
        )

    def _compute(self, logits: Logits, batch: RetrievalBatch) -> Share:
        runs, own = logits.runs, logits.own_columns
        # The labels are each query's own run. Its hard negatives count whatever the margin.
        run_logits, row_lse, _, sums = logits.logsumexp()
        counted, is_negative = run_logits, ~runs.is_first if self.options.stats else None
        if batch.passage_ids is not None:
            counted, is_negative = _without_copies(run_logits, runs, batch.passage_ids[own])
        entropy = logits.cross_entropy(counted, row_lse)
        if batch.teacher_scores is not None:
            teacher = batch.teacher_scores[own]
            entropy = _with_distillation(entropy, run_logits, teacher, runs, self.distill_weight)
        logits.softmax_backward(entropy.label_grad, entropy.softmax)

        stats = logit_stats(logits, run_logits, sums, is_negative)
        share = logits.to_share(entropy.loss.sum(1), batch.queries.counts.total, stats)
        if self.all_pairs and batch.passages in share.grads:
            positives_grad = share.grads.pop(logits.extra[0].a)
            share.grads[batch.passages].index_add_(0, runs.starts, positives_grad)
        return share

    def _logits(self, call: Call, batch: RetrievalBatch) -> Logits:
        queries, passages, runs, ids = batch.queries, batch.passages, batch.runs, []
        if batch.passage_ids is not None:
            ids.append(
                Ids(runs.first(batch.passage_ids), Shard(batch.passage_ids, passages.counts))
            )
        if batch.query_ids is not None:
            # Another query with this one's id has its positive masked, but not its hard negatives.
            of_passages = (runs.spread(batch.query_ids), runs.is_first)
            ids.append(Ids(batch.query_ids, *(Shard(x, passages.counts) for x in of_passages)))
        return Logits(
            call,
            Product(queries, passages, ids),
            runs,
            batch.scale,
            drop_matches=True,
            margin=self.margin,
            extra=_all_pairs(batch) if self.all_pairs else (),
        )

    def _check(
        self,
        inputs: Inputs,
        queries: Any,
        passages: Any,
        logit_scale: Any,
        *,
        passage_counts: Any = None,
        query_ids: Any = None,
        passage_ids: Any = None,
        teacher_scores: Any = None,
    ) -> RetrievalBatch:
        for name in ("all_pairs", "margin", "distill_weight", "recipe"):
            inputs.settings[name] = getattr(self, name)
        queries, passages = inputs.features(queries=queries, passages=passages)
        return RetrievalBatch(
            queries,
            passages,
            inputs.scalar("logit_scale", logit_scale),
            inputs.ids("query_ids", query_ids, "queries"),
            inputs.ids("passage_ids", passage_ids, "passages"),
            inputs.scores("teacher_scores", teacher_scores, "passages"),
            checked_runs(inputs, passage_counts, len(queries.rows), len(passages.rows)),
        )

    def _count_rows(self, others: Arguments) -> int:
        per_query = (others[name] for name in ("passage_counts", "query_ids") if name in others)
        return len(next(per_query, others["passages"]))


def _without_copies(run_logits: Tensor, runs: Runs, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Masks hard negatives that have their positive's id. Also returns which negatives remain."""
    is_negative = ids != runs.spread(runs.first(ids))
    # Finite, since an infinite label makes the loss NaN. 0 * logit keeps a NaN that is there.
    masked = 0 * run_logits + torch.finfo(run_logits.dtype).min
    return torch.where(is_negative | runs.is_first, run_logits, masked), is_negative


def _with_distillation(
    entropy: CrossEntropy, run_logits: Tensor, teacher_scores: Tensor, runs: Runs, weight: float
) -> CrossEntropy:
    """Adds weight * KL(softmax(teacher) ‖ softmax(student)), both over each query's own run."""
    teacher, student = runs.log_softmax(teacher_scores), runs.log_softmax(run_logits)
    return entropy._replace(
        loss=entropy.loss + weight * runs.sum(teacher.exp() * (teacher - student)),
        label_grad=entropy.label_grad + weight * (student.exp() - teacher.exp()),
    )


def _all_pairs(batch: RetrievalBatch) -> list[Product]:
    """SimLM's further terms of a query's denominator."""
    queries, runs = batch.queries, batch.runs
    rows = runs.first_rows(batch.passages.rows)
    positives = replace(batch.passages, rows=rows, counts=queries.counts, source=None)

    def as_ids(x: Tensor | None) -> list[Ids]:
        return [] if x is None else [Ids(x, Shard(x, queries.counts))]

    same_query = as_ids(batch.query_ids)
    same_positive = as_ids(None if batch.passage_ids is None else runs.first(batch.passage_ids))
    return [
        Product(positives, queries, same_query),
        Product(queries, queries, same_query),
        Product(positives, positives, same_query + same_positive),
    ]
