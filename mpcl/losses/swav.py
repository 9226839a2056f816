"""SwAV, as a module with a queue and a step count, and as a function without state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import DEFAULT_TIMEOUT, GroupLike, RowCounts, gather_rows, never_compiled
from mpcl.losses.common.call import Call, refuse
from mpcl.losses.common.inputs import FLOAT_DTYPES, Features, Inputs, describe
from mpcl.losses.common.options import Folder, Options, one_of, whole
from mpcl.losses.common.swapped import SwappedPrediction, per_head

STATE_FORMAT = 1


class SwAVLoss(SwappedPrediction):
    """Swapped assignments between views (Caron et al., 2020, arXiv:2006.09882).

    For each assignment crop, Q = exp(scores / epsilon) over all ranks' rows and the queue's. Each
    Sinkhorn-Knopp iteration gives every prototype equal mass, then every row. Rows then sum to 1.

        L = mean over rows, other crops, assignment crops and heads of
            -Σ Q · logsoftmax(scores / temperature), where Q gets no gradient.

    Args:
        hard_assignment_steps: Q is one-hot in this many first steps.
        queue_length: how many of the latest global rows of `embeddings` join the Sinkhorn-Knopp,
            scored with the current `prototypes`. Every rank holds the same queue.
        queue_start_step: the step from which rows enter the queue.
        double_precision: runs Sinkhorn-Knopp in float64.

    The other options are common to the losses: see docs/losses.md. The step count and the queue
    advance once per call, but not in `eval()` or on a non-finite loss, and are in `state_dict`.

    Shapes:
        scores: [num_crops * rows, prototypes], crop by crop, or a list with one per head.
        embeddings: [num_crops * rows, width]. Needed only with a queue.
        prototypes: [prototypes, width], or a list with one per head. Needed only with a queue.

    Example:
        >>> collapsed = torch.zeros(2 * 16, 8)  # two crops of 16 identical rows
        >>> loss = SwAVLoss(num_crops=2, stats=True)
        >>> round(loss(collapsed).item(), 4), round(loss.stats["assignment_entropy"].item(), 4)
        (2.0794, 2.0794)
    """

    format_version: Tensor
    steps: Tensor
    queued_rows: Tensor
    queue: Tensor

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
        group: GroupLike = None,
        grad_reduction: str = "mean",
        handshake: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        on_nonfinite: str = "propagate",
        dump_dir: Folder = None,
        stats: bool | str = False,
    ) -> None:
        options = Options(
            group=group,
            grad_reduction=grad_reduction,
            handshake=handshake,
            timeout=timeout,
            on_nonfinite=on_nonfinite,
            dump_dir=dump_dir,
            stats=stats,
        )
        super().__init__(options, num_crops, crops_for_assign, temperature, epsilon, sinkhorn_iters)
        self.hard_assignment_steps = whole("hard_assignment_steps", hard_assignment_steps, 0)
        self.queue_length = whole("queue_length", queue_length, 0)
        self.queue_start_step = whole("queue_start_step", queue_start_step, 0)
        self.double_precision = bool(one_of("double_precision", double_precision, (True, False)))
        # The state stays on the device, so that advancing it takes no host sync.
        self.register_buffer("format_version", torch.tensor(STATE_FORMAT))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("queued_rows", torch.tensor(0))
        # Oldest row first. The first embeddings give it its width.
        self.register_buffer("queue", torch.zeros(len(self.crops_for_assign), queue_length, 0))

    @never_compiled
    def forward(
        self,
        scores: Tensor | Sequence[Tensor],
        *,
        embeddings: Tensor | None = None,
        prototypes: Tensor | Sequence[Tensor] | None = None,
    ) -> Tensor:
        if self.training and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "activation checkpointing ran SwAVLoss again in backward, which would advance its "
                "step count and queue twice. Call the loss outside the checkpointed function."
            )
        call = Call(self)
        with call.checking() as inputs:
            heads = self._check_scores(inputs, scores)
            checked_prototypes = self._check_queue_inputs(inputs, heads, embeddings, prototypes)
            self._check_state(inputs)
        with call.computing():
            dtype = torch.float64 if self.double_precision else call.dtype
            hard = self.steps < self.hard_assignment_steps if self.hard_assignment_steps else False
            queued, present = self._score_queue(call, checked_prototypes, dtype)
            share = self._predict(call, heads, queued, present, hard, dtype)
        value = call.finish(share)
        if self.training:
            with call.computing():
                advances = value.isfinite()
                if self.queue_length:
                    assert embeddings is not None
                    enters = advances & (self.steps >= self.queue_start_step)
                    self._enqueue(call, embeddings, self._row_counts(heads), enters)
                self.steps = self.steps + advances
        return value

    def allocate_queue(self, width: int) -> None:
        """Size an unused queue now, for a loader that fills `state_dict()`'s tensors in place."""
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
        by_name, scores = per_head("prototypes", prototypes), [x.rows for x in heads.values()]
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

    def _enqueue(self, call: Call, embeddings: Tensor, counts: RowCounts, enters: Tensor) -> None:
        crops = self._by_crop(embeddings)
        own = torch.stack([crops[crop] for crop in self.crops_for_assign], 1).to(call.dtype)
        rows = gather_rows(call.peers, own, counts).transpose(0, 1)
        self.allocate_queue(rows.shape[2])
        queue = self.queue.to(rows.dtype)
        self.queue = torch.where(
            enters, torch.cat([queue, rows], 1)[:, -self.queue_length :], queue
        )
        self.queued_rows = (self.queued_rows + enters * rows.shape[1]).clamp(max=self.queue_length)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        version = int(state_dict.get(f"{prefix}format_version", STATE_FORMAT))
        if version > STATE_FORMAT:
            raise ValueError(
                f"this SwAVLoss state has format {version}, and this mpcl reads up to "
                f"{STATE_FORMAT}. Upgrade mpcl."
            )
        if (queue := state_dict.get(f"{prefix}queue")) is not None:
            if queue.shape[:2] != self.queue.shape[:2]:
                raise ValueError(
                    f"the stored queue has {queue.shape[0]} assignment crops and queue_length="
                    f"{queue.shape[1]}. Build the SwAVLoss with those settings to load it."
                )
            self.queue = torch.empty_like(queue, device=self.queue.device)
        # Tensors that were made under `inference_mode` cannot be written to outside it.
        for name, buffer in list(self.named_buffers(recurse=False)):
            if buffer.is_inference():
                setattr(self, name, buffer.clone())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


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
    group: GroupLike = None,
    grad_reduction: str = "mean",
    handshake: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    on_nonfinite: str = "propagate",
    dump_dir: Folder = None,
) -> Tensor:
    """`SwAVLoss` (Caron et al., 2020, arXiv:2006.09882) for one head, without state.

        L = mean of -Σ sinkhorn(scores / epsilon) · logsoftmax(another crop's scores / temperature)

    Shapes:
        scores: [num_crops * rows, prototypes], crop by crop.
        queue_scores: this rank's share, [assignment crops, queue rows, prototypes].

    Example:
        >>> scores = torch.eye(2).repeat(2, 1)  # both crops agree on each row's prototype
        >>> settings = dict(temperature=1.0, epsilon=0.05, sinkhorn_iters=3)
        >>> round(swav_loss(scores, num_crops=2, crops_for_assign=(0, 1), **settings).item(), 4)
        0.3133
    """
    try:
        options = Options(
            group=group,
            grad_reduction=grad_reduction,
            handshake=handshake,
            timeout=timeout,
            on_nonfinite=on_nonfinite,
            dump_dir=dump_dir,
        )
        loss = _Stateless(
            options, num_crops, crops_for_assign, temperature, epsilon, sinkhorn_iters
        )
    except ValueError as error:
        refuse("swav_loss", error, group, handshake)
    return loss(scores, hard, queue_scores)


class _Stateless(SwappedPrediction):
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
        with call.computing():
            queued = (
                None if queue_scores is None else [inputs.tensors["queue_scores"].to(call.dtype)]
            )
            share = self._predict(call, heads, queued, None, bool(hard), call.dtype)
        return call.finish(share)

    def _check_queue_scores(self, x: Any, prototypes: int) -> None:
        crops = len(self.crops_for_assign)
        is_stack = isinstance(x, Tensor) and x.ndim == 3 and x.dtype in FLOAT_DTYPES
        if not is_stack or x.shape[::2] != (crops, prototypes):
            raise ValueError(
                f"queue_scores must be a float tensor of shape [{crops}, queue rows, {prototypes}]"
                f": assignment crops first and prototypes last; got {describe(x)}."
            )
