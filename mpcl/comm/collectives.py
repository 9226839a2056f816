"""The public, differentiable collectives. They take uneven sizes and speak in group ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from mpcl.comm import wire
from mpcl.comm.eager import never_compiled
from mpcl.comm.groups import GroupLike, Peers, resolve
from mpcl.comm.handshake import handshake
from mpcl.comm.rows import RowCounts, gather_rows, reduce_scatter_rows
from mpcl.errors import RankMismatchError

_GRAD_MODES = ("sum", "local", "none")


@overload
def all_gather(x: Tensor, group: GroupLike = ..., *, dim: int = ..., grad: str = ...) -> Tensor: ...
@overload
def all_gather(x: None, group: GroupLike = ..., *, dim: int = ..., grad: str = ...) -> None: ...
@never_compiled
def all_gather(
    x: Tensor | None, group: GroupLike = None, *, dim: int = 0, grad: str = "sum"
) -> Tensor | None:
    """Concatenate every rank's `x` along `dim`, in which their sizes may differ.

    `grad="sum"` is the true adjoint, and communicates in backward. `"local"` keeps only this
    rank's slice of the gradient, and `"none"` detaches. A 0-dim tensor counts as one element.
    If every rank passes None, the result is None.
    """
    peers = resolve(group)
    problem = None if grad in _GRAD_MODES else f"grad must be one of {_GRAD_MODES}; got {grad!r}."
    if x is None:
        handshake(peers, "all_gather", settings={"x": None}, problem=problem)
        return None
    if isinstance(x, Tensor):
        x = torch.atleast_1d(x.detach() if grad == "none" else x)
    (counts,), (x,) = _agree(
        peers, "all_gather", {"x": x}, {"grad": grad}, dim, grad == "sum", problem
    )
    if grad == "sum":
        gathered = _Gather.apply(x.movedim(dim, 0), peers, counts)
    else:
        parts = list(gather_rows(peers, x.detach().movedim(dim, 0), counts).split(counts.per_rank))
        parts[peers.rank] = x.movedim(dim, 0)
        gathered = torch.cat(parts)
    return gathered.movedim(0, dim).contiguous()


@never_compiled
def neighbour_exchange(x: Tensor, group: GroupLike = None, *, shift: int = 1) -> Tensor:
    """Send `x` to group rank r + shift, and return what rank r - shift sent.

    The first dimension may differ between ranks. Backward sends the gradient the other way.
    """
    return _shift(resolve(group), "neighbour_exchange", {"x": x}, [shift])[0]


@never_compiled
def neighbour_exchange_bidir(
    to_left: Tensor, to_right: Tensor, group: GroupLike = None
) -> tuple[Tensor, Tensor]:
    """Send to group ranks r - 1 and r + 1 at once, and return `(from_right, from_left)`."""
    tensors = {"to_left": to_left, "to_right": to_right}
    from_right, from_left = _shift(resolve(group), "neighbour_exchange_bidir", tensors, [-1, 1])
    return from_right, from_left


class Transfer(NamedTuple):
    """Where a tensor goes, and where the one that takes its place comes from, in group ranks."""

    to_rank: int
    from_rank: int
    incoming_shape: Sequence[int]


def swap(
    peers: Peers, transfers: Sequence[Transfer], tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """One differentiable hop, without a handshake: the caller vouches for the shapes."""
    return tuple(_Swap.apply(peers, transfers, *tensors))


def _shift(
    peers: Peers, caller: str, tensors: Mapping[str, Tensor], shifts: Sequence[int]
) -> tuple[Tensor, ...]:
    whole = all(isinstance(shift, int) for shift in shifts)
    problem = None if whole else f"shift must be an integer; got {shifts[0]!r}."
    all_counts, outgoing = _agree(peers, caller, tensors, {"shift": shifts}, 0, True, problem)
    transfers = []
    for x, counts, shift in zip(outgoing, all_counts, shifts, strict=True):
        source = (peers.rank - shift) % peers.size
        shape = (counts.per_rank[source], *x.shape[1:]) if x.ndim else ()
        transfers.append(Transfer((peers.rank + shift) % peers.size, source, shape))
    return swap(peers, transfers, outgoing)


def _agree(
    peers: Peers,
    caller: str,
    tensors: Mapping[str, Any],
    options: Mapping[str, object],
    dim: int,
    backward_communicates: bool,
    problem: str | None,
) -> tuple[list[RowCounts], list[Tensor]]:
    """Handshake on the tensors; return their sizes along `dim` on each rank, and the tensors."""
    settings: dict[str, object] = {}
    numbers: dict[str, float] = {"has a graph": torch.is_grad_enabled()}
    device = None
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            problem = f"{name} must be a tensor; got {type(x).__name__}."
        elif not isinstance(dim, int) or not -max(x.ndim, 1) <= dim < max(x.ndim, 1):
            problem = f"dim={dim!r} is not a dimension of {name}, whose shape is {tuple(x.shape)}."
        elif not peers.carries(x.device):
            problem = f"{name} is on {x.device}; move it to the group's device, {peers.device()}."
        else:
            sizes = ["*" if axis == dim % x.ndim else str(n) for axis, n in enumerate(x.shape)]
            settings[name] = f"{x.device.type} {x.dtype} [{', '.join(sizes)}]"
            numbers[name] = x.shape[dim] if x.ndim else 1
            numbers[f"{name} learns"] = x.requires_grad and torch.is_grad_enabled()
            device = x.device
    table = handshake(
        peers,
        caller,
        settings=settings | dict(options),
        numbers=numbers,
        problem=problem,
        device=device,
    )
    ready = []
    for name, x in tensors.items():
        if backward_communicates and any(table[f"{name} learns"]):
            if without := [rank for rank, has in enumerate(table["has a graph"]) if not has]:
                raise RankMismatchError(
                    f"{caller}: {name} needs a gradient on some ranks, but gradients are off on "
                    f"{peers.name(without)}. Use torch.no_grad() on every rank or on none."
                )
            # A rank with a frozen input must still take part in the others' backward.
            x = x if x.requires_grad else x.detach().requires_grad_()
        ready.append(x)
    return [RowCounts([int(count) for count in table[name]]) for name in tensors], ready


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, peers: Peers, counts: RowCounts) -> Tensor:
        ctx.peers, ctx.counts = peers, counts
        return gather_rows(peers, rows, counts).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ReduceScatter.apply(gradient, ctx.peers, ctx.counts), None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, all_rows: Tensor, peers: Peers, counts: RowCounts) -> Tensor:
        ctx.peers, ctx.counts = peers, counts
        wide = all_rows.to(torch.promote_types(all_rows.dtype, torch.float32))
        return reduce_scatter_rows(peers, wide, counts).to(all_rows.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(gradient, ctx.peers, ctx.counts), None, None


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, peers: Peers, transfers: Sequence[Transfer], *tensors: Tensor) -> Any:
        ctx.peers = peers
        ctx.transfers_back = []
        sends, receives, results = [], [], []
        for x, transfer in zip(tensors, transfers, strict=True):
            ctx.transfers_back.append(Transfer(transfer.from_rank, transfer.to_rank, x.shape))
            if transfer.to_rank == peers.rank:
                results.append(x.clone())
            else:
                results.append(x.new_empty(transfer.incoming_shape))
                sends.append((x.detach(), transfer.to_rank))
                receives.append((results[-1], transfer.from_rank))
        wire.start_hop(peers, sends, receives).wait()
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *swap(ctx.peers, ctx.transfers_back, gradients)
