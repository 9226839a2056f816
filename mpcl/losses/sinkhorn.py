"""Sinkhorn-Knopp over the rows of all ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpcl.comm import (
    GroupLike,
    Opening,
    Peers,
    all_max,
    all_or_none,
    all_sum,
    never_compiled,
    resolve,
)
from mpcl.kernels import ABSENT, TransportPlan, column_peaks, compute_dtype, full_precision
from mpcl.losses.common.inputs import Inputs, check_device
from mpcl.validation import positive, whole

# The scalings can grow by rows × prototypes per iteration. They are folded into the exponent
# this often, before they overflow or magnify what was clamped.
_ITERATIONS_PER_FOLD = 3


@never_compiled
def sinkhorn(
    scores: Tensor, *, epsilon: float = 0.05, iters: int = 3, group: GroupLike = None
) -> Tensor:
    """Soft assignments of this rank's rows that give all prototypes equal mass over all ranks.

    Starting from `exp(scores / epsilon)`, each iteration balances the prototypes and then the rows.
    Every rank calls it.

    Args:
        scores: This rank's scores, `[rows, prototypes]`.
        epsilon: The temperature. A smaller one makes the assignments sharper.
        iters: How many iterations to run.
        group: The ranks that share the batch, as in the
            [common options][mpcl.losses.common.base.Options].

    Returns:
        A tensor `[rows, prototypes]` in float32 or better, without a gradient. Each row sums to 1.

    Examples:
        >>> mpcl.sinkhorn(torch.tensor([[9.0, 1.0], [9.0, 1.0]]))
        tensor([[0.5000, 0.5000],
                [0.5000, 0.5000]])
    """
    with Opening("sinkhorn", resolve(group)) as opening:
        opening.device = check_device("scores", Inputs().matrix("scores", scores), opening.peers)
        dtype = compute_dtype(scores.dtype)
        opening.settings = {"the prototypes": scores.shape[1], "the dtype": dtype}
        opening.settings |= {
            "epsilon": positive("epsilon", epsilon),
            "iters": whole("iters", iters, 0),
        }

    def work() -> Tensor:
        heads = [scores.to(dtype, copy=True)[None]]
        return balanced(opening.peers, heads, epsilon, iters, None)[0][0]

    with torch.no_grad(), full_precision():
        return all_or_none(opening.peers, "sinkhorn", work, scores.device)


def balanced(
    peers: Peers, heads: Sequence[Tensor], epsilon: float, iterations: int, present: Tensor | None
) -> list[Tensor]:
    """Each head's assignments, rows summing to 1, in `iterations + 1` collectives.

    Args:
        heads: each head's scores, [assignment crops, R, prototypes]. They may be overwritten.
        present: bool [R], where some rows are to be left out. Their result means nothing.
    """
    if present is not None:
        heads = [scores.masked_fill_(~present[:, None], ABSENT) for scores in heads]
    widths = [scores.shape[2] for scores in heads]
    peaks = torch.cat([column_peaks(scores) for scores in heads], dim=2)
    peaks = all_max(peers, peaks) if iterations else peaks.zero_()
    plans = [
        TransportPlan(scores, peak, epsilon, folds=iterations > _ITERATIONS_PER_FOLD)
        for scores, peak in zip(heads, peaks.split(widths, 2), strict=True)
    ]
    for iteration in range(iterations):
        for plan in plans if iteration else ():
            if iteration % _ITERATIONS_PER_FOLD == 0:
                plan.fold()
            plan.balance_rows()
        sums = all_sum(peers, torch.cat([plan.column_sums(present) for plan in plans], dim=2))
        for plan, column_sums in zip(plans, sums.split(widths, 2), strict=True):
            plan.balance_columns(column_sums)
    return [plan.assignments() for plan in plans]
