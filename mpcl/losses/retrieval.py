"""InfoNCE for retrieval, with hard negatives, masks and distillation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import DEFAULT_TIMEOUT, GroupLike
from mpcl.kernels import ExpSums, Tally
from mpcl.losses.base import Arguments, Scorer
from mpcl.losses.call import Call, Solution
from mpcl.losses.inputs import Inputs
from mpcl.losses.once import RowScorer, open_without_rows
from mpcl.losses.options import Folder, Options, number, one_of
from mpcl.losses.pairwise import PairwiseLoss, Softmax, logit_stats, solution_of
from mpcl.losses.retrieval_blocks import RetrievalBlocks, passage_columns
from mpcl.losses.runs import Runs, are_invalid, invalid_lengths_message, run_lengths


class RetrievalLoss(PairwiseLoss):
    """Each query against every passage of every rank (Wang et al., 2022, arXiv:2207.02578).

    A query owns a run of passages: its positive, then its hard negatives. With
    S = logit_scale * queries @ passages.T,

        L = mean over queries of -logsoftmax(S)[its positive].

    A term other than the positive is dropped when its other side is a query with this query's id,
    the positive of such a query, or a passage with the id of this query's positive.

    Args:
        all_pairs: adds to the denominator the positive against the other queries, the query
            against the other queries, and the positive against the other positives.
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

    def __init__(
        self,
        *,
        all_pairs: bool = False,
        margin: float | None = None,
        distill_weight: float = 1.0,
        group: GroupLike = None,
        exchange: str = "auto",
        grad_reduction: str = "mean",
        backend: str = "auto",
        handshake: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        on_nonfinite: str = "propagate",
        dump_dir: Folder = None,
        stats: bool = False,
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
        return self._run(
            queries=queries,
            passages=passages,
            logit_scale=logit_scale,
            passage_counts=passage_counts,
            query_ids=query_ids,
            passage_ids=passage_ids,
            teacher_scores=teacher_scores,
        )

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        paired = all(("queries" in x) == ("passages" in x) for x in microbatches)
        return super().merge([_with_counts(x, paired) for x in microbatches])

    def rows_stand_alone(self) -> bool:
        return not self.all_pairs

    def scorer(self, others: Arguments) -> Scorer:
        passages = others["passages"]
        per_query = (others[name] for name in ("passage_counts", "query_ids") if name in others)
        given = dict.fromkeys(("passage_counts", "query_ids", "passage_ids", "teacher_scores"))
        call = open_without_rows(self, given | dict(others), len(next(per_query, passages)))
        runs = Runs(call["passage_counts"], len(passages))
        starts = [*runs.first.tolist(), len(passages)]

        def rows_of(queries: slice) -> dict[str, slice]:
            own = slice(starts[queries.start], starts[queries.stop])
            by_query = dict.fromkeys(("queries", "passage_counts", "query_ids"), queries)
            return by_query | dict.fromkeys(("passages", "passage_ids", "teacher_scores"), own)

        remedy = "Give passage_counts with the passages, unless each query has one passage."
        return RowScorer(self, call, passage_columns(call, runs), rows_of, remedy)

    def _check(self, inputs: Inputs) -> None:
        super()._check(inputs)
        inputs.ids("query_ids", "queries")
        inputs.ids("passage_ids", "passages")
        inputs.scores("teacher_scores", "passages")
        for name in ("all_pairs", "margin", "distill_weight"):
            inputs.terms[name] = getattr(self, name)
        queries, passages = inputs.row_counts.values()
        lengths = run_lengths(inputs.given["passage_counts"], queries, passages)
        if inputs.given["passage_counts"] is not None:
            inputs.rule_out(are_invalid(lengths, passages), invalid_lengths_message(passages))
        inputs.tensors["passage_counts"] = lengths.to(inputs.device, non_blocking=lengths.is_cpu)

    def _solve(self, call: Call) -> Solution:
        queries, passage_ids = call["queries"], call.get("passage_ids")
        runs = Runs(call["passage_counts"], len(call["passages"]))
        blocks = RetrievalBlocks(call, runs, self.all_pairs, self.margin)
        buffers = self._gradient_buffers(call, scale_needs_both=self.all_pairs)
        kernel = self._kernel_type(call.inputs)(queries, blocks.logit_count() if buffers else 0)

        # Pass one sums each query's terms outside its own run.
        sums = ExpSums.of_nothing(len(queries), call.zero)
        kept, kept_logits = call.zero.new_zeros(2, len(queries))
        tally = Tally(kept=kept, kept_logits=kept_logits) if self.options.stats else Tally()
        for block, _, _ in blocks.visits():
            kernel.softmax_sums(block, sums, None, tally)

        # Its own hard negatives join them, whatever the margin.
        logits, is_negative = blocks.own_logits, ~runs.is_first
        if passage_ids is not None:
            is_negative = passage_ids != passage_ids[runs.first][runs.owner]
        negatives = torch.where(is_negative, logits, -torch.inf)
        peak = torch.maximum(sums.peak, runs.max(negatives))
        terms = (negatives - peak[runs.owner]).exp()
        sums = ExpSums(peak, sums.total * (sums.peak - peak).exp() + runs.sum(terms))

        softmax = Softmax.of(logits[runs.first], sums)
        loss = softmax.loss.sum()
        probabilities = terms * softmax.slopes.log_weight.exp()[runs.owner]
        own_gradient = torch.where(runs.is_first, -softmax.miss[runs.owner], probabilities)
        if (teacher_scores := call.get("teacher_scores")) is not None:
            teacher, student = runs.log_softmax(teacher_scores), runs.log_softmax(logits)
            loss += self.distill_weight * (teacher.exp() * (teacher - student)).sum()
            own_gradient += self.distill_weight * (student.exp() - teacher.exp())

        # Pass two turns each tile into the gradient of its logits, and then of the features.
        for block, of_passages, sinks in blocks.visits(buffers) if buffers else ():
            owned = own_gradient if of_passages else None
            kernel.softmax_gradients(block, softmax.slopes, None, owned, 0.0, sinks)

        solution = solution_of(call, loss, buffers, max(call.total("queries"), 1), self.all_pairs)
        if self.options.stats:
            solution.stats = logit_stats(
                (logits[runs.first].sum(), len(queries)),
                (kept_logits.sum() + (logits * is_negative).sum(), kept.sum() + is_negative.sum()),
                len(queries),
            )
        return solution


def _with_counts(arguments: Arguments, paired: bool) -> Arguments:
    """`passage_counts` as a tensor. `paired`: each microbatch holds its own queries' passages."""
    counts = arguments.get("passage_counts")
    if not (paired and "queries" in arguments):
        if counts is None:
            return arguments
        return {**arguments, "passage_counts": run_lengths(counts, len(counts), 2**62)}
    # Runs that are equal within each microbatch may still differ between them.
    queries, passages = arguments["queries"], len(arguments["passages"])
    lengths = run_lengths(counts, len(queries), passages)
    lengths = lengths.to(queries.device, non_blocking=lengths.is_cpu)
    # Wrong counts in two microbatches must not cancel out.
    return {**arguments, "passage_counts": lengths * ~are_invalid(lengths, passages)}
