"""Probes of each loss's value and gradients, against the whole batch in float64 on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mpcl
from mpcl.losses import reference
from mpcl.tools.check.probe import Bench, Pairs, Probe

_ROWS, _WIDTH, _RUN, _CROPS = 200, 64, 2, 3
_MATRYOSHKA_DIMS = (16, _WIDTH)
# Rounding stays far below these, and a lost or misplaced block lands far above the first.
_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


class _Trial:
    """Makes a batch that every rank knows whole, and compares this rank's share with it."""

    def __init__(self, bench: Bench, dtype: torch.dtype) -> None:
        self.bench, self.dtype = bench, dtype
        self.counts = bench.uneven_counts(_ROWS)
        self.generator = torch.Generator().manual_seed(bench.seed)
        # For each argument: the whole tensor, and which of its rows are this rank's.
        self.arguments: dict[str, tuple[Tensor, Tensor | None]] = {}

    def features(self, name: str, run: int = 1, crops: int = 1) -> None:
        rows = self._own_rows(run, crops)
        noise = torch.randn(sum(self.counts) * run * crops, _WIDTH, generator=self.generator)
        self.arguments[name] = F.normalize(noise).to(self.dtype), rows

    def ids(self, name: str, run: int = 1) -> None:
        """Drawn from so few that some repeat across ranks."""
        count = sum(self.counts) * run
        ids = torch.randint(4 * count, (count,), generator=self.generator)
        self.arguments[name] = ids, self._own_rows(run, 1)

    def scalar(self, name: str, value: float) -> None:
        self.arguments[name] = torch.tensor(value), None

    def _own_rows(self, run: int, crops: int) -> Tensor:
        rows = torch.arange(crops * sum(self.counts) * run).view(crops, -1, run).transpose(0, 1)
        return self.bench.own(rows, self.counts).transpose(0, 1).flatten()

    def compare(self, loss: Callable[..., Tensor], dense: Callable[..., Tensor]) -> Pairs:
        whole, own = {}, {}
        for name, (x, rows) in self.arguments.items():
            learns = x.is_floating_point()
            whole[name] = x.double().requires_grad_() if learns else x
            share = x if rows is None else x[rows]
            own[name] = share.to(self.bench.device, copy=True).requires_grad_(learns)
        value, expected = loss(**own), dense(**whole)
        value.backward()
        expected.backward()
        pairs: Pairs = [(value, expected.detach())]
        for name, (_, rows) in self.arguments.items():
            if (gradient := whole[name].grad) is not None:
                # Averaging over the ranks must give the true gradient.
                share = gradient if rows is None else gradient[rows] * self.bench.peers.size
                pairs.append((own[name].grad, share))
        return pairs


def _pairs(bench: Bench, dtype: torch.dtype) -> _Trial:
    trial = _Trial(bench, dtype)
    for tower in ("image", "text"):
        trial.features(f"{tower}_features")
        trial.ids(f"{tower}_ids")
    # At this scale the negatives weigh as much in the gradient as the positives.
    trial.scalar("logit_scale", 20.0)
    return trial


def _clip(exchange: str, dtype: torch.dtype, bench: Bench) -> Pairs:
    loss = mpcl.ClipLoss(group=bench.group, exchange=exchange)
    return _pairs(bench, dtype).compare(loss, reference.clip_loss)


def _siglip(exchange: str, dtype: torch.dtype, bench: Bench) -> Pairs:
    trial = _pairs(bench, dtype)
    trial.scalar("logit_bias", -4.0)
    loss = mpcl.SigLipLoss(group=bench.group, exchange=exchange)
    return trial.compare(loss, reference.siglip_loss)


def _retrieval(exchange: str, dtype: torch.dtype, bench: Bench) -> Pairs:
    trial = _Trial(bench, dtype)
    trial.features("queries")
    trial.features("passages", run=_RUN)
    trial.ids("query_ids")
    trial.ids("passage_ids", run=_RUN)
    trial.scalar("logit_scale", 20.0)
    loss = mpcl.RetrievalLoss(all_pairs=True, group=bench.group, exchange=exchange)
    return trial.compare(loss, partial(reference.retrieval_loss, all_pairs=True))


def _matryoshka(dtype: torch.dtype, bench: Bench) -> Pairs:
    def dense(image_features: Tensor, text_features: Tensor, **rest: Any) -> Tensor:
        prefixes = [
            (F.normalize(image_features[:, :dim]), F.normalize(text_features[:, :dim]))
            for dim in _MATRYOSHKA_DIMS
        ]
        return torch.stack([reference.clip_loss(*pair, **rest) for pair in prefixes]).sum()

    loss = mpcl.MatryoshkaLoss(mpcl.ClipLoss(group=bench.group), _MATRYOSHKA_DIMS)
    return _pairs(bench, dtype).compare(loss, dense)


def _swav(dtype: torch.dtype, bench: Bench) -> Pairs:
    trial = _Trial(bench, dtype)
    trial.features("scores", crops=_CROPS)
    loss = mpcl.SwAVLoss(num_crops=_CROPS, group=bench.group)
    return trial.compare(loss, partial(reference.swav_loss, num_crops=_CROPS))


_LOSSES: list[tuple[str, Callable[[torch.dtype, Bench], Pairs]]] = [
    *(
        (f"{name} {exchange}", partial(run, exchange))
        for name, run in (("CLIP", _clip), ("SigLIP", _siglip), ("retrieval", _retrieval))
        for exchange in ("gather", "sliced", "ring", "bidir")
    ),
    ("Matryoshka", _matryoshka),
    ("SwAV", _swav),
]
LOSS_PROBES = [
    Probe(f"{name} {str(dtype).removeprefix('torch.')}", partial(run, dtype), limit)
    for name, run in _LOSSES
    for dtype, limit in _LIMITS.items()
]
