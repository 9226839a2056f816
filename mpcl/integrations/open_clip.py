"""Drop-ins for open_clip 4.3's losses. They return the global loss and the true gradient.

Options that only choose how open_clip computes or caches are accepted, and change nothing.
"""

from typing import Any

import torch
from torch import Tensor

from mpcl.comm import GroupLike
from mpcl.losses import clip, distill_clip, siglip
from mpcl.losses.common.base import Arguments, Loss, Scorer
from mpcl.validation import one_of

__all__ = ["ClipLoss", "DistillClipLoss", "SigLipLoss"]

_EXCHANGES = {
    None: "auto",
    "bidir": "bidir",
    "shift": "ring",
    "gather": "gather",
    "reduce": "gather",
}


class _DropIn(Loss):
    def __init__(self, loss: Loss, rank: int, world_size: int) -> None:
        super().__init__(loss.options)
        self.loss, self.positional, self.optional = loss, loss.positional[:3], ("logit_bias",)
        self.rank, self.world_size = rank, world_size

    def rows_stand_alone(self) -> bool:
        return self.loss.rows_stand_alone()

    def scorer(self, others: Arguments) -> Scorer:
        self._check_world_size()
        bias = others.get("logit_bias")
        return self.loss.scorer({**others, "logit_bias": 0.0 if bias is None else bias})

    def _check_world_size(self) -> None:
        if self.options["group"] is None and (size := self.peers().size) != self.world_size:
            raise ValueError(
                f"world_size is {self.world_size}, but the default process group has {size} ranks. "
                "Initialise torch.distributed, or pass the ranks that share a batch as group=."
            )

    def _value(self, images: Tensor, texts: Tensor, *scalars: Tensor | float) -> Tensor:
        self._check_world_size()
        # Under autocast one tower may end in float32 and the other in half precision.
        dtype = torch.promote_types(images.dtype, texts.dtype)
        return self.loss(images.to(dtype), texts.to(dtype), *scalars)


class ClipLoss(_DropIn):
    """`open_clip.loss.ClipLoss`. With `world_size=1` and no `group` it does not communicate."""

    def __init__(
        self,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        *,
        group: GroupLike = None,
    ) -> None:
        super().__init__(clip.ClipLoss(group=_group(group, world_size)), rank, world_size)
        self.local_loss, self.gather_with_grad = local_loss, gather_with_grad
        self.cache_labels = cache_labels

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | None = None,
        output_dict: bool = False,
    ) -> Any:
        value = self._value(image_features, text_features, logit_scale)
        if isinstance(logit_bias, Tensor):
            # A softmax ignores the bias, but DDP waits for its gradient.
            value = value + 0 * logit_bias.sum().to(value)
        return {"contrastive_loss": value} if output_dict else value


class DistillClipLoss(ClipLoss):
    """`open_clip.loss.DistillClipLoss`. It has two results, so a step takes mpcl's own class."""

    def forward(  # type: ignore[override]
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        dist_image_features: Tensor,
        dist_text_features: Tensor,
        dist_logit_scale: Tensor | float,
        logit_bias: Tensor | None = None,
        dist_logit_bias: Tensor | None = None,
        output_dict: bool = False,
    ) -> Any:
        student = image_features, text_features, logit_scale
        contrastive = super().forward(*student, logit_bias)
        loss = distill_clip.DistillClipLoss(contrastive_weight=0.0, group=self.options["group"])
        distill = loss(*student, dist_image_features, dist_text_features, dist_logit_scale)
        if output_dict:
            return {"contrastive_loss": contrastive, "distill_loss": distill}
        return contrastive, distill


class SigLipLoss(_DropIn):
    """`open_clip.loss.SigLipLoss`. With `world_size=1` and no `group` it does not communicate."""

    def __init__(
        self,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        dist_impl: str | None = None,
        chunk_size: int = 0,
        *,
        group: GroupLike = None,
    ) -> None:
        exchange = _EXCHANGES[one_of("dist_impl", dist_impl or None, list(_EXCHANGES))]
        loss = siglip.SigLipLoss(group=_group(group, world_size), exchange=exchange)
        super().__init__(loss, rank, world_size)
        self.cache_labels, self.dist_impl, self.chunk_size = cache_labels, dist_impl, chunk_size

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float | None,
        output_dict: bool = False,
    ) -> Any:
        bias = 0.0 if logit_bias is None else logit_bias
        value = self._value(image_features, text_features, logit_scale, bias)
        return {"contrastive_loss": value} if output_dict else value


def _group(group: GroupLike, world_size: int) -> GroupLike:
    return "local" if group is None and world_size == 1 else group
