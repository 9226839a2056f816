"""A loss's state: undone when a step does not count, and carried to and from checkpoints."""

import hashlib
import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import Peers, all_gather, gather_objects
from mpcl.losses.queue import QueueState

# Format 1 is a plain `state_dict`. Format 2 lists one for each data-parallel rank.
_FORMAT, _BY_RANK = "mpcl_format", 2


class Advances:
    """Watches the queues that a loss uses, wherever it keeps them."""

    def __init__(self) -> None:
        self._other: dict[QueueState, dict[str, Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._other)

    def note(self, used: object) -> None:
        if isinstance(used, QueueState) and used not in self._other:
            self._other[used] = dict(used.named_buffers())

    def toggle(self) -> None:
        """Undo what has happened to them since they were noted, or do it again."""
        for queue, other in self._other.items():
            self._other[queue] = dict(queue.named_buffers())
            for name, x in other.items():
                setattr(queue, name, x)


def state_to_save(loss: object, replicas: Peers, stages: Peers | None = None) -> dict[str, Any]:
    """The last stage's state, on the CPU of every rank. All ranks of both groups call it."""
    state: dict[str, Any] = {}
    if stages is None or stages.rank == stages.size - 1:
        own = _as_bytes(loss.state_dict() if isinstance(loss, nn.Module) else {})
        if len(set(gather_objects(replicas, hashlib.blake2b(own).hexdigest()))) == 1:
            state = _from_bytes(own)
        else:
            state = {_FORMAT: _BY_RANK, "ranks": list(map(_from_bytes, _gathered(replicas, own)))}
    return state if stages is None else _from_bytes(_gathered(stages, _as_bytes(state))[-1])


def load_saved_state(loss: object, state: Mapping[str, Any], replicas: Peers) -> None:
    if (version := state.get(_FORMAT, 1)) > _BY_RANK:
        raise ValueError(f"the loss's stored state has format {version}. Upgrade mpcl to read it.")
    if version == _BY_RANK:
        if (size := len(state["ranks"])) != replicas.size:
            raise ValueError(
                f"the loss's stored state differs between {size} data-parallel ranks, and there "
                f"are now {replicas.size}. Resume on {size}. An mpcl.Queue suits any number."
            )
        state = state["ranks"][replicas.rank]
    if isinstance(loss, nn.Module):
        loss.load_state_dict(state)
    elif state:
        raise ValueError("the checkpoint holds a loss's state. Resume with the loss that had it.")


def _as_bytes(state: Mapping[str, Any]) -> bytes:
    """Equal states give equal bytes, whatever their devices and strides."""

    def plain(x: Any) -> Any:
        is_tensor = isinstance(x, Tensor)
        return x.to("cpu", copy=True, memory_format=torch.contiguous_format) if is_tensor else x

    file = io.BytesIO()
    torch.save({name: plain(x) for name, x in state.items()}, file)
    return file.getvalue()


def _from_bytes(data: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


def _gathered(peers: Peers, data: bytes) -> list[bytes]:
    own = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(peers.device())
    whole = all_gather(own, peers.group or "local", grad="none")
    parts = []
    for part in whole.split(gather_objects(peers, len(data))):
        parts.append(bytearray(len(part)))
        torch.frombuffer(parts[-1], dtype=torch.uint8).copy_(part)
    return list(map(bytes, parts))
