"""The tile shapes of `tile_program`, by GPU generation.

The choice is fixed, since one by timing would not repeat. No shape spills a register. The first of
each list is used; `make gpu-check` times the others beside it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from mpcl.kernels.triton_tile import LOGSUMEXP, SIGMOID_LOSS, SOFTMAX_BACKWARD


class Config(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    TMA: bool = False


def _tma(block_m: int, block_n: int, num_warps: int, num_stages: int) -> Config:
    return Config(block_m, block_n, 64, num_warps, num_stages, TMA=True)


# For half precision without HAS_OPTIONS. These small tiles fit any GPU's shared memory, and two
# of them share a multiprocessor, so that one's epilogue overlaps the other's matmul.
_SMALL = {
    LOGSUMEXP.value: Config(64, 128, 64, 4, 3),
    SOFTMAX_BACKWARD.value: Config(64, 128, 64, 4, 3),
    SIGMOID_LOSS.value: Config(128, 64, 64, 8, 3),
}
# Large tiles read less from L2. By the major compute capability.
_LARGE = {
    9: {
        LOGSUMEXP.value: [_tma(256, 128, 8, 3), _tma(128, 128, 4, 3)],
        SOFTMAX_BACKWARD.value: [_tma(128, 128, 8, 4), _tma(128, 64, 4, 4)],
        SIGMOID_LOSS.value: [_tma(256, 64, 8, 4), _tma(128, 64, 4, 4)],
    },
    10: {
        LOGSUMEXP.value: [_tma(128, 128, 8, 3), _tma(128, 64, 8, 4)],
        SOFTMAX_BACKWARD.value: [_tma(128, 64, 8, 4), _tma(64, 128, 8, 4)],
        SIGMOID_LOSS.value: [_tma(128, 64, 8, 4), _tma(64, 128, 8, 4)],
    },
}
MOST_CANDIDATES = 3
_forced: list[int] = []


def candidates(major: int, dtype: torch.dtype, epilogue: int, has_options: bool) -> list[Config]:
    if dtype == torch.float32:
        return [Config(128, 32 if has_options else 64, 32, 8, 2)]
    if has_options:
        return [Config(64, 64, 64, 8 if epilogue == SIGMOID_LOSS.value else 4, 3)]
    return [*_LARGE.get(major, {}).get(epilogue, ()), _SMALL[epilogue]]


def choose_config(features: torch.Tensor, epilogue: int, has_options: bool) -> Config:
    configs = candidates(generation(features.device), features.dtype, epilogue, has_options)
    return configs[min(_forced[-1], len(configs) - 1) if _forced else 0]


def generation(device: torch.device) -> int:
    """The major compute capability. The interpreter runs Hopper's shapes."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9


@contextmanager
def forced_candidate(index: int) -> Iterator[None]:
    """For benchmarks and tests: take this entry of each list, or the last of a shorter one."""
    _forced.append(index)
    try:
        yield
    finally:
        _forced.pop()
