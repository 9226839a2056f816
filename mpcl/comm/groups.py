"""Turns a user's `group` argument into the ranks that take part in a call."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

DEFAULT_TIMEOUT = 600.0

_Group: TypeAlias = dist.ProcessGroup | DeviceMesh | Literal["local"] | None
GroupLike: TypeAlias = _Group | Callable[[], _Group]

_engine_group: ContextVar[GroupLike] = ContextVar("mpcl_engine_group", default=None)
_gathered: ContextVar[tuple[list[int], ...]] = ContextVar("mpcl_gathered", default=())
# By type, the device that this process last communicated on.
_last_device: dict[str, torch.device] = {}


@dataclass
class Ledger:
    """A rank's operations in one call, from which it can see the call through after a failure."""

    started: int = 0
    # Those that a first try has started, which a second must leave out.
    to_skip: int = 0
    unfinished: list[Any] = field(default_factory=list)
    # Once it is set the call's arithmetic is left out, and its messages mean nothing.
    error: Exception | None = None

    def admits(self) -> bool:
        """Ask it last before an operation starts, when nothing is left to allocate."""
        if self.to_skip:
            self.to_skip -= 1
            return False
        self.started += 1
        return True

    def take_error(self) -> Exception | None:
        error, self.error, self.to_skip = self.error, None, 0
        return error


@dataclass(frozen=True)
class Peers:
    """The ranks of one call. `rank` is the place in the group; `group` is None for one process."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1
    timeout: float = DEFAULT_TIMEOUT
    ledger: Ledger = field(default_factory=Ledger, compare=False, repr=False)

    def global_rank(self, rank: int) -> int:
        if self.group is None:
            return dist.get_rank() if dist.is_initialized() else 0
        return self._global_ranks[rank]

    @functools.cached_property
    def _global_ranks(self) -> list[int]:
        # `dist.get_global_rank` searches the whole group, at each of a ring's hops.
        return dist.get_process_group_ranks(self.group)

    def name(self, ranks: Iterable[int]) -> str:
        """Group ranks as a message names them: by global rank, which is what logs show."""
        numbers = sorted({self.global_rank(rank) for rank in ranks})
        more = f" and {len(numbers) - 16} more" if len(numbers) > 16 else ""
        return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:16]))}{more}"

    def backends(self) -> dict[str, str]:
        """The back end for each type of device that the group can carry."""
        config = "" if self.group is None else dist.get_backend_config(self.group)
        return dict(entry.split(":") for entry in config.split(",") if entry)

    def backend(self, device: torch.device) -> Any:
        """The back end's own object, without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
        assert self.group is not None
        backend = self.group._get_backend(device)
        return getattr(backend, "wrapped_pg", backend)

    def uses_nccl(self) -> bool:
        """Under any of its names, such as "nccl2" and "nccl-legacy"."""
        return self.backends().get("cuda", "").startswith("nccl")

    def carries(self, device: torch.device) -> bool:
        return self.group is None or device.type in self.backends()

    def device(self, preferred: torch.device | None = None) -> torch.device:
        """Where to put small messages. `preferred` is where the caller's tensors are, if anywhere.

        The type follows from the group alone, so that ranks whose inputs are misplaced or missing
        still use one back end. The current device is the last resort: DDP works without
        `set_device`, and every rank's current device is then the first GPU.
        """
        for kind, backend in self.backends().items():
            if kind != "cpu" and backend != "gloo":
                bound = None if self.group is None else self.group.bound_device_id
                for device in (bound, preferred, _last_device.get(kind)):
                    if device is not None and device.type == kind:
                        _last_device[kind] = device
                        return device
                return torch.device(kind, torch.accelerator.current_device_index())
        return torch.device("cpu")


@contextmanager
def engine_group(group: GroupLike) -> Iterator[None]:
    """Within this block `group=None` means the given group: an engine's data-parallel one."""
    token = _engine_group.set(group)
    try:
        yield
    finally:
        _engine_group.reset(token)


@contextmanager
def gathered_over(peers: Peers) -> Iterator[None]:
    """This rank holds all their rows, so within the block their group stands for it alone."""
    token = _gathered.set((*_gathered.get(), peers._global_ranks if peers.group else []))
    try:
        with engine_group("local"):
            yield
    finally:
        _gathered.reset(token)


def resolve(group: GroupLike, timeout: float = DEFAULT_TIMEOUT) -> Peers:
    """The ranks that `group` stands for now. It never communicates."""
    if callable(group):
        group = group()
    if group is None:
        if _engine_group.get() is not None:
            engines = _engine_group.get()
            with engine_group(None):
                return resolve(engines, timeout)
        if not dist.is_initialized():
            return Peers(timeout=timeout)
        _refuse_world_under_model_parallelism()
        group = dist.group.WORLD
    if isinstance(group, str) and group == "local":
        return Peers(timeout=timeout)
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a DeviceMesh of {group.ndim} dimensions. "
                'Pass its data-parallel dimension alone, such as mesh["dp"].'
            )
        if group.get_coordinate() is None:
            raise _not_a_member()
        group = group.get_group()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise _not_a_member()
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            "group must be a process group, a 1-D DeviceMesh, a callable that returns either, "
            f'"local" or None; got {group!r}.'
        )
    if group.size() == 1 or any(x == dist.get_process_group_ranks(group) for x in _gathered.get()):
        return Peers(timeout=timeout)
    return Peers(group, group.rank(), group.size(), timeout)


def _not_a_member() -> ValueError:
    return ValueError(
        f"rank {dist.get_rank()} is not a member of the group that it passed. "
        "Make the call only on the group's ranks, or pass the group that this rank belongs to."
    )


def _refuse_world_under_model_parallelism() -> None:
    world = dist.get_world_size()
    for framework, size, getter in _data_parallel_sizes():
        if size < world:
            raise ValueError(
                f"group=None means all {world} ranks, but {framework}'s data-parallel group has "
                f"{size}: the others hold the same rows, or never reach this call. "
                f"Pass group={getter}, or use the adapter in mpcl.integrations."
            )


def _data_parallel_sizes() -> Iterator[tuple[str, int, str]]:
    """Looks only at frameworks that the program has already imported."""
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron is not None and megatron.is_initialized():
        size = megatron.get_data_parallel_group().size()
        yield "Megatron", size, "parallel_state.get_data_parallel_group"
    deepspeed: Any = sys.modules.get("deepspeed.utils.groups")
    mpu: Any = getattr(deepspeed, "mpu", None)
    if getattr(deepspeed, "mesh_device", None) is not None:  # its sequence parallelism
        size = deepspeed.mesh_device.get_group("data_parallel").size()
        yield "DeepSpeed", size, 'engine.mesh_device["data_parallel"]'
    elif hasattr(mpu, "get_data_parallel_world_size"):
        yield "DeepSpeed", mpu.get_data_parallel_world_size(), "engine.mpu.get_data_parallel_group"
    elif hasattr(mpu, "get_sequence_parallel_world_size"):
        size = dist.get_world_size() // mpu.get_sequence_parallel_world_size()
        yield "DeepSpeed", size, "<one rank of each sequence-parallel group>"
