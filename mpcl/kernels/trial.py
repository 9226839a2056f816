"""Compares a kernel with the torch back end in float64, on a small input that takes every path."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mpcl.kernels.interface import (
    Block,
    Grads,
    Kernel,
    Labels,
    LogitSums,
    Lse,
    Operand,
    Runs,
    Softmax,
    compute_dtype,
)
from mpcl.kernels.matmul import full_precision
from mpcl.kernels.torch_kernel import TorchKernel

# More than one tile each way, with ragged edges, and more steps along the width than stages.
_ROWS, _COLUMNS, _WIDTH = 261, 267, 264
# Above float16's rounding of the gradient. A miscompiled kernel is off by far more.
_TOLERANCE = 5e-3
# A log-weight that makes the gradient too small for a float16 slab's first guess of its scale.
_TINY = -30.0


def disagreement(kernel: type[Kernel], device: torch.device, dtype: torch.dtype) -> str | None:
    """Names the first result that differs, if any does."""
    with torch.no_grad(), full_precision():
        for has_options in (False, True):
            found = results(kernel, sample_block(has_options, dtype, device), has_options)
            block = sample_block(has_options, torch.float64, torch.device("cpu"))
            for name, expected in results(TorchKernel, block, has_options).items():
                error = (found[name].cpu() - expected).norm()
                if not error <= _TOLERANCE * expected.norm():
                    return f"its {name} differ from the torch back end's by {error:.3g}"
    return None


def sample_block(has_options: bool, dtype: torch.dtype, device: torch.device) -> Block:
    """Its features are sixteenths, so every dtype holds them and their dot products exactly."""
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").to(device)

    a, b = (integers(-4, 5, rows, _WIDTH).to(dtype) / 16 for rows in (_ROWS, _COLUMNS))
    scale = a.new_full((), 3.0, dtype=compute_dtype(dtype))
    # Runs of two, or of one to three. The block holds only some of their columns.
    lengths = torch.arange(_ROWS, device=device) % 3 + 1 if has_options else None
    labels = Labels(Runs(_ROWS, 2 * _ROWS, device, lengths), range(40, 275), 7)
    block = Block(Operand(a), Operand(b), scale, labels)
    if not has_options:
        return block
    ids = [(integers(0, 50, _ROWS) << bit, integers(0, 50, _COLUMNS) << bit) for bit in (0, 40)]
    return replace(block, ids=ids, threshold=integers(2, 9, _ROWS).to(scale.dtype) / 8)


def results(kernel_type: type[Kernel], block: Block, has_options: bool) -> dict[str, Tensor]:
    """Everything that the kernel's methods compute, by name."""
    m, n, like, runs = len(block.a), len(block.b), block.scale, block.labels.runs
    kernel, label_logits = kernel_type(block.a.features), like.new_zeros(runs.columns)
    block = replace(block, labels=block.labels._replace(logits=label_logits))
    found = {"label logits": label_logits}

    def new_grads(name: str) -> Grads:
        grads = Grads(*(like.new_zeros(x.features.shape) for x in (block.a, block.b)))
        found.update({f"{name} gradients of {side}": x for side, x in grads._asdict().items()})
        return grads

    def softmax(lse: Lse, log_weight: float) -> Softmax:
        offset = torch.full_like(lse.max, 0.01) if has_options else None
        return Softmax(lse.max, log_weight - lse.sum.clamp(min=0.5).log(), offset)

    sums = LogitSums()
    if has_options:
        sums = LogitSums._make([*like.new_zeros(4, m), like.new_zeros(n), like.new_ones(m)])
        found |= {f"sums in {name}": x for name, x in sums._asdict().items()}
    rows, columns = Lse.empty([m], like), Lse.empty([n], like)
    kernel.logsumexp(block, rows, columns, sums)
    for name, lse in (("row sums", rows), ("column sums", columns)):
        found[name] = torch.where(lse.sum > 0, lse.max + lse.sum.log(), 0)

    twice = Lse(*(torch.stack([x, x]) for x in rows))
    entropy = kernel.cross_entropy(torch.stack([label_logits, label_logits + 5]), twice, runs)
    found["cross-entropies"], found["label derivatives"] = entropy.loss, entropy.label_grad
    found["softmax weights"] = (entropy.softmax.log_weight - entropy.softmax.max).exp()

    label_grad, both = label_logits.cos(), (softmax(rows, 0.0), softmax(columns, 0.0))
    kernel.softmax_backward(block, *both, label_grad, -2.0, new_grads("softmax"))
    found["sigmoid sums"] = kernel.sigmoid_loss(block, -like, LogitSums(), new_grads("sigmoid"))

    # In one direction, as retrieval calls it.
    block, rows = replace(block, drop_matches=True), Lse.empty([m], like)
    kernel.logsumexp(block, rows, None, LogitSums())
    found["one-way sums"] = rows.sum * rows.max.exp()
    tiny = softmax(rows, _TINY)._replace(offset=None)
    kernel.softmax_backward(block, tiny, None, label_grad * math.exp(_TINY), 0.0, new_grads("tiny"))
    found["losses without a gradient"] = kernel.sigmoid_loss(block, -like, LogitSums(), None)[0]
    return found
