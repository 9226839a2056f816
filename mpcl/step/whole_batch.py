"""Lets any function receive its arguments as an mpcl loss does."""

import inspect
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from mpcl.losses.common.base import Loss
from mpcl.losses.common.options import Options


def whole_batch(
    fn: Callable[..., Tensor], shared: Sequence[str] = ("logit_scale", "logit_bias")
) -> Loss:
    """Make `fn` a loss that the step calls on each argument's rows, joined over the microbatches.

    Args:
        fn: takes the model's outputs by the names of its parameters, and returns the loss. In it,
            an mpcl loss's `group=None` stands for the engine's data-parallel group.
        shared: the parameters that have no rows, and are averaged over the microbatches.

    Example:
        >>> import mpcl
        >>> clip, siglip = mpcl.ClipLoss(), mpcl.SigLipLoss()
        >>> both = whole_batch(lambda a, b, s: clip(a, b, s) + siglip(a, b, s, -10), shared=["s"])
        >>> class Towers(nn.Linear):
        ...     def forward(self, x):
        ...         return super().forward(x), x, 10.0
        >>> model, rows = Towers(4, 4), torch.randn(8, 4)
        >>> torch.allclose(mpcl.cached_backward(model, both, rows.split(2)), both(*model(rows)))
        True
    """
    if isinstance(fn, type) or not callable(fn):
        raise ValueError(f"fn must be a function or a loss object; got {fn!r}.")
    if isinstance(shared, str) or not all(isinstance(name, str) for name in shared):
        raise ValueError(f'shared must list names, such as ("logit_scale",); got {shared!r}.')
    return fn if isinstance(fn, Loss) else WholeBatch(fn, tuple(shared))


class WholeBatch(Loss):
    def __init__(self, fn: Callable[..., Tensor], shared: tuple[str, ...]) -> None:
        # Whatever `fn` does, the step cannot count on a handshake in it.
        super().__init__(Options(handshake=False))
        self.fn, self.shared = fn, shared
        parameters = self.signature().parameters.values()
        by_position = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.positional = tuple(p.name for p in by_position if p.default is p.empty)
        self.optional = tuple(p.name for p in by_position if p.default is not p.empty)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        value = self.fn(*args, **kwargs)
        self.stats = dict(getattr(self.fn, "stats", {}))
        return value

    def signature(self) -> inspect.Signature:
        fn = getattr(self.fn, "_orig_mod", self.fn)
        return inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        if all(type(x) is list and all(isinstance(n, Number) for n in x) for x in parts):
            return [number for part in parts for number in part]

        def join(*leaves: Any) -> Tensor:
            if not all(isinstance(x, Tensor) and x.ndim for x in leaves):
                raise ValueError(f"{name} has no rows to join. Name it in whole_batch's `shared`.")
            return torch.cat(leaves)

        return tree_map(join, *parts)
