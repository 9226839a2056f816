"""Runs one part of the model on each microbatch, and holds what its second pass needs."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from mpcl.step.graph_size import run_measured
from mpcl.step.keep import Budget
from mpcl.step.state import Buffers, RandomState, forget_cached_weights, replaying, tensors_of

Run = Callable[[], Any]


@dataclass
class Record:
    """A kept microbatch has its output. Any other has the state that its forward began with."""

    random_state: RandomState | None = None
    # None after another replay, which leaves the buffers as this one found them.
    buffers: Buffers | None = None
    output: Any = None
    is_kept: bool = False
    graph_bytes: int = 0

    def drop_graph(self) -> None:
        self.output, self.is_kept = None, False


class Microbatches:
    """The generators and the buffers end as if each microbatch had run once, in order."""

    def __init__(
        self,
        model: nn.Module,
        budget: Budget,
        random_state: Callable[[], RandomState],
        loss: object = None,
    ) -> None:
        self._model, self._budget, self._random_state = model, budget, random_state
        # A loss that is a part of the model advances its own state, once.
        of_loss = set(loss.modules()) if isinstance(loss, nn.Module) else set()
        self._modules = [module for module in model.modules() if module not in of_loss]
        self._lazy = self._count_lazy()
        self.records: list[Record] = []
        self._final_buffers: Buffers | None = None
        # Whether the last replay will leave the buffers as they should end.
        self._replays_end_on_time = True

    def run_first(self, run: Run, padding: bool = False) -> Any:
        budget, index, record = self._budget, len(self.records), Record()
        if not budget.is_certain(index):
            record.random_state = self._random_state()
            if not self.records or self.records[-1].is_kept:
                record.buffers = Buffers(self._modules)
        self.records.append(record)
        may_keep = index < budget.count
        with self._padding(padding), torch.set_grad_enabled(may_keep or bool(self._lazy)):
            output = self._run(
                run, record, budget.room if may_keep and not self._lazy else math.inf
            )
        record.is_kept = (may_keep and budget.take(record.graph_bytes)) | self._initialised_lazies()
        if record.is_kept:
            record.output = output
            if not budget.settles:
                record.random_state = record.buffers = None
        self._replays_end_on_time = not (record.is_kept or padding)
        return output

    def run_once(self, run: Run, padding: bool) -> Any:
        self._replays_end_on_time = False
        forget_cached_weights()
        with self._padding(padding):
            return run()

    def run_again(self, index: int, run: Run) -> Any:
        record = self.records[index]
        if record.is_kept:
            output, record.output = record.output, None
            return output
        assert record.random_state is not None
        if not (self._replays_end_on_time or self._final_buffers):
            self._final_buffers = Buffers(self._modules)
        if record.buffers:
            record.buffers.restore()
        with replaying(record.random_state):
            return self._run(run, record)

    def restore_buffers(self) -> None:
        if self._final_buffers:
            self._final_buffers.restore()
        self._final_buffers = None

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        buffers = Buffers(self._modules)
        try:
            yield
        finally:
            buffers.restore()

    def _run(self, run: Run, record: Record, limit: float = math.inf) -> Any:
        forget_cached_weights()
        if not (torch.is_grad_enabled() and (limit < math.inf or self._budget.logs)):
            return run()
        output, record.graph_bytes = run_measured(run, self._model, self._budget.device, limit)
        return output

    @contextmanager
    def _padding(self, is_padding: bool) -> Iterator[None]:
        """Padding leaves no trace."""
        with ExitStack() as stack:
            if is_padding:
                stack.enter_context(self.keeping_buffers())
                stack.enter_context(replaying(self._random_state()))
            yield

    def _initialised_lazies(self) -> bool:
        """A lazy module draws its weights in its first forward, which cannot be repeated."""
        before, self._lazy = self._lazy, self._lazy and self._count_lazy()
        return self._lazy < before

    def _count_lazy(self) -> int:
        return sum(map(is_lazy, tensors_of(self._model)))
