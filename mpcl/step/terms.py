"""The terms of a `microbatch_loss`: each adds Σ sum / Σ count over all microbatches and ranks.

A microbatch of `once` runs backward before the later ones have been counted. So the other
microbatches announce its count, as `(None, count)`, or the step must go without `once`.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import Opening, Peers, all_sum
from mpcl.step.output import MICROBATCH_LOSS, REPORT, Output

Pairs = list[tuple[Any, Any]]
# By name, a mean and the count that it is over.
Means = dict[str, tuple[Tensor, Tensor]]


class UnknownCounts(Exception):
    """Raised on all ranks, with the model put back. The adapter runs the step without `once`."""


class Terms:
    """Those of one call of the loss.

    Args:
        axes: the data-parallel ranks, and then those that hold other tokens of the same rows.
        averages: the engine divides the gradient by the number of those ranks.
    """

    def __init__(self, axes: Callable[[], Sequence[Peers]], averages: bool) -> None:
        self._axes, self._averages = axes, averages
        self._announced: dict[str, Tensor] = {}
        self._of_once: dict[str, Pairs] = {}
        # The terms that `once` gave with no announcement.
        self.uncounted: list[str] = []
        # Each named term's value, and whether each announced count was wrong.
        self.means: dict[str, Tensor] = {}
        self.miscounted: dict[str, Tensor] = {}
        self.with_graphs: Means = {}

    def announce(self, outputs: Sequence[Output], device: torch.device | None) -> None:
        """Before the first microbatch of `once`. All ranks call it."""
        columns = {n: x for n, x in by_name(outputs).items() if any(s is None for s, _ in x)}
        if not columns:
            return
        with Opening(MICROBATCH_LOSS, self._axes()[0], device):
            zero = torch.zeros((), dtype=torch.float64, device=device)
            own = torch.stack([total((n for _, n in x), zero) for x in columns.values()]).detach()
        self._announced = dict(zip(columns, self.sum_over_ranks(own), strict=True))

    def add_to_once(self, surrogate: Tensor, output: Output) -> Tensor:
        """Gives `surrogate` the gradient of one microbatch's terms."""
        for name, (term, count) in output.terms().items():
            if name not in self._announced:
                self.uncounted.append(name)
            elif term is not None:
                term, count = (total([x], surrogate.new_zeros(())) for x in (term, count))
                self._of_once.setdefault(name, []).append((term.detach(), count.detach()))
                weight = self._weight() / _nonzero(self._announced[name]).to(term)
                surrogate = surrogate + weight * (term - term.detach())
        return surrogate

    def add(self, value: Tensor, outputs: Sequence[Output], has_met: bool) -> Tensor:
        """All ranks call it. Unless they `has_met`, one may have failed and never join the sum."""
        columns = {
            name: [x for x in pairs if x[0] is not None] + self._of_once.get(name, [])
            for name, pairs in by_name(outputs).items()
        }
        if not columns:
            return value
        dtype = torch.promote_types(value.dtype, torch.float32)
        with nullcontext() if has_met else Opening(MICROBATCH_LOSS, self._axes()[0], value.device):
            try:
                zero = value.new_zeros((), dtype=dtype)
                sums = [total((x[i] for x in xs), zero) for i in (0, 1) for xs in columns.values()]
                own = torch.stack(sums).view(2, -1)
                shared = own.detach().clone()
            except torch.OutOfMemoryError:
                if has_met:
                    self.sum_over_ranks(value.new_zeros(2, len(columns), dtype=dtype))
                raise
        totals, counts = self.sum_over_ranks(shared)
        means = (totals + self._weight() * (own[0] - own[0].detach())) / _nonzero(counts)
        for name, mean, count in zip(columns, means, counts, strict=True):
            self.with_graphs[name] = mean, count
            if name != MICROBATCH_LOSS:
                self.means[name] = mean.detach()
            if name in self._announced:
                self.miscounted[name] = ~count.isclose(self._announced[name].to(count))
        return value + means.sum()

    def reported(self, like: Tensor, reports: Iterable[Mapping[str, Any]]) -> Means:
        """Over all microbatches and ranks, which all call it."""
        columns: dict[str, list[Any]] = {}
        for report in reports:
            for name, x in report.items():
                columns.setdefault(name, []).extend([] if x is None else [x])
        if not (names := sorted(columns)):
            return {}
        zero = like.new_zeros((), dtype=torch.promote_types(like.dtype, torch.float32))
        pairs = [(total(columns[name], zero), zero + len(columns[name])) for name in names]
        sums = self.sum_over_ranks(torch.stack([torch.stack(pair) for pair in pairs]))
        return {name: (x / count, count) for name, (x, count) in zip(names, sums, strict=True)}

    def of_tower(self, outputs: Sequence[Output], zero: Tensor) -> tuple[Means, Means]:
        """The terms and the reports."""
        self.add(zero, outputs, has_met=True)
        return self.with_graphs, self.reported(zero, (x.arguments.get(REPORT, {}) for x in outputs))

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        for peers in self._axes():
            x = all_sum(peers, x)
        return x

    def _weight(self) -> int:
        return math.prod(peers.size for peers in self._axes()) if self._averages else 1


def by_name(outputs: Iterable[Output]) -> dict[str, Pairs]:
    columns: dict[str, Pairs] = {}
    for output in outputs:
        for name, pair in output.terms().items():
            columns.setdefault(name, []).append(pair)
    return dict(sorted(columns.items()))


def refuse_bare_announcements(outputs: Sequence[Output]) -> None:
    """In a step without `once`, such a term would be left out."""
    for name, pairs in by_name(outputs).items():
        if all(term is None for term, _ in pairs):
            raise ValueError(
                f"no microbatch gave a sum for {name}. Return (None, count) only to announce the "
                "count of a microbatch of `once`, and a count of 0 where there is nothing to add."
            )


def miscount(name: str) -> ValueError:
    return ValueError(
        f"the counts that were announced for {name}, as (None, count), do not add up to those that "
        "the microbatches of `once` gave. Announce the same counts, or none."
    )


def total(numbers: Iterable[Any], zero: Tensor) -> Tensor:
    return sum((x.to(zero).reshape(()) if isinstance(x, Tensor) else x for x in numbers), zero)


def _nonzero(counts: Tensor) -> Tensor:
    return torch.where(counts == 0, 1, counts)
