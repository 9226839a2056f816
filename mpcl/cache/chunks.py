"""The two-pass step for an engine without a pipeline, which runs one chunk after another."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.cache.batch import copy_batch
from mpcl.cache.state import Buffers, RandomState, Tracker
from mpcl.cache.step import CALLER, TwoPassStep
from mpcl.comm import GroupLike, handshake, resolve


class ChunkRunner:
    """Drives a `TwoPassStep`. A subclass tells it how its engine scales and communicates."""

    # Where every chunk communicates, ranks with fewer chunks pad with replays of zero weight.
    forward_communicates = False
    backward_communicates = False
    trackers: Sequence[Tracker] = ()

    def __init__(self, model: nn.Module, step: TwoPassStep, axes: Sequence[GroupLike]) -> None:
        """`axes` are the groups along each axis of the layout, the data-parallel one first."""
        self.model, self.step, self.axes = model, step, axes
        self.forward_communicates |= any(
            isinstance(module, nn.SyncBatchNorm) and module.training for module in model.modules()
        )

    def begin(self) -> None:
        """Runs before the first pass, once every rank is known to have its chunks."""

    def solve(self) -> None:
        self.step.solve()

    def accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        """Surrounds each replay, forward and backward."""
        raise NotImplementedError

    def backward(self, surrogate: Tensor, is_last: bool) -> None:
        raise NotImplementedError

    def run(self, chunks: Iterable[Any]) -> Tensor:
        step, listed = self.step, []
        with step.recording_errors():
            listed = _listed(chunks)
        step.raise_errors(self.axes)
        turns = self._count_turns(len(listed))
        self.begin()
        states = self._collect(listed, turns if self.forward_communicates else len(listed))
        self.solve()
        step.raise_errors(self.axes)
        afterwards = RandomState(trackers=self.trackers)
        try:
            self._replay(listed, states, turns)
        finally:
            afterwards.restore()
        assert step.value is not None
        return step.value

    def _count_turns(self, chunks: int) -> int:
        if not (self.forward_communicates or self.backward_communicates):
            return chunks
        peers = resolve(self.axes[0], self.step.timeout)
        return int(max(handshake(peers, CALLER, figures={"chunks": chunks})["chunks"]))

    def _collect(self, chunks: Sequence[Any], turns: int) -> list[RandomState]:
        devices = {parameter.device for parameter in self.model.parameters()}
        buffers, states = Buffers(self.model), []
        with torch.no_grad(), self._catching(self.forward_communicates):
            for chunk in chunks:
                states.append(RandomState(devices, self.trackers))
                self.step.collect(self._forward(chunk))
            after_own_chunks = RandomState(devices, self.trackers)
            for _ in range(turns - len(chunks)):
                self._forward(chunks[-1])
            after_own_chunks.restore()
        # Before the loss runs, since it may be a part of the model with a state of its own.
        buffers.restore()
        # Autocast would reuse the weights that it has just cast without a graph.
        torch.clear_autocast_cache()
        return states

    def _replay(self, chunks: Sequence[Any], states: Sequence[RandomState], turns: int) -> None:
        before_padding = None
        for turn in range(turns):
            index = min(turn, len(chunks) - 1)
            if turn == len(chunks):
                before_padding = Buffers(self.model)
            states[index].restore()
            self._take_turn(index, chunks[index], float(turn == index), turn == turns - 1)
        if before_padding:
            before_padding.restore()

    def _take_turn(self, index: int, chunk: Any, weight: float, is_last: bool) -> None:
        step, surrogate = self.step, None
        in_lockstep = self.forward_communicates
        reduces = is_last or self.backward_communicates
        with self.accumulating(is_last):
            if step.error is None or in_lockstep:
                with self._catching(in_lockstep):
                    surrogate = step.surrogate(index, self._forward(chunk), weight)
            if reduces and not in_lockstep:
                # A rank whose forward failed has no backward to match the others' reduction.
                step.raise_errors(self.axes)
            if surrogate is not None:
                no_autocast = torch.autocast(surrogate.device.type, enabled=False)
                with self._catching(reduces or in_lockstep), no_autocast:
                    self.backward(surrogate, is_last)
        if is_last and in_lockstep:
            step.raise_errors(self.axes)

    def _forward(self, chunk: Any) -> Any:
        if isinstance(chunk, Mapping):
            return self.model(**chunk)
        return self.model(*chunk) if isinstance(chunk, tuple) else self.model(chunk)

    def _catching(self, communicates: bool) -> AbstractContextManager[None]:
        if communicates and any(resolve(axis).size > 1 for axis in self.axes):
            return _raising_alone()
        return nullcontext() if communicates else self.step.recording_errors()


@contextmanager
def _raising_alone() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            "The other ranks may be waiting in one of the engine's collectives, where mpcl cannot "
            "reach them. Let this process exit, so that the launcher ends the job."
        )
        raise


def _listed(chunks: Iterable[Any]) -> list[Any]:
    if not torch.is_grad_enabled():
        raise ValueError("cached_backward needs gradients. Call it outside torch.no_grad().")
    if isinstance(chunks, Mapping | str):
        raise ValueError(
            f"chunks must hold one item per chunk; got a {type(chunks).__name__}. "
            "For a single chunk pass [chunk]."
        )
    # An iterator may yield the same tensors each time, filled anew.
    if not (listed := list(chunks if isinstance(chunks, Sequence) else map(copy_batch, chunks))):
        raise ValueError(
            "chunks is empty. Every rank passes at least one chunk, which may have no rows; "
            "if an iterator ended early, give every rank the same number of batches."
        )
    return listed
