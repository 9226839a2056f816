"""CLIP's symmetric softmax loss."""

from numbers import Real
from typing import Any, Unpack

import torch
from torch import Tensor

from mpcl.comm import all_sum, never_compiled
from mpcl.kernels import CrossEntropy, compute_dtype
from mpcl.losses.common.base import Options
from mpcl.losses.common.call import Call, Share, before_call
from mpcl.losses.common.fused import PairedLoss, Pairs
from mpcl.losses.common.inputs import Inputs
from mpcl.losses.common.logits import Logits, logit_stats
from mpcl.validation import describe, number


class ClipLoss(PairedLoss):
    """The softmax loss of CLIP over the global batch (Radford et al., 2021, arXiv:2103.00020).

    With `S = logit_scale * images @ texts.T`, and `P` the 0/1 matrix of positives,

        L = -[Σ P ∘ logsoftmax_rows(S) + Σ P ∘ logsoftmax_columns(S)] / (2 ΣP).

    `P` is the diagonal, plus the pairs of rows with an equal image id or an equal text id.

    Args:
        duplicates: What pairs with an equal id count as. They are positives under `"positive"`, and
            `"ignore"` takes them out of both softmaxes.
        label_smoothing: The share of each target that is spread over all its candidates.
        **options: The [common options][Options].

    Examples:
        >>> features = torch.eye(2)
        >>> mpcl.ClipLoss()(features, features, 1.0)  # log(1 + 1/e)
        tensor(0.3133)
    """

    positional = ("image_features", "text_features", "logit_scale")

    def __init__(
        self,
        *,
        duplicates: str = "positive",
        label_smoothing: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options, duplicates)
        self.label_smoothing = number("label_smoothing", label_smoothing, 0, 1)

    @never_compiled
    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        *,
        image_ids: Tensor | None = None,
        text_ids: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of all ranks' pairs, as a scalar.

        Args:
            image_features: This rank's images, `[rows, width]`. Ranks may differ in their rows.
            text_features: The text of each image, `[rows, width]`.
            logit_scale: The multiplier of the dot products, as a number or a one-element tensor. If
                you learn its logarithm, pass the exponential.
            image_ids: An int64 tensor `[rows]`, in which equal ids mark the same image.
            text_ids: An int64 tensor `[rows]`, in which equal ids mark the same text.
        """
        ids = {"image_ids": image_ids, "text_ids": text_ids}
        return self.run(Call(self), image_features, text_features, logit_scale, **ids)

    def _compute(self, logits: Logits, batch: Pairs) -> Share:
        if batch.ids or self.label_smoothing:
            return self._compute_with_soft_targets(logits, batch)
        diagonal, row_lse, column_lse, sums = logits.logsumexp(with_columns=True)
        image_to_text = logits.cross_entropy(diagonal, row_lse)
        text_to_image = logits.cross_entropy(diagonal, column_lse)
        total = _sum_and_backpropagate(logits, image_to_text, text_to_image)
        stats = logit_stats(logits, diagonal, sums)
        return logits.to_share(total, 2 * batch.texts.counts.total, stats)

    def _compute_with_soft_targets(self, logits: Logits, batch: Pairs) -> Share:
        """The same, where a row's target is not its own text alone: duplicates, and smoothing."""
        pairs, smoothing = batch.texts.counts.total, self.label_smoothing
        # Logits are summed relative to the diagonal, because raw sums would cancel in the loss.
        # Smoothing sums columns too, so it needs one shift for all rows: the diagonal's mean.
        shift = logits.positive_logits()
        if smoothing:
            shift = all_sum(logits.call.peers, shift.sum(1, True) / max(pairs, 1)).expand_as(shift)
        diagonal, row_lse, column_lse, sums = logits.logsumexp(
            with_columns=True, sum_matches=True, sum_kept=bool(smoothing), shift=shift
        )
        assert sums.num_matches is not None
        directions = [logits.cross_entropy(diagonal, lse) for lse in (row_lse, column_lse)]

        # P is symmetric, so a column has as many duplicates as its row. Summed over the batch,
        # the columns' terms in them also equal the rows'.
        duplicates, positives = sums.num_matches, torch.ones_like(diagonal)
        candidates = pairs - duplicates
        count: Tensor | int = 2 * pairs
        if sums.match_sum is not None:  # duplicates="positive"
            positives, candidates = 1 + duplicates, torch.full_like(duplicates, pairs)
            count = all_sum(logits.call.peers, duplicates[0].sum()).add_(pairs).mul_(2)
            duplicate_excess = (1 - smoothing) * (sums.match_sum - duplicates * (diagonal - shift))
            directions = [_with_duplicates(x, positives, duplicate_excess) for x in directions]
        if sums.kept_sum is not None and sums.column_kept_sum is not None:
            uniform = smoothing * positives / candidates
            # Turns a sum of S - shift over a row's other candidates into a sum of S - diagonal.
            diagonal_term = (candidates - 1) * (diagonal - shift)
            directions = [
                _with_smoothing(x, smoothing, uniform, kept_sum - diagonal_term)
                for x, kept_sum in zip(
                    directions, (sums.kept_sum, sums.column_kept_sum), strict=True
                )
            ]
        # A duplicate has a target of 1 - smoothing in its row, and again in its column.
        total = _sum_and_backpropagate(logits, *directions, match_grad=-2 * (1 - smoothing))
        return logits.to_share(total, count, logit_stats(logits, diagonal, sums))

    def _check(
        self, inputs: Inputs, image_features: Any, text_features: Any, logit_scale: Any, **ids: Any
    ) -> Pairs:
        inputs.settings["label_smoothing"] = self.label_smoothing
        return self._check_pairs(inputs, image_features, text_features, logit_scale, **ids)


def _sum_and_backpropagate(
    logits: Logits, rows: CrossEntropy, columns: CrossEntropy, *, match_grad: float = 0.0
) -> Tensor:
    """This rank's sum of both directions' losses. Their gradient is left in `logits`."""
    label_grad = rows.label_grad + columns.label_grad
    logits.softmax_backward(label_grad, rows.softmax, columns.softmax, match_grad)
    return (rows.loss + columns.loss).sum(1)


def _with_duplicates(plain: CrossEntropy, positives: Tensor, excess: Tensor) -> CrossEntropy:
    """With targets T that sum to c, the loss is c * (-log p) - Σ T ∘ (S - s), where s is the row's
    own logit and p its probability. The gradient is c * softmax(S) - T.

    Args:
        positives: c.
        excess: Σ T ∘ (S - s) over the duplicates.
    """
    return CrossEntropy(
        loss=positives * plain.loss - excess,
        label_grad=positives * plain.label_grad + (positives - 1),
        softmax=plain.softmax._replace(log_weight=plain.softmax.log_weight + positives.log()),
    )


def _with_smoothing(
    sharp: CrossEntropy, smoothing: float, uniform: Tensor, excess: Tensor
) -> CrossEntropy:
    """Each positive's target falls by `smoothing`, and every candidate's rises by `uniform`.

    Args:
        excess: Σ (S - s) over the candidates, where s is the row's own logit.
    """
    return CrossEntropy(
        loss=sharp.loss - uniform * excess,
        label_grad=sharp.label_grad + (smoothing - uniform),
        softmax=sharp.softmax._replace(offset=uniform),
    )


def image_text_contrastive_loss(
    image_feat: Tensor,
    text_feat: Tensor,
    temperature: Tensor | float,
    image_id: Tensor | None = None,
    text_id: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """ALBEF's form of [`mpcl.ClipLoss`][] (Li et al., 2021, arXiv:2107.07651).

    It returns the loss itself as a scalar, where the original returns the world size times the
    loss.

    Args:
        image_feat: This rank's images, `[rows, width]`.
        text_feat: The text of each image, `[rows, width]`.
        temperature: A number or a one-element tensor, by which the dot products are divided.
        image_id: An int64 tensor `[rows]` or `[rows, 1]`, in which equal ids mark the same image.
        text_id: An int64 tensor `[rows]` or `[rows, 1]`, in which equal ids mark the same text.
        **options: The [common options][Options]. A function has no `stats` to read.

    Examples:
        >>> features = torch.eye(2)
        >>> mpcl.image_text_contrastive_loss(features, features, 0.5)
        tensor(0.1269)
    """
    with before_call("image_text_contrastive_loss", options):
        loss, scale = ClipLoss(**options), _reciprocal(temperature, image_feat)
    image_ids, text_ids = (
        ids.squeeze(1) if isinstance(ids, Tensor) and ids.ndim == 2 else ids
        for ids in (image_id, text_id)
    )
    return loss(image_feat, text_feat, scale, image_ids=image_ids, text_ids=text_ids)


def _reciprocal(temperature: Tensor | float, features: Tensor) -> Tensor | float:
    if isinstance(temperature, Tensor) and temperature.numel() == 1:
        dtype = compute_dtype(getattr(features, "dtype", temperature.dtype))
        wide = temperature.to(torch.promote_types(dtype, temperature.dtype))
        # An infinite temperature is a non-finite input too, though its reciprocal is 0.
        return 1 / wide + 0 * wide.detach()
    if isinstance(temperature, Real) and temperature != 0:
        return 1 / float(temperature) + 0 * float(temperature)
    found = repr(temperature) if isinstance(temperature, Real) else describe(temperature)
    raise ValueError(f"temperature must be a non-zero number or a one-element tensor; got {found}.")
