"""A window's rows by data set and column, as the ways of running a loss see them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcl.comm import Peers
from mpcl.integrations.sentence_transformers.columns import Column, Limits, MiniBatch, Part
from mpcl.integrations.sentence_transformers.features import Features, Padding, count_rows, row_ids
from mpcl.losses.common.base import Loss
from mpcl.step.replicas import highest


class Rows(NamedTuple):
    """One batch, as the trainer's `collect_features` reads it."""

    columns: list[Features]
    labels: Tensor | None

    def describe(self) -> dict[str, Any]:
        """For ranks that have no batch of its data set."""
        x = self.labels
        labels = None if x is None else [list(x.shape[1:]), str(x.dtype).removeprefix("torch.")]
        return {"rows": count_rows(self.columns[0]), "layout": [len(self.columns), labels]}


class Work(NamedTuple):
    """What the step is given."""

    loss: Loss
    chunks: list[MiniBatch]
    outputs: Callable[[Features, MiniBatch], dict[str, Any]]
    once: Sequence[MiniBatch] = ()


@dataclass
class Source:
    """What a window holds of one data set."""

    batches: list[Rows]
    # For each rank, the rows of each of its batches.
    counts: list[list[int]]
    width: int
    # Any batch of this rank, perhaps filler or another data set's.
    sample: Rows
    # The labels of no rows, if there are any.
    no_labels: Tensor | None = None

    @classmethod
    def of(cls, batches: list[Rows], of_ranks: Sequence[Sequence[Any]], sample: Rows) -> "Source":
        """`of_ranks` describes each rank's batches."""
        first, *others = (x["layout"] for described in of_ranks for x in described)
        if other := next((x for x in others if x != first), None):
            raise ValueError(
                f"the batches of one window differ in their columns or labels: {first} and "
                f"{other}. Pass each layout as a data set of its own, in a dict."
            )
        width, labels = first
        if labels is not None:
            device = next(x.device for x in sample.columns[0].values() if isinstance(x, Tensor))
            labels = torch.zeros(0, *labels[0], dtype=getattr(torch, labels[1]), device=device)
        return cls(batches, [[x["rows"] for x in y] for y in of_ranks], width, sample, labels)

    def labels(self) -> Tensor | None:
        if self.no_labels is None:
            return None
        return torch.cat(
            [self.no_labels, *(x.labels for x in self.batches if x.labels is not None)]
        )

    def ids(self) -> list[Tensor]:
        """For each column, a number for each row that only equal rows share."""
        return [
            torch.cat([row_ids(x.columns[at]) for x in self.batches])
            if self.batches
            else row_ids(self.sample_of(at))[:0]
            for at in range(self.width)
        ]

    def sample_of(self, column: int) -> Features:
        return self.sample.columns[min(column, len(self.sample.columns) - 1)]


@dataclass
class Cutter:
    """Makes mini-batches in the way that this model, loss and engine allow."""

    trims: Callable[[Features], bool]
    limits: Limits
    padding: Padding
    # The ranks that must run the same modules at the same time.
    lockstep: Peers
    device: torch.device

    def columns(self, source: Source, sorts: bool = True) -> list[Column]:
        """Each has at least one mini-batch, so that a rank without rows still takes part."""
        columns = []
        for at in range(source.width):
            parts = [Part(x.columns[at], self.trims(x.columns[at])) for x in source.batches]
            columns.append(Column(parts, self.limits, self.padding, sorts))
        counts = [max(len(column.mini_batches), 1) for column in columns]
        if self.lockstep.size > 1:
            counts = highest(self.lockstep, counts, self.device)
        for at, (column, count) in enumerate(zip(columns, counts, strict=True)):
            column.fill(count, source.sample_of(at))
        return columns


def named(column: Column, name: str, **keywords: Any) -> list[MiniBatch]:
    return [replace(x, name=name, keywords=keywords, more={}) for x in column.mini_batches]


def dealt(x: Tensor, mini_batches: Sequence[MiniBatch]) -> Iterator[tuple[MiniBatch, Tensor]]:
    """Each mini-batch with its rows of `x`."""
    return zip(mini_batches, x.split([y.rows for y in mini_batches]), strict=True)
