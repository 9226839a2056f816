"""With several data sets, all ranks fill an accumulation window from one of them."""

import copy
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy
import torch
from sentence_transformers.base.sampler import ProportionalBatchSampler, RoundRobinBatchSampler
from torch.utils.data import ConcatDataset

from mpcl.integrations.transformers.loader import Loader
from mpcl.integrations.transformers.readers import IndexReader, groups_of
from mpcl.integrations.transformers.window import WindowTrainer
from mpcl.step.replay import seeded

# Batches of indices, all from one data set.
_Window = list[list[int]]


class SourceWindows(WindowTrainer):
    """Goes in front of one of sentence-transformers' trainers.

    Every training batch of a dict of data sets has its set's "dataset_name" among its inputs.

    Args:
        mix_datasets: True keeps the sampler's own order of batches, so that a window mixes sources.
    """

    def __init__(self, *args: Any, mix_datasets: bool = False, **kwargs: Any) -> None:
        if not isinstance(mix_datasets, bool):
            raise ValueError(f"mix_datasets must be True or False; got {mix_datasets!r}.")
        self.mix_datasets = mix_datasets
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        given = super().get_train_dataloader()
        # Already here, so that its length is the number of batches that training runs.
        has_sources = isinstance(self.train_dataset, dict)
        return self.own_loader(given, is_training=True) if has_sources else given

    def own_loader(self, given: Any, is_training: bool) -> Loader:
        loader = super().own_loader(given, is_training)
        reader = loader.reader
        if not is_training or getattr(reader, "extra_inputs", None):
            return loader
        if isinstance(reader, IndexReader):
            samplers = self.args.batch_sampler, self.args.multi_dataset_batch_sampler
            reader.has_memory |= any(map(callable, samplers))  # the user's may never reseed
        if isinstance(self.train_dataset, dict):
            self._tell_sources_apart(loader, list(self.train_dataset))
        return loader

    def _tell_sources_apart(self, loader: Loader, names: list[str]) -> None:
        reader, dataset = loader.reader, getattr(loader, "dataset", None)
        if not (
            isinstance(reader, IndexReader)
            and isinstance(dataset, ConcatDataset)
            and len(dataset.datasets) == len(names)
            and (reader.is_even or self.accelerator.num_processes == 1)
        ):
            if self.mix_datasets:
                return
            raise ValueError(
                "mpcl cannot tell which data set this loader's batches come from. Let "
                "get_train_dataloader return accelerator.prepare(DataLoader(...)) over a "
                "ConcatDataset of the data sets in their order, or pass mix_datasets=True."
            )
        ends = dataset.cumulative_sizes
        reader.extra_inputs = lambda rows: {"dataset_name": names[bisect_right(ends, rows[0])]}
        if self.mix_datasets or len(names) == 1:
            return
        size = self.args.gradient_accumulation_steps * (1 if reader.split else reader.ranks)
        if type(reader.batches) in (ProportionalBatchSampler, RoundRobinBatchSampler):
            reader.batches = _DrawnWindows(reader.batches, size)
        else:
            reader.batches = _SortedWindows(reader.batches, size, ends, self.args)


class _Windows:
    """A batch sampler of whole windows of `size` batches. Empty batches complete a short one."""

    count: int

    def __init__(self, sampler: Any, size: int) -> None:
        self.theirs, self.size = sampler, size
        self.batch_size = getattr(sampler, "batch_size", None)

    def __len__(self) -> int:
        return self.count * self.size

    def __iter__(self) -> Iterator[list[int]]:
        for window in self.windows():
            yield from window
            yield from ([] for _ in range(self.size - len(window)))

    def windows(self) -> Iterator[_Window]:
        raise NotImplementedError


class _DrawnWindows(_Windows):
    """Their own two samplers choose among windows as they would among batches.

    So a small set's window may come anywhere in the epoch, and no batch is drawn before its time.
    """

    def __init__(self, sampler: Any, size: int) -> None:
        super().__init__(copy.copy(sampler), size)
        own = sampler.batch_samplers
        # Round robin takes as many batches from each set as the smallest has.
        most = min(map(len, own)) if isinstance(sampler, RoundRobinBatchSampler) else None
        self.theirs.batch_samplers = [_OneSource(batches, size, most) for batches in own]
        self.count = len(self.theirs)

    def set_epoch(self, epoch: int) -> None:
        self.theirs.set_epoch(epoch)

    def windows(self) -> Iterator[_Window]:
        return ([batch.tolist() for batch in window] for window in self.theirs)


class _OneSource:
    """One set's windows. A batch is an array, to which its set's offset adds as to an index."""

    def __init__(self, batches: Any, size: int, most: int | None) -> None:
        self._batches, self._size, self._most = batches, size, most

    def __len__(self) -> int:
        return math.ceil((len(self._batches) if self._most is None else self._most) / self._size)

    def __iter__(self) -> Iterator[list[Any]]:
        return groups_of(self._size, map(numpy.array, islice(self._batches, self._most)))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._batches, "set_epoch"):
            self._batches.set_epoch(epoch)


class _SortedWindows(_Windows):
    """Any other sampler's batches of an epoch, sorted into windows in the order of their first."""

    def __init__(self, sampler: Any, size: int, ends: Sequence[int], args: Any) -> None:
        super().__init__(sampler, size)
        self._ends, self._seed, self._epoch = ends, args.seed, 0
        # The Trainer needs one length for all epochs, though the sampler's proportions may vary.
        self.count, epochs = len(self._sorted(0)), 1
        while self.count and (
            epochs * self.count < args.max_steps
            if args.max_steps > 0
            else epochs < args.num_train_epochs
        ):
            self.count, epochs = max(self.count, len(self._sorted(epochs))), epochs + 1

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def windows(self) -> Iterator[_Window]:
        windows = self._sorted(self._epoch)
        while 0 < len(windows) < self.count and (longest := max(map(len, windows))) > 1:
            at = [len(window) for window in windows].index(longest)
            windows[at : at + 1] = windows[at][: longest // 2], windows[at][longest // 2 :]
        return iter(windows)

    def _sorted(self, epoch: int) -> list[_Window]:
        for sampler in (self.theirs, getattr(self.theirs, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]
        # So that it draws the same each time and on each rank, whichever generator it uses.
        if isinstance(generator := getattr(self.theirs, "generator", None), torch.Generator):
            generator.manual_seed(self._seed + epoch)
        with seeded(self._seed + epoch):
            batches = [list(batch) for batch in self.theirs]
        windows: list[_Window] = []
        latest: dict[int, _Window] = {}
        for batch in batches:
            source = bisect_right(self._ends, min(batch))
            if max(batch) >= self._ends[source]:
                raise ValueError(
                    f"{type(self.theirs).__name__} puts rows of several data sets into one batch, "
                    "so no window can come from one of them. Pass mix_datasets=True."
                )
            if source not in latest or len(latest[source]) == self.size:
                latest[source] = []
                windows.append(latest[source])
            latest[source].append(batch)
        return windows
