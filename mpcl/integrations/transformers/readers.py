"""Reads a data loader's rows as Accelerate shares them out, but without its filler rows.

Accelerate completes a short last batch with rows from the start, and once they are collated nobody
can tell them from the others. So each reader here builds the loader anew, and counts the samples
before the collator gets them. A rank that has none left gets a real batch again, as filler.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
)
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
)
from transformers.trainer_pt_utils import BatchRebalanceSampler, find_batch_size

# Not `in_order`: the ranks' batches must line up.
_KEPT_OPTIONS = """
    collate_fn generator multiprocessing_context num_workers persistent_workers pin_memory
    prefetch_factor timeout worker_init_fn
"""


class Share(NamedTuple):
    """A rank's collated batch, and how many real samples it has. Filler has none."""

    inputs: Any
    samples: int


class Reader:
    """Takes a loader's batches as they come, for one whose rows nobody has filled.

    A reader yields this rank's shares, or all ranks' in turn where the first rank dispatches.
    """

    # Whether every rank is sure to get as many batches as the others.
    is_even = False

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        _tell_epoch(epoch, self.loader)

    def read(self) -> Iterator[Share]:
        return (Share(inputs, find_batch_size(inputs) or 1) for inputs in self.loader)


class IndexReader(Reader):
    """Reads a data set by index. It deals out `batches`, where an empty one stands for filler."""

    def __init__(
        self, loader: Any, batches: Any, ranks: int, own: Sequence[int], split: bool = False
    ) -> None:
        super().__init__(loader)
        self.batches, self.ranks, self.own, self.split = batches, ranks, own, split
        self.is_even = ranks > 1
        # What to add to the inputs of a batch, given its indices.
        self.extra_inputs: Callable[[Sequence[int]], dict[str, Any]] | None = None
        # Whether an epoch's order may depend on the epochs before it, and not on its number alone.
        self.has_memory = type(getattr(batches, "sampler", None)) is RandomSampler
        self._epoch = self._epochs_read = 0
        self._indices = _Indices()
        if _gets_whole_batches(loader):
            self._rebuilt = _like(loader, sampler=self._indices, batch_size=loader.batch_size)
        else:
            self._rebuilt = _like(loader, batch_sampler=self._indices)

    def __len__(self) -> int:
        rounds, rest = divmod(len(self.batches), 1 if self.split else self.ranks)
        return rounds + bool(rest and not getattr(self.batches, "drop_last", False))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        _tell_epoch(epoch, self.loader.dataset)

    def read(self, skip: int = 0) -> Iterator[Share]:
        if self.has_memory:  # a resume has left out the earlier epochs
            with torch.random.fork_rng(devices=[]):
                for epoch in range(self._epochs_read, self._epoch):
                    deque(_rounds(self.batches, epoch, self.ranks, self.split), maxlen=0)
        self._epochs_read = self._epoch + 1
        rounds = islice(_rounds(self.batches, self._epoch, self.ranks, self.split), skip, None)
        own = self.own  # in a cycle through `self`, each persistent worker would take 5 s to stop
        asked = self._indices.start(shares[rank] for shares in rounds for rank in own)
        for inputs in self._rebuilt:
            indices, samples = asked.popleft()
            if self.extra_inputs:
                inputs.update(self.extra_inputs(indices))
            yield Share(inputs, samples)


def _rounds(batches: Any, epoch: int, ranks: int, split: bool) -> Iterator[list[Share]]:
    """Every rank's indices, for one batch after another."""
    _tell_epoch(epoch, batches, getattr(batches, "sampler", None))
    rounds = (
        (_split(x, batches.batch_size, ranks) for x in batches)
        if split
        else groups_of(ranks, batches)
    )
    filler: Sequence[int] = ()
    for parts in rounds:
        if len(parts) < ranks and getattr(batches, "drop_last", False):
            return
        filler = parts[0] if len(parts[0]) else filler
        parts += [()] * (ranks - len(parts))
        yield [Share(x if len(x) else filler, len(x)) for x in parts]


class _Indices:
    """A sampler that notes what it gave out, since a loader's workers run ahead of its batches."""

    def start(self, shares: Iterator[Share]) -> deque[Share]:
        self._shares, self._given = shares, deque[Share]()
        return self._given

    def __iter__(self) -> Iterator[Sequence[int]]:
        for share in self._shares:
            self._given.append(share)
            yield share.inputs


class StreamReader(Reader):
    """Reads an iterable data set, in batches of `size` samples that are each for `ranks` ranks."""

    def __init__(
        self, loader: Any, dataset: Any, size: int, ranks: int = 1, own: Sequence[int] = (0,)
    ) -> None:
        super().__init__(loader)
        self._dataset, self.is_even = dataset, ranks > 1
        collate = _Collate(loader.collate_fn, size, ranks, own)
        self._rebuilt = _like(
            loader, dataset=dataset, batch_size=size, drop_last=loader.drop_last, collate_fn=collate
        )

    def set_epoch(self, epoch: int) -> None:
        generator = getattr(self._dataset, "generator", None)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        elif self._dataset is not self.loader.dataset and isinstance(generator, torch.Generator):
            generator.manual_seed(epoch)  # as the Trainer promises where all ranks read it whole

    def read(self) -> Iterator[Share]:
        return (share for shares in self._rebuilt for share in shares)


@dataclass
class _Collate:
    collate: Callable[[list[Any]], Any]
    size: int
    ranks: int
    own: Sequence[int]

    def __call__(self, samples: list[Any]) -> list[Share]:
        parts = _split(samples, self.size, self.ranks)
        # A collator may change its samples, and the first rank's may be collated twice.
        return [
            Share(self.collate(parts[rank] or copy.deepcopy(parts[0])), len(parts[rank]))
            for rank in reversed(self.own)
        ][::-1]


def reader_of(loader: Any, ranks: int, rank: int) -> Reader:
    """`loader` is one that Accelerate has prepared, or one of the user's own."""
    is_dispatched = isinstance(loader, DataLoaderDispatcher)
    is_prepared = is_dispatched or isinstance(loader, DataLoaderShard)
    if not (is_prepared or type(loader) is DataLoader):
        return _as_it_comes(loader)
    dataset, everyone = loader.dataset, range(ranks)
    if isinstance(dataset, IterableDatasetShard):
        size = dataset.batch_size * (1 if dataset.split_batches else dataset.num_processes)
        own = [dataset.process_index]
        return StreamReader(loader, dataset.dataset, size, dataset.num_processes, own)
    batches = loader.sampler if _gets_whole_batches(loader) else loader.batch_sampler
    if batches is None:  # the data set's items are batches
        return _Prebatched(loader) if is_dispatched else _as_it_comes(loader)
    if isinstance(dataset, IterableDataset):
        if is_dispatched and loader.split_batches:
            return StreamReader(loader, dataset, loader.batch_size, ranks, everyone)
        return StreamReader(loader, dataset, loader.batch_size)
    if is_dispatched:
        return IndexReader(loader, batches, ranks, everyone, loader.split_batches)
    if isinstance(shard := batches, BatchSamplerShard):
        _refuse_rebalanced_filler(shard.batch_sampler)
        own, split = [shard.process_index], shard.split_batches
        return IndexReader(loader, shard.batch_sampler, shard.num_processes, own, split)
    _refuse_rebalanced_filler(batches)
    sampler: Any = getattr(batches, "sampler", None)
    if _pads(sampler):
        if type(batches) is not BatchSampler or type(sampler) is not DistributedSampler:
            return _as_it_comes(loader)
        whole: Any = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
        batches = BatchSampler(whole, batches.batch_size, batches.drop_last)
        return IndexReader(loader, batches, sampler.num_replicas, [sampler.rank])
    return IndexReader(loader, batches, 1, [0])


class _Prebatched(Reader):
    """A dispatcher's stream whose items are batches. Each goes whole to one rank."""

    def read(self) -> Iterator[Share]:
        return Reader(self.loader.base_dataloader).read()


def groups_of(size: int, items: Iterable[Any]) -> Iterator[list[Any]]:
    """The last group may be short."""
    rest = iter(items)
    while group := list(islice(rest, size)):
        yield group


def _split(batch: Any, size: int, ranks: int) -> list[Any]:
    each = -(-max(size, len(batch)) // ranks)
    return [batch[rank * each : (rank + 1) * each] for rank in range(ranks)]


def _gets_whole_batches(loader: Any) -> bool:
    """Whether the data set is asked for a list of indices at once."""
    return isinstance(loader.sampler, BatchSampler) and loader.batch_size in (None, 1)


def _like(loader: Any, **changes: Any) -> DataLoader[Any]:
    options = {name: getattr(loader, name) for name in ("dataset", *_KEPT_OPTIONS.split())}
    return DataLoader(**options | changes)


def _tell_epoch(epoch: int, *owners: Any) -> None:
    for owner in owners:
        if hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)


def _pads(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) and sampler.total_size > len(sampler.dataset)  # type: ignore[arg-type]


def _as_it_comes(loader: Any) -> Reader:
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if _pads(sampler := getattr(owner, "sampler", None)):
            raise ValueError(
                f"{type(sampler).__name__} repeats rows to give all ranks as many, and in this "
                f"{type(loader).__name__} mpcl cannot tell which. Give the sampler drop_last=True, "
                "or return accelerator.prepare(DataLoader(...)) without it."
            )
    return Reader(loader)


def _refuse_rebalanced_filler(batches: Any) -> None:
    if not (isinstance(batches, BatchRebalanceSampler) and batches.has_tail):
        return
    if batches.remainder < (least := batches.dp_size * batches.grad_accum):
        raise ValueError(
            f"batch_rebalance would fill the last window's {batches.remainder} rows up to {least} "
            "with repeats, which would count as negatives. Set dataloader_drop_last=True, or "
            "choose another train_sampling_strategy."
        )
