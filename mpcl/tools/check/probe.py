"""What a probe is given and what it reports."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mpcl.comm import GroupLike, Peers, all_sum, metered


@dataclass
class Bench:
    """One rank's view of the group under test."""

    peers: Peers
    device: torch.device
    payload_bytes: int
    bytes_per_second: float | None = None

    @property
    def group(self) -> GroupLike:
        return self.peers.group

    @property
    def seed(self) -> int:
        """Equal within a group, so each rank can work out the answer, but not across groups."""
        return self.peers.global_rank(0)

    def uneven_counts(self, total: int) -> list[int]:
        """About `total` rows, shared unevenly. From three ranks up, rank 1 has none."""
        share = max(1, total // self.peers.size)
        counts = [share + rank % 3 for rank in range(self.peers.size)]
        if self.peers.size > 2:
            counts[1] = 0
        return counts

    def own(self, whole: Tensor, counts: Sequence[int]) -> Tensor:
        return whole.split(list(counts))[self.peers.rank]

    @contextmanager
    def timed(self) -> Iterator[None]:
        # Reading a sum lines the ranks up, and waits for the device.
        all_sum(self.peers, torch.zeros(1, device=self.device)).item()
        start = time.perf_counter()
        with metered() as traffic:
            yield
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.bytes_per_second = traffic.bytes_sent / (time.perf_counter() - start)


# What a probe computed on the ranks, each beside what it should be.
Pairs = list[tuple[Tensor | None, Tensor]]


class Probe(NamedTuple):
    name: str
    run: Callable[[Bench], Pairs]
    limit: float
    # A timed probe runs twice, because NCCL makes its connections on first use.
    runs: int = 1


def worst_error(pairs: Pairs) -> float:
    """The largest difference, relative to its tensor's largest element. NaN counts as infinite."""
    worst = 0.0
    for actual, expected in pairs:
        if actual is None or actual.shape != expected.shape:
            return math.inf
        if expected.numel():
            difference = (actual.detach().to(expected) - expected).abs().max().item()
            error = difference / (expected.abs().max().item() or 1)
            worst = max(worst, math.inf if math.isnan(error) else error)
    return worst
