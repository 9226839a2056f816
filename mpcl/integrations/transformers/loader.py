"""The data loader that both Trainers run on. It keeps the ranks in step, and knows its filler."""

import io
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderStateMixin
from accelerate.utils import send_to_device, synchronize_rng_states
from transformers.trainer_utils import has_length

from mpcl.comm import GroupLike, all_max, resolve, scatter_bytes
from mpcl.integrations.transformers.readers import IndexReader, Reader, Share, groups_of, reader_of


class Loader(DataLoaderStateMixin):
    """Stands for `given`, and has its attributes. Each batch is wholly real or wholly filler.

    Attributes:
        samples: how many real samples the latest batch has. Filler has none.
    """

    def __init__(self, given: Any, accelerator: Accelerator) -> None:
        self.given, self._accelerator = given, accelerator
        self.gradient_state = accelerator.gradient_state
        self.group: GroupLike = None if accelerator.num_processes > 1 else "local"
        self._peers = resolve(self.group)
        self.reader = reader_of(given, self._peers.size, self._peers.rank)
        self.samples: int | None = None
        self._is_dispatched = isinstance(given, DataLoaderDispatcher)
        self._epoch = self._epochs_skipped = self._skip = 0
        self._window = 1
        self._length: int | None = None
        if self._ranks_read_apart() and has_length(self.reader):
            [self._length] = self._largest(len(self.reader))

    def __getattr__(self, name: str) -> Any:
        if name == "given":  # as it is being copied
            raise AttributeError(name)
        return getattr(self.given, name)

    def __len__(self) -> int:
        return len(self.reader) if self._length is None else self._length

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if not epoch:
            self._epochs_skipped = 0

    def skip(self, batches: int, window: int) -> "Loader":
        """The next pass leaves out so many batches, of which `window` made a step."""
        self._skip, self._window = batches, window
        return self

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            shares = self._from_where_it_stopped()
            share = next(shares, None)
            while share is not None:
                device, early = self._accelerator.device, self._accelerator.non_blocking
                inputs, samples = send_to_device(share.inputs, device, early), share.samples
                share = next(shares, None)
                self.samples, self.end_of_dataloader = samples, share is None
                yield inputs
        finally:
            self.end()

    def _from_where_it_stopped(self) -> Iterator[Share]:
        skip, self._skip = self._skip, 0
        if isinstance(self.reader, IndexReader) and not self._ranks_read_apart():
            yield from self._one_epoch(skip)  # without loading what it skips
            return
        while True:
            shares = self._one_epoch()
            skipped = sum(1 for _ in islice(shares, skip))
            # The Trainer takes all the steps on a stream without a length for its first epoch's.
            skip -= -(-skipped // self._window) * self._window
            if skip <= 0 or not skipped:
                yield from shares
                return
            self._epochs_skipped += 1

    def _one_epoch(self, *skip: int) -> Iterator[Share]:
        if kinds := getattr(self.given, "rng_types", None):
            synchronize_rng_states(kinds, self.given.synchronized_generator)
        self.reader.set_epoch(self._epoch + self._epochs_skipped)
        shares = self.reader.read(*skip)
        if self._is_dispatched and self._peers.size > 1:
            return self._dispatched(shares)
        if type(self.reader) is Reader:
            shares = self._without_hidden_filler(shares)
        return self._in_step(shares) if self._ranks_read_apart() else shares

    def _ranks_read_apart(self) -> bool:
        return self._peers.size > 1 and not (self._is_dispatched or self.reader.is_even)

    def _dispatched(self, shares: Iterator[Share]) -> Iterator[Share]:
        """Accelerate would join the batches and cut their tensors, which suits few collators."""
        peers, device = self._peers, self._accelerator.device
        if peers.rank:
            while message := scatter_bytes(peers, None, device):
                yield torch.load(io.BytesIO(message), "cpu", weights_only=False)
            return
        for group in groups_of(peers.size, shares):
            if len(group) < peers.size and self.given.drop_last:
                break
            group += [Share(group[0].inputs, 0)] * (peers.size - len(group))
            scatter_bytes(peers, [b"", *map(_encoded, group[1:])], device)
            yield group[0]
        scatter_bytes(peers, [b""] * peers.size, device)

    def _in_step(self, shares: Iterator[Share]) -> Iterator[Share]:
        """A rank whose own data has ended runs filler until all have."""
        last = None
        while True:
            share = next(shares, None)
            last = share or last
            goes_on, one_is_empty = self._largest(share is not None, last is None)
            if not goes_on:
                return
            if one_is_empty or last is None:
                raise ValueError(
                    "a rank's part of the data has no batch at all, so it cannot keep in step with "
                    "the others. Give every rank some rows, or turn dataloader_drop_last off."
                )
            yield share or Share(last.inputs, 0)

    def _without_hidden_filler(self, shares: Iterator[Share]) -> Iterator[Share]:
        for share in shares:
            inner = self.gradient_state.active_dataloader
            if inner is not self and _may_fill(inner, self._peers.size):
                raise ValueError(
                    f"{type(self.given).__name__} wraps a prepared data loader, so mpcl cannot "
                    "tell which rows only fill its batches. Return the loader itself, and do the "
                    "wrapper's work in the collator."
                )
            yield share

    def _largest(self, *numbers: int) -> list[int]:
        device = self._peers.device(self._accelerator.device)
        return all_max(
            self._peers, torch.tensor(numbers, dtype=torch.int64, device=device)
        ).tolist()


def _may_fill(loader: Any, ranks: int) -> bool:
    if ranks == 1 or loader.drop_last or getattr(loader.batch_sampler, "drop_last", False):
        return False
    return bool(loader.remainder or len(loader) * loader.total_batch_size != len(loader.dataset))


def _encoded(share: Share) -> bytes:
    torch.save(share, buffer := io.BytesIO())
    return buffer.getvalue()
