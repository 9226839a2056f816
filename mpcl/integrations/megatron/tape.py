"""Records the batches that a microbatch reads, and gives its replay the same."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from megatron.core.tensor_parallel import random as megatron_random

from mpcl.errors import ReplayError
from mpcl.step import DataEnded, Faults, RandomState, copy_batch
from mpcl.step.state import Tracker


def trackers() -> list[Tracker]:
    # Asking for the tracker would create one, of a kind that the user may not want.
    tracker = megatron_random._CUDA_RNG_STATE_TRACKER
    return [tracker] if tracker and tracker.get_states() else []


class Source:
    """Reads a data iterator once.

    If that fails in the middle of a step, it records the error and repeats the last batch: the
    model then runs on, and meets its peers in their collectives.
    """

    def __init__(self, iterator: Iterator[Any], faults: Faults) -> None:
        self.iterator, self._faults = iterator, faults
        self._batch: Any = None
        self._given, self.ended = 0, False
        # A first batch has no earlier one to repeat, so it is read before the schedule starts.
        self._read()

    def take(self) -> Any:
        """The iterator's own object, whose tensors it may reuse."""
        if self._given and not self.ended:
            self._read()
        self._given += 1
        return self._batch

    def _read(self) -> None:
        with self._faults.recording():
            try:
                self._batch = next(self.iterator)
            except StopIteration:
                self.ended = True
                raise (ValueError if self._given else DataEnded)(
                    f"the data iterator ended early, after {self._given} batches of this step. "
                    "Give every rank the same number of batches, a multiple of num_microbatches, "
                    "and pass data_iterator=None on a stage that reads none."
                ) from None


class Tape:
    """Each batch, with the generators as they were after it: the source may have drawn on them."""

    def __init__(self) -> None:
        self.recorded: deque[tuple[Any, RandomState | None]] = deque()
        self.is_rewound = False

    def rewound(self) -> "Tape":
        self.is_rewound = True
        return self

    def for_other_tower(self) -> "Tape":
        """The same batches for another microbatch, which draws its own random numbers."""
        other = Tape()
        other.recorded.extend((copy_batch(batch), None) for batch, _ in self.recorded)
        return other.rewound()


class Reader:
    """Stands for the data iterator in one call of forward_step."""

    def __init__(self, source: Source, tape: Tape | None) -> None:
        self._source, self._tape = source, tape

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Any:
        tape = self._tape
        if tape is None or not tape.is_rewound:
            batch = self._source.take()
            if tape is not None:
                tape.recorded.append((copy_batch(batch), RandomState(trackers=trackers())))
            return copy_batch(batch)
        if not tape.recorded:
            raise ReplayError(
                "a microbatch read more batches in the second pass than in the first. "
                "forward_step must read the same batches each time that it runs."
            )
        batch, generators = tape.recorded.popleft()
        if generators:
            generators.restore()
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source.iterator, name)
