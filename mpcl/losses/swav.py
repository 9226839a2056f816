"""SwAV, as a module with a queue and a step count, and as a function without state.

Shapes: C crops, A assignment crops, B rows on this rank, K prototypes in a head.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from mpcl.comm import RowCounts, gather_rows, never_compiled
from mpcl.kernels import large_empty, nan_unless_finite, swapped_cross_entropy
from mpcl.losses.common.base import Arguments, Loss, Options
from mpcl.losses.common.call import Call, Share, before_call
from mpcl.losses.common.inputs import FLOAT_DTYPES, Features, Inputs
from mpcl.losses.queue import QueueState
from mpcl.losses.sinkhorn import balanced
from mpcl.validation import describe, one_of, positive, whole


def _per_head(name: str, value: Any) -> dict[str, Any]:
    """An argument that is a tensor or a list of them, under the names that messages use."""
    if isinstance(value, list | tuple | nn.ParameterList):
        return {f"{name}[{head}]": x for head, x in enumerate(value)}
    return {name: value}


class _SwappedPrediction(Loss):
    """What the module and the function share."""

    positional = ("scores",)
    constant = ("prototypes",)
    lacks = ("exchange", "backend")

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

    def _join_rows(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([self._by_crop(part) for part in parts], dim=1).flatten(0, 1)

    def _check_scores(self, inputs: Inputs, scores: Any) -> dict[str, Features]:
        """Each head's scores, by name. The first's `counts` will be those of all ranks."""
        heads = _per_head("scores", scores)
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
        plans = balanced(call.peers, to_assign, self.epsilon, self.sinkhorn_iters, present)
        del to_assign

        assigned = len(self.crops_for_assign) * len(heads)
        count = max(counts.total, 1) * (self.num_crops - 1) * assigned
        share, entropy = Share(call.zeros(), count, factor=1 / self.temperature), call.zeros()
        for (name, head), plan in zip(heads.items(), plans, strict=True):
            scores, assignments = self._by_crop(head.rows), plan[:, :rows]
            if self.options["stats"]:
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
        if self.options["stats"]:
            share.stats["assignment_entropy"] = (entropy, rows * assigned)
        return share


def _harden(assignments: Tensor, hard: Tensor) -> None:
    """Make each row one-hot if `hard` is 1, and leave it if 0, without reading it on the host."""
    best = assignments.argmax(2, keepdim=True)
    hard = hard.to(assignments.dtype)
    assignments.mul_(1 - hard).scatter_(2, best, assignments.gather(2, best) + hard)


class SwAVLoss(_SwappedPrediction, QueueState):
    """Swapped assignments between views (Caron et al., 2020, arXiv:2006.09882).

    For each assignment crop, `Q = exp(scores / epsilon)` over all ranks' rows and the queue's. Each
    Sinkhorn-Knopp iteration gives every prototype equal mass, and then every row. Each row of `Q`
    then sums to 1.

        L = mean over rows, other crops, assignment crops and heads of
            -Σ Q · logsoftmax(scores / temperature), where Q gets no gradient.

    The step count and the queue advance once in each call, except in `eval()` and when the loss is
    not finite. Every rank holds the same queue. The `state_dict` has the format of
    [`mpcl.Queue`][]'s, with `steps` for the training calls so far and a `queue` of the shape
    `[assignment crops, queue_length, width]`.

    In a step, the microbatches' `scores` and `embeddings` are joined crop by crop, so
    Sinkhorn-Knopp spans the whole batch. The `prototypes` are those of the first microbatch.

    If you come from VISSL, call `loss(output[1:], embeddings=output[0], prototypes=[...])` with
    each head's prototype weights, which replaces `compute_queue_scores`. VISSL's `output_dir` is
    `dump_dir`, its `num_prototypes` and `embedding_dim` are read from the inputs, and
    `shk_powerlaw` has no counterpart.

    Args:
        num_crops: How many views each sample has.
        crops_for_assign: The indices of the crops whose assignments the other crops predict.
        temperature: The temperature of the predicting softmax.
        epsilon: The temperature of the assignments. A smaller one makes them sharper.
        sinkhorn_iters: How many Sinkhorn-Knopp iterations to run. VISSL calls it `num_iters`.
        hard_assignment_steps: For this many steps at the start, `Q` is one-hot. VISSL calls it
            `temp_hard_assignment_iters`.
        queue_length: How many of the latest rows of all ranks' `embeddings` join the
            Sinkhorn-Knopp. They are scored with the current `prototypes`.
        queue_start_step: The step from which rows enter the queue, VISSL's `queue.start_iter`.
        double_precision: Whether to run Sinkhorn-Knopp in float64, VISSL's `use_double_precision`.
        **options: The [common options][Options], except `exchange` and `backend`.

    Examples:
        >>> collapsed = torch.zeros(2 * 16, 8)  # two crops of 16 identical rows
        >>> loss = mpcl.SwAVLoss(num_crops=2, stats=True)
        >>> loss(collapsed), loss.stats["assignment_entropy"]  # both are log 8
        (tensor(2.0794), tensor(2.0794))
    """

    steps: Tensor

    def __init__(
        self,
        *,
        num_crops: int,
        crops_for_assign: Sequence[int] = (0, 1),
        temperature: float = 0.1,
        epsilon: float = 0.05,
        sinkhorn_iters: int = 3,
        hard_assignment_steps: int = 0,
        queue_length: int = 0,
        queue_start_step: int = 0,
        double_precision: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options, num_crops, crops_for_assign, temperature, epsilon, sinkhorn_iters)
        self.hard_assignment_steps = whole("hard_assignment_steps", hard_assignment_steps, 0)
        self.queue_length = whole("queue_length", queue_length, 0)
        self.queue_start_step = whole("queue_start_step", queue_start_step, 0)
        self.double_precision = bool(one_of("double_precision", double_precision, (True, False)))
        self._start_queue(len(self.crops_for_assign), self.queue_length)
        self.register_buffer("steps", torch.tensor(0))

    @property
    def has_state(self) -> bool:
        return self.queue_length > 0 or self.hard_assignment_steps > 0

    @never_compiled
    def forward(
        self,
        scores: Tensor | Sequence[Tensor],
        *,
        embeddings: Tensor | None = None,
        prototypes: Tensor | Sequence[Tensor] | None = None,
    ) -> Tensor:
        """Return the loss of all ranks' samples, as a scalar.

        Args:
            scores: `[num_crops * rows, prototypes]`, with all rows of one crop before the next
                crop's. For several heads, pass a list with one such tensor for each.
            embeddings: `[num_crops * rows, width]`, in the same order. Only a queue needs them.
            prototypes: `[prototypes, width]`, or a list with one such tensor for each head. Only a
                queue needs them.
        """
        call = Call(self)
        with call.checking() as inputs:
            self._refuse_recomputation()
            heads = self._check_scores(inputs, scores)
            checked_prototypes = self._check_queue_inputs(inputs, heads, embeddings, prototypes)
            self._check_state(inputs)
            # Made now, since after the call's last sum a rank could fail alone.
            steps, enters = self.steps.clone(), self.steps >= self.queue_start_step
            advances = torch.empty_like(enters)
        extended: list[tuple[Tensor, Tensor]] = []

        def work() -> Share:
            dtype = torch.float64 if self.double_precision else call.dtype
            hard = self.steps < self.hard_assignment_steps if self.hard_assignment_steps else False
            queued, present = self._score_queue(call, checked_prototypes, dtype)
            share = self._predict(call, heads, queued, present, hard, dtype)
            if self.training and embeddings is not None and self.queue_length:
                crops = self._by_crop(embeddings)
                own = torch.stack([crops[crop] for crop in self.crops_for_assign], 1).to(call.dtype)
                rows = gather_rows(call.peers, own, self._row_counts(heads))
                extended[:] = self._extended(rows.transpose(0, 1))
            return share

        value = call.solve(work)
        if self.training:
            torch.lt(value.detach(), math.inf, out=advances)  # the loss is never negative
            self.steps = steps.add_(advances)
            if extended:
                self._advance(extended, enters.logical_and_(advances))
        return value

    def allocate_queue(self, width: int) -> None:
        """Give an unused queue its size now, instead of at the first call.

        Call it before a loader that fills the tensors of `state_dict()` in place, as
        `torch.distributed.checkpoint` does.

        Args:
            width: The width of the embeddings.
        """
        if not self.queue.shape[2]:
            self.queue = self.queue.new_zeros(*self.queue.shape[:2], whole("width", width, 1))

    def _check_state(self, inputs: Inputs) -> None:
        settings = ("hard_assignment_steps", "queue_length", "queue_start_step", "double_precision")
        for name in (*settings, "training"):
            inputs.settings[name] = getattr(self, name)
        if self.steps.device != inputs.device:
            self.to(inputs.device)
        inputs.equal_values["the step count"] = self.steps

    def _check_queue_inputs(
        self, inputs: Inputs, heads: Mapping[str, Features], embeddings: Any, prototypes: Any
    ) -> list[Tensor]:
        """Returns each head's prototypes, if there is a queue."""
        if not self.queue_length:
            return []
        if embeddings is None or prototypes is None:
            raise ValueError("a queue needs embeddings= and prototypes=. Pass both, or no queue.")
        inputs.matrix("embeddings", embeddings)
        by_name, scores = _per_head("prototypes", prototypes), [x.rows for x in heads.values()]
        if len(by_name) != len(heads):
            raise ValueError(f"pass prototypes for each of {len(heads)} heads, not {len(by_name)}.")
        width = inputs.settings["the width"] = self.queue.shape[2] or embeddings.shape[1]
        expected = {"embeddings": (embeddings, len(scores[0]))} | {
            name: (x, head.shape[1])
            for (name, x), head in zip(by_name.items(), scores, strict=True)
        }
        for name, (x, rows) in expected.items():
            if inputs.matrix(name, x).shape != (rows, width):
                raise ValueError(
                    f"{name} must have shape [{rows}, {width}] to fit the scores, the embeddings "
                    f"and the queue; got {describe(x)}."
                )
            inputs.tensors[name] = x.detach()
        return list(by_name.values())

    def _score_queue(
        self, call: Call, prototypes: Sequence[Tensor], dtype: torch.dtype
    ) -> tuple[list[Tensor] | None, Tensor | None]:
        """Each head's scores on this rank's part of the queue, and which of its rows are filled."""
        if not self.queue.numel():
            return None, None
        rank, size, length = call.peers.rank, call.peers.size, self.queue_length
        first, last = length * rank // size, length * (rank + 1) // size
        share = self.queue[:, first:last].to(dtype)
        present = torch.arange(first, last, device=share.device) >= length - self.queued_rows
        return [share @ x.to(dtype).T for x in prototypes], present


def swav_loss(
    scores: Tensor,
    *,
    num_crops: int,
    crops_for_assign: Sequence[int],
    temperature: float,
    epsilon: float,
    sinkhorn_iters: int,
    hard: bool = False,
    queue_scores: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """[`mpcl.SwAVLoss`][] for one head, as a function without state. It returns a scalar.

    The arguments that are not listed here are the options of that class.

    Args:
        scores: `[num_crops * rows, prototypes]`, with all rows of one crop before the next crop's.
        hard: Whether the assignments are one-hot.
        queue_scores: The scores of this rank's share of a queue that you keep yourself,
            `[assignment crops, queue rows, prototypes]`.
        **options: The [common options][Options], except `exchange`, `backend` and `stats`.

    Examples:
        >>> scores = torch.eye(2).repeat(2, 1)  # both crops agree on each row's prototype
        >>> settings = dict(temperature=1.0, epsilon=0.05, sinkhorn_iters=3)
        >>> mpcl.swav_loss(scores, num_crops=2, crops_for_assign=(0, 1), **settings)
        tensor(0.3133)
    """
    with before_call("swav_loss", options):
        loss = _Stateless(
            options, num_crops, crops_for_assign, temperature, epsilon, sinkhorn_iters
        )
    return loss(scores, hard, queue_scores)


class _Stateless(_SwappedPrediction):
    @never_compiled
    def forward(self, scores: Any, hard: Any, queue_scores: Any) -> Tensor:
        call = Call(self, name="swav_loss")
        with call.checking() as inputs:
            heads = self._check_scores(inputs, inputs.matrix("scores", scores))
            inputs.settings["hard"] = bool(one_of("hard", hard, (True, False)))
            inputs.settings["queue_scores"] = "absent" if queue_scores is None else "present"
            if queue_scores is not None:
                self._check_queue_scores(queue_scores, scores.shape[1])
                inputs.tensors["queue_scores"] = queue_scores.detach().to(scores.device)

        def work() -> Share:
            given = [] if queue_scores is None else [inputs.tensors["queue_scores"].to(call.dtype)]
            return self._predict(call, heads, given or None, None, bool(hard), call.dtype)

        return call.solve(work)

    def _check_queue_scores(self, x: Any, prototypes: int) -> None:
        crops = len(self.crops_for_assign)
        is_stack = isinstance(x, Tensor) and x.ndim == 3 and x.dtype in FLOAT_DTYPES
        if not is_stack or x.shape[::2] != (crops, prototypes):
            raise ValueError(
                f"queue_scores must be a float tensor of shape [{crops}, queue rows, {prototypes}]"
                f": assignment crops first and prototypes last; got {describe(x)}."
            )
