"""Measure each loss's forward and backward time and peak memory, beside its peers.

Every result is checked against the dense float64 definition before it is timed. Under a launcher
the rows are split over the ranks, and each exchange's traffic is reported too.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

import mpcl
from mpcl.comm import Peers, resolve
from mpcl.kernels import ROUTES, choose_kernel, choose_route, forced_route, processor
from mpcl.tools.bench import report
from mpcl.tools.bench.cases import CASES
from mpcl.tools.bench.contenders import FAMILIES, line_up
from mpcl.tools.bench.contest import Contest, Setting


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        device = _device(options.device)
        options.dtype = getattr(torch, options.dtype or _DEFAULT_DTYPES[device.type])
        _check(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    route = forced_route(options.route) if options.route else contextlib.nullcontext()
    with _ranks(device) as peers, route:
        machine = _machine(device, options.dtype)
        title, contests = ", ".join(f"{key}: {x}" for key, x in machine.items()), []
        _say(peers, title)
        for results in _contests(options, device, peers):
            contests.append(results)
            _say(peers, "\n".join(report.table(results)))
            if peers.rank == 0:  # after each contest, so that an interrupted run keeps its results
                everything = {"machine": machine, "results": [*itertools.chain(*contests)]}
                (options.output / "bench.json").write_text(json.dumps(everything, indent=1))
    if peers.rank == 0 and contests:
        print(f"\nWrote {options.output / 'bench.json'}")
        try:
            report.plot(contests, title, options.output / "bench.png")
            print(f"Wrote {options.output / 'bench.png'}")
        except ImportError:
            print("No plot: install matplotlib to get one.")
    if not contests:
        print("mpcl bench: nothing to measure. Widen --only, or install the peer.", file=sys.stderr)
    ours = (r for r in itertools.chain(*contests) if r["contender"].startswith("mpcl"))
    return 1 if not contests or any(record["problem"] for record in ours) else 0


_DEFAULT_DTYPES = {"cpu": "float32", "cuda": "bfloat16"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mpcl bench", description=__doc__)
    add = parser.add_argument
    add("--losses", nargs="+", choices=CASES, default=["clip", "siglip", "retrieval", "swav"])
    add("--rows", nargs="+", type=int, metavar="N", help="global batch sizes (default: by loss)")
    add("--width", type=int, default=512, help="of the features (512)")
    add("--scale", type=float, default=100.0, help="logit_scale (100)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="float32; bfloat16 on a GPU")
    add("--device", choices=_DEFAULT_DTYPES, help="default: cuda if there is a GPU")
    add("--threads", nargs="+", type=int, metavar="N", help="per rank (default: torch's)")
    add("--route", choices=ROUTES, help="force the torch back end's matrix product")
    add("--only", nargs="+", metavar="NAME", help=f"any of {', '.join(FAMILIES)}, or a row's name")
    add("--repeats", type=int, default=3, help="turns of each contender (3)")
    add("--output", type=Path, default=Path("runs/bench"), help="a folder (runs/bench)")
    add("--local_rank", help=argparse.SUPPRESS)  # from the deepspeed runner
    return parser


def _check(options: argparse.Namespace) -> None:
    for name in ("rows", "width", "threads", "repeats"):
        value = getattr(options, name)
        if value is not None and min(value if isinstance(value, list) else [value]) < 1:
            raise ValueError(f"--{name} must be 1 or more")
    if not 0 < options.scale < torch.inf:
        raise ValueError("--scale must be a positive number")
    for name in options.only or ():
        if name.partition(" ")[0] not in FAMILIES:
            raise ValueError(f"--only knows no {name!r}; choose from {', '.join(FAMILIES)}")
    size = int(os.environ.get("WORLD_SIZE", 1))
    for rows in options.rows or ():
        if rows % size or rows < 2:
            raise ValueError(f"--rows {rows} must be 2 or more, and split evenly on {size} rank(s)")
    if options.route and not ROUTES[options.route].takes(options.dtype):
        raise ValueError(f"--route {options.route} cannot take {options.dtype} in this torch")
    options.output.mkdir(parents=True, exist_ok=True)


def _device(kind: str | None) -> torch.device:
    gpus, index = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if kind == "cpu" or not (kind or gpus):
        return torch.device("cpu")
    if index >= gpus:
        raise ValueError(f"GPU {index} is needed, but this node shows {gpus}. Pass --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextlib.contextmanager
def _ranks(device: torch.device) -> Iterator[Peers]:
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if starts:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield resolve(None)
    if starts:
        dist.destroy_process_group()


def _contests(
    options: argparse.Namespace, device: torch.device, peers: Peers
) -> Iterator[list[report.Record]]:
    threads = options.threads or [torch.get_num_threads()]
    for loss in options.losses:
        chosen = [
            contender
            for contender in line_up(CASES[loss], peers, device)
            if not options.only or {contender.name, contender.family} & set(options.only)
        ]
        default_rows = -(-CASES[loss].default_rows // peers.size) * peers.size
        for rows in (options.rows or [default_rows]) if chosen else ():
            torch.set_num_threads(threads[0])
            shape = (rows, options.width, options.scale, options.dtype)
            contest = Contest(Setting(loss, *shape, device, peers), chosen)
            for count in threads:
                torch.set_num_threads(count)
                contest.time(options.repeats)
                yield report.records(contest)
            del contest


def _machine(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", processor())
    name = model[1] if model else "cpu"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else name,
        "mpcl": mpcl.__version__,
        "torch": str(torch.__version__),
        "back end": choose_kernel("auto", device, dtype).__name__.removesuffix("Kernel").lower(),
        "route": choose_route(device, dtype).name,
    }


def _say(peers: Peers, text: str) -> None:
    if peers.rank == 0:
        print(text, flush=True)
