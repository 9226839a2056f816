"""Lets one process use the dropout masks that the ranks drew in their first pass."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F

from mpcl.step import patched

_dropout = F.dropout


class DrawnMasks(dict):
    """Dropout draws from the real generators every time. Only the first draw is noted."""

    @contextmanager
    def of(self, *place):
        drawn = []

        def dropout(x, p=0.5, training=True, inplace=False):
            drawn.append(_dropout(torch.ones_like(x), p, training))
            return x * drawn[-1]

        with patched(F, "dropout", dropout):
            yield
        self.setdefault(place, drawn)


class GivenMasks:
    """`reports` holds each rank's `(tp rank, cp rank, DrawnMasks)`."""

    def __init__(self, reports, tp, cp):
        self.reports, self.tp, self.cp = reports, tp, cp

    @contextmanager
    def of(self, number, tower, _):
        places = sorted(
            {p for *_, masks in self.reports for p in masks if p[:2] == (number, tower)}
        )
        calls = (
            call
            for place in places
            for call in zip(
                *([(tp, cp, x) for x in m[place]] for tp, cp, m in self.reports if place in m),
                strict=True,
            )
        )
        with patched(F, "dropout", lambda x, *_, **__: x * self._joined(x, next(calls))):
            yield

    def _joined(self, like, shards):
        whole = torch.full_like(like, torch.nan)
        for tp, cp, shard in shards:
            part = whole
            for dim, (size, own) in enumerate(zip(like.shape, shard.shape, strict=True)):
                if own < size:
                    in_sequence = cp if size == own * self.cp else cp * self.tp + tp
                    part = part.narrow(dim, own * (tp if dim else in_sequence), own)
            part.copy_(shard)
        return whole
