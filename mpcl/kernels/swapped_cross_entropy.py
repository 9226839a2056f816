"""SwAV's cross-entropy of every crop against the other crops' assignments, and its gradient.

Shapes: C crops, A assignment crops, B rows on this rank, K prototypes in a head.
"""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

# A CPU works on a strip of rows at a time, small enough to stay in a core's cache.
_CPU_STRIP_ELEMENTS = 2**17
_HUGE_PAGES_FROM_BYTES = 2**23
# Without a shift, exponentials must neither overflow nor cancel much in the loss.
_LARGEST_LOG_SUM, _LARGEST_CANCELLATION = 40.0, 8.0


def large_empty(like: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """`new_empty`, on a CPU in huge pages: faulting in small ones takes a third of SwAV's time."""
    size = shape.numel() * dtype.itemsize
    if like.is_cpu and size >= _HUGE_PAGES_FROM_BYTES:
        with suppress(AttributeError, OSError):  # not every system has them
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            memory.madvise(mmap.MADV_HUGEPAGE)
            return torch.frombuffer(memory, dtype=dtype).view(shape)
    return like.new_empty(shape, dtype=dtype)


def swapped_cross_entropy(
    scores: Tensor,
    assignments: Tensor,
    assigned_crops: Sequence[int],
    temperature: float,
    gradient: Tensor | None,
) -> Tensor:
    """Σ -Q · logsoftmax(scores / τ), with one softmax per crop against its summed targets.

    Args:
        scores: [C, B, K].
        assignments: Q, [A, B, K], in the compute dtype.
        gradient: [C, B, K], which gets the derivative by scores / τ.
    """
    crops, rows, prototypes = scores.shape
    counts = assignments.new_full((crops,), len(assigned_crops))
    for crop in assigned_crops:
        counts[crop] -= 1

    def strip(span: slice, shifted: bool) -> tuple[Tensor, Tensor]:
        """Each crop's Σ -target · logit [C], and each row's log Σ exp(logit) [C, rows]."""
        every_target = assignments[:, span].sum(0).neg_()
        linear, sums = [], []
        for crop in range(crops):
            minus_target = every_target
            if crop in assigned_crops:
                minus_target = every_target + assignments[assigned_crops.index(crop), span]
            x = scores[crop, span].to(assignments.dtype)
            out = torch.empty_like(every_target) if gradient is None else gradient[crop, span]
            if shifted:
                x = torch.sub(x, x.amax(1, keepdim=True), out=out)
            logits = torch.mul(x, 1 / temperature, out=out)
            linear.append(minus_target.view(-1).dot(logits.view(-1)))
            sums.append(logits.exp_().sum(1))
            if gradient is not None:
                torch.addcmul(minus_target, out, (counts[crop] / sums[-1])[:, None], out=out)
        return torch.stack(linear), torch.stack(sums).log_()

    height = max(_CPU_STRIP_ELEMENTS // prototypes if scores.is_cpu else rows, 1)
    # Skipping the subtraction of the row max needs a check on the host, so only a CPU tries it.
    top, shifted, terms = 0, not scores.is_cpu, [assignments.new_zeros(())]
    while top < rows:
        linear, log_sums = strip(slice(top, top + height), shifted)
        term = (linear + counts * log_sums.sum(1)).sum()
        if shifted or _is_accurate(term, linear, log_sums):
            terms.append(term)
            top += height
        else:
            shifted = True
    return torch.stack(terms).sum()


def _is_accurate(term: Tensor, linear: Tensor, log_sums: Tensor) -> bool:
    in_range = log_sums.abs().amax() < _LARGEST_LOG_SUM
    return bool(in_range & (linear.abs().sum() < _LARGEST_CANCELLATION * term))
