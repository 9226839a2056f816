"""The base of the losses on a matrix of dot products."""

from typing import Any, Generic, TypeVar

from torch import Tensor

from mpcl.kernels import choose_kernel
from mpcl.losses.common.base import Arguments, Loss, Scorer
from mpcl.losses.common.call import Call, Share
from mpcl.losses.common.inputs import Inputs
from mpcl.losses.common.logits import Logits
from mpcl.losses.common.once import RowScorer
from mpcl.losses.common.stats import ranking_stats

Batch = TypeVar("Batch")


class PairwiseLoss(Loss, Generic[Batch]):
    """Its first two arguments are the features of the rows and of the columns.

    A subclass writes `_check`, `_logits` and `_compute`. `Batch` holds its checked arguments.
    """

    # What `once` advises when its microbatches give the wrong number of rows.
    once_remedy = ""

    @property
    def is_fused(self) -> bool:
        return True

    def run(self, call: Call, *args: Any, **kwargs: Any) -> Tensor:
        """`forward`, as part of a given call: `MatryoshkaLoss` passes its own."""
        batch = self._open(call, *args, **kwargs)
        with call.computing():
            share = self._share(self._logits(call, batch), batch)
        return call.finish(share)

    def scorer(self, others: Arguments, call: Call | None = None) -> Scorer:
        call, (first, second) = call or Call(self), self.positional[:2]
        # Zeros stand in for the rows that are to come.
        zeros = others[second].new_zeros(self._count_rows(others), *others[second].shape[1:])
        batch = self._open(
            call, **others, **{first: zeros.requires_grad_(zeros.is_floating_point())}
        )
        call.exchange = "gather"
        with call.computing():
            logits = self._logits(call, batch)
        return RowScorer(logits, lambda window: self._share(window, batch), self.once_remedy)

    def _share(self, logits: Logits, batch: Batch) -> Share:
        share = self._compute(logits, batch)
        if self.options.stats == "all":
            share.stats |= ranking_stats(logits)
        return share

    def _open(self, call: Call, *args: Any, **kwargs: Any) -> Batch:
        with call.checking() as inputs:
            batch = self._check(inputs, *args, **kwargs)
            assert inputs.device is not None
            choose_kernel(self.options.backend, inputs.device, inputs.dtype)  # it may refuse
        return batch

    def _count_rows(self, others: Arguments) -> int:
        """How many rows of the first argument go with the other arguments."""
        return len(others[self.positional[1]])

    def _check(self, inputs: Inputs, *args: Any, **kwargs: Any) -> Batch:
        """Takes `forward`'s arguments, before the handshake."""
        raise NotImplementedError

    def _logits(self, call: Call, batch: Batch) -> Logits:
        raise NotImplementedError

    def _compute(self, logits: Logits, batch: Batch) -> Share:
        """The loss's formula. Under `once`, `logits` is a window of the batch's rows."""
        raise NotImplementedError
