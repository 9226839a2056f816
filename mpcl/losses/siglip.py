"""SigLIP's pairwise sigmoid loss."""

from typing import Any, Unpack

from torch import Tensor

from mpcl.comm import never_compiled
from mpcl.losses.common.base import Options
from mpcl.losses.common.call import Call, Share
from mpcl.losses.common.fused import PairedLoss, Pairs
from mpcl.losses.common.inputs import Inputs
from mpcl.losses.common.logits import Logits, logit_stats


class SigLipLoss(PairedLoss):
    """The sigmoid loss of SigLIP over the global batch (Zhai et al., 2023, arXiv:2303.15343).

    With `N` pairs, `S = logit_scale * images @ texts.T`, and `Y` +1 on positives and -1 elsewhere,

        L = Σ softplus(-Y ∘ (S + logit_bias)) / N.

    The positives are the diagonal, plus the pairs of rows with an equal image id or an equal text
    id.

    Args:
        duplicates: What pairs with an equal id count as. They are positives under `"positive"`, and
            `"ignore"` leaves them out of the sum.
        **options: The [common options][Options].

    Examples:
        >>> features = torch.eye(2)
        >>> mpcl.SigLipLoss()(features, features, 10.0, -10.0)  # about log 2
        tensor(0.6932)
    """

    positional = ("image_features", "text_features", "logit_scale", "logit_bias")
    once_remedy = "Pass one image for each of the rank's texts, in their order."

    def __init__(self, *, duplicates: str = "positive", **options: Unpack[Options]) -> None:
        super().__init__(options, duplicates)

    @never_compiled
    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float,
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
            logit_bias: A number or a one-element tensor, which is added to every logit.
            image_ids: An int64 tensor `[rows]`, in which equal ids mark the same image.
            text_ids: An int64 tensor `[rows]`, in which equal ids mark the same text.
        """
        ids = {"image_ids": image_ids, "text_ids": text_ids}
        return self.run(Call(self), image_features, text_features, logit_scale, logit_bias, **ids)

    def rows_stand_alone(self) -> bool:
        return True

    def _compute(self, logits: Logits, batch: Pairs) -> Share:
        # Each logit's term stands alone, so one pass gives the loss and the gradient.
        total, bias_grad, diagonal, sums = logits.sigmoid_loss()
        stats = logit_stats(logits, diagonal, sums)
        return logits.to_share(total, batch.texts.counts.total, stats, bias_grad)

    def _check(
        self,
        inputs: Inputs,
        image_features: Any,
        text_features: Any,
        logit_scale: Any,
        logit_bias: Any,
        **ids: Any,
    ) -> Pairs:
        pairs = self._check_pairs(inputs, image_features, text_features, logit_scale, **ids)
        return pairs._replace(bias=inputs.scalar("logit_bias", logit_bias))
