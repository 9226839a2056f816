"""Reads what `preprocess` gives for one column: padded, packed or bagged texts, or media."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcl.integrations.sentence_transformers import private
from mpcl.step.state import fingerprint

Features = dict[str, Any]


class Padding(NamedTuple):
    """How a model's tokenizer pads."""

    token: int
    is_left: bool

    @classmethod
    def of(cls, model: nn.Module) -> "Padding":
        tokenizer = getattr(model, "tokenizer", None)
        options = getattr(next(model.children()), "processing_kwargs", None) or {}
        side = options.get("text", {}).get("padding_side") or getattr(tokenizer, "padding_side", "")
        return cls(getattr(tokenizer, "pad_token_id", None) or 0, side == "left")

    def to_width(self, name: str, x: Tensor, width: int) -> Tensor:
        if not (missing := width - x.shape[1]):
            return x
        ends = (missing, 0) if self.is_left else (0, missing)
        return F.pad(x, (0, 0) * (x.ndim - 2) + ends, value=self.token * (name == "input_ids"))

    def join(self, name: str, parts: Sequence[Tensor], width: int = 0) -> Tensor:
        if parts[0].ndim < 2:
            return torch.cat(list(parts))
        width = max(width, *(x.shape[1] for x in parts))
        return torch.cat([self.to_width(name, x, width) for x in parts])


def count_rows(features: Features) -> int:
    return len(features["offsets"]) if "offsets" in features else private.count_rows(features)


def constants(features: Features) -> Features:
    return {name: x for name, x in features.items() if not isinstance(x, Tensor)}


def kind_of(features: Features) -> str:
    """Inputs of one kind take the same way through the model."""
    return repr([sorted(features), *(features.get(name) for name in ("modality", "task"))])


def by_token(features: Features) -> dict[str, Tensor]:
    """The tensors with an entry for each position of the mask, the mask among them."""
    mask = features.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return {}
    return {
        name: x
        for name, x in features.items()
        if isinstance(x, Tensor) and x.shape[:2] == mask.shape
        if x.ndim == 2 or not x.is_floating_point()
    }


def is_plain(features: Features) -> bool:
    """Whether it is padded text and nothing else, so that its rows can be reordered."""
    tokens = by_token(features)
    others = (x for name, x in features.items() if name not in tokens)
    return "input_ids" in tokens and not any(isinstance(x, Tensor | list) for x in others)


def spans(features: Features) -> Tensor:
    """On the host, [rows, 2]: where each row's real positions start and stop."""
    is_real = features["attention_mask"].bool()
    if "query_expansion_positions" in features:  # unseen by attention, but embedded and scored
        is_real = is_real | features["query_expansion_positions"].bool()
    is_real = is_real.byte()
    return torch.stack([is_real.argmax(1), is_real.shape[1] - is_real.flip(1).argmax(1)], 1).cpu()


def trimmed(features: Features, of_rows: Tensor) -> Features:
    """Without the positions outside all of these spans."""
    start, stop = int(of_rows[:, 0].min()), int(of_rows[:, 1].max())
    cut = {name: x[:, start:stop].contiguous() for name, x in by_token(features).items()}
    return features | cut


def padded_tokens(features: Features, padding: Padding) -> dict[str, Tensor]:
    """The tokens and any mask, as [rows, tokens], however the texts came."""
    if "offsets" in features:
        starts, total = features["offsets"], len(features["input_ids"])
        lengths = starts.diff(append=starts.new_full((1,), total))
    elif "cu_seq_lens_q" in features:
        lengths = features["cu_seq_lens_q"].diff()
    else:
        return {name: features[name] for name in features.keys() & {"input_ids", "attention_mask"}}
    mask = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
    mask = mask.flip(1) if padding.is_left else mask
    ids = features["input_ids"].new_full(mask.shape, padding.token)
    return {
        "input_ids": ids.masked_scatter(mask, features["input_ids"]),
        "attention_mask": mask.long(),
    }


def row_ids(features: Features) -> Tensor:
    """A hash of each row's tokens and media, which padded text does not change."""
    rows, tokens = count_rows(features), padded_tokens(features, Padding(0, False))
    floats = {n: x for n, x in features.items() if isinstance(x, Tensor) and x.is_floating_point()}
    media = [name for name, x in floats.items() if x.ndim > 1]
    device = next(x.device for x in features.values() if isinstance(x, Tensor))
    ids = torch.zeros(rows, dtype=torch.int64, device=device)
    if (text := tokens.get("input_ids")) is not None:
        mask = tokens.get("attention_mask", torch.ones_like(text)).long()
        generator = torch.Generator().manual_seed(0)
        factors = torch.randint(2**62, (mask.shape[1] + 1,), generator=generator).to(device)
        ids += ((text + 1) * mask * factors[mask.cumsum(1)]).sum(1)
    for row in range(rows) if media else ():
        own = private.slice_rows(features, row, row + 1)
        own = trimmed(own, spans(own)) if by_token(own) else own
        for name in own.keys() & media:
            ids[row] += _hash(own[name])
    return ids


def _hash(x: Tensor) -> Tensor:
    # Weighted by position, since images that hold the same values in another order differ.
    weights = torch.arange(1, x.numel() + 1, device=x.device).float().sqrt()
    return fingerprint(x.flatten().float() * weights)
