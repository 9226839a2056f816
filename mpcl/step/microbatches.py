"""One part of the model over a step's microbatches: what each keeps, and how it is run again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mpcl.step.graph import Graph, is_parameter, nodes_behind, saved_tensors
from mpcl.step.keep import Budget
from mpcl.step.output import tensors_of
from mpcl.step.replay import RandomState, forget_cached_weights, replaying
from mpcl.step.state import Changes, Snapshot, State, fingerprint


@dataclass
class Record:
    """A kept microbatch has its output. Any other has the generators that it began with."""

    is_padding: bool = False
    is_kept: bool = False
    output: Any = None
    graph_bytes: int = 0
    random_state: RandomState | None = None
    # The model as this forward left it, which is how its backward and the next replay find it.
    after: Snapshot | None = None
    changes: Changes | None = None
    # In an audit, the constants that a kept graph has saved, with their fingerprints.
    saved: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # The parameters that its graph reaches, and that forward has since frozen.
    frozen: list[Tensor] = field(default_factory=list)

    def drop_graph(self) -> None:
        self.output, self.is_kept, self.saved = None, False, []


class Microbatches:
    """The generators and the model's state end as if each microbatch had run once, in order.

    The first pass builds a graph even if it then drops it, so that both passes take the same
    branches and kernels.
    """

    def __init__(
        self,
        state: State,
        budget: Budget,
        random_state: Callable[[], RandomState],
        audits: bool = False,
    ) -> None:
        self.state, self._budget, self._audits = state, budget, audits
        self._random_state = random_state
        self.records: dict[int, Record] = {}
        # What the next replay starts from, and what the step is to leave.
        self._resume = state.snapshot()
        self._final: Snapshot | None = None

    @contextmanager
    def first_pass(self, number: int, padding: bool = False) -> Iterator[Record]:
        """The block runs the forward, and sets the record's `output`."""
        budget, state = self._budget, self.state
        record = self.records[number] = Record(padding)
        if not budget.is_certain(number):
            record.random_state = self._random_state()
        # A lazy module draws its weights in its first forward, which cannot be repeated.
        builds = budget.builds or state.is_lazy
        can_keep = builds and (budget.may_deviate or state.is_lazy)
        with self._forward(padding):
            device = budget.device if budget.measures(number) else None
            with torch.set_grad_enabled(builds), Graph(device, state.tensors) as graph:
                yield record
            outputs = [x for x in tensors_of(record.output) if x.requires_grad]
            record.changes = changes = state.after_forward(can_keep)
            record.graph_bytes = graph.size if outputs else 0
            must_keep = can_keep and (changes.set_up or bool(changes.overwritten))
            record.is_kept = budget.take(number, record.graph_bytes, bool(outputs)) or must_keep
            if record.is_kept:
                record.after = state.snapshot(by_forward=True)
                record.saved = _constants_behind(outputs) if self._audits else []
            else:
                graph.free(outputs)
                record.drop_graph()

    def end_first_pass(self) -> None:
        self._final = self.state.snapshot(by_forward=True)

    @contextmanager
    def once(self, padding: bool) -> Iterator[Record]:
        record = Record(padding)
        self.finish()
        with self._forward(padding):
            yield record
            record.changes = self.state.after_forward(can_keep=True)
            record.after = self.state.snapshot(by_forward=True)
        if not padding:
            self._final = record.after

    @contextmanager
    def second_pass(self, number: int) -> Iterator[Record]:
        """The block runs the forward again, unless the record is kept. Call it in their order."""
        record = self.records[number]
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

    def finish(self) -> None:
        """Leave the model as one pass would have."""
        if self._final is not None:
            self.state.restore(self._final)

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


def _constants_behind(outputs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Engines free and move parameters and activations by design, so those are left out."""
    saved = saved_tensors(nodes_behind(outputs))
    constants = {x: None for x in saved if not (x.requires_grad or is_parameter(x))}
    return [(x, fingerprint(x)) for x in constants]
