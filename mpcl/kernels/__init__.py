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
from mpcl.kernels.matmul import ROUTES, choose_route, forced_route, processor, row_dots

__all__ = [
    "BACKENDS",
    "ROUTES",
    "Block",
    "ExpSums",
    "Kernel",
    "Owners",
    "Sinks",
    "Slopes",
    "Tally",
    "choose_kernel",
    "choose_route",
    "compute_dtype",
    "forced_route",
    "processor",
    "row_dots",
]
