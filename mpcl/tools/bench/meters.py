"""Clocks and memory gauges for one turn of one contender."""

import contextlib
import ctypes
import itertools
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from mpcl.comm import Peers, all_max, metered

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Turn(NamedTuple):
    """Figures per call, each the largest over the ranks."""

    seconds: float
    cpu_seconds: float
    peak_bytes: float  # NaN where the system does not tell
    bytes_sent: float
    seconds_waited: float


def take_turn(step: Callable[[], object], calls: int, peers: Peers, device: torch.device) -> Turn:
    before = _reset_peak(device)
    all_max(peers, torch.zeros(1, device=device))  # ranks start together
    _synchronize(device)
    with metered() as traffic:
        start, cpu_start = time.perf_counter(), time.process_time()
        for _ in range(calls):
            step()
        _synchronize(device)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    turn = Turn(
        seconds / calls,
        cpu_seconds / calls,
        _peak(device) - before,
        traffic.bytes_sent / calls,
        traffic.seconds_waited / calls,
    )
    return Turn(*all_max(peers, torch.tensor(turn, dtype=torch.float64, device=device)).tolist())


def seconds(step: Callable[[], object], device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    step()
    _synchronize(device)
    return time.perf_counter() - start


def peak_tensor_bytes(step: Callable[[], object], device: torch.device) -> float:
    """The most that torch's allocator has handed out at one time, beyond what it had before."""
    if device.type == "cuda":
        before = _reset_peak(device)
        step()
        return _peak(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def keep_freed_memory() -> None:
    """Make glibc reuse memory, as a GPU's allocator does, and not fault it in on each step."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def free_bytes(device: torch.device) -> float:
    """The host's available memory. A GPU needs no estimate: running out of it only raises."""
    free = _kibibytes("/proc/meminfo", "MemAvailable") if device.type == "cpu" else torch.nan
    return free if free >= 0 else torch.inf


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _reset_peak(device: torch.device) -> float:
    """Returns the bytes now in use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device)
    try:
        # Memory that the allocator kept from the last contender would be reused unseen.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, TypeError):
        return torch.nan
    return _peak(device)


def _peak(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return _kibibytes("/proc/self/status", "VmHWM")


def _kibibytes(path: str, field: str) -> float:
    """A field of a Linux status file, in bytes."""
    try:
        found = re.search(rf"^{field}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return torch.nan
    return 1024 * int(found[1]) if found else torch.nan
