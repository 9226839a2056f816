"""The only module that hands tensors to torch.distributed, so NCCL's rules are kept here.

1. A hop's sends and receives go in one `batch_isend_irecv`, which may return fewer handles than
   operations.
2. Messages to one peer match by order, and tags are ignored. In a ring of two, both neighbours are
   the same peer.
3. All ranks issue operations in one order, across groups too. If batched sends are a group's first
   operation, every rank takes part.
4. Counts and dtypes match on both ends. An empty message is skipped on both ends or on neither.
5. Tensors are contiguous and on the group's device. NCCL has no int16, sum of bools or bitwise
   reduction.
6. A send buffer stays untouched, and a receive buffer unread, until `wait()`.

tests/harness/strict.py holds gloo to these rules.
On gloo a collective carries its own timeout, since subgroups ignore the world's.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from mpcl.comm.groups import Peers
from mpcl.comm.presence import lost_contact

# The back end gives up this much later than we do, so that we can first name who is missing.
_GRACE_SECONDS = 3.0
_NATIVE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


@dataclass
class Traffic:
    """What this rank did. On a GPU a wait only orders streams, so it takes no host time."""

    operations: int = 0
    bytes_sent: int = 0
    seconds_waited: float = 0.0


_meters: list[Traffic] = []


@contextmanager
def metered() -> Iterator[Traffic]:
    """Count the traffic within the block. Collectives are counted as their ring algorithms."""
    _meters.append(Traffic())
    try:
        yield _meters[-1]
    finally:
        _meters.pop()


@dataclass(eq=False)
class Pending:
    """An operation under way. Its buffers must not be touched before `wait`."""

    peers: Peers
    works: Sequence[Any]
    buffers: Sequence[Tensor]
    partners: Sequence[int] = ()
    # Receive buffers on a device, each with the host buffer that the message arrives in.
    staged: Sequence[tuple[Tensor, Tensor]] = ()

    def __post_init__(self) -> None:
        if self.works:
            self.peers.ledger.unfinished.append(self)

    def is_done(self) -> bool:
        return all(work.is_completed() for work in self.works)

    def wait(self) -> None:
        # Gloo's sends take their timeout here. On NCCL one would block the host.
        timed = self.partners and self.buffers[0].device.type == "cpu"
        limit = [timedelta(seconds=self.peers.timeout)] if timed else []
        if self.works:
            self.peers.ledger.unfinished.remove(self)
        works, self.works = self.works, ()
        with _naming_lost_ranks(self.peers, self.partners):
            for work in works:
                work.wait(*limit)
        for tensor, on_host in self.staged:
            tensor.copy_(on_host)
        self.buffers = self.partners = self.staged = ()


def start_hop(
    peers: Peers, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]
) -> Pending:
    """Start point-to-point messages, each a tensor and the group rank at the other end."""
    sends = [(tensor.contiguous(), peer) for tensor, peer in sends if tensor.numel()]
    receives = [(tensor, peer) for tensor, peer in receives if tensor.numel()]
    staged = []
    if any(_is_staged(peers, tensor) for tensor, _ in (*sends, *receives)):
        staged = [(tensor, torch.empty_like(tensor, device="cpu")) for tensor, _ in receives]
        receives = [
            (on_host, peer) for (_, on_host), (_, peer) in zip(staged, receives, strict=True)
        ]
        sends = [(tensor.cpu(), peer) for tensor, peer in sends]
    operations = [
        dist.P2POp(operation, _portable(tensor), peers.global_rank(peer), peers.group)
        for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
        for tensor, peer in messages
    ]
    if not (operations and peers.ledger.admits()):
        return Pending(peers, (), ())
    _count(sum(tensor.nbytes for tensor, _ in sends))
    buffers, partners = zip(*sends, *receives, strict=True)
    with _naming_lost_ranks(peers, partners):
        return Pending(peers, _start_batch(peers, operations), buffers, partners, staged)


def start_gather(peers: Peers, part: Tensor, out: Tensor | None = None) -> tuple[Tensor, Pending]:
    """Start stacking every rank's `part`, of one shape, along a new first dimension."""
    part = part.contiguous()
    if peers.size == 1:
        return part.unsqueeze(0).clone(), Pending(peers, (), ())
    stacked = part.new_empty(peers.size, *part.shape) if out is None else out
    if not (part.numel() and peers.ledger.admits()):
        return stacked, Pending(peers, (), ())
    _count(part.nbytes * (peers.size - 1))
    method = _method(peers, "all_gather_single", "_allgather_base")
    options = _options(c10d.AllgatherOptions, peers, part)
    work = method(_portable(stacked), _portable(part), options)
    return stacked, Pending(peers, [work], [stacked, part])


def gather(peers: Peers, part: Tensor) -> Tensor:
    stacked, pending = start_gather(peers, part)
    pending.wait()
    return stacked


def start_reduce_scatter(peers: Peers, stacked: Tensor) -> tuple[Tensor, Pending]:
    """Start summing `stacked[this rank]` over the ranks: the adjoint of `start_gather`."""
    if peers.size == 1 or not stacked.numel():
        return stacked[0], Pending(peers, (), ())
    stacked = stacked.contiguous()
    part = stacked.new_empty(stacked.shape[1:])
    if not peers.ledger.admits():
        return part, Pending(peers, (), ())
    _count(part.nbytes * (peers.size - 1))
    method = _method(peers, "reduce_scatter_single", "_reduce_scatter_base")
    options = _options(c10d.ReduceScatterOptions, peers, part)
    with _naming_lost_ranks(peers):
        work = method(part.view(-1), stacked.view(-1), options)
    return part, Pending(peers, [work], [stacked, part])


def all_sum(peers: Peers, tensor: Tensor) -> Tensor:
    """Sum a contiguous tensor over the ranks, in place."""
    return _all_reduce(peers, tensor, dist.ReduceOp.SUM)


def all_max(peers: Peers, tensor: Tensor) -> Tensor:
    """Take each element's maximum over the ranks, in place."""
    return _all_reduce(peers, tensor, dist.ReduceOp.MAX)


def _all_reduce(peers: Peers, tensor: Tensor, operation: Any) -> Tensor:
    if peers.group is not None and tensor.numel() and peers.ledger.admits():
        options = _options(c10d.AllreduceOptions, peers, tensor)
        options.reduceOp = operation
        _count(2 * tensor.nbytes * (peers.size - 1) // peers.size)
        Pending(peers, [peers.group.allreduce([tensor.view(-1)], options)], [tensor]).wait()
    return tensor


def _start_batch(peers: Peers, operations: list[dist.P2POp]) -> list[Any]:
    device = operations[0].tensor.device
    assert peers.group is not None
    outer, inner = peers.group._get_backend(device), peers.backend(device)
    # Under TORCH_DISTRIBUTED_DEBUG=DETAIL an older torch's wrapper hides that NCCL can coalesce.
    # The messages would then start one by one, and every rank would wait in its send.
    if inner.supports_coalescing and not outer.supports_coalescing:
        with c10d._coalescing_manager(peers.group, device, async_ops=True) as batch:
            dist.batch_isend_irecv(operations)
        return batch.works
    return dist.batch_isend_irecv(operations)


def _is_on_gloo(peers: Peers, tensor: Tensor) -> bool:
    return peers.backends().get(tensor.device.type) == "gloo"


def _is_staged(peers: Peers, tensor: Tensor) -> bool:
    """Gloo's collectives take GPU tensors, but its sends do not."""
    return not tensor.is_cpu and _is_on_gloo(peers, tensor)


def _portable(tensor: Tensor) -> Tensor:
    # Not `view`: a tensor of one element counts as contiguous whatever its stride.
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat if tensor.dtype in _NATIVE_DTYPES else flat.view(torch.uint8)


def _method(peers: Peers, name: str, name_before_torch_2_13: str) -> Any:
    return getattr(peers.group, name, None) or getattr(peers.group, name_before_torch_2_13)


def _options(kind: Any, peers: Peers, tensor: Tensor) -> Any:
    options = kind()
    # Only for gloo: from torch 2.15 NCCL aborts the process at an operation's own timeout.
    if _is_on_gloo(peers, tensor):
        options.timeout = timedelta(seconds=peers.timeout + _GRACE_SECONDS)
    return options


def _count(bytes_sent: int) -> None:
    for traffic in _meters:
        traffic.operations += 1
        traffic.bytes_sent += bytes_sent


@contextmanager
def _naming_lost_ranks(peers: Peers, partners: Sequence[int] = ()) -> Iterator[None]:
    """Turns the back end's error into one that names the ranks, and times the wait."""
    start = time.perf_counter()
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise lost_contact(peers, partners, error) from error
    for traffic in _meters:
        traffic.seconds_waited += time.perf_counter() - start


_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def never_compiled(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call
