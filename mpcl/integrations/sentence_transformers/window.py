"""A window's rows by data set and column, as the ways of running a loss see them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcl.comm import Peers
from mpcl.integrations.sentence_transformers.columns import Column, Limits, Microbatch, Part
from mpcl.integrations.sentence_transformers.features import (
    Features,
    Padding,
    by_token,
    count_rows,
    kind_of,
    row_ids,
    spans,
)
from mpcl.losses.common.base import Loss
from mpcl.step.replicas import highest


class Rows(NamedTuple):
    """One batch, as the trainer's `collect_features` reads it."""

    columns: list[Features]
    labels: Tensor | None
    # What else a collator has put into it.
    extras: dict[str, Any]


class Work(NamedTuple):
    """What the step is given."""

    loss: Loss
    microbatches: list[Microbatch]
    outputs: Callable[[Features, Microbatch], dict[str, Any]]
    once: Sequence[Microbatch] = ()


class _Extent(NamedTuple):
    """Of some padded inputs of one column and kind."""

    width: int
    shortest: int
    # What they show of how they were padded, if any was.
    padding: Sequence[Any] | None

    @classmethod
    def of(cls, features: Features) -> "_Extent":
        width, extents = features["attention_mask"].shape[1], spans(features)
        start, stop = extents[row := int(extents.diff().argmin())].tolist()
        padding = None
        if "input_ids" in by_token(features) and stop - start < width:
            padding = int(features["input_ids"][row, 0 if start else -1]), start > 0
        return cls(width, stop - start, padding)

    def merged(self, other: "_Extent") -> "_Extent":
        sizes = max(self.width, other.width), min(self.shortest, other.shortest)
        return _Extent(*sizes, self.padding or other.padding)


def describe(batches: Sequence[Rows]) -> dict[str, Any]:
    """What the other ranks must know of this rank's batches of one data set."""
    layouts, extents = [], dict[str, _Extent]()
    for columns, x, _ in batches:
        labels = None if x is None else [list(x.shape[1:]), str(x.dtype).removeprefix("torch.")]
        layouts += [] if [len(columns), labels] in layouts else [[len(columns), labels]]
        for at, features in enumerate(columns):
            if by_token(features):
                key, extent = f"{at} {kind_of(features)}", _Extent.of(features)
                extents[key] = extents.get(key, extent).merged(extent)
    rows = [count_rows(x.columns[0]) for x in batches]
    return {"rows": rows, "layouts": layouts, "extents": extents}


class Source:
    """What a window holds of one data set, padded as one batch of all its rows would be.

    Args:
        of_ranks: what `describe` gave on each rank.
        sample: any batch of this rank, perhaps filler or another data set's.
        padding: for a column whose rows do not show theirs.
    """

    def __init__(
        self, batches: Sequence[Rows], of_ranks: Sequence[Any], sample: Rows, padding: Padding
    ) -> None:
        first, *others = (layout for x in of_ranks for layout in x["layouts"])
        if other := next((x for x in others if x != first), None):
            raise ValueError(
                f"the batches of one window differ in their columns or labels: {first} and "
                f"{other}. Pass each layout as a data set of its own, in a dict."
            )
        self.width: int = first[0]
        self.sample, self._labels = sample, first[1]
        # For each rank, the rows of each of its batches.
        self.counts: list[list[int]] = [x["rows"] for x in of_ranks]
        self._extents: dict[str, _Extent] = {}
        for key, x in (item for y in of_ranks for item in y["extents"].items()):
            self._extents[key] = self._extents.get(key, _Extent(*x)).merged(_Extent(*x))
        self.paddings = [padding] * self.width
        for key, x in self._extents.items():
            if x.padding:
                self.paddings[int(key.split()[0])] = Padding(*x.padding)
        self.batches = [
            x._replace(columns=[self._widened(*y) for y in enumerate(x.columns)]) for x in batches
        ]

    @property
    def has_labels(self) -> bool:
        return self._labels is not None

    def labels(self, device: torch.device) -> Tensor | None:
        if self._labels is None:
            return None
        shape, dtype = self._labels
        none = torch.zeros(0, *shape, dtype=getattr(torch, dtype), device=device)
        return torch.cat([none, *(x.labels for x in self.batches if x.labels is not None)])

    def most_padding(self) -> Iterator[tuple[str, float]]:
        """For each column's kind of input, the largest ratio of padding to real positions."""
        return (
            (key.split(" ", 1)[1], x.width / x.shortest - 1) for key, x in self._extents.items()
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

    def _widened(self, at: int, features: Features) -> Features:
        if "input_ids" not in (tokens := by_token(features)):
            return features
        width = self._extents[f"{at} {kind_of(features)}"].width
        return features | {n: self.paddings[at].to_width(n, x, width) for n, x in tokens.items()}


@dataclass
class Cutter:
    """Makes microbatches in the way that this model, loss and engine allow."""

    trims: Callable[[Features], bool]
    limits: Limits
    # The ranks that must run the same modules at the same time.
    lockstep: Peers
    device: torch.device

    def columns(self, source: Source, sorts: bool = True, trims: bool = True) -> list[Column]:
        """Each has at least one microbatch, so that a rank without rows still takes part."""
        columns = []
        for at in range(source.width):
            features = (x.columns[at] for x in source.batches)
            parts = [Part(x, trims and self.trims(x)) for x in features]
            columns.append(Column(parts, self.limits, sorts))
        counts = [max(len(column.microbatches), 1) for column in columns]
        if self.lockstep.size > 1:
            counts = highest(self.lockstep, counts, self.device)
        for at, (column, count) in enumerate(zip(columns, counts, strict=True)):
            column.fill(count, source.sample_of(at))
        return columns


def named(column: Column, name: str, **keywords: Any) -> list[Microbatch]:
    return [replace(x, name=name, keywords=keywords, more={}) for x in column.microbatches]


def dealt(x: Tensor, microbatches: Sequence[Microbatch]) -> Iterator[tuple[Microbatch, Tensor]]:
    """Each microbatch with its rows of `x`."""
    return zip(microbatches, x.split([y.rows for y in microbatches]), strict=True)
