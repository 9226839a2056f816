"""Which records a rank trains on, and when.

A cursor is a few integers from which a worker can go on. A rank's position is a queue of them:
each piece of a batch takes the place of the first cursor and puts its own at the end.
"""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from mpcl.train.data.records import DataError, Indexed, Record, UnreadableError
from mpcl.train.data.shards import Shards
from mpcl.train.data.tasks import Batch, Example, Recipe

logger = logging.getLogger(__name__)

PIECES_PER_WORKER = 2

Cursor = list[int]
Skipped = dict[str, str]  # an unreadable record's location, and the cause
Step = tuple[list[Example], Skipped, Cursor]


def permute(positions: np.ndarray, size: int, key: str) -> np.ndarray:
    """Where a random permutation of `range(size)` sends the positions, without storing it.

    A Feistel network permutes the next power of four; values beyond `size` go through it again.
    """
    half = max(4, ((size - 1).bit_length() + 1) // 2)
    random = Random(key)
    rounds = [random.getrandbits(64) for _ in range(8)]
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & (2**half - 1)
        for round_key in rounds:
            mixed = (right + round_key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ (mixed >> (64 - half))
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def too_many_unreadable(skipped: Skipped, limit: float) -> DataError:
    location, cause = next(reversed(skipped.items()))
    shown = limit if isinstance(limit, int) else f"{100 * limit:g}% of the rows read"
    return DataError(
        f"{location}: {cause}. That makes {len(skipped)} unreadable images, and "
        f"data.max_unreadable is {shown}. Repair the data, or raise the limit."
    )


@dataclass
class Order(ABC):
    recipe: Recipe
    rows: int
    rank: int
    world_size: int
    seed: int
    source: Any

    @property
    def workers(self) -> int:
        return max(1, self.recipe.config.workers)

    @property
    def pieces(self) -> int:
        """Into how many pieces a batch is cut, so that those in flight fit in `data.prefetch`."""
        config = self.recipe.config
        ahead = PIECES_PER_WORKER * config.workers * self.rows * self.recipe.row_bytes
        fewest = min(self.rows, max(1, math.ceil(ahead / config.prefetch)))
        return next(count for count in itertools.count(fewest) if self.rows % count == 0)

    @abstractmethod
    def resume(self, saved: list[Cursor] | None) -> list[Cursor]:
        """The position to go on from; with None, the start."""

    @abstractmethod
    def steps(self, position: list[Cursor], worker: int) -> Iterator[Step]:
        """One worker's share of the pieces after `position`. The workers take turns."""

    def _example(self, record: Record, random: Random | None, skipped: Skipped) -> Example | None:
        try:
            return self.recipe.example(record, random)
        except UnreadableError as error:
            skipped[record.location] = str(error)
        # A share is checked by the rank, which counts the rows. The cap here ends a vain search.
        limit = self.recipe.config.max_unreadable
        if len(skipped) > (limit if isinstance(limit, int) else 100_000):
            raise too_many_unreadable(skipped, limit)
        return None


def _nothing_readable(skipped: Skipped) -> DataError:
    location, cause = next(iter(skipped.items()))
    return DataError(f"{location}: {cause}. None of the {len(skipped)} images tried can be used.")


class IndexedOrder(Order):
    """One shuffled epoch after another, cut into global batches whatever the layout.

    The only cursor is [records that all ranks together have taken].
    """

    source: Indexed

    def resume(self, saved: list[Cursor] | None) -> list[Cursor]:
        return saved or [[0]]

    def steps(self, position: list[Cursor], worker: int) -> Iterator[Step]:
        batch, pieces = self.rows * self.world_size, self.pieces
        for number in itertools.count(worker, self.workers):
            start = position[0][0] + number // pieces * batch
            rows = np.arange(self.rows).reshape(pieces, -1)[number % pieces]
            places = start + self.rank * self.rows + rows
            skipped: Skipped = {}
            yield self.examples(places, skipped), skipped, [start + batch]

    def examples(
        self, places: np.ndarray, skipped: Skipped, training: bool = True
    ) -> list[Example]:
        """Those at these places of the endless sequence of epochs."""
        epochs, indices = np.divmod(places, len(self.source))
        for epoch in np.unique(epochs):
            within = epochs == epoch
            indices[within] = permute(indices[within], len(self.source), f"{self.seed}/{epoch}")
        return [
            self._readable(index, Random((self.seed << 64) + place), skipped, training)
            for index, place in zip(indices.tolist(), places.tolist(), strict=True)
        ]

    def _readable(self, index: int, random: Random, skipped: Skipped, training: bool) -> Example:
        # A random record stands in for an unreadable one, so no other row or rank is affected.
        augments = random if training else None
        while (example := self._example(self.source[index], augments, skipped)) is None:
            if len(skipped) == len(self.source):
                raise _nothing_readable(skipped)
            index = random.randrange(len(self.source))
        return example


@dataclass
class Samples:
    """A map-style dataset. An item is one row of a batch, and is augmented only in training."""

    order: IndexedOrder
    count: int
    training: bool

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, place: int) -> Batch:
        if not 0 <= place < self.count:
            raise IndexError(place)
        return self.__getitems__([place])[0]

    def __getitems__(self, places: list[int]) -> list[Batch]:
        """A `DataLoader` asks for a batch at once, which tokenizes faster."""
        skipped: Skipped = {}
        examples = self.order.examples(np.array(places), skipped, self.training)
        for location, cause in skipped.items():
            logger.warning("Skipped %s: %s", location, cause)
        batch = self.order.recipe.collate(examples, self.training)
        return [{key: rows[row] for key, rows in batch.items()} for row in range(len(places))]


class ShardOrder(Order):
    """Every worker of every rank is a lane that reads its own shards from front to back.

    A cursor is [lanes, lane, epoch, the lane's shards done, the shard's records done].

    With fewer shards than lanes, several lanes read the same shard, and each keeps its share.
    """

    source: Shards

    def resume(self, saved: list[Cursor] | None) -> list[Cursor]:
        lanes = self.world_size * self.workers
        # Worker-major, so that a few spare shards go to different ranks.
        mine = [[lanes, lane] for lane in range(self.rank, lanes, self.world_size)]
        if saved and sorted(cursor[:2] for cursor in saved) == mine:
            return saved
        epoch = 0
        if saved:
            epoch = 1 + max(cursor[2] for cursor in saved)
            logger.warning("The ranks or data.workers have changed, so the shards start a new pass")
        return [[*lane, epoch, 0, 0] for lane in mine]

    def steps(self, position: list[Cursor], worker: int) -> Iterator[Step]:
        examples: list[Example] = []
        skipped: Skipped = {}
        last_useful_epoch, rows = position[worker][2], self.rows // self.pieces
        for record, cursor in self._records(*position[worker]):
            if record is None:
                # One pass may give a lane only bad or tiny shards, but not many in a row.
                if cursor[2] - last_useful_epoch > 20:
                    raise _nothing_readable(skipped) if skipped else self._too_few(cursor[0])
            elif example := self._example(record, Random(f"{self.seed}/{cursor}"), skipped):
                examples.append(example)
                last_useful_epoch = cursor[2]
                if len(examples) == rows:
                    yield examples, skipped, cursor
                    examples, skipped = [], {}

    def _records(
        self, lanes: int, lane: int, first_epoch: int, shards_done: int, records_done: int
    ) -> Iterator[tuple[Record | None, Cursor]]:
        """Each record with the cursor after it, and None at the end of each epoch."""
        count = self.source.count
        # With fewer shards than lanes, the lanes that share a shard take its records in turn.
        turn, sharers = lane // count, len(range(lane % count, lanes, count))
        for epoch in itertools.count(first_epoch):
            shards = permute(np.arange(lane % count, count, lanes), count, f"{self.seed}/{epoch}")
            for done in range(shards_done, len(shards)):
                records = itertools.islice(self.source.read(shards[done]), turn, None, sharers)
                shuffled = self._shuffled(records, Random(f"{self.seed}/{epoch}/{lane}/{done}"))
                for taken, record in enumerate(shuffled, start=1):
                    if taken > records_done:
                        yield record, [lanes, lane, epoch, done, taken]
                records_done = 0
            shards_done = 0
            yield None, [lanes, lane, epoch, len(shards), 0]

    def _shuffled(self, records: Iterator[Record], random: Random) -> Iterator[Record]:
        buffer: list[Record] = []
        for record in records:
            buffer.append(record)
            if len(buffer) == self.recipe.config.shuffle_buffer:
                index = random.randrange(len(buffer))
                buffer[index], buffer[-1] = buffer[-1], buffer[index]
                yield buffer.pop()
        random.shuffle(buffer)
        yield from buffer

    def _too_few(self, lanes: int) -> DataError:
        return DataError(
            f"{self.source.paths[0]}: the shards hold too few samples for {lanes} readers. "
            "Use fewer data-parallel ranks or data.workers."
        )
