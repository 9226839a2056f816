"""Records what the first pass reads and draws, and gives the second pass the same."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from megatron.core.tensor_parallel import random as megatron_random

from mpcl.cache import RandomState, TwoPassStep, copy_batch
from mpcl.errors import ReplayError


def random_state() -> RandomState:
    """Torch's generators and Megatron's tensor-parallel ones, as they are now."""
    # Asking for the tracker would create one, of a kind that the user may not want.
    tracker = megatron_random._CUDA_RNG_STATE_TRACKER
    return RandomState(trackers=[tracker] if tracker and tracker.get_states() else [])


class Tape:
    """Stands for a data iterator, which it reads once.

    If that fails in the middle of a step, the tape records the error and repeats the last batch:
    the model then runs on, and meets its peers in their collectives.
    """

    def __init__(self, source: Iterator[Any], step: TwoPassStep, keeps: bool) -> None:
        self._source, self._step, self._keeps = source, step, keeps
        self._recorded: deque[tuple[Any, RandomState]] = deque()
        self._replaying, self._given = False, 0
        self._batch: Any = None
        self.ended = False
        # A first batch has no earlier one to repeat, so it is read before the schedule starts.
        self._read()

    def __iter__(self) -> "Tape":
        return self

    def __next__(self) -> Any:
        if self._replaying:
            return self._replay()
        if self._given and not self.ended:
            self._read()
        self._given += 1
        if self._keeps:
            # The source may have drawn random numbers, and may reuse its tensors.
            self._recorded.append((copy_batch(self._batch), random_state()))
        return copy_batch(self._batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def rewind_tape(self) -> None:
        self._replaying, self._batch = True, None

    def _read(self) -> None:
        with self._step.recording_errors():
            try:
                self._batch = next(self._source)
            except StopIteration:
                self.ended = True
                raise ValueError(
                    f"the data iterator ended early, after {self._given} batches of this step. "
                    "Give every rank the same number of batches, a multiple of num_microbatches, "
                    "and pass data_iterator=None on a stage that reads none."
                ) from None

    def _replay(self) -> Any:
        if not self._recorded:
            raise ReplayError(
                f"the second pass read more than the first's {self._given} batches. "
                "forward_step must read the same batches each time that it runs."
            )
        batch, generators = self._recorded.popleft()
        generators.restore()
        return batch
