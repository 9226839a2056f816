"""NeMo 2.0's losses. They return the global loss and the true gradient.

Options that only choose how NeMo computes or caches are accepted, and change nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import GroupLike, engine_group
from mpcl.integrations.megatron import groups
from mpcl.integrations.megatron.finder import ModelFinder
from mpcl.integrations.megatron.one_pass import one_microbatch
from mpcl.losses import clip, siglip
from mpcl.losses.common.base import Loss


class ClipLoss(nn.Module):
    """NeMo 2.0's CLIP loss, over Megatron's data-parallel group.

    It finds the model by watching it run, so make it before the model's first forward, and make one
    for each model. It returns no count of tokens, so it refuses `calculate_per_token_loss`.

    Args:
        local_loss: It has no effect, as every rank gets the loss of all ranks.
        gather_with_grad: It has no effect, as the gradient is always the true one.
        cache_labels: It has no effect.

    Examples:
        ```python
        loss_func = ClipLoss()

        def forward_step(data_iterator, model):
            return model(next(data_iterator)), loss_func
        ```
    """

    def __init__(
        self, local_loss: bool = False, gather_with_grad: bool = False, cache_labels: bool = False
    ) -> None:
        super().__init__()
        self.loss = clip.ClipLoss()
        self.local_loss, self.gather_with_grad = local_loss, gather_with_grad
        self.cache_labels = cache_labels
        self._model = ModelFinder()

    def forward(self, output_tensor: Sequence[Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return `(loss, {"loss": the loss with the shape [1]})`.

        Args:
            output_tensor: `(image_features, text_features, logit_scale)`, with features
                `[rows, width]`.
        """
        return loss_and_stats(self.loss, output_tensor, self._model.find())


class SigLipLoss(nn.Module):
    """NeMo 2.0's SigLIP loss. It finds its model as [`ClipLoss`][] does.

    Args:
        cache_labels: It has no effect.
        rank: It has no effect, as the rank is read from the group.
        world_size: The size of the data-parallel group. With 1 and no `group`, the loss does not
            communicate.
        group: The ranks that share a batch, by default the model's data-parallel group.
        bidir: Whether the texts travel around the ring of ranks in both directions.

    Examples:
        ```python
        loss_func = SigLipLoss(world_size=parallel_state.get_data_parallel_world_size())

        def forward_step(data_iterator, model):
            return model(next(data_iterator)), loss_func
        ```
    """

    def __init__(
        self,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        group: GroupLike = None,
        bidir: bool = True,
    ) -> None:
        super().__init__()
        self.loss = siglip.SigLipLoss(
            group="local" if group is None and world_size == 1 else group,
            exchange="bidir" if bidir else "ring",
        )
        self.cache_labels, self.rank, self.world_size = cache_labels, rank, world_size
        self.group, self.bidir = group, bidir
        self._model = ModelFinder()

    def forward(self, output_tensor: Sequence[Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return `(loss, {"loss": the loss as a scalar})`.

        Args:
            output_tensor: `(image_features, text_features, logit_scale, logit_bias)`, with features
                `[rows, width]`.
        """
        parts = self._model.find()
        with engine_group(groups.of_model(parts)[0]):
            size = self.loss.peers().size
        if self.group is None and size != self.world_size:
            raise ValueError(
                f"world_size is {self.world_size}, but the data-parallel group has {size} ranks. "
                "Pass the ranks that share a batch as group=."
            )
        value, stats = loss_and_stats(self.loss, output_tensor, parts)
        return value, {"loss": stats["loss"][0]}


def loss_and_stats(
    loss: Loss, output: Any, parts: Sequence[nn.Module]
) -> tuple[Tensor, dict[str, Tensor]]:
    """NeMo's two-item form of a loss_func. A dict by name may stand for the tuple."""
    if not isinstance(output, Mapping):
        images, texts, *scalars = output
        # Under autocast one tower may end in float32 and the other in half precision.
        dtype = torch.promote_types(images.dtype, texts.dtype)
        output = images.to(dtype), texts.to(dtype), *(0.0 if x is None else x for x in scalars)
    return one_microbatch(loss, output, parts, counts_tokens=False)
