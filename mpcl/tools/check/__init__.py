"""Test a cluster's collectives, exchanges and losses against their dense definitions.

Each check runs on the world, and then on all data-parallel groups at once, with uneven rows. The
column `error` is the largest difference on any rank, relative to the tensor's largest element.
`GB/s` is the median over the ranks of the bytes sent, divided by the time of the whole operation
with its backward, handshake and copies. It is therefore below the link's rate.
"""

import argparse
import os
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from mpcl.comm import DEFAULT_TIMEOUT, Peers, gather_objects, resolve
from mpcl.tools.check.losses import LOSS_PROBES
from mpcl.tools.check.probe import Bench, Probe, worst_error
from mpcl.tools.check.traffic import TRAFFIC_PROBES

_ROW = "{:<14} {:<26} {:>8} {:>8} {:>7}  {}"


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="mpcl check", description=__doc__)
    parser.add_argument("--tp", type=_positive, default=1, help="tensor-parallel size")
    parser.add_argument("--pp", type=_positive, default=1, help="pipeline stages")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    parser.add_argument(
        "--payload", type=_positive, metavar="MIB", help="of a group; default: 256, or 8 on the CPU"
    )
    parser.add_argument(
        "--timeout", type=_positive, default=120, metavar="SECONDS", help="for each row (120)"
    )
    options = parser.parse_args(argv)
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size < 2:
        parser.error(
            "needs two ranks or more. Start it as you start a job: "
            "`torchrun --nproc-per-node 2 -m mpcl check` or `deepspeed --module mpcl check`."
        )
    if world_size % (options.tp * options.pp):
        parser.error(
            f"--tp {options.tp} times --pp {options.pp} must divide the {world_size} ranks"
        )
    try:
        device = _join(options.device)
        passed = _check_groups(options, device)
    except _StoppedError as error:
        # The other ranks may be anywhere, so nothing more is sent. The launcher ends them.
        print(error, file=sys.stderr, flush=True)
        return 1
    dist.destroy_process_group()
    return 0 if passed else 1


def data_parallel_ranks(world_size: int, tp: int, pp: int) -> list[list[int]]:
    """As Megatron and DeepSpeed lay ranks out: tensor-parallel ones adjacent, stages farthest."""
    return torch.arange(world_size).view(pp, -1, tp).transpose(1, 2).flatten(0, 1).tolist()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


class _StoppedError(Exception):
    """This rank cannot go on."""


@contextmanager
def _guarded(what: str, seconds: float) -> Iterator[None]:
    """Name the rank and the step if the block raises or hangs."""
    where = f"mpcl check: FAILED on rank {os.environ.get('RANK')} ({socket.gethostname()})"

    def give_up() -> None:
        print(f"{where}: {what} did not finish in {seconds:g} s", file=sys.stderr, flush=True)
        os._exit(1)  # A thread that is stuck in a collective cannot be interrupted.

    watchdog = threading.Timer(seconds, give_up)
    watchdog.start()
    try:
        yield
    except Exception as error:
        raise _StoppedError(f"{where}: {what} raised {type(error).__name__}: {error}") from error
    finally:
        watchdog.cancel()


def _join(kind: str | None) -> torch.device:
    with _guarded("joining the other ranks", DEFAULT_TIMEOUT):
        gpus, device = torch.cuda.device_count(), torch.device("cpu")
        # Too few GPUs is an error: a pass on gloo would say nothing about NCCL.
        if kind == "cuda" or (kind is None and gpus):
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            if device.index >= gpus:
                raise ValueError(
                    f"local rank {device.index} needs its own GPU, but this node shows {gpus}. "
                    "Start one rank for each GPU, or pass --device cpu."
                )
            torch.cuda.set_device(device)
        # The dense references are small, and the ranks of a node share its cores.
        torch.set_num_threads(1)
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(seconds=DEFAULT_TIMEOUT))
        return device


def _check_groups(options: argparse.Namespace, device: torch.device) -> bool:
    world = resolve(dist.group.WORLD)
    groups = {"world": world}
    layout = data_parallel_ranks(world.size, options.tp, options.pp)
    with _guarded("the first collective", options.timeout):
        hosts = set(gather_objects(world, socket.gethostname(), device))
        if 1 < len(layout) < world.size:
            groups["data-parallel"] = resolve(dist.new_subgroups_by_enumeration(layout)[0])
    _say(f"{world.size} ranks on {len(hosts)} host(s), {dist.get_backend()} on {device.type}")
    if len(layout) > 1:
        _say(f"{len(layout)} data-parallel groups of {len(layout[0])} rank(s), such as {layout[0]}")
    _say(_ROW.format("group", "check", "error", "limit", "GB/s", "result"))
    payload_bytes = (options.payload or (256 if device.type == "cuda" else 8)) * 2**20
    results = []
    for name, peers in groups.items():
        for probe in TRAFFIC_PROBES + LOSS_PROBES:
            with _guarded(f"{probe.name} on the {name} group", options.timeout):
                results.append(_run(probe, Bench(peers, device, payload_bytes), name, world))
    failed, count = results.count(False), len(results)
    _say(f"{failed} of {count} checks FAILED" if failed else f"All {count} checks passed")
    # A launcher ends all ranks when one fails, so none may leave before rank 0 has printed.
    with _guarded("the last collective", options.timeout):
        gather_objects(world, None, device)
    return not failed


def _run(probe: Probe, bench: Bench, group_name: str, world: Peers) -> bool:
    own_error = max(worst_error(probe.run(bench)) for _ in range(probe.runs))
    reports = gather_objects(world, [own_error, bench.bytes_per_second], bench.device)
    errors = [error for error, _ in reports]
    wrong = [rank for rank, error in enumerate(errors) if error > probe.limit]
    speeds = sorted(speed for _, speed in reports if speed)
    speed = f"{speeds[len(speeds) // 2] / 1e9:.2f}" if speeds else ""
    worst, limit = (f"{x:.1e}" if x else "0" for x in (max(errors), probe.limit))
    result = f"FAILED on {world.name(wrong)}" if wrong else "ok"
    _say(_ROW.format(group_name, probe.name, worst, limit, speed, result))
    # The report itself crossed the links under test.
    return not wrong and own_error <= probe.limit


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
