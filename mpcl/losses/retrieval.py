"""InfoNCE for retrieval, with hard negatives, masks and distillation."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from mpcl.comm import Shard, never_compiled
from mpcl.kernels import CrossEntropy, Runs
from mpcl.losses.common.base import Arguments, Options
from mpcl.losses.common.call import Call, Share
from mpcl.losses.common.fused import PairwiseLoss
from mpcl.losses.common.inputs import Features, Inputs, Scalar
from mpcl.losses.common.logits import Ids, Logits, Product, logit_stats
from mpcl.losses.common.run_lengths import checked_runs, in_runs, with_joinable_counts
from mpcl.validation import number, one_of

DIRECTIONS = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")
HARDNESS_MODES = (None, "in_batch_negatives", "hard_negatives", "all_negatives")
_SETTINGS = (
    "all_pairs",
    "margin",
    "distill_weight",
    "directions",
    "partition_mode",
    "hardness_mode",
    "hardness_strength",
)


class _Batch(NamedTuple):
    queries: Features
    passages: Features
    scale: Scalar
    query_ids: Tensor | None
    passage_ids: Tensor | None
    teacher_scores: Tensor | None
    runs: Runs


class RetrievalLoss(PairwiseLoss[_Batch]):
    """Sets each query against every passage of every rank (Wang et al., 2022, arXiv:2207.02578).

    A query owns a *run* of passages: its positive, and then its hard negatives. With
    `S = logit_scale * queries @ passages.T`,

        L = mean over queries of -logsoftmax(S)[its positive].

    Ids keep repeats from becoming negatives. A term other than the positive is dropped when its
    other side is a query with this query's id, the positive of such a query, or a passage with the
    id of this query's positive.

    Args:
        all_pairs: Whether to use SimLM's `full_contrastive_loss`. It also sets the positive against
            the other queries, the query against the other queries, and the positive against the
            other positives. It cannot be combined with the options for directions and hardness.
        margin: If a term's dot product exceeds the positive's by more than this, it is dropped as a
            likely false negative. The query's own hard negatives always stay.
        distill_weight: The weight of the term that `teacher_scores` adds. That term is the mean
            over queries of KL(softmax(teacher) ‖ softmax(S)), both over the query's own run.
            SimLM's `kd_cont_loss_weight=c` is `distill_weight=1 / c`, with its
            `kd_labels.flatten()` as `teacher_scores`.
        directions: Which pairs the denominator holds, named as in sentence-transformers. Beside
            `"query_to_doc"`, `"query_to_query"` sets the query against the other queries.
            `"doc_to_query"` sets its positive against all queries, which counts the positive a
            second time. `"doc_to_doc"` sets its positive against every passage outside its run.
        partition_mode: `"joint"` puts all directions into one softmax, and `"per_direction"` takes
            the mean of one softmax for each.
        hardness_mode: Which of a query's negatives weigh more when they are hard:
            `"hard_negatives"`, `"in_batch_negatives"` or `"all_negatives"`.
        hardness_strength: The logits of those negatives grow by this times their detached dot
            product.
        **options: The [common options][Options].

    Examples:
        >>> queries, positives, negatives = torch.eye(4)[:2], torch.eye(4)[:2], torch.eye(4)[2:]
        >>> mpcl.RetrievalLoss()(queries, positives, 1.0, negatives=[negatives])  # log(1 + 3/e)
        tensor(0.7437)
    """

    positional = ("queries", "passages", "logit_scale")
    more_features = ("negatives",)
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
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options)
        self.all_pairs = bool(one_of("all_pairs", all_pairs, (True, False)))
        self.margin = None if margin is None else number("margin", margin)
        self.distill_weight = number("distill_weight", distill_weight, 0)
        if not isinstance(directions, tuple | list | set) or "query_to_doc" not in directions:
            raise ValueError(
                'directions must be a tuple that holds "query_to_doc", which has the positive; '
                f"got {directions!r}."
            )
        given = {one_of("each of directions", x, DIRECTIONS) for x in directions}
        self.directions = tuple(x for x in DIRECTIONS if x in given)
        self.partition_mode = one_of("partition_mode", partition_mode, ("joint", "per_direction"))
        self.hardness_mode = one_of("hardness_mode", hardness_mode, HARDNESS_MODES)
        self.hardness_strength = number("hardness_strength", hardness_strength, 0)
        if hardness_strength and not hardness_mode:
            raise ValueError(
                "hardness_strength needs a hardness_mode, which says where it applies."
            )
        if partition_mode != "joint" and given & {"query_to_query", "doc_to_doc"}:
            raise ValueError(
                'partition_mode="per_direction" needs the positive in every direction, which '
                '"query_to_query" and "doc_to_doc" lack. Use partition_mode="joint".'
            )
        if all_pairs and (len(given) > 1 or hardness_strength):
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
        negatives: Tensor | Sequence[Tensor] | None = None,
        passage_counts: Tensor | Sequence[int] | None = None,
        query_ids: Tensor | None = None,
        passage_ids: Tensor | None = None,
        teacher_scores: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of all ranks' queries, as a scalar.

        Args:
            queries: This rank's queries, `[Q, width]`. Ranks may differ in Q.
            passages: With `negatives`, each query's positive, `[Q, width]`. Without them,
                `[P, width]`, one run after another. Mind that order: all positives followed by all
                negatives has the same shape, and would train on the wrong pairs.
            logit_scale: The multiplier of the dot products, as a number or a one-element tensor. It
                is the reciprocal of the temperature.
            negatives: Each query's k hard negatives, as `[Q, k, width]` or as a list of k tensors
                `[Q, width]`.
            passage_counts: The length of each query's run, as a list or a tensor `[Q]`. By default
                the runs are equally long.
            query_ids: An int64 tensor `[Q]`, in which equal ids mark the same query.
            passage_ids: An int64 tensor `[P]`, in which equal ids mark the same passage. With
                `negatives` it is `[Q, 1 + k]`, the positive first.
            teacher_scores: A teacher's score of each passage for its own query, `[P]`. With
                `negatives` it is `[Q, 1 + k]`, the positive first.
        """
        return self.run(
            Call(self),
            queries,
            passages,
            logit_scale,
            negatives=negatives,
            passage_counts=passage_counts,
            query_ids=query_ids,
            passage_ids=passage_ids,
            teacher_scores=teacher_scores,
        )

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        return super().merge(with_joinable_counts(microbatches))

    def rows_stand_alone(self) -> bool:
        return len(self.directions) == 1 and not self.all_pairs

    def _compute(self, logits: Logits, batch: _Batch) -> Share:
        runs, own = logits.runs, logits.own_columns
        # The labels are each query's own run. Its hard negatives count whatever the margin.
        run_logits, row_lse, apart_lse, sums = logits.logsumexp()
        run_logits, weighted = self._with_hardness(logits, run_logits)
        counted, is_negative = weighted, ~runs.is_first if self.options["stats"] else None
        if batch.passage_ids is not None:
            counted, is_negative = _without_copies(weighted, runs, batch.passage_ids[own])
        if "doc_to_query" in self.directions and not logits.extra_apart:
            # The positive stands twice in the denominator.
            entropy = logits.cross_entropy(
                torch.where(runs.is_first, counted + math.log(2), counted), row_lse
            )
            entropy = entropy._replace(loss=entropy.loss + math.log(2))
        else:
            entropy = logits.cross_entropy(counted, row_lse)
        softmaxes, second = 1 + logits.extra_apart, None
        if logits.extra_apart:  # both softmaxes have the same positive
            second = logits.cross_entropy(
                runs.first(run_logits).contiguous(), apart_lse, logits.extra[0].runs
            )
            entropy.label_grad.index_add_(1, runs.starts, second.label_grad)
            entropy.loss.add_(second.loss)
        if batch.teacher_scores is not None:
            teacher, weight = batch.teacher_scores[own], softmaxes * self.distill_weight
            entropy = _with_distillation(entropy, run_logits, teacher, runs, weight)
        logits.softmax_backward(entropy.label_grad, entropy.softmax, second and second.softmax)

        stats = logit_stats(logits, weighted, sums, is_negative)
        share = logits.to_share(entropy.loss.sum(1), softmaxes * batch.queries.counts.total, stats)
        for positives in (
            share.grads.keys() - {batch.queries, batch.passages} if logits.extra else ()
        ):
            share.grads[batch.passages].index_add_(0, runs.starts, share.grads.pop(positives))
        return share

    def _with_hardness(self, logits: Logits, run_logits: Tensor) -> tuple[Tensor, Tensor]:
        """The runs' own logits, without the hard negatives' penalty and with it."""
        if not self.hardness_strength:
            return run_logits, run_logits
        penalty = self.hardness_strength * logits.label_dots()
        plain = run_logits - penalty if logits.hardness else run_logits
        if self.hardness_mode == "in_batch_negatives":
            return plain, plain
        return plain, torch.where(logits.runs.is_first, plain, plain + penalty)

    def _logits(self, call: Call, batch: _Batch) -> Logits:
        queries, passages, runs, ids = batch.queries, batch.passages, batch.runs, []
        if batch.passage_ids is not None:
            ids.append(
                Ids(runs.first(batch.passage_ids), Shard(batch.passage_ids, passages.counts))
            )
        if batch.query_ids is not None:
            # Another query with this one's id has its positive masked, but not its hard negatives.
            of_passages = (runs.spread(batch.query_ids), runs.is_first)
            ids.append(Ids(batch.query_ids, *(Shard(x, passages.counts) for x in of_passages)))
        product = Product(queries, passages, runs, ids)
        return Logits(
            call,
            product,
            batch.scale,
            drop_matches=True,
            margin=self.margin,
            extra=() if self.rows_stand_alone() else self._further_terms(batch, product),
            extra_apart=self.partition_mode != "joint" and len(self.directions) > 1,
            hardness=0.0 if self.hardness_mode == "hard_negatives" else self.hardness_strength,
        )

    def _further_terms(self, batch: _Batch, query_to_doc: Product) -> list[Product]:
        """Those of a query's denominator beside its passages."""
        queries, runs = batch.queries, batch.runs
        rows = runs.first_rows(batch.passages.rows)
        positives = replace(batch.passages, rows=rows, counts=queries.counts, source=None)
        diagonal = Runs(runs.rows, runs.rows, runs.device)

        def as_ids(x: Tensor | None) -> list[Ids]:
            return [] if x is None else [Ids(x, Shard(x, queries.counts))]

        same_query = as_ids(batch.query_ids)
        terms = {
            "doc_to_query": Product(positives, queries, diagonal, same_query),
            "query_to_query": Product(queries, queries, diagonal, same_query),
            "doc_to_doc": query_to_doc._replace(a=positives),
        }
        if not self.all_pairs:
            return [terms[direction] for direction in self.directions[1:]]
        same_positive = as_ids(None if batch.passage_ids is None else runs.first(batch.passage_ids))
        terms["doc_to_doc"] = Product(positives, positives, diagonal, same_query + same_positive)
        return list(terms.values())

    def _check(
        self,
        inputs: Inputs,
        queries: Any,
        passages: Any,
        logit_scale: Any,
        *,
        negatives: Any = None,
        passage_counts: Any = None,
        query_ids: Any = None,
        passage_ids: Any = None,
        teacher_scores: Any = None,
    ) -> _Batch:
        for name in _SETTINGS:
            inputs.settings[name] = getattr(self, name)
        if negatives is not None:
            passages, passage_ids, teacher_scores = in_runs(
                inputs,
                queries,
                passages,
                negatives,
                passage_counts,
                passage_ids=passage_ids,
                teacher_scores=teacher_scores,
            )
        queries, passages = inputs.features(queries=queries, passages=passages)
        return _Batch(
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
