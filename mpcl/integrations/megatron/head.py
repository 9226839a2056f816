"""The last stage's head: from each tower's hidden states to the arguments of a loss."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor, nn

from mpcl.comm import Peers, all_sum, resolve


class ContrastiveHead(nn.Module):
    """Pools, projects and normalises each tower, and owns the logit scale and bias.

    It returns `(*features, logit_scale)`, and then `logit_bias` if it has one: the positional
    arguments of ClipLoss, SigLipLoss and RetrievalLoss. Tensor- and context-parallel peers all get
    the same features, and must build the head from the same seed. The scale and bias stay float32
    under `Float16Module`; in bfloat16 the scale could move only in steps of 3%.

    Args:
        config: Megatron's config.
        widths: each tower's hidden width.
        embed_dim: the features' width.
        share_projection: one projection for all towers, as for queries and passages.
        logit_scale: the multiplier's first value. Its logarithm is learned.
        max_logit_scale: the multiplier's limit.
        logit_bias: the bias's first value, or None for no bias.
        pg_collection: the `tp` and `cp` groups, if they are not `parallel_state`'s.
    """

    def __init__(
        self,
        config: Any,
        widths: Sequence[int],
        embed_dim: int,
        *,
        share_projection: bool = False,
        logit_scale: float = 1 / 0.07,
        max_logit_scale: float = 100.0,
        logit_bias: float | None = None,
        pg_collection: Any = None,
    ) -> None:
        super().__init__()
        if not 0 < logit_scale <= max_logit_scale:
            raise ValueError(
                "logit_scale is the multiplier itself, above 0 and at most max_logit_scale="
                f"{max_logit_scale:g}; got {logit_scale:g}."
            )
        if share_projection and len(set(widths)) != 1:
            raise ValueError(f"share_projection needs towers of one width; got {widths}.")
        self.config, self.widths, self._groups = config, list(widths), pg_collection
        self.projections = nn.ModuleList(
            nn.Linear(width, embed_dim, bias=False, dtype=config.params_dtype)
            for width in (widths[:1] if share_projection else widths)
        )
        self.logits = _Logits(logit_scale, max_logit_scale, logit_bias, _wide(config.params_dtype))

    def forward(
        self, *towers: Tensor, masks: Sequence[Tensor | None] | None = None
    ) -> tuple[Tensor, ...]:
        """Each tower is this rank's `[sequence, rows, width]`, and is pooled by its mean.

        A mask, `[rows, sequence]`, is true for the tokens that count: mark one to pool a class or
        end-of-text token. It is split for context parallelism as the tokens were, and is whole
        under sequence parallelism.
        """
        masks = [None] * len(towers) if masks is None else masks
        if [x.shape[2:] for x in towers] != [(w,) for w in self.widths] or len(masks) != len(
            towers
        ):
            raise ValueError(
                f"ContrastiveHead takes one [sequence, rows, width] tensor for each of the widths "
                f"{self.widths}, and as many masks or none; got {[list(x.shape) for x in towers]} "
                f"and {len(masks)} masks."
            )
        features = []
        for index, (hidden, mask) in enumerate(zip(towers, masks, strict=True)):
            projection = self.projections[index % len(self.projections)]
            projected = projection(self._pool(hidden, mask).to(hidden.dtype))
            features.append(F.normalize(projected.to(_wide(projected.dtype)), dim=-1))
        return *features, *self.logits()

    def _pool(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        tp, cp = self._sequence_peers()
        length, rows, _ = hidden.shape
        if mask is None:
            counts = hidden.new_full((rows,), length, dtype=torch.int64)
        elif mask.shape == (rows, length * tp.size):
            own = mask.bool().T[tp.rank * length : (tp.rank + 1) * length]
            hidden, counts = torch.where(own[..., None], hidden, 0), own.sum(0)
        else:
            raise ValueError(
                f"a mask must be [rows, sequence], here [{rows}, {length * tp.size}]; "
                f"got {list(mask.shape)}."
            )
        sums = torch.cat([hidden.sum(0, dtype=_wide(hidden.dtype)), counts[:, None]], dim=1)
        sums = _SumOverSequence.apply(sums, tp, cp)
        return sums[:, :-1] / sums[:, -1:].detach().clamp(min=1)

    def _sequence_peers(self) -> tuple[Peers, Peers]:
        """The tensor- and context-parallel ranks over which a sequence is split."""
        groups, tp, cp = self._groups, Peers(), Peers()
        if self.config.sequence_parallel:
            tp = resolve(groups.tp if groups else parallel_state.get_tensor_model_parallel_group())
        if self.config.context_parallel_size > 1:
            cp = resolve(groups.cp if groups else parallel_state.get_context_parallel_group())
        return tp, cp


class _SumOverSequence(torch.autograd.Function):
    """Megatron averages gradients over cp, so backward sums over it. Over tp it does neither."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, tp: Peers, cp: Peers) -> Tensor:
        ctx.cp = cp
        return all_sum(cp, all_sum(tp, share.clone()))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return all_sum(ctx.cp, gradient.clone(memory_format=torch.contiguous_format)), None, None


class _AtMost(torch.autograd.Function):
    """A clamp that, above the limit, keeps a gradient that leads back under it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, limit: float) -> Tensor:
        ctx.is_over = x > limit
        return x.clamp(max=limit)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.is_over, gradient.clamp(min=0), gradient), None


class _Logits(nn.Module):
    """The scale and bias. Of shape (1,), so that Megatron's optimizers do not decay them."""

    def __init__(self, scale: float, limit: float, bias: float | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor([math.log(scale)], dtype=dtype))
        self.bias = None if bias is None else nn.Parameter(torch.tensor([bias], dtype=dtype))
        self._log_limit = math.log(limit)

    def forward(self) -> tuple[Tensor, ...]:
        scale = _AtMost.apply(self.log_scale, self._log_limit).exp()
        return (scale,) if self.bias is None else (scale, self.bias.clone())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_Logits":
        def keep_precision(x: Tensor) -> Tensor:
            moved = fn(x)
            return moved if moved.dtype == _wide(moved.dtype) else x.to(moved.device)

        return super()._apply(keep_precision, recurse)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
