"""Compares a kernel with the torch back end in float64, on a small input that takes every path."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mpcl.kernels.interface import (
    Block,
    ExpSums,
    Kernel,
    Owners,
    Sinks,
    Slopes,
    Tally,
    compute_dtype,
)
from mpcl.kernels.torch_kernel import TorchKernel

# More than one tile each way, with ragged edges, and more steps along the width than stages.
_ROWS, _COLUMNS, _WIDTH = 141, 267, 264
# Loose enough for a user's choice of TF32. A miscompiled kernel is off by far more.
_TOLERANCE = 5e-3
_FAINT = -30.0


def disagreement(kernel: type[Kernel], device: torch.device, dtype: torch.dtype) -> str | None:
    """Names the first result that differs, if any does."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for is_general in (False, True):
            found = results(kernel, sample_block(is_general, dtype, device), is_general)
            block = sample_block(is_general, torch.float64, torch.device("cpu"))
            for name, expected in results(TorchKernel, block, is_general).items():
                error = (found[name].cpu() - expected).norm()
                if not error <= _TOLERANCE * expected.norm():
                    return f"its {name} differ from the torch back end's by {error:.3g}"
    return None


def sample_block(is_general: bool, dtype: torch.dtype, device: torch.device) -> Block:
    """Its features are sixteenths, so that every dtype holds them and their dot products."""
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").to(device)

    a, b = (integers(-4, 5, rows, _WIDTH).to(dtype) / 16 for rows in (_ROWS, _COLUMNS))
    scale = a.new_full((), 3.0, dtype=compute_dtype(dtype))
    block = Block(a, b, scale, Owners(-5, integers(0, _ROWS, 100)))
    if not is_general:
        return block
    ids = [(integers(0, 50, _ROWS) << bit, integers(0, 50, _COLUMNS) << bit) for bit in (0, 40)]
    return replace(block, ids=ids, ceiling=integers(2, 9, _ROWS).to(scale.dtype) / 8)


def results(kernel_type: type[Kernel], block: Block, is_general: bool) -> dict[str, Tensor]:
    """Everything that the three methods compute, by name."""
    (m, n), like, kernel = (len(block.a), len(block.b)), block.scale, kernel_type(block.a)
    found = {"owned logits": like.new_zeros(len(block.owners.rows))}
    block = replace(block, owners=block.owners._replace(logits=found["owned logits"]))

    def new_sinks(name: str) -> Sinks:
        sinks = Sinks(like.new_zeros(block.a.shape), like.new_zeros(block.b.shape))
        found.update({f"{name} gradients of {side}": x for side, x in sinks._asdict().items()})
        return sinks

    def slopes(sums: ExpSums, faint: float) -> Slopes:
        offset = torch.full_like(sums.peak, 0.01) if is_general else None
        return Slopes(sums.peak, faint - sums.total.clamp(min=0.5).log(), offset)

    tally = Tally()
    if is_general:
        tally = Tally._make([*like.new_zeros(4, m), like.new_zeros(n), like.new_ones(m)])
        found |= {f"sums of {name}": x for name, x in tally._asdict().items()}
    rows, columns = ExpSums.of_nothing(m, like), ExpSums.of_nothing(n, like)
    kernel.softmax_sums(block, rows, columns, tally)
    for name, sums in (("row sums", rows), ("column sums", columns)):
        found[name] = torch.where(sums.total > 0, sums.peak + sums.total.log(), 0)

    owned, both = found["owned logits"].cos(), (slopes(rows, 0.0), slopes(columns, 0.0))
    kernel.softmax_gradients(block, *both, owned, -2.0, new_sinks("softmax"))
    found["sigmoid sums"] = kernel.sigmoid(block, -like, Tally(), new_sinks("sigmoid"))

    # As retrieval calls it, and too faint for a float16 slab's first guess of its unit.
    block, rows = replace(block, drop_matches=True), ExpSums.of_nothing(m, like)
    kernel.softmax_sums(block, rows, None, Tally())
    found["one-way sums"] = rows.total * rows.peak.exp()
    faint = slopes(rows, _FAINT)._replace(offset=None)
    kernel.softmax_gradients(block, faint, None, owned * math.exp(_FAINT), 0.0, new_sinks("faint"))
    found["losses without a gradient"] = kernel.sigmoid(block, -like, Tally(), None)
    return found
