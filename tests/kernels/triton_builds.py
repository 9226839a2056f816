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

from mpcl.kernels import trial, triton_configs, triton_kernel
from mpcl.kernels.triton_tile import tile_program


class Build(NamedTuple):
    stack_bytes: int  # where spilled registers go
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


class Launch(NamedTuple):
    program: object
    args: tuple
    kwargs: dict


def launches(work, architecture=90):
    """Each launch that `work` would make on that GPU. Nothing runs."""
    made = []

    def record(program, grid, *args, **kwargs):
        made.append(Launch(program, args, kwargs))

    with (
        mock.patch.object(triton_kernel, "_launch", record),
        mock.patch.object(triton_configs, "generation", lambda _: architecture // 10),
    ):
        work()
    return made


def shipped_launches(dtype, architecture):
    """One launch of each small program, and of each configuration of the tile's."""

    def work():
        for candidate in range(triton_configs.MOST_CANDIDATES):
            for has_options in (False, True):
                block = trial.sample_block(has_options, dtype, torch.device("cpu"))
                with triton_configs.forced_candidate(candidate):
                    trial.results(triton_kernel.TritonKernel, block, has_options)

    def key(launch):
        if launch.program is not tile_program:
            return launch.program.__name__
        return tuple(
            launch.kwargs[x] for x in ("EPILOGUE", "HAS_OPTIONS", *triton_configs.Config._fields)
        )

    return {key(launch): launch for launch in launches(work, architecture)}


def compiled(launch, architecture):
    """Through Triton's own launch path, so with the specialisation that a GPU would get."""
    with mock.patch.object(triton.runtime.driver, "_active", CompileOnlyDriver(architecture)):
        return launch.program.warmup(
            *launch.args, grid=(1,), **launch.kwargs, **triton_kernel.COMPILE_OPTIONS
        )


def build(launch, architecture):
    kernel = compiled(launch, architecture)
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder) / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    stack_bytes = int(re.search(r"STACK:(\d+)", usage)[1])
    return Build(stack_bytes, kernel.metadata.shared, kernel.asm["ptx"])
