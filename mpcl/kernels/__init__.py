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
    Runs,
    Softmax,
    compute_dtype,
)
from mpcl.kernels.matmul import (
    HALF_DTYPES,
    ROUTES,
    choose_route,
    float32_products,
    forced_route,
    full_precision,
    margin_threshold,
    nan_unless_finite,
    processor,
    row_dots,
)
from mpcl.kernels.score_tiles import REDUCTIONS, Score, ScoreTiles, Side
from mpcl.kernels.swapped_cross_entropy import large_empty, swapped_cross_entropy
from mpcl.kernels.transport_plan import ABSENT, TransportPlan, column_peaks

__all__ = [
    "ABSENT",
    "BACKENDS",
    "HALF_DTYPES",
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
    "TransportPlan",
    "choose_kernel",
    "choose_route",
    "column_peaks",
    "compute_dtype",
    "dots",
    "float32_products",
    "forced_route",
    "full_precision",
    "large_empty",
    "margin_threshold",
    "nan_unless_finite",
    "processor",
    "row_dots",
    "swapped_cross_entropy",
]
