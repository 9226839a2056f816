"""Cuts a column of a window into microbatches of texts of like length."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpcl.integrations.sentence_transformers import private
from mpcl.integrations.sentence_transformers.features import (
    Features,
    by_token,
    constants,
    count_rows,
    is_plain,
    spans,
    trimmed,
)
from mpcl.step.sequential import AdapterMicrobatch

# One more forward must save this many tokens of padding. On a GPU fewer cannot hide its launches.
_TOKENS_OF_A_FORWARD_ON_CPU, _TOKENS_OF_A_FORWARD = 128, 4096


@dataclass
class Microbatch(AdapterMicrobatch):
    """Some rows of one column, for the loss's argument `name`."""

    features: Features
    # 0 where it only stands in, since a model may not take an empty batch.
    rows: int
    name: str = ""
    keywords: dict[str, Any] = field(default_factory=dict)
    # The loss's other arguments that come with these rows.
    more: dict[str, Any] = field(default_factory=dict)

    def run(self, model: nn.Module) -> Any:
        return model(dict(self.features), **self.keywords)  # it writes its outputs into the dict

    def take(self, output: Features, name: str) -> Tensor:
        if self.rows and len(output[name]) != self.rows:
            raise ValueError(
                f"the model gave {len(output[name])} rows of {name} for an input that seems to "
                f'have {self.rows}. Let `preprocess` give "input_ids" a row for each.'
            )
        return output[name][: self.rows]


class Limits(NamedTuple):
    """A cached loss's most texts in a microbatch, or if given its most real tokens."""

    size: int | None = None
    tokens: int | None = None

    @classmethod
    def of(cls, loss: nn.Module) -> "Limits":
        owner = next((x for x in loss.modules() if getattr(x, "mini_batch_size", None)), None)
        return cls(*(getattr(owner, f"mini_batch_{x}", None) for x in ("size", "num_tokens")))


class Part(NamedTuple):
    """A column of one batch, and whether the model is known to ignore its padding."""

    features: Features
    trims: bool


class Column:
    """This rank's rows of one column. Without limits no microbatch has more tokens than a batch.

    Args:
        sorts: False keeps the rows in their order.
    """

    def __init__(self, parts: Sequence[Part], limits: Limits, sorts: bool = True) -> None:
        self.parts, self._limits = [x.features for x in parts], limits
        self.microbatches: list[Microbatch] = []
        masks = (x["attention_mask"] for x in self.parts if by_token(x))
        self._most_tokens = max((x.numel() for x in masks), default=0)
        order, taken = [torch.zeros(0, dtype=torch.int64)], 0
        for features, trims in _joined(parts) if sorts else parts:
            order.append(taken + self._cut(features, trims, sorts and is_plain(features)))
            taken += len(order[-1])
        # For each row of the microbatches, its place in the window.
        self.order = torch.cat(order)

    def fill(self, count: int, sample: Features) -> None:
        """Up to `count` microbatches, with ones that give no rows."""
        if len(self.microbatches) < count:
            # Only plain text is certain to have been sliced rightly.
            sample = private.slice_rows(sample, 0, 1) if is_plain(sample) else sample
            self.microbatches += [Microbatch(sample, 0)] * (count - len(self.microbatches))

    def untrimmed(self) -> Iterator[Features]:
        """In the window's order, for another model, to which padding may matter."""
        for features in self.parts:
            yield from (_slice(features, *x) for x in self._ranges(features))

    def _cut(self, features: Features, trims: bool, sorts: bool) -> Tensor:
        order, ranges = torch.arange(count_rows(features)), None
        extents = spans(features) if trims else None
        if extents is not None and sorts:
            lengths, order = extents.diff()[:, 0].sort(descending=True, stable=True)
            index = order.to(features["input_ids"].device, non_blocking=True)
            features = features | {name: x[index] for name, x in by_token(features).items()}
            extents = extents[order]
            cost = _TOKENS_OF_A_FORWARD_ON_CPU if index.is_cpu else _TOKENS_OF_A_FORWARD
            most = self._most_tokens if self._limits.size is None else features["input_ids"].numel()
            ranges = [
                x
                for start, stop in self._ranges(features)
                for x in _least_padded(lengths[start:stop], start, cost, most)
            ]
        for start, stop in ranges or self._ranges(features):
            rows = _slice(features, start, stop)
            rows = rows if extents is None else trimmed(rows, extents[start:stop])
            self.microbatches.append(Microbatch(rows, stop - start))
        return order

    def _ranges(self, features: Features) -> list[tuple[int, int]]:
        if self._limits.size is None or "offsets" in features:  # bags of tokens have no graph
            return [(0, count_rows(features))]
        has_tokens = "attention_mask" in features or "cu_seq_lens_q" in features
        return private.microbatch_ranges(
            features, self._limits.size, self._limits.tokens if has_tokens else None
        )


def _slice(features: Features, start: int, stop: int) -> Features:
    is_whole = stop - start == count_rows(features)
    return features if is_whole else private.slice_rows(features, start, stop)


def _joined(parts: Sequence[Part]) -> Iterator[Part]:
    """Batches of plain text become one, which sorts better."""

    def kind(part: Part) -> object:
        x = part.features
        return (sorted(x), repr(constants(x))) if part.trims and is_plain(x) else object()

    for _, group in itertools.groupby(parts, kind):
        first, *others = alike = list(group)
        names = by_token(first.features) if others else ()
        joined = {name: torch.cat([x.features[name] for x in alike]) for name in names}
        yield Part(first.features | joined, first.trims)


def _least_padded(lengths: Tensor, start: int, cost: int, most: int) -> Iterator[tuple[int, int]]:
    """Ranges of the rows from `start` on, whose `lengths` descend, each within `most` tokens."""
    saved = (lengths[0] - lengths) * torch.arange(len(lengths), 0, -1)
    if saved[at := int(saved.argmax())] > cost:
        yield from _least_padded(lengths[:at], start, cost, most)
        yield from _least_padded(lengths[at:], start + at, cost, most)
        return
    count = -(-len(lengths) // max(most // int(lengths[0]), 1))
    yield from itertools.pairwise(start + len(lengths) * i // count for i in range(count + 1))
