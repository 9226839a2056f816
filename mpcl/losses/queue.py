"""The latest rows of all ranks, held alike on every rank."""

from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import GroupLike, Opening, Peers, all_or_none, gather_rows, never_compiled, resolve
from mpcl.kernels import nan_unless_finite
from mpcl.losses.common.base import announce, checked
from mpcl.losses.common.inputs import check_device
from mpcl.validation import describe, whole

STATE_FORMAT = 1


class QueueState(nn.Module):
    """What `Queue` and SwAV store. It stays on the device, so that advancing takes no host sync.

    Its buffers are replaced and never written to, so a step can undo an advance without a copy.
    """

    format_version: Tensor
    # Along `_rows_dim`, oldest first. The last `queued_rows` of them are filled.
    queue: Tensor
    queued_rows: Tensor

    def _start_queue(self, *shape: int) -> None:
        """`shape` ends with the length. The first rows give the queue its width."""
        self._rows_dim, self._length = len(shape) - 1, shape[-1]
        self.register_buffer("format_version", torch.tensor(STATE_FORMAT))
        self.register_buffer("queued_rows", torch.tensor(0))
        self.register_buffer("queue", torch.zeros(*shape, 0))

    @property
    def has_state(self) -> bool:
        return self._length > 0

    def _refuse_recomputation(self) -> None:
        if self.training and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                f"activation checkpointing ran {type(self).__name__} again in backward, which "
                "would advance its state twice. Call the loss outside the checkpointed function."
            )

    def _extended(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For `_advance`: the queue and its fill with all ranks' `rows` added, and without."""
        dim, length = self._rows_dim, self._length
        shape = *rows.shape[:dim], length, *rows.shape[dim + 1 :]
        old = self.queue.to(rows) if self.queue.numel() else rows.new_zeros(shape)
        added = min(rows.shape[dim], length)
        parts = (
            old.narrow(dim, added, length - added),
            rows.narrow(dim, rows.shape[dim] - added, added),
        )
        filled = self.queued_rows.to(rows.device)
        return [(torch.cat(parts, dim), old), ((filled + added).clamp_(max=length), filled)]

    def _advance(self, extended: list[tuple[Tensor, Tensor]], enters: Tensor) -> None:
        """It allocates nothing, so no rank can fail in it alone."""
        self.queue, self.queued_rows = (torch.where(enters, x, y, out=x) for x, y in extended)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        name, known = type(self).__name__, slice(self._rows_dim + 1)
        if (version := int(state_dict.get(f"{prefix}format_version", 0))) > STATE_FORMAT:
            raise ValueError(
                f"this {name} state has format {version}, and this mpcl reads up to "
                f"{STATE_FORMAT}. Upgrade mpcl."
            )
        # Not in place: the old tensors may be of `inference_mode`, or held by a graph.
        self._buffers.update({key: x.clone() for key, x in self.named_buffers(recurse=False)})
        if (queue := state_dict.get(f"{prefix}queue")) is not None:
            if queue.shape[known] != self.queue.shape[known]:
                *crops, length = queue.shape[known]
                found = f"{crops[0]} assignment crops and queue_length" if crops else "length"
                raise ValueError(
                    f"the stored queue has {found}={length}. Build the {name} with those settings "
                    "to load it."
                )
            self.queue = torch.empty_like(queue, device=self.queue.device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Queue(QueueState):
    """A module that holds the last `length` rows that the ranks have pushed, as in MoCo.

    Every rank holds the same rows and scores its share of them, so neither the result nor the state
    depends on the layout. The queue does not advance in `eval()`, on rows that are not finite, or
    in a step that evaluates, fails or has a non-finite loss. Outside a step each queue judges only
    its own rows, so a NaN would put a queue of features behind a queue of their ids.

    Its `state_dict` has three tensors, and later releases will open it. `format_version` is 1.
    `queue` is `[length, ...]` with the oldest row first, and has a width of 0 before the first
    push. `queued_rows` says how many of the last rows are filled.

    Args:
        length: How many rows it holds, counted over all ranks.
        group: The ranks that share the batch, as in the
            [common options][mpcl.losses.common.base.Options].

    Examples:
        >>> queue = mpcl.Queue(3)
        >>> queue.push(torch.arange(4)[:, None])
        >>> queue.share().tolist()
        [[1], [2], [3]]
    """

    def __init__(self, length: int, *, group: GroupLike = None) -> None:
        super().__init__()
        self._start_queue(whole("length", length, 1))
        self.options = checked({"group": group})

    @never_compiled
    def push(self, x: Tensor) -> None:
        """Append all ranks' rows, detached, in the order of the ranks. Every rank calls it.

        Args:
            x: This rank's rows, `[rows, ...]`.
        """
        announce(self)
        with Opening("Queue.push", resolve(self.options["group"])) as opening:
            self._refuse_recomputation()
            if not (isinstance(x, Tensor) and x.ndim and all(x.shape[1:])):
                raise ValueError(f"x must be a tensor with its rows first; got {describe(x)}.")
            opening.device, opening.numbers["rows"] = check_device("x", x, opening.peers), len(x)
            opening.settings = {"x": (x.dtype, x.shape[1:]), "training": self.training}
            opening.settings |= {"the queue": self.queue.shape}
            if self.queue.numel() and x.shape[1:] != self.queue.shape[1:]:
                raise ValueError(
                    f"the queue's rows have shape {list(self.queue.shape[1:])}; got {describe(x)}."
                )

        def work() -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
            rows = gather_rows(opening.peers, x.detach(), opening.counts("rows"))
            return self._extended(rows), nan_unless_finite(rows) == 0

        if self.training:
            self._advance(*all_or_none(opening.peers, "Queue.push", work, x.device))

    @never_compiled
    def share(self) -> Tensor:
        """Return this rank's part of the filled rows, `[rows, ...]`, to join to its columns."""
        announce(self)
        peers = resolve(self.options["group"])
        if not self.queue.numel():  # `torch.cat` leaves this out, whatever the others' dtype
            return torch.empty(0, dtype=torch.bool, device=self._device(peers))
        filled = self.queue[self._length - int(self.queued_rows) :]
        return filled.tensor_split(peers.size)[peers.rank].to(self._device(peers))

    def _device(self, peers: Peers) -> torch.device:
        return self.queue.device if peers.carries(self.queue.device) else peers.device()
