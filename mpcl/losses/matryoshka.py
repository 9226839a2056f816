"""A loss on several prefixes of the features."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import also_agreeing, never_compiled
from mpcl.losses.common.base import Arguments, Loss, Scorer, announce, overrides_forward
from mpcl.losses.common.call import Call, before_call
from mpcl.losses.common.fused import PairwiseLoss
from mpcl.losses.common.inputs import Inputs, Prefixes
from mpcl.losses.distill_clip import DistillClipLoss
from mpcl.losses.gist import GistLoss
from mpcl.validation import number, whole


class MatryoshkaLoss(Loss):
    """Trains features that can be cut short (Kusupati et al., 2022, arXiv:2205.13147).

        L = Σ_k weights[k] * loss(normalise(a[:, :dims[k]]), normalise(b[:, :dims[k]]), ...)

    Args:
        loss: Any built-in loss but SwAV and late interaction. Its options apply.
        dims: The lengths of the prefixes.
        weights: The weight of each prefix, by default 1.

    Examples:
        >>> features = torch.tensor([[3.0, 0.0, 0.0], [0.0, 2.0, 0.0]])
        >>> loss = mpcl.MatryoshkaLoss(mpcl.ClipLoss(), dims=[2, 3])
        >>> loss(features, features, 1.0)  # 2 log(1 + 1/e)
        tensor(0.6265)
    """

    def __init__(
        self, loss: Loss, dims: Sequence[int], weights: Sequence[float] | None = None
    ) -> None:
        if not isinstance(loss, PairwiseLoss | DistillClipLoss | GistLoss):
            raise ValueError(
                "loss must be a ClipLoss, SigLipLoss, RetrievalLoss, GistLoss, DistillClipLoss or "
                f"NTXentLoss; got {type(loss).__name__}."
            )
        super().__init__(loss.options)
        self.loss: Any = loss
        self.positional, self.shared = loss.positional, loss.shared
        self.more_features = loss.more_features
        self.dims = tuple(whole("each of dims", dim, 1) for dim in dims)
        weights = [1.0] * len(self.dims) if weights is None else weights
        self.weights = tuple(number("each of weights", weight) for weight in weights)
        if not self.dims or len(self.weights) != len(self.dims):
            raise ValueError(
                f"got {len(self.dims)} dims and {len(self.weights)} weights. "
                "Pass at least one prefix length, and one weight for each."
            )

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Take the arguments of the wrapped loss, and return the weighted sum as a scalar.

        The first two arguments and `negatives` are cut and normalised, so their shape is
        `[rows, width]` with a width of at least `max(dims)`. They are multiplied in float32 or
        better. A guide's or a teacher's features stay whole.
        """
        has_hooks = self.loss._forward_hooks or self.loss._forward_pre_hooks
        if has_hooks or overrides_forward(self.loss) or not isinstance(self.loss, PairwiseLoss):
            return self._forward_by_prefix(*args, **kwargs)
        # All prefixes share one handshake and one exchange.
        return self.loss.run(Call(self, self._prefixes()), *args, **kwargs)

    def signature(self) -> inspect.Signature:
        return self.loss.signature()

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        return self.loss.merge(microbatches)

    def rows_stand_alone(self) -> bool:
        return self.loss.rows_stand_alone()

    def scorer(self, others: Arguments) -> Scorer:
        return self.loss.scorer(others, Call(self, self._prefixes()))

    def _prefixes(self) -> Prefixes:
        return Prefixes(self.dims, self.weights)

    def _forward_by_prefix(self, *args: Any, **kwargs: Any) -> Tensor:
        """A formula, or a user's `forward` or hooks, sees each prefix as plain features."""
        announce(self)
        names, inputs, cut = self.positional[:2], Inputs(), self._prefixes().normalized
        with before_call("MatryoshkaLoss", self.options):
            sides = [*args[:2], *(kwargs.pop(name, None) for name in names[len(args) :])]
            a, b = map(cut, map(inputs.matrix, names, sides))
            more = {
                name: cut(x if isinstance(x, Tensor) else torch.stack(list(x), 1))
                for name, x in kwargs.items()
                if name in self.more_features and x is not None and len(x)
            }
        values, self.stats = [], {}
        for k, dim in enumerate(self.dims):
            keywords = kwargs | {name: x[k] for name, x in more.items()}
            with also_agreeing({"dims": self.dims, "weights": self.weights}):
                values.append(self.loss(a[k], b[k], *args[2:], **keywords))
            stats = (
                {"loss": values[-1].detach(), **self.loss.stats} if self.options["stats"] else {}
            )
            self.stats |= {f"{name}/{dim}": x for name, x in stats.items()}
        return torch.stack([w * x for w, x in zip(self.weights, values, strict=True)]).sum()
