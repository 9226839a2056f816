"""A loss's state: undone when a step does not count, and carried to and from checkpoints."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import Peers, all_gather, gather_objects
from mpcl.losses.queue import Queue, QueueState
from mpcl.losses.swav import SwAVLoss
from mpcl.step import private

# Format 1 is a plain `state_dict`. Format 2 lists one for each data-parallel rank.
_FORMAT, _BY_RANK = "mpcl_format", 2


class Advances:
    """Watches a loss's state: the buffers and numbers of its modules, and the queues it uses."""

    def __init__(self) -> None:
        self._other: dict[nn.Module, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._other)

    def note(self, used: object) -> None:
        for module in used.modules() if isinstance(used, nn.Module) else ():
            is_ours = type(module).__module__.startswith("mpcl.")
            if module not in self._other and (isinstance(module, QueueState) or not is_ours):
                self._other[module] = _copied(module, _state_of(module))

    def toggle(self) -> None:
        """Undo what has happened to them since they were noted, or do it again."""
        for module, other in self._other.items():
            self._other[module] = present = _state_of(module)
            # A constant buffer stays the same object.
            is_same = _writes_in_place(module) and all(
                _equal(present.get(n), x) for n, x in other.items()
            )
            if not is_same:
                _assign(module, other)

    def rewind(self) -> None:
        """Undo it, and stay able to do so again."""
        for module, other in self._other.items():
            _assign(module, _copied(module, other))

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The block starts from the noted state, and leaves no trace in the present one."""
        present = {module: _state_of(module) for module in self._other}
        self.rewind()
        try:
            yield
        finally:
            for module, state in present.items():
                _assign(module, state)


def _state_of(module: nn.Module) -> dict[str, Any]:
    numbers = {name: x for name, x in vars(module).items() if type(x) in (int, float)}
    return numbers | private.own_buffers(module)


def _writes_in_place(module: nn.Module) -> bool:
    return type(module) not in (Queue, SwAVLoss)


def _equal(x: Any, y: Any) -> bool:
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return x.device == y.device and torch.equal(x, y)
    return type(x) is type(y) and x == y


def _copied(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    if not _writes_in_place(module):
        return state
    return {name: x.clone() if isinstance(x, Tensor) else x for name, x in state.items()}


def _assign(module: nn.Module, state: Mapping[str, Any]) -> None:
    for name, x in state.items():
        setattr(module, name, x)


def state_to_save(loss: object, replicas: Peers, stages: Peers | None = None) -> dict[str, Any]:
    """The last stage's state, on the CPU of every rank. All ranks of both groups call it.

    If the state differs between the replicas, the result is `{"mpcl_format": 2, "ranks": [...]}`,
    with a `state_dict` for each. Loading that on another number of ranks is refused.
    """
    state: dict[str, Any] = {}
    if stages is None or stages.rank == stages.size - 1:
        own = _as_bytes(loss.state_dict() if isinstance(loss, nn.Module) else {})
        if len(set(gather_objects(replicas, hashlib.blake2b(own).hexdigest()))) == 1:
            state = _from_bytes(own)
        else:
            state = {_FORMAT: _BY_RANK, "ranks": list(map(_from_bytes, _gathered(replicas, own)))}
    return state if stages is None else state_of_rank(stages, stages.size - 1, state)


def state_of_rank(peers: Peers, source: int, own: dict[str, Any]) -> dict[str, Any]:
    """What `source` has passed as `own`, on every rank."""
    return _from_bytes(_gathered(peers, _as_bytes(own if peers.rank == source else {}))[source])


def is_state_of(loss: nn.Module, state: Mapping[str, Any]) -> bool:
    """By its names. A function may yet use any number of queues."""
    if state.get(_FORMAT) == _BY_RANK:
        state = state["ranks"][0]
    stored, own = (
        {n for n in x if not n.startswith("queues.")} for x in (state, loss.state_dict())
    )
    return _FORMAT in state or (stored == own and (bool(own) or hasattr(loss, "queues")))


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
