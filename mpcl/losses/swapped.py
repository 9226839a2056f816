"""SwAV's swapped prediction, which its module and its function share.

Shapes: C crops, A assignment crops, B rows on this rank, K prototypes in a head.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.losses.base import Arguments, GlobalLoss
from mpcl.losses.call import Call, Solution
from mpcl.losses.cross_entropy import large_empty, swapped_cross_entropy
from mpcl.losses.inputs import Inputs, describe
from mpcl.losses.options import Options, positive, whole
from mpcl.losses.sinkhorn import sinkhorn


def per_head(name: str, value: Any) -> dict[str, Any]:
    """An argument that is a tensor or a list of them, under the names that messages use."""
    if isinstance(value, list | tuple | nn.ParameterList):
        return {f"{name}[{head}]": x for head, x in enumerate(value)}
    return {name: value}


class SwappedPrediction(GlobalLoss):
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
                self._check_scores(Inputs(arguments))
        return super().merge(microbatches)

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        if not isinstance(parts[0], Tensor):
            return [self._merge(name, head) for head in zip(*parts, strict=True)]
        return torch.cat([self._by_crop(part) for part in parts], dim=1).flatten(0, 1)

    def _check(self, inputs: Inputs) -> None:
        self._check_scores(inputs)
        for name in ("num_crops", "crops_for_assign", "temperature", "epsilon", "sinkhorn_iters"):
            inputs.terms[name] = getattr(self, name)

    def _check_scores(self, inputs: Inputs) -> None:
        heads = per_head("scores", inputs.given["scores"])
        if not heads:
            raise ValueError("scores is an empty list. Pass a tensor, or one for each head.")
        rows = len(inputs.matrix(*next(iter(heads.items())))) // self.num_crops
        for name, scores in heads.items():
            if len(inputs.matrix(name, scores)) != rows * self.num_crops:
                raise ValueError(
                    f"{name} is {describe(scores)}. Every head must have the same number of rows "
                    f"for each of the {self.num_crops} crops, stacked crop by crop."
                )
            inputs.differentiable[name], inputs.tensors[name] = scores, scores.detach()
            inputs.spoil_the_value.add(name)
        inputs.settle_dtype(list(heads.values()))
        inputs.row_counts["rows"] = rows
        inputs.terms["the prototypes per head"] = [scores.shape[1] for scores in heads.values()]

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
        queued: Sequence[Tensor] | None,
        present: Tensor | None,
        hard: Tensor | bool,
        sinkhorn_dtype: torch.dtype,
    ) -> Solution:
        """`queued` is each head's scores for this rank's share of the queue, [A, rows, K]."""
        names, rows = (
            list(per_head("scores", call.inputs.given["scores"])),
            call.inputs.row_counts["rows"],
        )
        heads = [self._by_crop(call[name]) for name in names]
        to_assign = [self._assignment_crops(scores, sinkhorn_dtype) for scores in heads]
        if queued is not None:
            to_assign = [torch.cat(both, dim=1) for both in zip(to_assign, queued, strict=True)]
        if present is not None:
            present = torch.cat([present.new_ones(rows), present])
        balanced = sinkhorn(call.peers, to_assign, self.epsilon, self.sinkhorn_iters, present)
        del to_assign

        assigned = len(self.crops_for_assign) * len(heads)
        count = max(call.total("rows"), 1) * (self.num_crops - 1) * assigned
        solution = Solution(call.zero, factor=1 / (self.temperature * count))
        entropy, dtype = call.zero, call.zero.dtype
        for name, scores, plan in zip(names, heads, balanced, strict=True):
            assignments = plan[:, :rows]
            if self.options.stats:
                entropy = entropy + torch.special.entr(assignments).sum().to(entropy.dtype)
            if hard is not False:
                _harden(assignments, call.zero + hard)
            solution.evidence[name.replace("scores", "assignments")] = assignments
            gradient = large_empty(scores, scores.shape, dtype) if call.learns_here(name) else None
            loss = swapped_cross_entropy(
                scores, assignments.to(dtype), self.crops_for_assign, self.temperature, gradient
            )
            solution.value = solution.value + loss / count
            if gradient is not None:
                solution.gradients[name] = gradient.flatten(0, 1)
        if self.options.stats:
            solution.stats["assignment_entropy"] = (entropy, rows * assigned)
        return solution


def _harden(assignments: Tensor, hard: Tensor) -> None:
    """Make each row one-hot if `hard` is 1, and leave it if 0, without reading it on the host."""
    best = assignments.argmax(2, keepdim=True)
    hard = hard.to(assignments.dtype)
    assignments.mul_(1 - hard).scatter_(2, best, assignments.gather(2, best) + hard)
