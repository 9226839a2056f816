"""The public, differentiable collectives. They take uneven sizes and speak in group ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpcl.comm import wire
from mpcl.comm.groups import DEFAULT_TIMEOUT, GroupLike, Peers, resolve
from mpcl.comm.handshake import Opening, handshake, taking_part
from mpcl.comm.rows import RowCounts, gather_rows, reduce_scatter_rows
from mpcl.comm.wire import never_compiled
from mpcl.validation import describe

_GRAD_MODES = ("sum", "local", "none")
_Result = TypeVar("_Result")


@overload
def all_gather(x: Tensor, group: GroupLike = ..., *, dim: int = ..., grad: str = ...) -> Tensor: ...
@overload
def all_gather(x: None, group: GroupLike = ..., *, dim: int = ..., grad: str = ...) -> None: ...
@never_compiled
def all_gather(
    x: Tensor | None, group: GroupLike = None, *, dim: int = 0, grad: str = "sum"
) -> Tensor | None:
    """Concatenate every rank's tensor, with a gradient. The ranks' sizes may differ.

    Every rank of the group calls it. Under `grad="sum"` every rank must also run backward through
    the result, because that backward communicates. It waits up to 600 seconds for the other ranks.

    Args:
        x: A tensor of any shape, which may differ between ranks only along `dim`. A tensor without
            dimensions counts as one element. If every rank passes `None`, the result is `None`.
        group: The ranks, as in the [common options][mpcl.losses.common.base.Options].
        dim: The dimension along which the tensors are joined.
        grad: `"sum"` gives `x` the sum of all ranks' gradients for it, which is the true adjoint.
            `"local"` keeps only this rank's gradient for it, and `"none"` detaches the result.

    Examples:
        >>> mpcl.all_gather(torch.ones(2, 8)).shape  # on two ranks, [4, 8]
        torch.Size([2, 8])
    """
    with Opening("all_gather", resolve(group)) as opening:
        if grad not in _GRAD_MODES:
            raise ValueError(f"grad must be one of {_GRAD_MODES}; got {grad!r}.")
        if x is None:
            opening.settings["x"] = None
            return None
        if isinstance(x, Tensor):
            x = torch.atleast_1d(x.detach() if grad == "none" else x)
        _describe(opening, {"x": x}, dim)
        opening.settings["grad"] = grad
    peers, counts = opening.peers, opening.counts("x")
    if grad == "sum":
        gathered = _Gather.apply(opening.joining([x])[0].movedim(dim, 0), peers, counts)
    else:
        rows = _Gather.apply(x.detach().movedim(dim, 0), peers, counts)
        parts = list(rows.split(counts.per_rank))
        parts[peers.rank] = x.movedim(dim, 0)
        gathered = torch.cat(parts)
    return gathered.movedim(0, dim).contiguous()


@never_compiled
def neighbour_exchange(x: Tensor, group: GroupLike = None, *, shift: int = 1) -> Tensor:
    """Send `x` to rank r + shift of the group, and return what rank r - shift sent.

    The ranks form a ring. Every rank calls it, and waits up to 600 seconds for the others. Backward
    sends the gradient the other way, so every rank must run that too.

    Args:
        x: A tensor `[rows, ...]`. Ranks may differ in their rows.
        group: The ranks, as in the [common options][mpcl.losses.common.base.Options].
        shift: How many places along the ring `x` travels.

    Examples:
        >>> mpcl.neighbour_exchange(torch.tensor([1.0, 2.0]))  # one rank is its own neighbour
        tensor([1., 2.])
    """
    return _shift(resolve(group), "neighbour_exchange", {"x": x}, [shift])[0]


@never_compiled
def neighbour_exchange_bidir(
    to_left: Tensor, to_right: Tensor, group: GroupLike = None
) -> tuple[Tensor, Tensor]:
    """Send to both neighbours in the group's ring at once, and return `(from_right, from_left)`.

    Every rank calls it, and waits up to 600 seconds for the others. Backward sends the gradients
    the other way, so every rank must run that too.

    Args:
        to_left: A tensor `[rows, ...]` for rank r - 1. Ranks may differ in their rows.
        to_right: A tensor `[rows, ...]` for rank r + 1.
        group: The ranks, as in the [common options][mpcl.losses.common.base.Options].

    Examples:
        >>> mpcl.neighbour_exchange_bidir(torch.zeros(1), torch.ones(1))  # on one rank
        (tensor([0.]), tensor([1.]))
    """
    tensors = {"to_left": to_left, "to_right": to_right}
    from_right, from_left = _shift(resolve(group), "neighbour_exchange_bidir", tensors, [-1, 1])
    return from_right, from_left


@never_compiled
def global_mean(
    values: Tensor,
    group: GroupLike = None,
    timeout: float = DEFAULT_TIMEOUT,
    *,
    dim: int | Sequence[int] | None = None,
) -> Tensor:
    """The mean of all ranks' values, on every rank, in float32 or better. It is 0 without values.

    With W ranks each value gets W times its gradient, so that an engine which averages over the
    ranks has the true one. Backward communicates, so every rank must run it.

    Args:
        values: A tensor of any shape. Ranks may differ only in the dimensions that are reduced.
        group: The ranks, as in the [common options][mpcl.losses.common.base.Options].
        timeout: How many seconds to wait for the other ranks.
        dim: The dimensions to reduce, by default all. `dim=0` gives the mean of all ranks' rows.

    Examples:
        >>> mpcl.global_mean(torch.tensor([[1.0, 2.0], [3.0, 6.0]]), dim=0)
        tensor([2., 4.])
    """
    with Opening("global_mean", resolve(group)) as opening:
        opening.set_timeout(timeout)
        if not isinstance(values, Tensor) or values.is_complex():
            raise ValueError(f"values must be a tensor; got {describe(values)}.")
        opening.device, dims = values.device, _checked_dims(values, dim)
        total = values.sum(dims, dtype=torch.promote_types(values.dtype, torch.float32))
        opening.settings["the result's shape"] = list(total.shape)
        opening.numbers["count"] = values.numel() // max(total.numel(), 1)
        opening.note_graphs([total])
        if opening.peers.size == 1:
            return total / max(opening.numbers["count"], 1)
        buffers = _mean_buffers(opening.peers, total)
    count = max(sum(opening.table["count"]), 1)
    return _Mean.apply(opening.joining([total])[0], buffers, count, opening.peers)


class Transfer(NamedTuple):
    """Where a tensor goes, and where the one that takes its place comes from, in group ranks."""

    to_rank: int
    from_rank: int
    incoming_shape: Sequence[int]


def swap(
    peers: Peers, transfers: Sequence[Transfer], tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """One differentiable hop, without a handshake: the caller vouches for the shapes."""
    return tuple(_Swap.apply(peers, None, transfers, *tensors))


def scatter_bytes(peers: Peers, messages: Sequence[bytes] | None, device: torch.device) -> bytes:
    """The first rank passes a message for each rank, the others None. Each gets its own."""
    device = peers.device(device)
    own = [0] * peers.size if messages is None else [len(x) for x in messages]
    length = int(wire.all_max(peers, torch.tensor(own, device=device))[peers.rank])
    if messages is None:
        buffer = torch.empty(length, dtype=torch.uint8, device=device)
        wire.start_hop(peers, [], [(buffer, 0)]).wait()
        if received := bytearray(length):
            torch.frombuffer(received, dtype=torch.uint8).copy_(buffer)
        return bytes(received)
    sends = [
        (torch.frombuffer(bytearray(x), dtype=torch.uint8).to(device), rank)
        for rank, x in enumerate(messages)
        if rank and x
    ]
    wire.start_hop(peers, sends, []).wait()
    return messages[0]


def _shift(
    peers: Peers, caller: str, tensors: Mapping[str, Tensor], shifts: Sequence[int]
) -> tuple[Tensor, ...]:
    with Opening(caller, peers) as opening:
        if not all(isinstance(shift, int) for shift in shifts):
            raise ValueError(f"shift must be an integer; got {shifts[0]!r}.")
        _describe(opening, tensors, 0)
        opening.settings["shift"] = shifts
    transfers = []
    for (name, x), shift in zip(tensors.items(), shifts, strict=True):
        source = (peers.rank - shift) % peers.size
        shape = (opening.counts(name).per_rank[source], *x.shape[1:]) if x.ndim else ()
        transfers.append(Transfer((peers.rank + shift) % peers.size, source, shape))
    return tuple(_Swap.apply(peers, caller, transfers, *opening.joining(list(tensors.values()))))


def _describe(opening: Opening, tensors: Mapping[str, Any], dim: int) -> None:
    """The ranks must agree on all but the tensors' sizes along `dim`, which become numbers."""
    peers = opening.peers
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor; got {type(x).__name__}.")
        if not isinstance(dim, int) or not -max(x.ndim, 1) <= dim < max(x.ndim, 1):
            raise ValueError(
                f"dim={dim!r} is not a dimension of {name}, whose shape is {tuple(x.shape)}."
            )
        if not peers.carries(x.device):
            raise ValueError(
                f"{name} is on {x.device}; move it to the group's device, {peers.device()}."
            )
        sizes = ["*" if axis == dim % x.ndim else str(n) for axis, n in enumerate(x.shape)]
        opening.settings[name] = f"{x.device.type} {x.dtype} [{', '.join(sizes)}]"
        opening.numbers[name] = x.shape[dim] if x.ndim else 1
        opening.device = x.device
    opening.note_graphs(list(tensors.values()))


def _seen_through(peers: Peers, work: Callable[[], _Result]) -> _Result:
    """A rank that fails in `work` still sends its true tensors, so it may raise alone."""
    result = taking_part(peers, work)
    if error := peers.ledger.take_error():
        raise error
    return result


def _meet_in_backward(peers: Peers, caller: str, gradient: Tensor) -> None:
    """A rank that has failed since forward is elsewhere, and would never join the collective."""
    handshake(peers, f"the backward of {caller}", device=gradient.device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, peers: Peers, counts: RowCounts) -> Tensor:
        ctx.peers, ctx.counts = peers, counts
        return _seen_through(peers, lambda: gather_rows(peers, rows, counts)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        _meet_in_backward(ctx.peers, "all_gather", gradient)
        return _ReduceScatter.apply(gradient, ctx.peers, ctx.counts), None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, all_rows: Tensor, peers: Peers, counts: RowCounts) -> Tensor:
        ctx.peers, ctx.counts = peers, counts
        wide = torch.promote_types(all_rows.dtype, torch.float32)
        own = _seen_through(peers, lambda: reduce_scatter_rows(peers, all_rows.to(wide), counts))
        return own.to(all_rows.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        _meet_in_backward(ctx.peers, "all_gather's backward", gradient)
        return _Gather.apply(gradient, ctx.peers, ctx.counts), None, None


class _Swap(torch.autograd.Function):
    """Without a `caller` there is no handshake, in backward either."""

    @staticmethod
    def forward(
        ctx: Any, peers: Peers, caller: str | None, transfers: Sequence[Transfer], *tensors: Tensor
    ) -> Any:
        pairs = list(zip(tensors, transfers, strict=True))
        ctx.peers, ctx.caller = peers, caller
        ctx.transfers_back = [Transfer(way.from_rank, way.to_rank, x.shape) for x, way in pairs]

        def hop() -> tuple[Tensor, ...]:
            sends, receives, results = [], [], []
            for x, transfer in pairs:
                if transfer.to_rank == peers.rank:
                    results.append(x.clone())
                else:
                    results.append(x.new_empty(transfer.incoming_shape))
                    sends.append((x.detach(), transfer.to_rank))
                    receives.append((results[-1], transfer.from_rank))
            wire.start_hop(peers, sends, receives).wait()
            return tuple(results)

        return _seen_through(peers, hop) if caller else hop()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.caller:
            _meet_in_backward(ctx.peers, ctx.caller, gradients[0])
        return None, None, None, *_Swap.apply(ctx.peers, ctx.caller, ctx.transfers_back, *gradients)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, buffers: list[Tensor], count: float, peers: Peers) -> Tensor:
        ctx.count, ctx.peers, (own, result) = count, peers, buffers
        return result.copy_(wire.all_sum(peers, own).div_(count))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # The ranks' upstreams differ where each sets its own rows against the mean.
        with Opening("the backward of global_mean", ctx.peers, upstream.device):
            own, result = _mean_buffers(ctx.peers, upstream)
        return result.copy_(wire.all_sum(ctx.peers, own).div_(ctx.count)), None, None, None


def _mean_buffers(peers: Peers, x: Tensor) -> list[Tensor]:
    """What travels, in one dtype for all ranks, and the result. Both precede the handshake."""
    own = torch.empty(x.shape, dtype=torch.float64, device=peers.device(x.device))
    return [own.copy_(x.detach()), x.new_empty(x.shape)]


def _checked_dims(values: Tensor, dim: Any) -> list[int] | None:
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    is_valid = all(isinstance(d, int) and -values.ndim <= d < values.ndim for d in dims)
    if dim is not None and not (dims and is_valid):
        raise ValueError(f"dim={dim!r} names no dimensions of values, {describe(values)}.")
    return None if dim is None else dims
