"""SimCLR's loss."""

from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from mpcl.comm import RowCounts, Shard, never_compiled
from mpcl.kernels import Runs
from mpcl.losses.common.base import Options
from mpcl.losses.common.call import Call, Share
from mpcl.losses.common.fused import PairwiseLoss
from mpcl.losses.common.inputs import Features, Inputs, Scalar, check_same_rows
from mpcl.losses.common.logits import Ids, Logits, Product, logit_stats


class _Batch(NamedTuple):
    a: Features
    b: Features
    scale: Scalar


class NTXentLoss(PairwiseLoss[_Batch]):
    """Sets each of 2N views against the other 2N - 1 (Chen et al., 2020, arXiv:2002.05709).

    With `V` the views of both kinds, and `S = logit_scale * V @ V.T` without its diagonal,

        L = mean over the views of -logsoftmax(S)[the sample's other view].

    Args:
        **options: The [common options][Options].

    Examples:
        >>> mpcl.NTXentLoss()(torch.eye(2), torch.eye(2), 1.0)  # log(1 + 2/e)
        tensor(0.5514)
    """

    positional = ("view_a", "view_b", "logit_scale")

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(options)

    @never_compiled
    def forward(self, view_a: Tensor, view_b: Tensor, logit_scale: Tensor | float) -> Tensor:
        """Return the loss of all ranks' samples, as a scalar.

        Args:
            view_a: One view of each sample, `[rows, width]`. Ranks may differ in their rows.
            view_b: The other view of each sample, `[rows, width]`.
            logit_scale: The reciprocal of the temperature, as a number or a one-element tensor.
        """
        return self.run(Call(self), view_a, view_b, logit_scale)

    def _logits(self, call: Call, batch: _Batch) -> Logits:
        """The columns are the views in swapped order, so the positives lie on the diagonal."""
        a, b, scale = batch
        counts = RowCounts([2 * rows for rows in a.counts.per_rank])
        views = Features(torch.cat([a.rows, b.rows]), counts, a.learns or b.learns, None)
        others = replace(views, rows=torch.cat([b.rows, a.rows]))
        span, device = a.counts.span(call.peers.rank), a.rows.device
        sample = torch.arange(span.start, span.stop, device=device).repeat(2)
        diagonal = Runs(len(sample), len(sample), device)
        product = Product(views, others, diagonal, [Ids(sample, Shard(sample, counts))])
        return Logits(call, product, scale, drop_matches=True)

    def _compute(self, logits: Logits, batch: _Batch) -> Share:
        (views, others, *_), rows = logits.product, len(batch.a.rows)
        positives, lse, _, sums = logits.logsumexp()
        entropy = logits.cross_entropy(positives, lse)
        logits.softmax_backward(entropy.label_grad, entropy.softmax)
        stats = logit_stats(logits, positives, sums)
        share = logits.to_share(entropy.loss.sum(1), views.counts.total, stats)
        if views.learns:
            both = share.grads[views].add_(share.grads[others].roll(rows, 0))
            share.grads = {batch.a: both[:rows], batch.b: both[rows:]}
        return share

    def _check(self, inputs: Inputs, view_a: Any, view_b: Any, logit_scale: Any) -> _Batch:
        a, b = inputs.features(view_a=view_a, view_b=view_b)
        check_same_rows("view_a", view_a, "view_b", view_b)
        return _Batch(a, b, inputs.scalar("logit_scale", logit_scale))
