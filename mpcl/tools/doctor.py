"""Print this machine's versions, devices and back ends, and the problems found."""

import argparse
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

import mpcl
from mpcl.kernels import choose_kernel
from mpcl.train.apex import find_apex

# Each optional package, and the module that must import if it is installed.
PACKAGES = {
    "megatron-core": "megatron.core",
    "deepspeed": "deepspeed",
    "triton": "triton",
    "transformers": "transformers",
    "nemo_toolkit": "nemo",
}
# The newest version of each framework that mpcl's tests run on.
TESTED = {
    "torch": "2.13.0",
    "triton": "3.9.0",
    "megatron-core": "0.21.0",
    "megatron-bridge": "0.8.0",
    "deepspeed": "0.20.3",
    "accelerate": "1.16.0",
    "transformers": "5.27.1",
    "sentence-transformers": "6.3.0",
    "lightning": "2.6.6",
    "open_clip_torch": "4.3.0",
    "nemo_toolkit": "2.7.3",
    "nemo-automodel": "0.7.0",
}
_IMPORT_SECONDS = 120
_ENOUGH_SHARED_MEMORY = 2**30

Section = Iterator[tuple[str, str]]


def main(argv: Sequence[str]) -> int:
    argparse.ArgumentParser(prog="mpcl doctor", description=__doc__).parse_args(argv)
    sections = {"Versions": _versions(), "Devices": _devices(), "Back ends": _back_ends()}
    for title, section in sections.items():
        print(title)
        for name, finding in section:
            print(f"  {name:<23}{finding}", flush=True)
    problems = [*_package_problems(), *_device_problems(), *_launch_problems()]
    print("Problems" if problems else "No problems found. `mpcl check` tests the cluster itself.")
    for problem in problems:
        print(f"  - {problem}")
    return 1 if problems else 0


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        # Its name in NVIDIA's containers and beside torch's nightly builds.
        return _version("pytorch-triton") if package == "triton" else None


def _with_note(package: str, version: str) -> str:
    # What follows "+" names a build, and would count as newer than the release.
    is_newer = TorchVersion(version.partition("+")[0]) > TESTED[package]
    return version + is_newer * f" (newer than {TESTED[package]}, the newest that mpcl has tested)"


def _versions() -> Section:
    yield "mpcl", mpcl.__version__
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    for package in TESTED:
        version = _version(package)
        finding = _with_note(package, version) if version else "not installed"
        yield package, finding + f", built with {cuda}" * (package == "torch")
    yield "apex", find_apex().value


def _gpus() -> int:
    # NVML counts GPUs even where the driver is too old to use them.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _shared_memory() -> int | None:
    return shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None


def _devices() -> Section:
    yield "cpu", f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    for index in range(_gpus()):
        gpu = torch.cuda.get_device_properties(index)
        memory = gpu.total_memory / 2**30
        yield f"cuda:{index}", f"{gpu.name}, {memory:.0f} GiB, sm_{gpu.major}{gpu.minor}"
    if not _gpus():
        yield "cuda", "no GPU"
    if size := _shared_memory():
        yield "/dev/shm", f"{size / 2**20:,.0f} MiB"
    yield "interfaces", ", ".join(_interfaces())


def _back_ends() -> Section:
    yield "gloo", "available" if dist.is_gloo_available() else "not in this torch"
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
    yield "nccl", nccl or "not in this torch"
    device = torch.device("cuda", 0) if _gpus() else torch.device("cpu")
    kernel = choose_kernel("auto", device, torch.bfloat16).__name__.removesuffix("Kernel")
    yield "loss kernels", f"{kernel.lower()}, for bfloat16 on {device}"
    for program in ("pdsh", "ssh", "srun"):
        yield program, shutil.which(program) or "not found"


def _package_problems() -> Iterator[str]:
    if (apex := find_apex()).is_problem:
        yield f"The installed apex is {apex.value}"
    requirements = metadata.requires("mpcl") if _version("mpcl") else None
    floors = re.findall(r"^([\w-]+)>=([\w.]+)", "\n".join(requirements or []), re.MULTILINE)
    for package, floor in dict(floors).items():
        # It orders any package's versions as pip does, pre-releases included.
        if (found := _version(package)) and TorchVersion(found) < floor:
            yield f"{package} {found} is too old. Run: pip install '{package}>={floor}'"
    for package, module in PACKAGES.items():
        if _version(package) and (cause := _import_error(module)):
            yield f"{package} is installed, but `import {module}` fails: {cause}"


def _import_error(module: str) -> str | None:
    """In another process, because a build for another torch may crash it."""
    command = [sys.executable, "-c", f"import {module}"]
    try:
        result = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_IMPORT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish in {_IMPORT_SECONDS} s"
    if result.returncode == 0:
        return None
    return result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"


def _device_problems() -> Iterator[str]:
    if not _gpus():
        if os.path.exists("/dev/nvidia0") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            yield (
                "This machine has an NVIDIA GPU that torch cannot use. Check CUDA_VISIBLE_DEVICES, "
                "and install a torch built for the CUDA version that `nvidia-smi` shows."
            )
        return
    if not dist.is_nccl_available():
        yield "This torch has no NCCL, which jobs on GPUs need. Install an official Linux build."
    if (size := _shared_memory()) and size < _ENOUGH_SHARED_MEMORY:
        yield (
            f"/dev/shm has only {size / 2**20:.0f} MiB, too little for NCCL and data workers. "
            "Start the container with --ipc=host or a larger --shm-size."
        )
    if os.environ.get("TRITON_INTERPRET") == "1":
        yield "TRITON_INTERPRET=1 runs GPU kernels in a slow interpreter. Unset it."


def _interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def _launch_problems() -> Iterator[str]:
    present = _interfaces()
    gloo, nccl = (os.environ.get(f"{name}_SOCKET_IFNAME", "") for name in ("GLOO", "NCCL"))
    # Gloo needs every name. NCCL needs one prefix to match, or one name after "="; "^" excludes.
    names = tuple(nccl.removeprefix("=").split(","))
    matches = [n for n in present if (n in names if nccl.startswith("=") else n.startswith(names))]
    for library, value, found in (
        ("GLOO", gloo, set(gloo.split(",")) <= set(present)),
        ("NCCL", nccl, nccl.startswith("^") or bool(matches)),
    ):
        if value and not found:
            yield (
                f"{library}_SOCKET_IFNAME={value} is not an interface of this machine. "
                f"Choose from: {', '.join(present)}"
            )
    for folder in dict.fromkeys([Path.home(), Path.cwd()]):
        file = folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env")
        if os.path.isfile(file) and os.access(file, os.R_OK):
            for number, line in enumerate(file.read_bytes().splitlines(), start=1):
                if b"=" not in line:
                    yield f"{file}:{number}: the deepspeed runner needs NAME=value on every line."
