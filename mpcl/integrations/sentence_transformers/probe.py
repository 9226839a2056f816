"""Asks the model itself whether padding changes its output."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import Peers
from mpcl.integrations.sentence_transformers import private
from mpcl.integrations.sentence_transformers.features import (
    Features,
    by_token,
    constants,
    kind_of,
    spans,
    trimmed,
)
from mpcl.step import RandomState
from mpcl.step.checks import AUDIT_EVERY, FIRST_AUDITS
from mpcl.step.replay import rounding, without_fast_path
from mpcl.step.replicas import highest

# With equal shapes the same kernels run, so an ignored token leaves next to no trace.
_SAME_SHAPE_TOLERANCE = 1e-5


class Probe:
    """Runs a text as it came, with other tokens for its padding, and trimmed.

    It does so again as the weights change, and when it meets a text with far more padding.
    """

    def __init__(self) -> None:
        self._tried: dict[str, float] = {}
        self._sensitive: set[str] = set()
        self._step = -1

    def trims(self, features: Features) -> bool:
        return (kind := kind_of(features)) in self._tried and kind not in self._sensitive

    def update(
        self,
        model: nn.Module,
        columns: Sequence[Features],
        ratios: Sequence[tuple[str, float]],
        step: int,
        peers: Peers,
        dtype: torch.dtype | None,
    ) -> None:
        """All ranks call it, and run equally many forwards.

        Args:
            ratios: kinds of input, with their padding over their real positions on any rank.
            dtype: that of the model's own autocast.
        """
        if step != self._step and (step < FIRST_AUDITS or step % AUDIT_EVERY == 0):
            self._tried = dict.fromkeys(self._tried, 0.0)
        self._step = step
        for kind in sorted({kind for kind, _ in ratios} - self._sensitive):
            ratio = max(x for its, x in ratios if its == kind)
            if ratio > 2 * self._tried.get(kind, 0):
                own = [x for x in columns if kind_of(x) == kind]
                self._tried[kind] = ratio
                if _matters(model, max(own, key=_ratio) if own else columns[0], peers, dtype):
                    self._sensitive.add(kind)


def _ratio(features: Features) -> float:
    return features["attention_mask"].shape[1] / int(spans(features).diff().min()) - 1


def _matters(model: nn.Module, column: Features, peers: Peers, dtype: torch.dtype | None) -> bool:
    # Statistics over a batch count its padding, and would be biased by sorting.
    if any(hasattr(x, "running_mean") for x in model.modules()):
        return True
    padded = changed = cut = column
    if by_token(column):
        row = int(spans(column).diff().argmin())
        padded = private.slice_rows(column, row, row + 1)
        changed, cut = _with_other_padding(padded), trimmed(padded, spans(padded))
    device = next(x.device for x in column.values() if isinstance(x, Tensor))
    dtypes = {dtype or torch.float64, *(p.dtype for p in model.parameters() if p.requires_grad)}
    with _without_dropout(model):
        expected = _embeddings(model, padded)
        if not expected:
            return True
        # A deep model in half precision rounds more than a replay's tolerance allows for.
        loose = 2 * max(rounding(x, dtypes) for x in expected)
        for features, tolerance in ((changed, _SAME_SHAPE_TOLERANCE), (cut, loose)):
            try:
                found = _embeddings(model, features)
                differs = any(_differ(*x, tolerance) for x in zip(expected, found, strict=True))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, IndexError):  # it takes only one length
                differs = True
            if highest(peers, [differs], device)[0]:
                return True
    return False


def _with_other_padding(features: Features) -> Features:
    if "input_ids" not in (tokens := by_token(features)):
        return features
    start, stop = spans(features)[0].tolist()
    real, ids = tokens["input_ids"][0, start:stop], tokens["input_ids"].clone()
    # One of the text's own, so that it is in the vocabulary; the rarest is no image's placeholder.
    values, counts = real.unique(return_counts=True)
    is_padding = values == ids[0, -1 if stop < ids.shape[1] else 0]
    ids[:, :start] = ids[:, stop:] = values[(counts + is_padding * len(real)).argmin()]
    return features | {"input_ids": ids}


def _embeddings(model: nn.Module, features: Features) -> list[Tensor]:
    task: Any = {name: x for name, x in constants(features).items() if name == "task"}
    output = model(dict(features), **task)
    found = [output[name] for name in output.keys() & {"sentence_embedding"}]
    tokens, mask = output.get("token_embeddings"), output.get("attention_mask")
    if tokens is not None and mask is not None and tokens.shape[:2] == mask.shape:
        found.append(tokens[mask.bool()])
    return found


def _differ(x: Tensor, y: Tensor, tolerance: float) -> bool:
    return x.shape != y.shape or not (x - y).float().norm() <= tolerance * x.float().norm()


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    training, generators = [x for x in model.modules() if x.training], RandomState()
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), without_fast_path():
            yield
    finally:
        generators.restore()
        for module in training:
            module.training = True
