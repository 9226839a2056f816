"""The last stage's head: from each tower's hidden states to the arguments of a loss."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from mpcl.comm import Peers, resolve
from mpcl.integrations.head import capped_scale, normalized
from mpcl.integrations.megatron.pooling import POOLINGS, Split, pool
from mpcl.integrations.megatron.private import setting
from mpcl.kernels import compute_dtype
from mpcl.validation import one_of


class ContrastiveHead(nn.Module):
    """Pools, projects and normalises each tower, and owns the logit scale and bias.

    Tensor- and context-parallel peers all get the same features, and must build the head from the
    same seed. Under context parallelism the head expects Megatron's zigzag split.

    The scale and the bias stay float32 under `Float16Module`, because in bfloat16 the scale could
    move only in steps of 3%. Before megatron-core 0.21, build a distributed optimizer for them
    inside [`mixed_dtype_optimizer`][mpcl.integrations.megatron.mixed_dtype_optimizer].

    Args:
        config: Megatron's `TransformerConfig`.
        widths: The hidden width of each tower.
        embed_dim: The width of the features, or `None` for no projection.
        pooling: `"mean"`, or the `"first"` or the `"last"` token that counts. A list gives one for
            each tower.
        learn_scale: Whether the scale is learned. A fixed one is not in the `state_dict`.
        share_projection: Whether all towers use one projection, as queries and passages may.
        logit_scale: The first value of the multiplier, by default 1 / 0.07. The head learns its
            logarithm.
        max_logit_scale: The multiplier never exceeds this.
        logit_bias: The first value of the bias, or `None` for no bias.
        pg_collection: The `tp` and `cp` groups, if they are not those of `parallel_state`.

    Examples:
        >>> from megatron.core.transformer import TransformerConfig
        >>> from mpcl.integrations.megatron import ContrastiveHead
        >>> config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=1)
        >>> head = ContrastiveHead(config, widths=[16, 32], embed_dim=8)
        >>> images, texts, logit_scale = head(torch.randn(5, 4, 16), torch.randn(3, 4, 32))
        >>> images.shape, texts.shape
        (torch.Size([4, 8]), torch.Size([4, 8]))
    """

    def __init__(
        self,
        config: Any,
        widths: Sequence[int],
        embed_dim: int | None = None,
        *,
        pooling: str | Sequence[str] = "mean",
        learn_scale: bool = True,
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
        poolings = pooling if isinstance(pooling, list | tuple) else [pooling] * len(widths)
        self.poolings = [one_of("pooling", x, POOLINGS) for x in poolings]
        if len(self.poolings) != len(widths):
            raise ValueError(f"pooling must name one way, or one for each of {len(widths)} towers.")
        self.config, self.widths, self._groups = config, list(widths), pg_collection
        self.projections = nn.ModuleList(
            nn.Identity()
            if embed_dim is None
            else nn.Linear(width, embed_dim, bias=False, dtype=config.params_dtype)
            for width in (widths[:1] if share_projection else widths)
        )
        dtype = compute_dtype(config.params_dtype)
        self.logits = ScaleAndBias(logit_scale, max_logit_scale, logit_bias, learn_scale, dtype)

    def forward(
        self,
        *towers: Tensor | None,
        masks: Sequence[Tensor | None] | None = None,
        cu_seqlens: Sequence[Any] | None = None,
    ) -> tuple[Tensor | None, ...]:
        """Turn the towers' hidden states into the positional arguments of a loss.

        Args:
            *towers: For each tower, this rank's `[sequence, rows, width]`, or `None`, which gives
                `None`.
            masks: For each tower, `None` or a mask `[rows, sequence]` that is true on the tokens
                that count. Split it for context parallelism as the tokens were, and leave it whole
                under sequence parallelism. A row without a token gets zeros.
            cu_seqlens: For each tower, `None` or the whole pack's `cu_seqlens` or
                `PackedSeqParams`. That tower is then `[tokens, 1, width]`, and gives one row of
                features for each sequence.

        Returns:
            Each tower's features, `[rows, embed_dim]`, and then the scale and any bias.
        """
        masks, packings = ([None] * len(towers) if x is None else x for x in (masks, cu_seqlens))
        self._check(towers, masks, packings)
        features: list[Tensor | None] = []
        for index, hidden in enumerate(towers):
            if hidden is None:
                features.append(None)
                continue
            pooling, packing = self.poolings[index], packings[index]
            split = self._split(needs_order=pooling != "mean" or packing is not None)
            x = pool(hidden, pooling, masks[index], packing, split)
            projection = self.projections[index % len(self.projections)]
            if not isinstance(projection, nn.Identity):
                x = projection(x.to(hidden.dtype))
            features.append(normalized(x.to(compute_dtype(x.dtype))))
        return *features, *self.logits(next(x for x in features if x is not None))

    def _check(self, towers: Sequence[Tensor | None], masks: Any, packings: Any) -> None:
        shapes = [None if x is None else list(x.shape) for x in towers]
        fits = all(s is None or s[2:] == [w] for s, w in zip(shapes, self.widths, strict=False))
        if not (fits and any(shapes) and len(towers) == len(self.widths)):
            raise ValueError(
                "ContrastiveHead takes one [sequence, rows, width] tensor for each of the widths "
                f"{self.widths}; got {shapes}."
            )
        for name, given in (("masks", masks), ("cu_seqlens", packings)):
            is_bare = isinstance(given, Tensor) and given.ndim == 1
            if is_bare or not hasattr(given, "__len__") or len(given) != len(towers):
                raise ValueError(
                    f"{name} must be a list with an entry, or None, for each of the "
                    f"{len(towers)} towers."
                )

    def _split(self, needs_order: bool) -> Split:
        config, groups, tp, cp = self.config, self._groups, Peers(), Peers()
        if config.sequence_parallel:
            tp = resolve(groups.tp if groups else parallel_state.get_tensor_model_parallel_group())
        if config.context_parallel_size > 1:
            cp = resolve(groups.cp if groups else parallel_state.get_context_parallel_group())
            names = "attention_cp_layout", "linear_cp_layout"
            if needs_order and (found := [x for x in names if setting(config, x) == "contiguous"]):
                raise ValueError(
                    "first- and last-token pooling and packed sequences need Megatron's zigzag "
                    f'split. Leave {found[0]}="contiguous" out, or mark the token with a '
                    'mask under pooling="mean".'
                )
        return Split(tp, cp)


class ScaleAndBias(nn.Module):
    """Each is of shape (1,), so that Megatron's optimizers do not decay it."""

    def __init__(
        self, scale: float, limit: float, bias: float | None, learns: bool, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._scale, self._log_limit, self._bias = scale, math.log(limit), bias
        self.log_scale = nn.Parameter(torch.empty(1, dtype=dtype)) if learns else None
        self.bias = None if bias is None else nn.Parameter(torch.empty(1, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in ((self.log_scale, math.log(self._scale)), (self.bias, self._bias)):
            if parameter is not None and value is not None:
                nn.init.constant_(parameter, value)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """A fixed scale takes the device and dtype of `features`."""
        if self.log_scale is None:
            scale = features.new_full((1,), self._scale)
        else:
            scale = capped_scale(self.log_scale, self._log_limit)
        return (scale,) if self.bias is None else (scale, self.bias.clone())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ScaleAndBias":
        def keep_precision(x: Tensor) -> Tensor:
            moved = fn(x)
            return moved if moved.dtype == compute_dtype(moved.dtype) else x.to(moved.device)

        return super()._apply(keep_precision, recurse)
