"""One part of the model over a step's microbatches: what each keeps, and how it is run again."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mpcl.step.graph import FreedError, Graph, is_parameter, nodes_behind, saved_tensors
from mpcl.step.keep import Budget, InputSizes
from mpcl.step.output import tensors_of
from mpcl.step.replay import RandomState, forget_cached_weights, replaying
from mpcl.step.state import Changes, Snapshot, State, fingerprint


@dataclass
class Record:
    """A kept microbatch has its output. Any other has the generators that it began with."""

    is_padding: bool = False
    is_kept: bool = False
    # Whether its forward did something that a replay could not do again.
    must_keep: bool = False
    output: Any = None
    # On a later stage, its output without a graph, which will do if no earlier stage learns.
    if_frozen: Any = None
    graph: Graph | None = None
    graph_bytes: int = 0
    random_state: RandomState | None = None
    # The model as this forward found it, while that may have to be undone.
    before: Snapshot | None = None
    # The model as this forward left it, which is how its backward and the next replay find it.
    after: Snapshot | None = None
    changes: Changes | None = None
    # In an audit, the constants that a kept graph has saved, with their fingerprints.
    saved: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # The parameters that its graph reaches, and that forward has since frozen.
    frozen: list[Tensor] = field(default_factory=list)

    def take_output(self) -> Any:
        output, self.output, self.graph = self.output, None, None
        return output

    def drop_graph(self, searches: bool = True) -> None:
        if self.graph:
            self.graph.free(tensors_of(self.output), searches)
        self.take_output()
        self.is_kept, self.saved = False, []
        if self.if_frozen is None:
            self.after = None

    def settle_frozen(self, is_frozen: bool) -> None:
        if is_frozen and self.after is not None:
            self.drop_graph()
            self.output, self.is_kept = self.if_frozen, True
        self.if_frozen = None

    def unfreeze(self) -> None:
        """Autograd would skip those parameters, though they learned when forward used them."""
        for parameter in self.frozen:
            parameter.requires_grad = True


class Microbatches:
    """The generators and the model's state end as if each microbatch had run once, in order.

    The first pass builds a graph even if it then drops it, so that both passes take the same
    branches and kernels.
    """

    def __init__(
        self, state: State, budget: Budget, random_state: Callable[[], RandomState], part: int = 0
    ) -> None:
        self.state, self._budget, self._random_state, self._part = state, budget, random_state, part
        self.records: dict[int, Record] = {}
        # What the next replay starts from, and what the step is to leave.
        self._start = self._resume = state.snapshot()
        self._final: Snapshot | None = None
        self._dropped: list[Graph] = []

    @contextmanager
    def first_pass(
        self, number: int, padding: bool = False, sizes: InputSizes = ()
    ) -> Iterator[Record]:
        """The block runs the forward, and sets the record's `output`."""
        budget, state = self._budget, self.state
        record = self.records[number] = Record(padding)
        # A lazy module draws its weights in its first forward, which cannot be repeated.
        builds, is_lazy = budget.builds or state.is_lazy, state.is_lazy
        limit = math.inf if is_lazy else budget.limit(number, self._part)
        if not (budget.is_certain(number) and budget.may_deviate):
            state.insure()
        if not budget.is_certain(number):
            record.random_state = self._random_state()
            if budget.may_retry and not is_lazy:
                previous = self.records[number - 1].after if number else self._resume
                record.before = previous or state.snapshot(by_forward=True)
        with self._forward(padding):
            measures, estimate = budget.measures(number), budget.estimate(sizes)
            graph = Graph(budget.device, state.tensors, limit, measures, estimate)
            with torch.set_grad_enabled(builds), graph:
                yield record
            outputs = [x for x in tensors_of(record.output) if x.requires_grad]
            can_keep = builds and graph.is_whole and (budget.may_deviate or is_lazy)
            record.changes = changes = state.after_forward(can_keep)
            record.must_keep = can_keep and (changes.set_up or bool(changes.overwritten))
            record.graph, record.graph_bytes = graph, graph.size if outputs else 0
            fits = budget.take(number, self._part, graph if outputs else None)
            record.is_kept, record.before = fits or record.must_keep, None
            if record.is_kept or record.if_frozen is not None:
                record.after = state.snapshot(by_forward=True)
            if not record.is_kept:
                record.drop_graph(searches=state.audits or budget.usage.holds_graphs)
                self._dropped.append(graph)
            elif state.audits:
                record.saved = _constants_behind(outputs)

    def undo(self, record: Record) -> bool:
        """After a first forward that raised. Returns whether it can run again."""
        if record.before is None or record.random_state is None:
            return False
        if self.state.after_forward(can_keep=False).overwritten:
            return False
        self.state.snapshot(by_forward=True)  # which learns what it changed
        self.state.restore(record.before)
        record.random_state.restore()
        return True

    def end_first_pass(self) -> None:
        self._budget.usage.holds_graphs |= any(x.outlives_outputs() for x in self._dropped)
        self._final = self.state.snapshot(by_forward=True)

    @contextmanager
    def once(self, padding: bool) -> Iterator[Record]:
        record = Record(padding)
        self.finish()
        with self._forward(padding):
            yield record
            record.changes = self.state.after_forward(can_keep=True)
            record.after = self.state.snapshot(by_forward=True)
        if padding:
            self.state.restore(record.after)  # for its backward
        else:
            self._final = record.after

    @contextmanager
    def second_pass(self, number: int) -> Iterator[Record]:
        """The block runs the forward again, unless the record is kept. Call it in their order."""
        record = self.records[number]
        if number:
            # The last backward may be yet to come, and its hook has a record of its own.
            self.records[number - 1] = _spent(self.records[number - 1])
        if record.is_kept:
            assert record.after is not None
            self.state.restore(record.after)
            yield record
        else:
            assert record.random_state is not None
            self.state.restore(self._resume)
            forget_cached_weights()
            with replaying(record.random_state):
                yield record
            record.after = self.state.snapshot()
        if not record.is_padding:
            self._resume = record.after

    def before_backward(self, record: Record, _: object = None) -> None:
        """Where other forwards have run since this one."""
        after, record.after = record.after, None
        if after:
            self.state.restore(after)
            record.unfreeze()

    def finish(self) -> None:
        """Leave the model as one pass would have."""
        if self._final is not None:
            self.state.restore(self._final)

    def rewind(self) -> None:
        """Leave the model as the step found it."""
        self.state.snapshot(by_forward=True)  # which learns what a failed forward changed
        self.state.restore(self._start)

    @contextmanager
    def _forward(self, is_padding: bool) -> Iterator[None]:
        """Padding leaves no trace."""
        forget_cached_weights()
        self.state.before_forward()
        if not is_padding:
            yield
            return
        before = self.state.snapshot(by_forward=True)
        with replaying(self._random_state()):
            yield
        self.state.snapshot(by_forward=True)  # which learns what this forward changed
        self.state.restore(before)


def is_about_hooks(error: Exception) -> bool:
    """Whether forward took a gradient itself, which the hooks of a `Graph` may prevent."""
    return isinstance(error, FreedError) or "saved tensor hooks" in str(error)


def _spent(record: Record) -> Record:
    return Record(record.is_padding, record.is_kept, graph_bytes=record.graph_bytes)


def _constants_behind(outputs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Engines free and move parameters and activations by design, so those are left out."""
    saved = saved_tensors(nodes_behind(outputs))
    constants = {x: None for x in saved if not (x.requires_grad or is_parameter(x))}
    return [(x, fingerprint(x)) for x in constants]
