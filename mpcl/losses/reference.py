"""The dense definitions: one process, the whole batch, plain autograd.

In float64 these say what "right" means. They take the options and the arguments of the losses
that they define, and their memory grows with the square of the batch.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "clip_loss",
    "full_contrastive_scores_and_labels",
    "retrieval_loss",
    "select_grouped_indices",
    "siglip_loss",
    "swav_loss",
]


def clip_loss(
    image_features: Tensor,
    text_features: Tensor,
    logit_scale: Tensor | float,
    *,
    image_ids: Tensor | None = None,
    text_ids: Tensor | None = None,
    duplicates: str = "positive",
    label_smoothing: float = 0.0,
) -> Tensor:
    logits = logit_scale * image_features @ text_features.T
    positive, kept = _roles(logits, image_ids, text_ids, duplicates)
    targets = positive.to(logits.dtype)
    if label_smoothing:
        spread = targets.sum(1, keepdim=True) * kept / kept.sum(1, keepdim=True)
        targets = (1 - label_smoothing) * targets + label_smoothing * spread
    total = logits.new_zeros(())
    for direction in (logits, logits.T):  # the positives and the candidates are symmetric
        log_softmax = direction.masked_fill(~kept, -torch.inf).log_softmax(1)
        total = total - (targets * log_softmax.masked_fill(~kept, 0)).sum()
    return total / (2 * positive.sum().clamp(min=1))


def siglip_loss(
    image_features: Tensor,
    text_features: Tensor,
    logit_scale: Tensor | float,
    logit_bias: Tensor | float,
    *,
    image_ids: Tensor | None = None,
    text_ids: Tensor | None = None,
    duplicates: str = "positive",
) -> Tensor:
    logits = logit_scale * image_features @ text_features.T + logit_bias
    positive, kept = _roles(logits, image_ids, text_ids, duplicates)
    terms = -F.logsigmoid(torch.where(positive, logits, -logits))
    return (terms * kept).sum() / max(len(logits), 1)


def _roles(
    logits: Tensor, image_ids: Tensor | None, text_ids: Tensor | None, duplicates: str
) -> tuple[Tensor, Tensor]:
    """Which pairs are positive, and which count at all."""
    diagonal = torch.eye(len(logits), dtype=torch.bool, device=logits.device)
    same = diagonal
    for ids in (image_ids, text_ids):
        if ids is not None:
            same = same | (ids[:, None] == ids)
    if duplicates == "ignore":
        return diagonal, diagonal | ~same
    return same, torch.ones_like(same)


def retrieval_loss(
    queries: Tensor,
    passages: Tensor,
    logit_scale: Tensor | float,
    *,
    passage_counts: Tensor | Sequence[int] | None = None,
    query_ids: Tensor | None = None,
    passage_ids: Tensor | None = None,
    teacher_scores: Tensor | None = None,
    all_pairs: bool = False,
    margin: float | None = None,
    distill_weight: float = 1.0,
) -> Tensor:
    if not len(queries):
        return (logit_scale * queries @ passages.T).sum()
    each = torch.arange(len(queries), device=queries.device)
    if passage_counts is None:
        passage_counts = [len(passages) // len(queries)] * len(queries)
    counts = torch.as_tensor(passage_counts, device=queries.device)
    first, own_run = counts.cumsum(0) - counts, each[:, None] == each.repeat_interleave(counts)
    query_ids = each if query_ids is None else query_ids
    if passage_ids is None:
        passage_ids = torch.arange(len(passages), device=queries.device)
    same_query = query_ids[:, None] == query_ids
    same_passage = passage_ids[first, None] == passage_ids
    same_passage[:, first] |= same_query

    positives = passages[first]
    blocks = [(queries @ passages.T, same_passage)]
    if all_pairs:
        blocks += [
            (positives @ queries.T, same_query),
            (queries @ queries.T, same_query),
            (positives @ positives.T, same_passage[:, first]),
        ]
    dots, dropped = (torch.cat(columns, 1) for columns in zip(*blocks, strict=True))
    if margin is not None:
        curated = F.pad(own_run, (0, dots.shape[1] - len(passages)))
        dropped |= (dots > dots[each, first, None] + margin) & ~curated
    dropped[each, first] = False
    logits = logit_scale * dots
    loss = F.cross_entropy(logits.masked_fill(dropped, -torch.inf), first)

    if teacher_scores is not None:
        teacher, student = (
            scores.masked_fill(~own_run, -torch.inf).log_softmax(1)[own_run]
            for scores in (teacher_scores.detach().expand_as(own_run), logits[:, : len(passages)])
        )
        loss = loss + distill_weight * (teacher.exp() * (teacher - student)).sum() / len(queries)
    return loss


def swav_loss(
    scores: Tensor,
    *,
    num_crops: int,
    crops_for_assign: Sequence[int] = (0, 1),
    temperature: float = 0.1,
    epsilon: float = 0.05,
    sinkhorn_iters: int = 3,
    hard: bool = False,
    queue_scores: Tensor | None = None,
) -> Tensor:
    if not len(scores):
        return scores.sum()
    crops = scores.unflatten(0, (num_crops, -1))
    terms = []
    for place, assigned in enumerate(crops_for_assign):
        rows = crops[assigned].detach()
        log_q = (rows if queue_scores is None else torch.cat([rows, queue_scores[place]])) / epsilon
        for _ in range(sinkhorn_iters):
            log_q = log_q.log_softmax(0).log_softmax(1)
        q = log_q[: len(rows)].detach().softmax(1)
        if hard:
            q = F.one_hot(q.argmax(1), q.shape[1]).to(q.dtype)
        others = [crop for crop in range(num_crops) if crop != assigned]
        terms += [F.cross_entropy(crops[crop] / temperature, q) for crop in others]
    return torch.stack(terms).mean()


def full_contrastive_scores_and_labels(
    query: Tensor, key: Tensor, use_all_pairs: bool = True
) -> tuple[Tensor, Tensor]:
    """SimLM's unscaled scores, and each query's positive column, for equal runs of keys.

    The columns are query-key, then with `use_all_pairs` positive-query, query-query and
    positive-positive, these three with -inf diagonals. Multiplying -inf by a learnable scale
    makes its gradient NaN; `RetrievalLoss` masks after scaling.
    """
    if not len(query) or not len(key) or len(key) % len(query):
        raise ValueError(
            f"{len(key)} keys do not make equal runs for {len(query)} queries. "
            "Give every query the same number of keys, its positive first."
        )
    labels = torch.arange(len(query), device=query.device) * (len(key) // len(query))
    blocks = [query @ key.T]
    if use_all_pairs:
        positives = key[labels]
        diagonal = torch.eye(len(query), dtype=torch.bool, device=query.device)
        pairs = ((positives, query), (query, query), (positives, positives))
        blocks += [(rows @ columns.T).masked_fill(diagonal, -torch.inf) for rows, columns in pairs]
    return torch.cat(blocks, 1), labels


def select_grouped_indices(scores: Tensor, group_size: int, start: int = 0) -> Tensor:
    """SimLM's columns of each query's own run: [i, j] is `start + i * group_size + j`."""
    if scores.ndim != 2 or start + len(scores) * group_size > scores.shape[1]:
        raise ValueError(
            f"scores of shape {list(scores.shape)} do not hold a run of {group_size} columns for "
            f"each row from column {start}. Check group_size and start."
        )
    columns = torch.arange(start, start + len(scores) * group_size, device=scores.device)
    return columns.view(len(scores), group_size)
