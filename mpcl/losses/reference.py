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
    "distill_clip_loss",
    "full_contrastive_scores_and_labels",
    "gist_loss",
    "late_interaction_loss",
    "ntxent_loss",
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
    """The dense form of [`mpcl.ClipLoss`][], with its arguments, shapes and own options.

    Examples:
        >>> from mpcl.losses import reference
        >>> reference.clip_loss(torch.eye(2), torch.eye(2), 1.0)
        tensor(0.3133)
    """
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
    """The dense form of [`mpcl.SigLipLoss`][], with its arguments, shapes and own options.

    Examples:
        >>> from mpcl.losses import reference
        >>> reference.siglip_loss(torch.eye(2), torch.eye(2), 10.0, -10.0)
        tensor(0.6932)
    """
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
    directions: Sequence[str] = ("query_to_doc",),
    partition_mode: str = "joint",
    hardness_mode: str | None = None,
    hardness_strength: float = 0.0,
) -> Tensor:
    """The dense form of [`mpcl.RetrievalLoss`][], with its arguments, shapes and own options.

    It has no `negatives`, so the passages come in runs.

    Examples:
        >>> from mpcl.losses import reference
        >>> passages = torch.eye(4)  # each query's positive, and then its hard negative
        >>> reference.retrieval_loss(passages[::2], passages, 1.0)
        tensor(0.7437)
    """
    if not len(queries):
        return (logit_scale * queries @ passages.T).sum()
    each, first, own_run = _runs(queries, passages, passage_counts)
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
    if "query_to_query" in directions:
        blocks.append((queries @ queries.T, same_query))
    if "doc_to_doc" in directions:
        blocks.append((positives @ passages.T, same_passage | own_run))
    if "doc_to_query" in directions:  # the last block, whose diagonal is the positive again
        blocks.append((positives @ queries.T, same_query))
    dots, dropped = (torch.cat(columns, 1) for columns in zip(*blocks, strict=True))
    curated = F.pad(own_run, (0, dots.shape[1] - len(passages)))
    if margin is not None:
        dropped |= (dots > dots[each, first, None] + margin) & ~curated
    dropped[each, first] = False
    if "doc_to_query" in directions:
        dropped[each, each - len(queries)] = False

    is_hard = torch.zeros_like(dropped)
    if hardness_mode:
        in_batch, own = hardness_mode != "hard_negatives", hardness_mode != "in_batch_negatives"
        is_hard[:, : len(passages)] = torch.where(own_run, own, in_batch)
        is_hard[each, first] = False
    logits = logit_scale * dots
    masked = (logits + hardness_strength * dots.detach() * is_hard).masked_fill(dropped, -torch.inf)
    if partition_mode == "per_direction" and "doc_to_query" in directions:
        to_doc, to_query = masked.split([len(passages), len(queries)], 1)
        loss = (F.cross_entropy(to_doc, first) + F.cross_entropy(to_query, each)) / 2
    else:
        loss = F.cross_entropy(masked, first)

    if teacher_scores is not None:
        teacher, student = (
            scores.masked_fill(~own_run, -torch.inf).log_softmax(1)[own_run]
            for scores in (teacher_scores.detach().expand_as(own_run), logits[:, : len(passages)])
        )
        loss = loss + distill_weight * (teacher.exp() * (teacher - student)).sum() / len(queries)
    return loss


def _runs(
    queries: Tensor, passages: Tensor, counts: Tensor | Sequence[int] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's index, its positive's, and the [queries, passages] mask of its own run."""
    each = torch.arange(len(queries), device=queries.device)
    if counts is None:
        counts = [len(passages) // max(len(queries), 1)] * len(queries)
    counts = torch.as_tensor(counts, dtype=torch.int64, device=queries.device)
    return each, counts.cumsum(0) - counts, each[:, None] == each.repeat_interleave(counts)


def gist_loss(
    queries: Tensor,
    passages: Tensor,
    logit_scale: Tensor | float,
    *,
    guide_queries: Tensor,
    guide_passages: Tensor,
    passage_counts: Tensor | Sequence[int] | None = None,
    margin: float = 0.0,
    margin_strategy: str = "absolute",
    contrast_anchors: bool = True,
    contrast_positives: bool = True,
) -> Tensor:
    """The dense form of [`mpcl.GistLoss`][], with its arguments, shapes and own options.

    Examples:
        >>> from mpcl.losses import reference
        >>> x = torch.eye(2)
        >>> reference.gist_loss(x, x, 1.0, guide_queries=x, guide_passages=x)
        tensor(0.7437)
    """
    each, first, _ = _runs(queries, passages, passage_counts)

    def blocks(q: Tensor, p: Tensor) -> list[Tensor]:
        optional = [q @ q.T] * contrast_anchors + [p[first] @ p[first].T] * contrast_positives
        return [q @ p.T, *optional]

    guided = blocks(guide_queries, guide_passages)
    limit = guided[0][each, first, None]
    limit = limit - margin * (limit.abs() if margin_strategy == "relative" else 1)
    dropped = [guided[0] > limit, *((x > limit) | (each[:, None] == each) for x in guided[1:])]
    dropped[0][each, first] = False
    logits = logit_scale * torch.cat(blocks(queries, passages), 1)
    return _mean_cross_entropy(logits.masked_fill(torch.cat(dropped, 1), -torch.inf), first)


def late_interaction_loss(
    queries: Tensor,
    passages: Tensor,
    logit_scale: Tensor | float,
    *,
    query_mask: Tensor | None = None,
    passage_mask: Tensor | None = None,
    passage_counts: Tensor | Sequence[int] | None = None,
    passage_ids: Tensor | None = None,
    normalize_scores: bool = False,
) -> Tensor:
    """The dense form of [`mpcl.LateInteractionLoss`][], with its arguments, shapes and options.

    Examples:
        >>> from mpcl.losses import reference
        >>> tokens = torch.eye(4).view(2, 2, 4)
        >>> reference.late_interaction_loss(tokens, tokens, 0.5)
        tensor(0.3133)
    """
    dots = torch.einsum("isd,jtd->isjt", queries, passages)
    if passage_mask is not None:
        dots = dots.masked_fill(~passage_mask.bool(), -torch.inf)
    best = dots.amax(3).nan_to_num(torch.nan, neginf=0)
    counted = torch.ones_like(queries[..., 0]) if query_mask is None else query_mask.to(best.dtype)
    scores = (best * counted[..., None]).sum(1)
    if normalize_scores:
        scores = scores / counted.sum(1, keepdim=True).clamp(min=1)
    each, first, _ = _runs(queries, passages, passage_counts)
    logits = logit_scale * scores
    if passage_ids is not None:
        dropped = passage_ids[first, None] == passage_ids
        dropped[each, first] = False
        logits = logits.masked_fill(dropped, -torch.inf)
    return _mean_cross_entropy(logits, first)


def distill_clip_loss(
    image_features: Tensor,
    text_features: Tensor,
    logit_scale: Tensor | float,
    teacher_image_features: Tensor,
    teacher_text_features: Tensor,
    teacher_logit_scale: Tensor | float,
    *,
    contrastive_weight: float = 1.0,
    distill_weight: float = 1.0,
) -> Tensor:
    """The dense form of [`mpcl.DistillClipLoss`][], with its arguments, shapes and own options.

    Examples:
        >>> from mpcl.losses import reference
        >>> x = torch.eye(2)
        >>> reference.distill_clip_loss(x, x, 1.0, x, x, 100.0)
        tensor(0.6265)
    """
    student = logit_scale * image_features @ text_features.T
    teacher = (teacher_logit_scale * teacher_image_features @ teacher_text_features.T).detach()
    rows, columns = (-(teacher.softmax(d) * student.log_softmax(d)).sum() for d in (1, 0))
    contrastive = clip_loss(image_features, text_features, logit_scale)
    mean = (rows + columns) / (2 * max(len(student), 1))
    return contrastive_weight * contrastive + distill_weight * mean


def ntxent_loss(view_a: Tensor, view_b: Tensor, logit_scale: Tensor | float) -> Tensor:
    """The dense form of [`mpcl.NTXentLoss`][], with its arguments and shapes.

    Examples:
        >>> from mpcl.losses import reference
        >>> reference.ntxent_loss(torch.eye(2), torch.eye(2), 1.0)
        tensor(0.5514)
    """
    views = torch.cat([view_a, view_b])
    each = torch.arange(len(views), device=views.device)
    logits = (logit_scale * views @ views.T).masked_fill(each[:, None] == each, -torch.inf)
    return _mean_cross_entropy(logits, each.roll(len(view_a)))


def _mean_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """0 for no rows."""
    return F.cross_entropy(logits, labels) if len(logits) else logits.sum()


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
    """The dense form of [`mpcl.swav_loss`][], with its arguments and shapes.

    The other options are those of [`mpcl.SwAVLoss`][].

    Examples:
        >>> from mpcl.losses import reference
        >>> scores = torch.eye(2).repeat(2, 1)
        >>> reference.swav_loss(scores, num_crops=2, temperature=1.0)
        tensor(0.3133)
    """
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
    """SimLM's unscaled scores, and the column of each query's positive.

    Multiplying a score of -inf by a learnable scale makes the scale's gradient NaN.
    [`mpcl.RetrievalLoss`][] avoids that by masking after it scales.

    Args:
        query: The queries, `[Q, width]`.
        key: The passages, `[P, width]`, in equally long runs that each begin with the positive.
        use_all_pairs: Whether to append the scores positive-query, query-query and
            positive-positive. These three blocks have -inf on their diagonals.

    Returns:
        The scores, `[Q, P]` or with all pairs `[Q, P + 3 * Q]`, and the int64 labels, `[Q]`.

    Examples:
        >>> from mpcl.losses.reference import full_contrastive_scores_and_labels
        >>> scores, labels = full_contrastive_scores_and_labels(torch.ones(2, 8), torch.ones(6, 8))
        >>> scores.shape, labels
        (torch.Size([2, 12]), tensor([0, 3]))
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
    """SimLM's indices of the columns that hold each query's own run of passages.

    Args:
        scores: The scores, `[Q, columns]`.
        group_size: How many passages each query has.
        start: The column at which the first query's run begins.

    Returns:
        An int64 tensor `[Q, group_size]`, whose entry `[i, j]` is `start + i * group_size + j`.

    Examples:
        >>> from mpcl.losses import reference
        >>> reference.select_grouped_indices(torch.zeros(2, 6), group_size=3)
        tensor([[0, 1, 2],
                [3, 4, 5]])
    """
    if scores.ndim != 2 or start + len(scores) * group_size > scores.shape[1]:
        raise ValueError(
            f"scores of shape {list(scores.shape)} do not hold a run of {group_size} columns for "
            f"each row from column {start}. Check group_size and start."
        )
    columns = torch.arange(start, start + len(scores) * group_size, device=scores.device)
    return columns.view(len(scores), group_size)
