"""The entries of `loss.stats` for the losses on a matrix of logits."""

import math

from torch import Tensor

from mpcl.kernels import LogitSums
from mpcl.losses.common.call import Stats
from mpcl.losses.common.logits import Logits


def logit_stats(
    logits: Logits, label_logits: Tensor | None, sums: LogitSums, is_negative: Tensor | None = None
) -> Stats:
    """Empty unless the loss has `stats=True`. Shapes are as in `logits.py`.

    Args:
        is_negative: bool [P], the labels that count as negatives.
    """
    if not logits.call.options.stats:
        return {}
    assert label_logits is not None and sums.num_dropped is not None and sums.kept_sum is not None
    runs, shift = logits.runs, 0 if sums.shift is None else sums.shift
    run_lengths = runs.length if runs.lengths is None else runs.lengths
    num_kept = logits.width - len(logits.extra) - run_lengths - sums.num_dropped

    positives, num_positives = runs.first(label_logits), 0 * num_kept + 1
    negatives, num_negatives = sums.kept_sum + num_kept * shift, num_kept
    if sums.match_sum is not None and sums.num_matches is not None:  # the matches are positives
        matches = sums.match_sum + sums.num_matches * shift
        positives, num_positives = positives + matches, num_positives + sums.num_matches
        negatives, num_negatives = negatives - matches, num_negatives - sums.num_matches
    if is_negative is not None:
        negatives = negatives + runs.sum(label_logits * is_negative)
        num_negatives = num_negatives + runs.sum(is_negative.to(label_logits.dtype))
    return {
        "positive_logit": (positives.sum(1), num_positives.sum(1)),
        "negative_logit": (negatives.sum(1), num_negatives.sum(1)),
        "candidates": ((num_positives + num_negatives).sum(1), runs.rows),
    }


def ranking_stats(logits: Logits) -> Stats:
    """What `stats="all"` adds. Its pass must follow `to_share`, since it restarts the exchange."""
    runs, own = logits.runs, logits.own_columns
    label_logits, others, _, _ = logits.negatives_only().logsumexp()
    is_negative = ~runs.is_first
    for ids in logits.product.ids:
        differs = runs.spread(ids.rows) != ids.columns.rows[own]
        is_negative = is_negative & (
            differs if ids.has_id is None else differs | ~ids.has_id.rows[own]
        )
    hardest = others.max.maximum(runs.max(label_logits.masked_fill(~is_negative, -math.inf)))
    # A tie is a miss, or a collapsed model would have full recall.
    hits = (runs.first(label_logits) > hardest).sum(1)
    scalars = {"logit_scale": logits.scale, "logit_bias": logits.bias}
    values: Stats = {name: (x.value, 1) for name, x in scalars.items() if x is not None}
    return logits.by_prefix({"recall@1": (hits, runs.rows)}) | values
