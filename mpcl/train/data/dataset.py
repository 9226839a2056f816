"""A job's training and evaluation data."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Literal

import torch

from mpcl.train.data.config import DataConfig
from mpcl.train.data.order import IndexedOrder, Samples, ShardOrder
from mpcl.train.data.records import DataError, Indexed, Picture, Record, UnreadableError
from mpcl.train.data.sources import Source, open_source
from mpcl.train.data.stream import TrainingBatches, prefetch
from mpcl.train.data.tasks import RECIPES, Batch, Example, SwAV, Task
from mpcl.train.data.tokens import Tokenizer

logger = logging.getLogger(__name__)

_LIMITS = {"text": "text_length", "query": "text_length", "passage": "passage_length"}


class Dataset:
    """Opens and checks the files of a config. Every tensor of a batch has the rows first."""

    def __init__(self, config: DataConfig, task: Task, tokenizer: Tokenizer | None = None) -> None:
        if tokenizer is None and task != "swav":
            raise ValueError(f"the task {task} needs a tokenizer")
        self._config = config
        self._recipe = RECIPES[task](config, tokenizer)
        self._sources = {"train": self._open(config.train, task, config)}
        train = self._sources["train"]
        self.count = len(train) if isinstance(train, Indexed) else train.count  # records, or shards
        if evaluation := config.eval or ("emoji:eval" if config.train == "emoji" else None):
            unneeded = {"hard_negatives": 0, "teacher_scores": False}
            self._sources["eval"] = self._open(evaluation, task, config.model_copy(update=unneeded))
            if task == "swav":
                self._check_labels(evaluation, self._sources["eval"])
                self._check_labels(config.train, self._sources["train"])

    def _open(self, name: str, task: Task, config: DataConfig) -> Source:
        recipe, negatives = self._recipe, task == "retrieval" and config.hard_negatives > 0
        source = open_source(name, config, captions=task == "image_text", negatives=negatives)
        if not recipe.accepts(next(iter(source))):
            raise DataError(f"{name}: found {source.format}, but {task} needs {recipe.needs}")
        return source

    def _check_labels(self, name: str, source: Source) -> None:
        records = _spread(source, self._config.eval_records)
        if not any(isinstance(record, Picture) and record.label is not None for record in records):
            raise DataError(
                f"{name}: found no labels, but SwAV's evaluation compares those of data.eval and "
                "data.train. Use a subfolder for each class or shards with .cls files, or a "
                "Parquet column 'label', or leave data.eval out."
            )

    @property
    def has_evaluation(self) -> bool:
        return "eval" in self._sources

    @property
    def size(self) -> int | None:
        """The number of training records; None for shards, which would have to be read."""
        return self.count if isinstance(self._sources["train"], Indexed) else None

    def digest(self) -> str:
        """Of the training data's content and order. It reads files, so ask once, on one rank."""
        return self._sources["train"].digest()

    def shares_cut(self, records: int = 500) -> dict[str, float]:
        """For each length setting, the share of a sample of the training texts that it cuts."""
        if isinstance(self._recipe, SwAV):
            return {}
        # Given room for one more token, only a text that was cut fills its row.
        longer = {key: getattr(self._config, key) + 1 for key in _LIMITS.values()}
        config = self._config.model_copy(update=longer | {"image_size": 1})
        recipe, random, examples = replace(self._recipe, config=config), Random(0), []
        for record in _spread(self._sources["train"], records):
            if isinstance(record, Picture):  # Only the caption matters, so no image is opened.
                record = replace(recipe.blank, text=record.text or "")
            examples.append(recipe.example(record, random))
        batch = recipe.collate(examples, training=True)
        masks = ((key, batch.get(f"{prefix}_mask")) for prefix, key in _LIMITS.items())
        return {key: mask.all(-1).double().mean().item() for key, mask in masks if mask is not None}

    def training_batches(
        self, *, rows: int, rank: int, world_size: int, seed: int, pin_memory: bool = False
    ) -> TrainingBatches:
        """Endless batches of `rows` rows for one of `world_size` data-parallel ranks."""
        source = self._sources["train"]
        kind = IndexedOrder if isinstance(source, Indexed) else ShardOrder
        return TrainingBatches(kind(self._recipe, rows, rank, world_size, seed, source), pin_memory)

    def samples(self, count: int, seed: int, split: Literal["train", "eval"] = "train") -> Samples:
        """`count` rows of shuffled epochs, for a loader that takes them by index, as Megatron's."""
        source = self._source(split)
        if not isinstance(source, Indexed):
            raise DataError(f"{source.format} cannot be read by index. Use a table or a folder.")
        return Samples(IndexedOrder(self._recipe, 1, 0, 1, seed, source), count, split == "train")

    def _source(self, split: str) -> Source:
        if split not in self._sources:
            raise DataError("there is nothing to evaluate on. Set data.eval.")
        return self._sources[split]

    def evaluation_batches(
        self, *, rows: int, rank: int, world_size: int, split: Literal["train", "eval"] = "eval"
    ) -> Iterator[Batch]:
        """Each record once, unaugmented. All ranks get as many batches; `valid` marks real rows."""
        source = self._source(split)

        def produce(worker: int) -> Iterator[Batch]:
            records = _spread(source, self._config.eval_records)
            for step, first in enumerate(records):
                # Of a global batch, only this rank's rows are kept.
                batch = itertools.chain([first], itertools.islice(records, rows * world_size - 1))
                mine = [record for row, record in enumerate(batch) if row // rows == rank]
                if step % max(1, self._config.workers) == worker:
                    yield self._evaluation_batch(mine, rows)

        return prefetch(produce, self._config.workers)

    def _evaluation_batch(self, records: list[Record], rows: int) -> Batch:
        examples: list[Example | None] = [None] * rows
        for row, record in enumerate(records):
            try:
                examples[row] = self._recipe.example(record, None)
            except UnreadableError as error:
                logger.warning("Left out of the evaluation: %s: %s", record.location, error)
        blank = self._recipe.example(self._recipe.blank, None)
        padded = [example or blank for example in examples]
        valid = torch.tensor([example is not None for example in examples])
        return self._recipe.collate(padded, training=False) | {"valid": valid}


def _spread(source: Source, most: int) -> Iterator[Record]:
    if not isinstance(source, Indexed):
        shards = map(source.read, range(source.count))
        return itertools.islice(itertools.chain.from_iterable(shards), most)
    # Evenly spaced, because files are often sorted by class.
    count = min(len(source), most)
    return (source[i * len(source) // count] for i in range(count))
