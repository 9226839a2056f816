"""Compiles what the Triton back end would launch, for a GPU that need not be there."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from mpcl.kernels import trial, triton_kernel
from mpcl.kernels.triton_program import tile_program


class Build(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


class CompileOnlyDriver:
    """Tells Triton which GPU to compile for. Each architecture has its own cache of builds."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def launches(work):
    """The arguments of each launch that `work` makes. Nothing runs."""
    made = []
    with mock.patch.object(triton_kernel, "_launch", lambda _, arguments: made.append(arguments)):
        work()
    return made


def shipped_launches(dtype):
    """One launch of each configuration, by its epilogue and whether it is the general one."""

    def work():
        for is_general in (False, True):
            block = trial.sample_block(is_general, dtype, torch.device("cpu"))
            trial.results(triton_kernel.TritonKernel, block, is_general)

    return {(launch["EPILOGUE"], launch["GENERAL"]): launch for launch in launches(work)}


def compiled(arguments, architecture):
    """Through Triton's own launch path, so with the specialisation that a GPU would get."""
    with mock.patch.object(triton.runtime.driver, "_active", CompileOnlyDriver(architecture)):
        return tile_program.warmup(grid=(1,), **arguments)


def build(arguments, architecture):
    kernel = compiled(arguments, architecture)
    ptx = kernel.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "kernel.ptx"
        source.write_text(ptx)
        target = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
        command = [get_ptxas(architecture).path, "-v", "--fmad=false", f"--gpu-name={target}"]
        command += [source, "-o", source.with_suffix(".cubin")]
        log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    registers, spilled = (
        int(re.search(x, log)[1]) for x in (r"(\d+) registers", r"(\d+) bytes spill")
    )
    return Build(registers, spilled, kernel.metadata.shared, ptx)
