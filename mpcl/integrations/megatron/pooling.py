"""One vector for each sequence, from tokens that may be packed, and split over ranks."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcl.comm import Peers, all_max, all_sum
from mpcl.integrations.megatron.signs import refuse_if
from mpcl.kernels import Runs, compute_dtype
from mpcl.losses.common.inputs import INTEGER_DTYPES
from mpcl.step.private import assert_on_device
from mpcl.validation import describe

POOLINGS = ("mean", "first", "last")
_ADDITIVE = (
    "a pooling mask is true, or 1, on the tokens that count, but this one has negative entries, as "
    "a mask that is added to attention's scores does. Pass `mask == 0` for such a one."
)


class Split(NamedTuple):
    """The ranks that share a sequence. `cp` splits it first, and `tp` splits each share."""

    tp: Peers
    cp: Peers


def pool(hidden: Tensor, pooling: str, mask: Tensor | None, packing: Any, split: Split) -> Tensor:
    """`[sequences, width]` in float32 or better, and zero for a sequence without a token.

    Args:
        hidden: this rank's `[length, rows, width]`.
        packing: None, `cu_seqlens`, or Megatron's `PackedSeqParams`.
    """
    length, (tp, cp) = len(hidden), split
    own = range(tp.rank * length, (tp.rank + 1) * length)
    index = torch.arange(own.start, own.stop, device=hidden.device)
    counted = _own_mask(mask, hidden, own, tp)
    if packing is None:
        runs = Runs(1, length, hidden.device)
        positions = positions_in_sequence(index, length * tp.size, cp)
    else:
        runs, positions, is_real = _unpacked(packing, hidden, index, own, split)
        counted = counted & is_real
    if pooling != "mean":
        order = (positions if pooling == "last" else -positions).double()
        order = torch.where(counted, order, -math.inf)
        best = all_max(cp, all_max(tp, runs.max(order).contiguous()))
        counted = counted & (order == runs.spread(best))

    # `where`, since padding may hold NaN. The counts travel as one more feature.
    tokens = torch.where(counted.T[..., None], hidden, 0).to(compute_dtype(hidden.dtype))
    sums = torch.cat([runs.sum(tokens.permute(2, 1, 0)), runs.sum(counted.to(tokens.dtype))[None]])
    sums = _SumOverSequence.apply(sums.flatten(1).T, tp, cp)
    if mask is not None and mask.dtype.is_signed:
        refuse_if((mask < 0).any(), _ADDITIVE)
    sums = sums if packing is None else sums[:-1]
    return sums[:, :-1] / sums[:, -1:].detach().clamp(min=1)


def _own_mask(mask: Tensor | None, hidden: Tensor, own: range, tp: Peers) -> Tensor:
    length, rows, _ = hidden.shape
    if mask is None:
        return hidden.new_ones((rows, length), dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.shape != (rows, length * tp.size):
        raise ValueError(
            f"a mask must be [rows, sequence], here [{rows}, {length * tp.size}]; "
            f"got {list(mask.shape) if isinstance(mask, Tensor) else describe(mask)}."
        )
    return mask[:, own.start : own.stop].to(hidden.device, torch.bool)


def positions_in_sequence(index: Tensor, length: Tensor | int, cp: Peers) -> Tensor:
    """Where the tokens at `index` of this rank's `length` stand in their whole sequence.

    Megatron cuts a sequence into 2·cp chunks, and gives rank r the rth from each end.
    """
    if cp.size == 1:
        return index
    half = length // 2
    return index + torch.where(index < half, cp.rank, 2 * cp.size - 2 - cp.rank) * half


def sequences_of(
    packing: Any, length: int, cp: Peers, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For each of this rank's `[1, length]` tokens, its sequence and whether it is no padding."""
    index = torch.arange(length, device=device)
    split = Split(Peers(), cp)
    runs, _, is_real = _unpacked(packing, index[:, None, None], index, range(length), split)
    return runs.row_of[None], is_real[None]


def _unpacked(
    packing: Any, hidden: Tensor, index: Tensor, own: range, split: Split
) -> tuple[Runs, Tensor, Tensor]:
    """This rank's tokens of each sequence, their positions in it, and which are no padding.

    One more run holds the tokens after the last sequence.
    """
    real = getattr(packing, "cu_seqlens_q", packing)
    padded = getattr(packing, "cu_seqlens_q_padded", None)
    real = _checked(real, hidden, split, is_layout=padded is None)
    bounds = real if padded is None else _checked(padded, hidden, split, is_layout=True)
    end = bounds.new_full((1,), len(own) * split.tp.size)
    bounds = torch.cat([bounds // split.cp.size, end])
    lengths = bounds.clamp(own.start, own.stop).diff()
    runs = Runs(len(lengths), len(own), hidden.device, lengths)
    positions = positions_in_sequence(
        index - runs.spread(bounds[:-1]), runs.spread(bounds.diff()), split.cp
    )
    return runs, positions, positions < runs.spread(real.diff(append=real[-1:]))


def _checked(cu_seqlens: Any, hidden: Tensor, split: Split, is_layout: bool) -> Tensor:
    """`is_layout`: these are the sequences' bounds in the tensor, with any padding between them."""
    is_vector = isinstance(cu_seqlens, Tensor) and cu_seqlens.ndim == 1 and len(cu_seqlens)
    if not (is_vector and cu_seqlens.dtype in INTEGER_DTYPES and hidden.shape[1] == 1):
        raise ValueError(
            "packed sequences take a [tokens, 1, width] tower, and integers [sequences + 1] as "
            f"cu_seqlens; got {list(hidden.shape)} and {describe(cu_seqlens)}."
        )
    tokens = len(hidden) * split.tp.size * split.cp.size
    multiple = 2 * split.cp.size if is_layout and split.cp.size > 1 else 1
    lengths = cu_seqlens.diff()
    is_valid = (cu_seqlens[0] == 0) & (cu_seqlens[-1] <= tokens)
    is_valid &= ((lengths >= 0) & (lengths % multiple == 0)).all()
    message = f"cu_seqlens must rise from 0 to at most the pack's {tokens} tokens" + (
        f", in multiples of {multiple} for context parallelism." if multiple > 1 else "."
    )
    if not is_valid.is_cpu:
        assert_on_device(is_valid, message)  # reading it would drain the GPU's queue
    elif not is_valid:
        raise ValueError(f"{message} Pass the sums of the lengths, for the whole pack.")
    return cu_seqlens.to(hidden.device, torch.int64, non_blocking=cu_seqlens.is_cpu)


class _SumOverSequence(torch.autograd.Function):
    """Megatron averages gradients over cp, so backward sums over it. Over tp it does neither."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, tp: Peers, cp: Peers) -> Tensor:
        ctx.cp = cp
        return all_sum(cp, all_sum(tp, share.clone(memory_format=torch.contiguous_format)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return all_sum(ctx.cp, gradient.clone(memory_format=torch.contiguous_format)), None, None
