"""The arithmetic of one block of logits, tile by tile. Knows nothing of ranks."""

from mpcl.kernels.backends import BACKENDS, choose_kernel
from mpcl.kernels.dots import dots
from mpcl.kernels.interface import (
    Block,
    CrossEntropy,
    Grads,
    Kernel,
    Labels,
    LogitSums,
    Lse,
    Operand,
    Softmax,
    compute_dtype,
)
from mpcl.kernels.matmul import (
    ROUTES,
    choose_route,
    forced_route,
    processor,
    row_dots,
)
from mpcl.kernels.precision import full_precision
from mpcl.kernels.runs import Runs
from mpcl.kernels.score_tiles import REDUCTIONS, Score, ScoreTiles, Side
from mpcl.kernels.swapped_cross_entropy import large_empty, swapped_cross_entropy

__all__ = [
    "BACKENDS",
    "REDUCTIONS",
    "ROUTES",
    "Block",
    "CrossEntropy",
    "Grads",
    "Kernel",
    "Labels",
    "LogitSums",
    "Lse",
    "Operand",
    "Runs",
    "Score",
    "ScoreTiles",
    "Side",
    "Softmax",
    "choose_kernel",
    "choose_route",
    "compute_dtype",
    "dots",
    "forced_route",
    "full_precision",
    "large_empty",
    "processor",
    "row_dots",
    "swapped_cross_entropy",
]
