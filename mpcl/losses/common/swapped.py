"""SwAV's swapped prediction, which its module and its function share.

Shapes: C crops, A assignment crops, B rows on this rank, K prototypes in a head.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import RowCounts
from mpcl.kernels import large_empty, swapped_cross_entropy
from mpcl.losses.common.base import Arguments, Loss
from mpcl.losses.common.call import Call, Share
from mpcl.losses.common.inputs import Features, Inputs, describe
from mpcl.losses.common.nonfinite import nan_unless_finite
from mpcl.losses.common.options import Options, positive, whole
from mpcl.losses.common.sinkhorn import sinkhorn


def per_head(name: str, value: Any) -> dict[str, Any]:
    """An argument that is a tensor or a list of them, under the names that messages use."""
    if isinstance(value, list | tuple | nn.ParameterList):
        return {f"{name}[{head}]": x for head, x in enumerate(value)}
    return {name: value}


class SwappedPrediction(Loss):
    positional = ("scores",)
    constant = ("prototypes",)

    def __init__(
        self,
        options: Options,
        num_crops: int,
        crops_for_assign: Sequence[int],
        temperature: float,
        epsilon: float,
        sinkhorn_iters: int,
    ) -> None:
        super().__init__(options)
        self.num_crops = whole("num_crops", num_crops, 2)
        crops = tuple(crops_for_assign) if isinstance(crops_for_assign, Sequence) else ()
        self.crops_for_assign = tuple(whole("each of crops_for_assign", c, 0) for c in crops)
        if not crops or len(set(crops)) < len(crops) or max(crops) >= num_crops:
            raise ValueError(
                f"crops_for_assign must list distinct crops from 0 to {num_crops - 1}; "
                f"got {crops_for_assign!r}."
            )
        self.temperature = positive("temperature", temperature)
        self.epsilon = positive("epsilon", epsilon)
        self.sinkhorn_iters = whole("sinkhorn_iters", sinkhorn_iters, 0)

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        for arguments in microbatches:
            if "scores" in arguments:
                self._check_scores(Inputs(), arguments["scores"])
        return super().merge(microbatches)

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        if not isinstance(parts[0], Tensor):
            return [self._merge(name, head) for head in zip(*parts, strict=True)]
        return torch.cat([self._by_crop(part) for part in parts], dim=1).flatten(0, 1)

    def _check_scores(self, inputs: Inputs, scores: Any) -> dict[str, Features]:
        """Each head's scores, by name. The first's `counts` will be those of all ranks."""
        heads = per_head("scores", scores)
        if not heads:
            raise ValueError("scores is an empty list. Pass a tensor, or one for each head.")
        rows = len(inputs.matrix(*next(iter(heads.items())))) // self.num_crops
        for name, x in heads.items():
            if len(inputs.matrix(name, x)) != rows * self.num_crops:
                raise ValueError(
                    f"{name} is {describe(x)}. Every head must have the same number of rows "
                    f"for each of the {self.num_crops} crops, stacked crop by crop."
                )
            inputs.tensors[name] = x.detach()
        inputs.settle_dtype(list(heads.values()))
        inputs.settings["the prototypes per head"] = [x.shape[1] for x in heads.values()]
        for name in ("num_crops", "crops_for_assign", "temperature", "epsilon", "sinkhorn_iters"):
            inputs.settings[name] = getattr(self, name)
        checked = {name: Features.of(x, x.dtype) for name, x in heads.items()}
        inputs.sharded["scores"] = next(iter(checked.values()))
        return checked

    def _row_counts(self, heads: Mapping[str, Features]) -> RowCounts:
        """B on each rank."""
        return RowCounts([n // self.num_crops for n in next(iter(heads.values())).counts.per_rank])

    def _by_crop(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.num_crops, len(rows) // self.num_crops))

    def _assignment_crops(self, scores: Tensor, dtype: torch.dtype) -> Tensor:
        crops = large_empty(scores, scores[: len(self.crops_for_assign)].shape, dtype)
        for slot, crop in zip(crops, self.crops_for_assign, strict=True):
            slot.copy_(scores[crop])
        return crops

    def _predict(
        self,
        call: Call,
        heads: Mapping[str, Features],
        queued: Sequence[Tensor] | None,
        present: Tensor | None,
        hard: Tensor | bool,
        sinkhorn_dtype: torch.dtype,
    ) -> Share:
        """The loss.

        Args:
            queued: each head's scores for this rank's share of the queue, [A, queue rows, K].
            present: bool [queue rows], if only some of them are filled.
        """
        counts = self._row_counts(heads)
        rows = counts.per_rank[call.peers.rank]
        to_assign = [
            self._assignment_crops(self._by_crop(head.rows), sinkhorn_dtype)
            for head in heads.values()
        ]
        if queued is not None:
            to_assign = [torch.cat(both, dim=1) for both in zip(to_assign, queued, strict=True)]
        if present is not None:
            present = torch.cat([present.new_ones(rows), present])
        balanced = sinkhorn(call.peers, to_assign, self.epsilon, self.sinkhorn_iters, present)
        del to_assign

        assigned = len(self.crops_for_assign) * len(heads)
        count = max(counts.total, 1) * (self.num_crops - 1) * assigned
        share, entropy = Share(call.zeros(), count, factor=1 / self.temperature), call.zeros()
        for (name, head), plan in zip(heads.items(), balanced, strict=True):
            scores, assignments = self._by_crop(head.rows), plan[:, :rows]
            if self.options.stats:
                entropy += torch.special.entr(assignments).sum()
            if hard is not False:
                _harden(assignments, call.zeros() + hard)
            share.dumped[name.replace("scores", "assignments")] = assignments
            grad = None if head.source is None else large_empty(scores, scores.shape, call.dtype)
            share.total += swapped_cross_entropy(
                scores, assignments.to(call.dtype), self.crops_for_assign, self.temperature, grad
            )
            if grad is not None:
                share.grads[head] = grad.flatten(0, 1)
        # A NaN in the scores reaches the loss by itself. The other inputs must be searched.
        if others := [x for name, x in call.inputs.tensors.items() if name not in heads]:
            share.total += nan_unless_finite(*others)
        if self.options.stats:
            share.stats["assignment_entropy"] = (entropy, rows * assigned)
        return share


def _harden(assignments: Tensor, hard: Tensor) -> None:
    """Make each row one-hot if `hard` is 1, and leave it if 0, without reading it on the host."""
    best = assignments.argmax(2, keepdim=True)
    hard = hard.to(assignments.dtype)
    assignments.mul_(1 - hard).scatter_(2, best, assignments.gather(2, best) + hard)
