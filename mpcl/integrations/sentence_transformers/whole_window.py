"""Gathers the rows of all ranks, in the order that one process would have them in."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import Peers, all_gather, gather_objects
from mpcl.integrations.sentence_transformers.features import (
    Features,
    Padding,
    count_rows,
    padded_tokens,
)
from mpcl.integrations.sentence_transformers.lookup import Absent, NeedsModel
from mpcl.integrations.sentence_transformers.window import Source

# The outputs that have an entry for each token, and are of use only together.
TOKENS = frozenset(["token_embeddings", "attention_mask"])
# They lay out one batch's packs or media, and would mislead a cached loss that slices the window.
_LAYOUT = (
    "offsets",
    "seq_idx",
    "cu_seq_lens_",
    "max_length_",
    "image_grid_",
    "video_grid_",
    "num_images_per_sample",
    "num_videos_per_sample",
)
_Parts = Mapping[str, Sequence[Tensor]]


class WholeWindow:
    """All ranks build it and call it together."""

    def __init__(self, source: Source, peers: Peers, device: torch.device) -> None:
        self._source, self._peers, self._device = source, peers, device
        # Gathered rows lie rank by rank, and batches were dealt to the ranks in turn.
        turns = [turn for x in source.counts for turn, rows in enumerate(x) for _ in range(rows)]
        self._order = torch.tensor(turns, device="cpu").argsort(stable=True)
        self.features = [self._column(at) for at in range(source.width)]
        labels = source.labels(device)
        self.labels = None if labels is None else self.gather(labels)

    def __len__(self) -> int:
        return len(self._order)

    def gather(self, x: Tensor) -> Tensor:
        """Only this rank's rows of the result have a graph."""
        return all_gather(x, self._peers.group or "local", grad="local")[self._order]

    def extras(self) -> dict[str, Any]:
        return self._joined([x.extras for x in self._source.batches], Padding(0, False))

    def outputs(
        self, calls: Sequence[tuple[_Parts, int, Tensor | None]]
    ) -> list[dict[str, Tensor]]:
        """Each call is its microbatches' outputs, its column, and their rows' places if sorted."""
        own = [{name: _width(xs) for name, xs in parts.items()} for parts, _, _ in calls]
        found: list[dict[str, Tensor]] = []
        of_ranks = zip(*gather_objects(self._peers, own, self._device), strict=True)
        for (parts, at, order), widths in zip(calls, of_ranks, strict=True):
            found.append({})
            mask = self.features[at].get("attention_mask")
            for name in sorted(name for name in parts if all(name in x for x in widths)):
                least = mask.shape[1] if name in TOKENS and isinstance(mask, Tensor) else 0
                width = max(least, *(x[name] for x in widths))
                x = self._source.paddings[at].join(name, parts[name], width)
                found[-1][name] = self.gather(x if order is None else x[order.argsort()])
        return found

    def _column(self, at: int) -> Features:
        padding = self._source.paddings[at]
        parts = [
            {name: y for name, y in x.items() if not name.startswith(_LAYOUT)}
            | padded_tokens(x, padding)
            for x in (batch.columns[at] for batch in self._source.batches)
        ]
        return self._joined(parts, padding)

    def _joined(self, parts: Sequence[Features], padding: Padding) -> Features:
        """What cannot be joined, or is too large as media are, is `Absent`."""
        rows = [count_rows(x.columns[0]) for x in self._source.batches]
        names = {name for x in parts for name in x}
        own = {name: _described([x.get(name) for x in parts], rows) for name in names}
        of_ranks = gather_objects(self._peers, own if parts else None, self._device)
        of_ranks = [x for x in of_ranks if x is not None]
        joined: Features = {}
        for name in sorted({name for x in of_ranks for name in x}):
            kinds, values = zip(*(x.get(name, ["other", None]) for x in of_ranks), strict=True)
            kind = kinds[0] if kinds.count(kinds[0]) == len(kinds) else "other"
            if kind == "constant" and values.count(values[0]) == len(values):
                joined[name] = tuple(values[0]) if isinstance(values[0], list) else values[0]
            elif kind == "list":
                items = [item for x in values for item in x]
                joined[name] = [items[i] for i in self._order.tolist()]
            elif kind.startswith("torch."):
                shape = [0, *(max(x) for x in zip(*values, strict=True))]
                dtype = getattr(torch, kind.split()[0].removeprefix("torch."))
                none = torch.zeros(shape, dtype=dtype, device=self._device)
                joined[name] = self.gather(padding.join(name, [none, *(x[name] for x in parts)]))
            else:
                joined[name] = Absent(NeedsModel(f"reads {name}"))
        return joined


def _described(values: Sequence[Any], rows: Sequence[int]) -> tuple[str, Any]:
    """The kind of one entry of this rank's batches, with its width or its contents."""
    first, pairs = values[0], list(zip(values, rows, strict=True))
    if all(isinstance(x, Tensor) and x.shape[:1] == (n,) for x, n in pairs):
        is_small = first.ndim == 1 or (first.ndim == 2 and not first.is_floating_point())
        if is_small and len({(x.ndim, x.dtype) for x in values}) == 1:
            return f"{first.dtype} {first.ndim}", [_width(values)][: first.ndim - 1]
    elif all(isinstance(x, list) and len(x) == n and all(map(_is_plain, x)) for x, n in pairs):
        return "list", [item for x in values for item in x]
    elif all(map(_is_plain, values)) or all(_is_modality(x) for x in values):
        return ("constant", first) if values.count(first) == len(values) else ("other", None)
    return "other", None


def _is_plain(x: Any) -> bool:
    return isinstance(x, str | int | float | None)


def _is_modality(x: Any) -> bool:
    return isinstance(x, tuple) and all(isinstance(item, str) for item in x)


def _width(parts: Sequence[Tensor]) -> int:
    return max(x.shape[1] if x.ndim > 1 else 0 for x in parts)
