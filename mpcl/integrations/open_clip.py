"""Drop-ins for open_clip 4.3's losses. They return the global loss and the true gradient.

Options that only choose how open_clip computes or caches are accepted, and change nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpcl import kernels
from mpcl.comm import GroupLike, Opening, global_mean, never_compiled
from mpcl.losses import clip, distill_clip, siglip
from mpcl.losses.common.base import Arguments, Loss, Scorer
from mpcl.validation import one_of

__all__ = ["ClipLoss", "CoCaLoss", "DistillClipLoss", "SigLipLoss"]

_EXCHANGES = {
    None: "auto",
    "bidir": "bidir",
    "shift": "ring",
    "gather": "gather",
    "reduce": "gather",
}
_IGNORED = -100
# Whether each value of CoCa's `compute_dtype` widens half-precision logits.
_WIDENS = {torch.float32: True, "float32": True, "fp32": True, None: False, "model": False}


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
    """A drop-in for `open_clip.loss.ClipLoss`, which gives the global loss and the true gradient.

    It has no `get_logits` or `get_ground_truth`, since the matrix of logits never exists.

    Args:
        local_loss: It has no effect, as every rank gets the loss of all ranks.
        gather_with_grad: It has no effect, as the gradient is always the true one.
        cache_labels: It has no effect.
        rank: It has no effect, as the rank is read from the group.
        world_size: The number of ranks. With 1 and no `group`, the loss does not communicate.
        group: The ranks that share a batch, by default all.

    Examples:
        >>> from mpcl.integrations.open_clip import ClipLoss
        >>> ClipLoss()(torch.eye(2), torch.eye(2), 1.0, output_dict=True)
        {'contrastive_loss': tensor(0.3133)}
    """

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
        """Return the loss of all ranks' pairs, as a scalar.

        Args:
            image_features: This rank's images, `[rows, width]`.
            text_features: The text of each image, `[rows, width]`.
            logit_scale: The multiplier of the dot products, as a number or a one-element tensor.
            logit_bias: A one-element tensor. A softmax ignores it, so its gradient is zero.
            output_dict: Whether to return `{"contrastive_loss": loss}` instead.
        """
        value = self._value(image_features, text_features, logit_scale)
        if isinstance(logit_bias, Tensor):
            # A softmax ignores the bias, but DDP waits for its gradient.
            value = value + 0 * logit_bias.sum().to(value)
        return {"contrastive_loss": value} if output_dict else value


class CoCaLoss(ClipLoss):
    """A drop-in for `open_clip.loss.CoCaLoss`, with caption terms over all ranks' real tokens.

    The original weighs each rank alike, however many tokens it has. On several ranks, a module that
    you assign to `caption_loss` must be an `nn.CrossEntropyLoss` with no option but
    `label_smoothing`. The other arguments are those of [`ClipLoss`][].

    Args:
        caption_loss_weight: The weight of the captions' cross-entropy.
        clip_loss_weight: The weight of the contrastive term.
        pad_id: The label of padding, which does not count, or `None`. A label of -100 never counts.
        z_loss_weight: The weight of the mean square of the captions' logsumexp.
        compute_dtype: With float32, half-precision logits are widened. With `None` or `"model"`
            they stay as they are.

    Examples:
        >>> from mpcl.integrations.open_clip import CoCaLoss
        >>> logits, labels = torch.zeros(2, 3, 8), torch.tensor([[5, 6, 7], [5, 0, 0]])
        >>> CoCaLoss(1.0, 1.0)(torch.eye(2), torch.eye(2), logits, labels, 1.0)
        (tensor(0.3133), tensor(2.0794))
    """

    def __init__(
        self,
        caption_loss_weight: float,
        clip_loss_weight: float,
        pad_id: int | None = 0,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        z_loss_weight: float = 0.0,
        compute_dtype: torch.dtype | str | None = torch.float32,
        *,
        group: GroupLike = None,
    ) -> None:
        super().__init__(local_loss, gather_with_grad, cache_labels, rank, world_size, group=group)
        if z_loss_weight < 0:
            raise ValueError(f"z_loss_weight must not be negative; got {z_loss_weight}.")
        name = compute_dtype.lower() if isinstance(compute_dtype, str) else compute_dtype
        widens = _WIDENS[one_of("compute_dtype", name, list(_WIDENS))]
        self.caption_loss_weight, self.clip_loss_weight = caption_loss_weight, clip_loss_weight
        self.pad_id, self.z_loss_weight = pad_id, float(z_loss_weight)
        self.compute_dtype = torch.float32 if widens else None
        # Users replace it to smooth the labels.
        self.caption_loss: nn.Module = nn.CrossEntropyLoss(ignore_index=_IGNORED)

    def check_names(self, names: Sequence[str]) -> None:
        raise ValueError(
            "a step takes no CoCaLoss, since it would hold every microbatch's logits. Give it "
            'ClipLoss, and return the captions\' loss as "microbatch_loss": (sum, tokens).'
        )

    @never_compiled
    def forward(  # type: ignore[override]
        self,
        image_features: Tensor,
        text_features: Tensor,
        logits: Tensor | None = None,
        labels: Tensor | None = None,
        logit_scale: Tensor | float | None = None,
        output_dict: bool = False,
        caption_loss_ce: Tensor | None = None,
        caption_loss_z: Tensor | None = None,
    ) -> Any:
        """Return the weighted contrastive loss and the weighted caption loss, as two scalars.

        The features and the scale are those of [`ClipLoss`][].

        Args:
            logits: The captioner's logits, `[rows, tokens, vocabulary]`.
            labels: The captions' tokens, `[rows, tokens]`.
            output_dict: Whether to return a dict of the terms by name instead.
            caption_loss_ce: The model's own cross-entropy as a scalar, in place of `logits`. It is
                a mean over one rank's tokens, so on several ranks pass the `labels` that the model
                got as well, which say how many those were.
            caption_loss_z: The model's own z term as a scalar, beside `caption_loss_ce`.
        """
        self._check_world_size()
        with Opening("CoCaLoss", self.peers(), image_features.device) as opening:
            weights = self.caption_loss_weight, self.clip_loss_weight, self.z_loss_weight
            opening.settings["the weights"] = weights
            if logit_scale is None:
                raise ValueError("logit_scale is missing. Pass it by name.")
            if caption_loss_ce is None:
                means, tokens = self._of_logits(logits, labels)
            else:
                means, tokens = self._of_model(caption_loss_ce, caption_loss_z, labels)
            # A mean over no tokens is NaN.
            sums = torch.stack([_wide(x).reshape(()) for x in means]).where(tokens > 0, 0) * tokens
            own = torch.cat([sums, tokens.to(sums)[None]])
        *totals, count = global_mean(own[None], self.options["group"], dim=0)
        entropy, *z = (x / count.detach().where(count > 0, 1) for x in totals)

        caption = self.caption_loss_weight * entropy
        if self.z_loss_weight:
            caption = caption + self.z_loss_weight * z[0]
        contrastive = caption.new_zeros(())
        if self.clip_loss_weight:
            value = self._value(image_features, text_features, logit_scale)
            contrastive = self.clip_loss_weight * value
        if not output_dict:
            return contrastive, caption
        parts = {"caption_loss_ce": entropy.detach()}
        if z:
            parts["caption_loss_z"] = z[0].detach()
        return {"contrastive_loss": contrastive, "caption_loss": caption} | parts

    def _of_logits(
        self, logits: Tensor | None, labels: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """This rank's means of the cross-entropy and of any z term, and its count of tokens."""
        if logits is None or labels is None:
            raise ValueError("pass logits and labels, or the model's caption_loss_ce.")
        if self.pad_id is not None:
            labels = labels.masked_fill(labels == self.pad_id, _IGNORED)
        logits = _wide(logits) if self.compute_dtype else logits
        is_real = labels != _IGNORED
        tokens = is_real.sum()
        if self.z_loss_weight:  # open_clip then leaves `caption_loss` aside
            log_z = logits.logsumexp(-1)
            picked = logits.gather(-1, labels.where(is_real, 0)[..., None])[..., 0]
            terms = _wide(log_z - picked), _wide(log_z).square()
            return [x.where(is_real, 0).sum() / tokens.clamp(min=1) for x in terms], tokens
        if self.peers().size > 1 and not _is_token_mean(self.caption_loss):
            raise ValueError(
                "the ranks' values of this caption_loss cannot be joined. Use nn.CrossEntropyLoss "
                "with no option but label_smoothing, or pass your own mean over the real tokens "
                "as caption_loss_ce, with the labels."
            )
        return [self.caption_loss(logits.transpose(1, 2), labels)], tokens

    def _of_model(
        self, entropy: Tensor, z: Tensor | None, labels: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        if self.z_loss_weight and z is None:
            raise ValueError(
                "z_loss_weight needs caption_loss_z. Call the model with caption_z_loss=True."
            )
        means = [entropy] if z is None else [entropy, z]
        if self.peers().size == 1:
            return means, entropy.new_ones(())
        if labels is None:
            raise ValueError(
                "caption_loss_ce is a mean over this rank's tokens, and their number is unknown. "
                "Pass the labels that the model got as well, or drop --fused-caption-loss."
            )
        return means, (labels != _IGNORED).sum()


class DistillClipLoss(ClipLoss):
    """A drop-in for `open_clip.loss.DistillClipLoss`, with the arguments of [`ClipLoss`][].

    It has two results, so in a step use [`mpcl.DistillClipLoss`][] instead.

    Examples:
        >>> from mpcl.integrations.open_clip import DistillClipLoss
        >>> x = torch.eye(2)
        >>> DistillClipLoss()(x, x, 1.0, x, x, 100.0)
        (tensor(0.3133), tensor(0.3133))
    """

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
        """Return the contrastive loss and the distillation loss, as two scalars.

        The student's arguments are those of [`ClipLoss`][].

        Args:
            dist_image_features: The teacher's images, `[rows, teacher's width]`.
            dist_text_features: The teacher's texts, `[rows, teacher's width]`.
            dist_logit_scale: The teacher's multiplier, as a number or a one-element tensor.
            dist_logit_bias: The teacher's bias, a one-element tensor. A softmax ignores it.
            output_dict: Whether to return a dict with `"contrastive_loss"` and `"distill_loss"`.
        """
        student = image_features, text_features, logit_scale
        contrastive = super().forward(*student, logit_bias)
        loss = distill_clip.DistillClipLoss(contrastive_weight=0.0, group=self.options["group"])
        distill = loss(*student, dist_image_features, dist_text_features, dist_logit_scale)
        if output_dict:
            return {"contrastive_loss": contrastive, "distill_loss": distill}
        return contrastive, distill


class SigLipLoss(_DropIn):
    """A drop-in for `open_clip.loss.SigLipLoss`, which gives the global loss and the true gradient.

    The other arguments are those of [`ClipLoss`][].

    Args:
        dist_impl: How the ranks exchange their texts. `"bidir"` and `"shift"` pass them around a
            ring, `"gather"` and `"reduce"` gather them, and `None` lets mpcl choose.
        chunk_size: It has no effect, since the loss always works tile by tile.

    Examples:
        >>> from mpcl.integrations.open_clip import SigLipLoss
        >>> SigLipLoss()(torch.eye(2), torch.eye(2), 10.0, -10.0)
        tensor(0.6932)
    """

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
        """Return the loss of all ranks' pairs, as a scalar.

        The other arguments are those of [`ClipLoss`][].

        Args:
            logit_bias: A number or a one-element tensor, which is added to every logit, or `None`.
        """
        bias = 0.0 if logit_bias is None else logit_bias
        value = self._value(image_features, text_features, logit_scale, bias)
        return {"contrastive_loss": value} if output_dict else value


def _group(group: GroupLike, world_size: int) -> GroupLike:
    return "local" if group is None and world_size == 1 else group


def _is_token_mean(loss: nn.Module) -> bool:
    if type(loss) is not nn.CrossEntropyLoss:
        return False
    return loss.weight is None and (loss.reduction, loss.ignore_index) == ("mean", _IGNORED)


def _wide(x: Tensor) -> Tensor:
    return x.to(kernels.compute_dtype(x.dtype))
