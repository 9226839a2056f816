"""ColBERT's loss, on a feature for each token."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcl.comm import never_compiled
from mpcl.kernels import Runs, Side
from mpcl.losses.common.base import Arguments, Options
from mpcl.losses.common.call import Share
from mpcl.losses.common.formula import Formula, FormulaLoss, Term
from mpcl.losses.common.inputs import Features, Inputs, Scalar
from mpcl.losses.common.run_lengths import checked_runs, with_joinable_counts
from mpcl.validation import describe, one_of


class _Batch(NamedTuple):
    """A masked token of a query is zero. One of a passage is a copy of a real one."""

    queries: Features
    passages: Features
    scale: Scalar
    query_lengths: Tensor
    runs: Runs
    ids: Tensor | None


class LateInteractionLoss(FormulaLoss[_Batch]):
    """InfoNCE on ColBERT's scores (Khattab and Zaharia, 2020, arXiv:2004.12832).

        S[i, j] = logit_scale * Σ over query i's tokens of the best dot product with passage j's,
        L = mean over queries of -logsoftmax(S)[its positive].

    Args:
        normalize_scores: Whether to divide a query's scores by its number of tokens.
        **options: The [common options][Options].

    Examples:
        >>> tokens = torch.eye(4).view(2, 2, 4)  # two texts of two tokens
        >>> mpcl.LateInteractionLoss()(tokens, tokens, 0.5)  # log(1 + 1/e)
        tensor(0.3133)
    """

    positional = ("queries", "passages", "logit_scale")

    def __init__(self, *, normalize_scores: bool = False, **options: Unpack[Options]) -> None:
        super().__init__(**options)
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
        passage_ids: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of all ranks' queries, as a scalar.

        Ranks and microbatches may differ in their rows and in their numbers of tokens. A text in
        which no token takes part scores 0.

        Args:
            queries: This rank's queries, `[Q, query tokens, width]`.
            passages: `[P, passage tokens, width]`, in runs: a query's positive, and then its hard
                negatives.
            logit_scale: The multiplier of the scores, as a number or a one-element tensor.
            query_mask: `[Q, query tokens]`, true on the tokens that take part.
            passage_mask: `[P, passage tokens]`, true on the tokens that take part.
            passage_counts: The length of each query's run, as a list or a tensor `[Q]`. By default
                the runs are equally long.
            passage_ids: An int64 tensor `[P]`. A passage with the id of a query's positive is not
                that query's negative.
        """
        masks = query_mask, passage_mask
        return self.run(queries, passages, logit_scale, *masks, passage_counts, passage_ids)

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        microbatches = _padded_alike(microbatches, "queries", "query_mask")
        microbatches = _padded_alike(microbatches, "passages", "passage_mask")
        return super().merge(with_joinable_counts(microbatches))

    def _formula(self, formula: Formula, batch: _Batch) -> Share:
        q, p, scale = formula.leaves(batch.queries, batch.passages, batch.scale)
        weight = 1 / batch.query_lengths.clamp(min=1).to(q.dtype)
        weight = weight if self.normalize_scores else torch.ones_like(weight)
        queries: Side = {"x": q, "weight": weight}
        passages: Side = {"x": _repeating_first(p, formula.most("passage tokens"))}
        index = formula.index(batch.passages)
        target = batch.runs.first(index)
        if batch.ids is not None:
            queries = {**queries, "id": batch.runs.first(batch.ids), "index": target}
            passages = {**passages, "id": batch.ids, "index": index}

        def max_sim(row: Any, column: Any, scale: Tensor) -> Tensor:
            dots = formula.dots(row["x"].flatten(0, 1), column["x"].flatten(0, 1))
            best = dots.view(*row["x"].shape[:2], *column["x"].shape[:2]).amax(3)
            scores = scale * row["weight"][:, None] * best.sum(1)
            if batch.ids is None:
                return scores
            is_other = row["index"][:, None] != column["index"]
            return scores.masked_fill(is_other & (row["id"][:, None] == column["id"]), -math.inf)

        term = Term(max_sim, queries, passages, batch.passages.counts, target)
        losses = formula.cross_entropy(None, [term], scale)
        return formula.share(losses, batch.queries.counts.total)

    def _check(self, inputs: Inputs, *arguments: Any) -> _Batch:
        q, p, scale, q_mask, p_mask, counts, ids = arguments
        inputs.settings["normalize_scores"] = self.normalize_scores
        _check_tokens(inputs, "queries", q, "query_mask", q_mask)
        _check_tokens(inputs, "passages", p, "passage_mask", p_mask)
        q, lengths = _zeroed(q, q_mask)
        queries, passages = inputs.features(3, queries=q, passages=_filled(p, p_mask))
        inputs.sizes["passage tokens"] = p.shape[1]
        runs = checked_runs(inputs, counts, len(q), len(p))
        ids = inputs.ids("passage_ids", ids, "passages")
        return _Batch(queries, passages, inputs.scalar("logit_scale", scale), lengths, runs, ids)


def _check_tokens(inputs: Inputs, name: str, x: Any, mask_name: str, mask: Any) -> None:
    inputs.matrix(name, x, ndim=3)
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == x.shape[:2]):
        raise ValueError(
            f"{mask_name} must be a tensor of shape {list(x.shape[:2])}, one for each token of "
            f"{name}; got {describe(mask)}."
        )


def _zeroed(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """With zeros for the masked tokens, which add nothing to a sum; and each row's real tokens."""
    if mask is None:
        return x, torch.full((len(x),), x.shape[1], device=x.device)
    mask = mask.to(x.device, torch.bool)
    return torch.where(mask[..., None], x, 0), mask.sum(1)


def _filled(x: Tensor, mask: Tensor | None) -> Tensor:
    """With a row's first real token for its masked ones. A maximum over them then needs no mask."""
    if mask is None:
        return x
    mask = mask.to(x.device, torch.bool)
    first = x[torch.arange(len(x), device=x.device), mask.byte().argmax(1)]
    return torch.where(mask[..., None], x, torch.where(mask.any(1, True), first, 0)[:, None])


def _repeating_first(x: Tensor, tokens: int) -> Tensor:
    """Padded to `tokens`, in a way that changes no maximum."""
    return (
        torch.cat([x, x[:, :1].expand(-1, tokens - x.shape[1], -1)], 1)
        if tokens > x.shape[1]
        else x
    )


def _padded_alike(microbatches: Sequence[Arguments], name: str, mask_name: str) -> list[Arguments]:
    """The microbatches, with `name` padded to their most tokens and a mask that says so."""
    given = [x for x in microbatches if name in x]
    for x in given:
        _check_tokens(Inputs(), name, x[name], mask_name, x.get(mask_name))
    counts = {x[name].shape[1] for x in given}
    if len(counts) <= 1 and len({mask_name in x for x in given}) <= 1:
        return list(microbatches)

    def padded(arguments: Arguments) -> Arguments:
        x, missing = arguments[name], max(counts) - arguments[name].shape[1]
        mask = arguments.get(mask_name, x.new_ones(x.shape[:2])).to(x.device, torch.bool)
        return {
            **arguments,
            name: F.pad(x, (0, 0, 0, missing)),
            mask_name: F.pad(mask, (0, missing)),
        }

    return [padded(x) if name in x else x for x in microbatches]
