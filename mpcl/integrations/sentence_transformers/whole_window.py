"""Gathers the rows of all ranks, in the order that one process would have them in."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import Peers, all_gather, gather_objects
from mpcl.integrations.sentence_transformers.features import (
    Features,
    Padding,
    constants,
    padded_tokens,
)
from mpcl.integrations.sentence_transformers.lookup import Absent, NeedsModel
from mpcl.integrations.sentence_transformers.window import Source

# The outputs that have an entry for each token, and are of use only together.
TOKENS = frozenset(["token_embeddings", "attention_mask"])
_Parts = Mapping[str, Sequence[Tensor]]


class WholeWindow:
    """All ranks build it and call it together."""

    def __init__(
        self, source: Source, padding: Padding, peers: Peers, device: torch.device
    ) -> None:
        self._padding, self._peers, self._device = padding, peers, device
        # Gathered rows lie rank by rank, and batches were dealt to the ranks in turn.
        turns = [turn for x in source.counts for turn, rows in enumerate(x) for _ in range(rows)]
        self._order = torch.tensor(turns, device="cpu").argsort(stable=True)
        tokens = [self._tokens(source, at) for at in range(source.width)]
        self._widths = self._widest(tokens)
        self.features = [
            _without_media(source.sample_of(at))
            | {name: self.gather(padding.join(name, own[name], n)) for name, n in widths.items()}
            for at, (own, widths) in enumerate(zip(tokens, self._widths, strict=True))
        ]
        labels = source.labels()
        self.labels = None if labels is None else self.gather(labels)

    def __len__(self) -> int:
        return len(self._order)

    def gather(self, x: Tensor) -> Tensor:
        """Only this rank's rows of the result have a graph."""
        return all_gather(x, self._peers.group or "local", grad="local")[self._order]

    def outputs(
        self, calls: Sequence[tuple[_Parts, int, Tensor | None]]
    ) -> list[dict[str, Tensor]]:
        """Each call is its mini-batches' outputs, its column, and their rows' places if sorted."""
        found: list[dict[str, Tensor]] = []
        for (parts, at, order), widths in zip(
            calls, self._widest([x[0] for x in calls]), strict=True
        ):
            found.append({})
            for name, width in widths.items():
                if name in TOKENS:
                    width = max(width, self._widths[at].get("attention_mask", 0))
                x = self._padding.join(name, parts[name], width)
                found[-1][name] = self.gather(x if order is None else x[order.argsort()])
        return found

    def _tokens(self, source: Source, at: int) -> _Parts:
        parts = [padded_tokens(x.columns[at], self._padding) for x in source.batches]
        if not parts:
            sample = padded_tokens(source.sample_of(at), self._padding)
            parts = [{name: x[:0] for name, x in sample.items()}]
        return {name: [x[name] for x in parts] for name in _common(parts)}

    def _widest(self, groups: Sequence[_Parts]) -> list[dict[str, int]]:
        """For each group, the second dimension of those tensors that every rank has."""
        own = [
            {name: max(x.shape[1] if x.ndim > 1 else 0 for x in xs) for name, xs in parts.items()}
            for parts in groups
        ]
        return [
            {name: max(x[name] for x in ranks) for name in _common(ranks)}
            for ranks in zip(*gather_objects(self._peers, own, self._device), strict=True)
        ]


def _common(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    return sorted(name for name in tables[0] if all(name in x for x in tables))


def _without_media(sample: Features) -> Features:
    """They are too large to gather, and the numbers that lay out media or packs go with them."""
    media = (n for n, x in sample.items() if isinstance(x, Tensor) and x.is_floating_point())
    kept = {name: x for name, x in constants(sample).items() if not name.startswith("max_length_")}
    return kept | {name: Absent(NeedsModel(f"reads {name}")) for name in media}
