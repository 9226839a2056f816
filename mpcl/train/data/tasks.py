"""For each task: how a record becomes an example, and examples a batch."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL.Image import Image
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from mpcl.train.data import images
from mpcl.train.data.config import DataConfig
from mpcl.train.data.records import Picture, Query, Record, UnreadableError, stable_id
from mpcl.train.data.shards import UNSORTED
from mpcl.train.data.tokens import HashedWords, Tokenizer

Task = Literal["image_text", "retrieval", "swav"]
Example = dict[str, Any]
Batch = dict[str, Any]

LABELS = ("_ids", "teacher_scores", "labels")  # how the keys end that no tower takes
_BLANK_PICTURE = Picture("", "", "", content=np.zeros((1, 1, 3), np.uint8))


@dataclass
class Recipe(ABC):
    config: DataConfig
    tokenizer: Tokenizer | None
    needs: ClassVar[str]
    blank: ClassVar[Record]  # fills an evaluation batch's invalid rows

    def accepts(self, record: Record) -> bool:
        """Whether a source that starts with this record suits the task."""
        return type(record) is type(self.blank)

    @abstractmethod
    def example(self, record: Record, random: Random | None) -> Example:
        """A training example, or without `random` the one for evaluation."""

    def collate(self, examples: list[Example], training: bool) -> Batch:
        return default_collate(examples)

    def blank_row(self) -> Batch:
        """The towers' inputs in a training batch of one row, from which all shapes follow."""
        recipe = replace(self, tokenizer=HashedWords(2))
        batch = recipe.collate([recipe.example(self.blank, Random(0))], training=True)
        return {key: x for key, x in batch.items() if not key.endswith(LABELS)}

    @cached_property
    def row_bytes(self) -> int:
        return sum(x.nbytes for x in tree_leaves(self.blank_row()))

    def _texts(self, tower: str, texts: list[str], length: int, prefix: str = "") -> Batch:
        assert self.tokenizer is not None
        tokens, mask = self.tokenizer([prefix + text for text in texts], length)
        ids = torch.tensor([stable_id(text) for text in texts])
        return {f"{tower}_tokens": tokens, f"{tower}_mask": mask, f"{tower}_ids": ids}


class ImageText(Recipe):
    needs = "images with captions: a TSV, CSV or Parquet file, or tar shards"
    blank = _BLANK_PICTURE

    def accepts(self, record: Record) -> bool:
        # A shard's first sample may be the odd one without a caption.
        return isinstance(record, Picture) and not (record.text is None and record.content is None)

    def example(self, record: Record, random: Random | None) -> Example:
        assert isinstance(record, Picture)
        if record.text is None:
            raise UnreadableError(
                f"{record.name} has no caption in a .txt file next to it in the shard ({UNSORTED})"
            )
        size, share = self.config.image_size, self.config.random_crop
        image, image_id = images.open_image(record, math.ceil(size / math.sqrt(share)))
        if random is None or share == 1:
            image = images.centre_crop(image, size)
        else:
            image = images.random_crop(image, size, (share, 1), random)
        return {"image_pixels": _pixels(image), "image_ids": image_id, "captions": record.text}

    def collate(self, examples: list[Example], training: bool) -> Batch:
        batch = default_collate(examples)
        captions = batch.pop("captions") if training else batch["captions"]
        return batch | self._texts("text", captions, self.config.text_length)


class SwAV(Recipe):
    needs = "images: a folder, a TSV, CSV or Parquet file, or tar shards"
    blank = _BLANK_PICTURE

    def example(self, record: Record, random: Random | None) -> Example:
        assert isinstance(record, Picture)
        if random is None:
            image, image_id = images.open_image(record, self.config.image_size)
            return {
                "image_pixels": _pixels(images.centre_crop(image, self.config.image_size)),
                "image_ids": image_id,
                "labels": -1 if record.label is None else stable_id(record.label),
            }
        side = max(crop.size / math.sqrt(min(crop.scale)) for crop in self.config.crops)
        image, image_id = images.open_image(record, math.ceil(side))
        crops = {}
        for index, crop in enumerate(self.config.crops):
            views = [
                images.random_crop(image, crop.size, crop.scale, random) for _ in range(crop.count)
            ]
            views = [images.distort(view, self.config.colour_jitter, random) for view in views]
            crops[str(index)] = np.stack(list(map(_pixels, views)))
        return {"image_crops": crops, "image_ids": image_id}


class Retrieval(Recipe):
    needs = "queries with passages: a JSONL or Parquet file"
    blank = Query("", "", [""], [""], [0], [0])

    def example(self, record: Record, random: Random | None) -> Example:
        assert isinstance(record, Query)
        # The id covers the prompt too: under another, a text is another query.
        query = (self.config.query_prefix if record.prompt is None else record.prompt) + record.text
        if random is None:
            # Recall counts a repeated passage once, so the positive can fill the empty places.
            run = 1 + self.config.hard_negatives
            passages = [record.positives[0], *record.negatives, *record.positives[:1] * run]
            return {"query": query, "passages": passages[:run]}
        positive = random.randrange(len(record.positives))
        order = list(range(len(record.negatives)))
        random.shuffle(order)
        # Shapes are fixed, so a query with too few negatives repeats them.
        negatives = [order[i % len(order)] for i in range(self.config.hard_negatives)]
        passages = [record.positives[positive], *(record.negatives[i] for i in negatives)]
        example: Example = {"query": query, "passages": passages}
        if self.config.teacher_scores:
            good, bad = record.positive_scores or [], record.negative_scores or []
            example["scores"] = [good[positive], *(bad[i] for i in negatives)]
        return example

    def collate(self, examples: list[Example], training: bool) -> Batch:
        config, queries = self.config, [example["query"] for example in examples]
        passages = [text for example in examples for text in example["passages"]]
        batch = self._texts("query", queries, config.text_length)
        flat = self._texts("passage", passages, config.passage_length, config.passage_prefix)
        batch |= {key: value.unflatten(0, (len(examples), -1)) for key, value in flat.items()}
        if training and config.teacher_scores:
            batch["teacher_scores"] = torch.tensor([x["scores"] for x in examples]).float()
        return batch


RECIPES: dict[Task, type[Recipe]] = {"image_text": ImageText, "retrieval": Retrieval, "swav": SwAV}


def split_batch(batch: Batch, rows: int) -> list[Batch]:
    """Microbatches of `rows` rows, as views. The last may be shorter."""
    pieces = [
        split_batch(value, rows)
        if isinstance(value, dict)
        else [value[start : start + rows] for start in range(0, len(value), rows)]
        for value in batch.values()
    ]
    return [dict(zip(batch, values, strict=True)) for values in zip(*pieces, strict=True)]


def _pixels(image: Image) -> np.ndarray:
    return np.asarray(image).transpose(2, 0, 1).copy()
