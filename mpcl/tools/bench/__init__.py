"""Measure each loss's forward and backward time and peak memory, beside its peers.

Every result is checked against the dense float64 definition before it is timed. Under a launcher
the rows are split over the ranks, and each exchange's traffic is reported too. With --step, it
measures a whole training step on one process, beside plain gradient accumulation.

Under a launcher the waits are reported as well. On NCCL a wait only orders streams, so compare the
total with the row `matmuls`. The column `- grads` is the peak memory less the features' gradients.
The exit status is 1 if mpcl is wrong or fails.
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
from mpcl.tools.bench import report, step, step_report
from mpcl.tools.bench.cases import CASES
from mpcl.tools.bench.contenders import FAMILIES, line_up
from mpcl.tools.bench.contest import Contest, Setting
from mpcl.tools.bench.towers import Shape, Towers


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        device = _device(options.device)
        options.dtype = getattr(torch, options.dtype or _DEFAULT_DTYPES[device.type])
        if options.width is None:
            options.width = _SHAPES[device.type].width if options.step else 512
        _check(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if options.embedder:
        from mpcl.tools.bench import embedder

        for rows, threads in itertools.product(options.rows or [64], options.threads or [None]):
            torch.set_num_threads(threads or torch.get_num_threads())
            print(*embedder.table(rows, options.repeats, device), sep="\n")
        return 0
    route = forced_route(options.route) if options.route else contextlib.nullcontext()
    measure, writer, name = (
        (_steps, step_report, "step") if options.step else (_contests, report, "bench")
    )
    with _ranks(device) as peers, route:
        machine = _machine(device, options.dtype)
        title, contests = ", ".join(f"{key}: {x}" for key, x in machine.items()), []
        _say(peers, title)
        for results in measure(options, device, peers):
            contests.append(results)
            _say(peers, "\n".join(writer.table(results)))
            if peers.rank == 0:  # after each contest, so that an interrupted run keeps its results
                everything = {"machine": machine, "results": [*itertools.chain(*contests)]}
                (options.output / f"{name}.json").write_text(json.dumps(everything, indent=1))
    if peers.rank == 0 and contests:
        print(f"\nWrote {options.output / name}.json")
        try:
            writer.plot(contests, title, options.output / f"{name}.png")
            print(f"Wrote {options.output / name}.png")
        except ImportError:
            print("No plot: install matplotlib to get one.")
    if not contests:
        print("mpcl bench: nothing to measure. Widen --only, or install the peer.", file=sys.stderr)
    ours = (r for r in itertools.chain(*contests) if "mpcl" in r["contender"])
    return 1 if not contests or any(record["problem"] for record in ours) else 0


_DEFAULT_DTYPES = {"cpu": "float32", "cuda": "bfloat16"}
# For --step: the model, and the pairs in a microbatch.
_SHAPES = {"cpu": Shape(width=256, depth=4, text_tokens=16), "cuda": Shape(768, 12, 64)}
_MICROBATCH_ROWS = {"cpu": 8, "cuda": 32}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mpcl bench", description=__doc__)
    add = parser.add_argument
    add("--step", action="store_true", help="measure a two-tower model's step, not the losses")
    add("--embedder", action="store_true", help="measure a step beside sentence-transformers'")
    add("--microbatches", type=int, default=8, help="in the batch of --step (8)")
    add("--losses", nargs="+", choices=CASES, default=["clip", "siglip", "retrieval", "swav"])
    add("--rows", nargs="+", type=int, metavar="N", help="global batch sizes (default: by loss)")
    add("--width", type=int, help="of the features (512), or of the model of --step")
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
    for name in ("rows", "width", "threads", "repeats", "microbatches"):
        value = getattr(options, name)
        if value is not None and min(value if isinstance(value, list) else [value]) < 1:
            raise ValueError(f"--{name} must be 1 or more")
    if not 0 < options.scale < torch.inf:
        raise ValueError("--scale must be a positive number")
    for name in options.only or ():
        if name.partition(" ")[0] not in FAMILIES:
            raise ValueError(f"--only knows no {name!r}; choose from {', '.join(FAMILIES)}")
    size = int(os.environ.get("WORLD_SIZE", 1))
    if options.step and (size > 1 or options.only):
        raise ValueError("--step runs on one process, without a launcher and without --only")
    if options.step and any(rows % options.microbatches for rows in options.rows or ()):
        raise ValueError(f"--rows must be a multiple of --microbatches ({options.microbatches})")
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


def _steps(
    options: argparse.Namespace, device: torch.device, _: Peers
) -> Iterator[list[report.Record]]:
    torch.manual_seed(0)
    model = Towers(_SHAPES[device.type]._replace(width=options.width), options.dtype).to(device)
    for rows in options.rows or [_MICROBATCH_ROWS[device.type] * options.microbatches]:
        for count in options.threads or [torch.get_num_threads()]:
            torch.set_num_threads(count)
            yield step.measure(model, rows, options.microbatches, options.repeats)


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
