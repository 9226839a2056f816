"""The arithmetic of one block of logits, tile by tile. Knows nothing of ranks."""

from mpcl.kernels.backends import BACKENDS, choose_kernel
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
from mpcl.kernels.matmul import row_dots

__all__ = [
    "BACKENDS",
    "Block",
    "ExpSums",
    "Kernel",
    "Owners",
    "Sinks",
    "Slopes",
    "Tally",
    "choose_kernel",
    "compute_dtype",
    "row_dots",
]
