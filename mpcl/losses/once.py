"""Solves a loss one microbatch of rows at a time, where rows never meet each other.

The columns of all ranks are gathered once. Each microbatch then goes through the loss's own
`_solve`, as a call that shows only those rows, and the columns' gradient builds up until the end.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mpcl.comm import Exchange, Gathered, Part
from mpcl.losses.backward import Gradient, with_gradients
from mpcl.losses.base import Arguments
from mpcl.losses.call import Call, Solution
from mpcl.losses.pairwise import PairwiseLoss


def open_without_rows(loss: PairwiseLoss, others: Arguments, rows: int) -> Call:
    """The checks and the handshake, with zeros where the first argument's `rows` will go."""
    first, second = loss.positional[:2]
    blank = others[second].new_zeros(rows, *others[second].shape[1:])
    return loss._open({**others, first: blank.requires_grad_(blank.is_floating_point())})


class RowScorer:
    """Implements `Scorer`.

    Args:
        columns: this rank's share of what the rows are scored against.
        rows_of: given some rows of the first argument, the rows of each input that go with them.
        remedy: for a wrong number of rows.
    """

    def __init__(
        self,
        loss: PairwiseLoss,
        call: Call,
        columns: Mapping[str, Part],
        rows_of: Callable[[slice], Mapping[str, slice]],
        remedy: str,
    ) -> None:
        self._loss, self._call, self._rows_of, self._remedy = loss, call, rows_of, remedy
        self._first, self._second = loss.positional[:2]
        self._columns, self._scored = Gathered(call.peers, columns), 0
        # Solving no rows lays out the sums, so that a rank that fails can still add its own.
        self._total = self._solve(slice(0, 0))

    def score(self, rows: Tensor) -> Tensor:
        call, name = self._call, self._first
        width, start = call[name].shape[1], self._scored
        if call.inputs.matrix(name, rows).shape[1] != width:
            raise ValueError(
                f"{name} has width {rows.shape[1]} and {self._second} has {width}. "
                "Project both to the same width."
            )
        self._scored += len(rows)
        if self._scored > len(call[name]):
            self.check_complete()
        call[name][start : self._scored] = rows.detach()
        solution = self._solve(slice(start, self._scored))
        self._add(solution)
        factor = solution.factor * self._loss._rows_factor(call) + call.zero
        learns = [Gradient(rows, solution.gradients[name], factor)] if rows.requires_grad else []
        return with_gradients(call.zero, learns)

    def finish(self) -> Tensor:
        call, total = self._call, self._total
        total.gradients, total.has_late_rows = {}, True
        if call.learns(self._second):
            total.gradients[self._second] = call.zero.new_zeros(call[self._second].shape)
        self._columns.send_home(total.gradients)
        return self._loss._close(call, total)

    def check_complete(self) -> None:
        if self._scored != (expected := len(self._call[self._first])):
            raise ValueError(
                f"the microbatches of `once` gave {self._scored} rows of {self._first}, and the "
                f"other microbatches call for {expected}. {self._remedy}"
            )

    def _solve(self, rows: slice) -> Solution:
        with torch.no_grad(), torch._C._DisableAutocast():
            return self._loss._solve(_Window(self._call, self._rows_of(rows), self._columns))

    def _add(self, more: Solution) -> None:
        total = self._total
        total.value = total.value + more.value
        for name, gradient in more.scalar_gradients.items():
            total.scalar_gradients[name] = total.scalar_gradients[name] + gradient
        for name, (value, count) in more.stats.items():
            total.stats[name] = total.stats[name][0] + value, total.stats[name][1] + count


class _Window(Call):
    """A call that shows some of this rank's rows. Its totals stay those of the whole batch."""

    def __init__(self, whole: Call, rows: Mapping[str, slice], columns: Exchange) -> None:
        vars(self).update(vars(whole))
        self._rows, self._columns = rows, columns
        self.tensors = {n: x[rows[n]] if n in rows else x for n, x in whole.tensors.items()}

    def span(self, name: str) -> slice:
        start, rows = super().span(name).start, self._rows[name]
        return slice(start + rows.start, start + rows.stop)

    def exchange(self, columns: Callable[[Call], Mapping[str, Part]]) -> Exchange:
        return self._columns
