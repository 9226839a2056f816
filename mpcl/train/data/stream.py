"""Makes batches in background workers, and keeps the position of the last one handed out."""

import itertools
import logging
import signal
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from mpcl.train.data.order import (
    PIECES_PER_WORKER,
    Cursor,
    Order,
    ShardOrder,
    Skipped,
    too_many_unreadable,
)
from mpcl.train.data.records import DataError
from mpcl.train.data.tasks import Batch

logger = logging.getLogger(__name__)


class _Work(IterableDataset):
    def __init__(self, produce: Callable[[int], Iterator[Any]]) -> None:
        self.produce = produce

    def __iter__(self) -> Iterator[Any]:
        if worker := get_worker_info():
            # Schedulers signal every process, and the rank needs its workers until it has saved.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            yield from self.produce(worker.id if worker else 0)
        except DataError as error:
            yield error  # Raised here, it would arrive with a traceback inside its message.


def prefetch(
    produce: Callable[[int], Iterator[Any]], workers: int, pin_memory: bool = False
) -> Generator[Any, None, None]:
    """The items of `produce(0)`, `produce(1)` and so on in turn, each made in its own process."""
    items = iter(
        DataLoader(
            _Work(produce),
            batch_size=None,
            collate_fn=lambda item: item,
            num_workers=workers,
            prefetch_factor=PIECES_PER_WORKER if workers else None,
            pin_memory=pin_memory,
            # Forked workers share the index and need no pickled tokenizer.
            multiprocessing_context="fork" if workers else None,
            # Without its own generator the loader draws from the one that dropout uses.
            generator=torch.Generator(),
        )
    )
    try:
        for item in items:
            if isinstance(item, DataError):
                raise DataError(*item.args)
            yield item
    finally:
        # Not left to its destructor: anything that held it would keep the workers alive, and as
        # they ignore SIGTERM the process could never exit.
        if workers:
            items._shutdown_workers()  # type: ignore[attr-defined]


class TrainingBatches(Iterator[Batch]):
    """One data-parallel rank's endless batches. Workers start at the first `next`."""

    def __init__(self, order: Order, pin_memory: bool) -> None:
        self._order = order
        self._pin_memory = pin_memory
        self._position = order.resume(None)
        self._skipped: Skipped = {}
        self._rows_read = 0
        self._items: Generator[Any, None, None] | None = None

    @property
    def unreadable(self) -> int:
        """How many distinct images this rank has skipped."""
        return len(self._skipped)

    def __next__(self) -> Batch:
        order, position, config = self._order, self._position, self._order.recipe.config

        def produce(worker: int) -> Iterator[tuple[Batch, Skipped, Cursor]]:
            for examples, skipped, cursor in order.steps(position, worker):
                yield order.recipe.collate(examples, training=True), skipped, cursor

        pieces, after = [], position
        try:
            pins = self._pin_memory and order.pieces == 1
            self._items = self._items or prefetch(produce, config.workers, pins)
            for piece, skipped, cursor in itertools.islice(self._items, order.pieces):
                self._count(skipped)
                pieces.append(piece)
                after = [*after[1:], list(cursor)]
        except BaseException:
            self.close()
            raise
        self._position, self._rows_read = after, self._rows_read + order.rows
        return pieces[0] if len(pieces) == 1 else tree_map(self._join, *pieces)

    def _join(self, *parts: Tensor) -> Tensor:
        shape = (self._order.rows, *parts[0].shape[1:])
        return torch.cat(parts, out=parts[0].new_empty(shape, pin_memory=self._pin_memory))

    def _count(self, skipped: Skipped) -> None:
        config = self._order.recipe.config
        new = {place: cause for place, cause in skipped.items() if place not in self._skipped}
        limit = config.unreadable_limit(self._rows_read + self._order.rows)
        if new and len(self._skipped) + len(new) > limit:
            raise too_many_unreadable(self._skipped | new, config.max_unreadable)
        for location, cause in new.items():
            logger.warning("Skipped %s: %s", location, cause)
        self._skipped |= new

    def state_dict(self) -> dict[str, Any]:
        return {
            "order": type(self._order).__name__,
            "position": [list(cursor) for cursor in self._position],
            "skipped": dict(self._skipped),
            "rows_read": self._rows_read,
            "pieces": self._order.pieces,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["order"] != type(self._order).__name__:
            raise DataError(
                "the checkpoint's data position is for another format than that of data.train. "
                "Resume with the same data, or start in a new output folder."
            )
        if isinstance(self._order, ShardOrder) and state.get("pieces", 1) != self._order.pieces:
            logger.warning("data.prefetch now cuts batches otherwise, so they mix other records")
        self.close()
        self._position = self._order.resume(state["position"])
        self._skipped, self._rows_read = dict(state["skipped"]), state.get("rows_read", 0)

    def close(self) -> None:
        """Stop the workers. A later `next` starts them again where they were."""
        if self._items is not None:
            self._items.close()
            self._items = None
