"""The matrix products of the torch back end, always accumulated in the compute dtype."""

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**18


def product(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """a @ b.T, in the dtype of `out`."""
    return torch.mm(a.to(out.dtype), b.to(out.dtype).T, out=out)


def add_product(sink: Tensor, gradient: Tensor, features: Tensor) -> None:
    sink.addmm_(gradient, features.to(sink.dtype))


def row_dots(x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """(x * y).sum(1) in `dtype`, without a temporary of their size."""
    rows = max(1, _CHUNK_ELEMENTS // x.shape[1]) if x.device.type == "cpu" else 2**14
    chunks = zip(x.split(rows), y.split(rows), strict=True)
    return torch.cat([(p.to(dtype) * q.to(dtype)).sum(1) for p, q in chunks])
