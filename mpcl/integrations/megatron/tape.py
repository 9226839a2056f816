"""Records the batches that a microbatch reads, for its replay and for its other tower."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mpcl.errors import ReplayError
from mpcl.integrations.megatron import private
from mpcl.losses.common.base import Loss
from mpcl.step import DataEnded, Faults, Key, RandomState, Step, copy_batch
from mpcl.step.output import MICROBATCH_LOSS, REPORT, Output
from mpcl.step.replay import Tracker, is_replay

_tower: ContextVar[int | None] = ContextVar("mpcl_tower", default=None)


def trackers() -> list[Tracker]:
    tracker = private.rng_tracker()
    return [tracker] if tracker and tracker.get_states() else []


def runs_tower(index: int) -> bool:
    """Whether this call of `forward_step` must run the given tower.

    It is true for both towers, except in a training step under `once="split"` that runs them apart.

    Args:
        index: 0 for the tower that gives the loss's first argument, and 1 for the second.

    Examples:
        >>> from mpcl.integrations.megatron import runs_tower
        >>> [name for index, name in enumerate(["query", "passage"]) if runs_tower(index)]
        ['query', 'passage']
    """
    if index not in (0, 1):
        raise ValueError(
            f"index must be 0 or 1, for the loss's first two arguments; got {index!r}."
        )
    return _tower.get() in (None, index)


def first_run_of() -> int | None:
    """The tower whose turn is running forward, unless that is a replay."""
    return None if is_replay() else _tower.get()


@contextmanager
def running_tower(tower: int | None) -> Iterator[None]:
    token = _tower.set(tower)
    try:
        yield
    finally:
        _tower.reset(token)


def of_running_tower(arguments: Any, loss: Loss | None) -> Any:
    """The first tower gives only the first argument, and the second all the others."""
    if (tower := _tower.get()) is None or loss is None:
        return arguments
    named, first = Output.of(arguments, loss).arguments, loss.positional[0]
    of_either = REPORT, MICROBATCH_LOSS
    return {name: x for name, x in named.items() if name in of_either or (name != first) == tower}


class Tapes:
    """The data of one step.

    Args:
        splits: this many batches run once for either tower, and no others are read.
    """

    def __init__(self, data_iterator: Any, step: Step, splits: int) -> None:
        given = data_iterator if isinstance(data_iterator, list) else [data_iterator]
        iterators = {id(x): x for x in given if hasattr(x, "__next__") and not step.faults.error}
        self._sources = {key: Source(x, step.faults) for key, x in iterators.items()}
        self.has_data = not all(source.ended for source in self._sources.values())
        self._step, self._splits = step, splits
        self._tapes: dict[Key, Tape] = {}

    def reader(self, iterator: Any, key: Key) -> Any:
        """What stands for `iterator` in this turn."""
        if (source := self._sources.get(id(iterator))) is None:
            return iterator
        if self._splits and (key.once or key.number >= self._splits):
            other = self._tapes.get(Key(key.number % self._splits, key.part), Tape())
            if not (key.once or self._step.has_loss):
                self._tapes[key] = other.for_other_tower()  # for its replay
            elif not key.once:
                return Reader(source, self._tapes.pop(key, Tape()).rewound())
            return Reader(source, other.for_other_tower())
        if key.once:
            return Reader(source, None)
        if self._step.has_loss:
            return Reader(source, self._tapes.pop(key, Tape()).rewound())
        if key in self._tapes:  # it ran out of memory
            self._tapes[key].retry()
        elif self._splits or self._step.may_replay(key):
            self._tapes[key] = Tape()
        return Reader(source, self._tapes.get(key))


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
        # What a failed forward has read, for the next try.
        self.unread: deque[tuple[Any, RandomState | None]] = deque()

    def retry(self) -> None:
        self.unread, self.recorded = self.recorded, deque()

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
        if tape is not None and tape.unread:
            tape.recorded.append(tape.unread.popleft())
            batch, generators = tape.recorded[-1]
            batch = copy_batch(batch)
        elif tape is None or not tape.is_rewound:
            batch = self._source.take()
            if tape is not None:
                tape.recorded.append((copy_batch(batch), RandomState(trackers=trackers())))
            return copy_batch(batch)
        elif not tape.recorded:
            raise ReplayError(
                "a microbatch read more batches in the second pass than in the first. "
                "forward_step must read the same batches each time that it runs."
            )
        else:
            batch, generators = tape.recorded.popleft()
        if generators:
            generators.restore()
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source.iterator, name)
