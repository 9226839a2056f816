"""Every configuration that ships compiles well for the A100, the H100 and the B200."""

import itertools
import multiprocessing

import pytest
import torch

from mpcl.kernels import Block, Labels, Operand, Runs, trial
from mpcl.kernels.triton_kernel import TritonKernel
from mpcl.kernels.triton_tile import tile_program
from tests.kernels.contract import CPU, DTYPES
from tests.kernels.triton_builds import build, compiled, launches, shipped_launches

TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
# What a block may have. Ampere's shapes also serve the smallest GPUs, such as the A10 and the L4.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


def faults(launch, architecture, judged_as=None):
    result, architecture = build(launch, architecture), judged_as or architecture
    atomics = "".join(x for x in result.ptx.split() if "atom." in x)
    checks = {
        "spills": result.stack_bytes > 0,
        "shared memory": result.shared_bytes > SHARED_BYTES[architecture],
        "adds floats atomically": "add.f32" in atomics,
    }
    if launch.program is tile_program:
        loads = "cp.async.bulk.tensor" if launch.kwargs["TMA"] else "cp.async"
        checks["no tensor cores"] = TENSOR_CORES[architecture] not in result.ptx
        checks["no asynchronous loads"] = loads not in result.ptx
    return [name for name, is_found in checks.items() if is_found]


def softmax_backward(launches):
    return [x for x in launches if x.kwargs.get("EPILOGUE") == 1 and not x.kwargs["HAS_OPTIONS"]]


def faulty_configurations(architecture, dtype):
    shipped = shipped_launches(dtype, architecture)
    has_large_tiles = architecture > 80 and dtype != torch.float32
    assert sum(x.program is tile_program for x in shipped.values()) == 6 + 6 * has_large_tiles
    return {key: x for key, launch in shipped.items() if (x := faults(launch, architecture))}


@pytest.mark.slow
def test_every_configuration():
    targets = list(itertools.product(sorted(TENSOR_CORES, reverse=True), DTYPES))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        found = pool.starmap(faulty_configurations, targets, chunksize=1)
    assert not {target: x for target, x in zip(targets, found, strict=True) if x}


@pytest.mark.slow
def test_a_bad_configuration_is_caught():
    (launch,) = softmax_backward(shipped_launches(torch.bfloat16, 80).values())
    too_large = launch._replace(kwargs=launch.kwargs | {"maxnreg": 64, "num_stages": 12})
    assert faults(too_large, 80, judged_as=90) == ["spills", "shared memory", "no tensor cores"]


def test_no_shape_or_alignment_needs_another_build():
    """So the tile's builds that are checked above, and by the trial, are the only ones that run."""
    builds = set()
    for m, n, width, start in ((1, 1, 1, 0), (16, 32, 64, 1), (17, 3, 100, 2)):
        a, b = (torch.ones(rows, width + 1, dtype=torch.bfloat16)[:, 1:] for rows in (m, n))
        lengths = torch.ones(m + 1).long()[1:] if start else None
        labels = Labels(Runs(m, m, CPU, lengths), range(1), start)
        block = Block(Operand(a), Operand(b), torch.ones(2)[start % 2], labels)
        made = launches(lambda block=block: trial.results(TritonKernel, block, False))
        builds |= {compiled(launch, 90).hash for launch in softmax_backward(made)}
    shipped = softmax_backward(shipped_launches(torch.bfloat16, 90).values())[0]
    assert builds == {compiled(shipped, 90).hash}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_host_never_reads_a_value(dtype):
    block = trial.sample_block(True, dtype, torch.device("meta"))  # where a read would raise
    assert launches(lambda: trial.results(TritonKernel, block, True))
