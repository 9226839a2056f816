"""Computes a loss one microbatch of rows at a time, where rows never meet each other.

The columns of all ranks are gathered once. Each microbatch then goes through the loss's own
formula as a window of the logits, and the columns' gradient builds up until the end.
"""

from collections.abc import Callable

from torch import Tensor

from mpcl.losses.common.backward import with_gradients
from mpcl.losses.common.call import Share
from mpcl.losses.common.inputs import Features, check_same_width
from mpcl.losses.common.logits import Logits


class RowScorer:
    """Implements `Scorer`. `remedy` is the advice for a wrong number of rows."""

    def __init__(self, logits: Logits, compute: Callable[[Logits], Share], remedy: str) -> None:
        self._logits, self._call, self._compute = logits, logits.call, compute
        self._first, self._second = self._call.inputs.sharded
        self._remedy, self._scored = remedy, 0
        # A window of no rows lays out the sums, so that a rank that fails can still add its own.
        none = logits.product.a.rows[:0]
        self._total = self._share_of(slice(0, 0), Features.of(none, none.dtype))

    def score(self, rows: Tensor) -> Tensor:
        call, tensors = self._call, self._call.inputs.tensors
        call.inputs.matrix(self._first, rows)
        check_same_width(self._first, rows, self._second, tensors[self._second])
        span = slice(self._scored, self._scored + len(rows))
        self._scored = span.stop
        if self._scored > self._logits.runs.rows:
            self.check_complete()
        tensors[self._first][span] = rows.detach()  # for `on_nonfinite` and `dump_dir`
        share = self._share_of(span, call.inputs.converted(rows))
        self._add(share)
        return with_gradients(call.zeros(), call.feature_gradients(share, 0 * share.total))

    def finish(self) -> Tensor:
        with self._call.computing():
            self._total.grads = self._logits.take_grads()
        return self._call.finish(self._total, has_late_inputs=True)

    def check_complete(self) -> None:
        if self._scored != (expected := self._logits.runs.rows):
            raise ValueError(
                f"the microbatches of `once` gave {self._scored} rows of {self._first}, and the "
                f"other microbatches call for {expected}. {self._remedy}"
            )

    def _share_of(self, rows: slice, features: Features) -> Share:
        with self._call.computing():
            return self._compute(self._logits.window(rows, features))

    def _add(self, more: Share) -> None:
        total = self._total
        total.total = total.total + more.total
        for scalar, grad in more.scalar_grads.items():
            total.scalar_grads[scalar] = total.scalar_grads[scalar] + grad
        for name, (value, count) in more.stats.items():
            total.stats[name] = total.stats[name][0] + value, total.stats[name][1] + count
