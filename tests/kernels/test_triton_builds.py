"""Every configuration that ships compiles well for the A100, the H100 and the B200."""

import pytest
import torch

from mpcl.kernels import Block, Owners, trial
from mpcl.kernels.triton_kernel import TritonKernel
from tests.kernels.contract import DTYPES
from tests.kernels.triton_builds import build, compiled, launches, shipped_launches

TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
# What a block may have on the smallest of these generations' GPUs, such as the A10 and the L4.
SHARED_BYTES = 99 * 1024


def faults(result, architecture):
    checks = {
        "spills": result.spilled_bytes > 0,
        "shared memory": result.shared_bytes > SHARED_BYTES,
        "no tensor cores": TENSOR_CORES[architecture] not in result.ptx,
        "no pipelining": "cp.async" not in result.ptx,
        "adds floats atomically": "add.f32"
        in "".join(x for x in result.ptx.split() if "atom." in x),
    }
    return [name for name, is_found in checks.items() if is_found]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TENSOR_CORES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_configuration(dtype, architecture):
    shipped = shipped_launches(dtype)
    assert len(shipped) == 6
    for key, arguments in shipped.items():
        assert not faults(build(arguments, architecture), architecture), key


@pytest.mark.slow
def test_a_bad_configuration_is_caught():
    arguments = shipped_launches(torch.bfloat16)[1, False]
    too_large = arguments | {"maxnreg": 64, "num_stages": 6}
    assert faults(build(too_large, 80), 90) == ["spills", "shared memory", "no tensor cores"]


def test_no_shape_or_alignment_needs_another_build():
    """So the builds that are checked above, and by the trial, are the only ones that run."""
    builds = set()
    for m, n, width, start in ((1, 1, 1, 0), (16, 32, 64, 1), (17, 3, 100, -16)):
        a, b = (torch.ones(rows, width + 1, dtype=torch.bfloat16)[:, 1:] for rows in (m, n))
        block = Block(a, b, torch.ones(2)[start % 2], Owners(start, torch.zeros(m + 1).long()[1:]))
        for arguments in launches(lambda block=block: trial.results(TritonKernel, block, False)):
            if arguments["EPILOGUE"] == 1:
                builds.add(compiled(arguments, 90).hash)
    assert builds == {compiled(shipped_launches(torch.bfloat16)[1, False], 90).hash}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_host_never_reads_a_value(dtype):
    block = trial.sample_block(True, dtype, torch.device("meta"))  # where a read would raise
    assert launches(lambda: trial.results(TritonKernel, block, True))
