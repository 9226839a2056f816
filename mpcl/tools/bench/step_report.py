"""The step's results as a table and a plot."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpcl.tools.bench.report import Record, rows

_COLUMNS = (
    ("ms", "seconds", 1e-3, ".0f"),
    ("× time", "time_ratio", 1, ".3f"),
    ("GFLOPs", "flops", 1e9, ".1f"),
    ("× FLOPs", "flops_ratio", 1, ".3f"),
    ("peak MiB", "peak_bytes", 2**20, ".0f"),
    ("error", "error", 1, ".1e"),
)
_NOTES = {"accumulation": " (negatives: one microbatch)", "mpcl": ", the default"}
_HEADING = (
    "{rows} pairs in {microbatches} microbatches, {depth} layers of width {width}, {dtype}, "
    "{threads} thread(s)"
)


def table(results: Sequence[Record]) -> Iterator[str]:
    yield "\n" + _HEADING.format(**results[0])
    yield from rows(results, _COLUMNS, margin=26)


def plot(contests: Sequence[Sequence[Record]], title: str, path: Path) -> None:
    """Time against memory, with both towers learning. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4 * len(contests)), layout="constrained")
    figure.suptitle(title, fontsize=8)
    for results, (axes,) in zip(
        contests, figure.subplots(len(contests), squeeze=False), strict=True
    ):
        points = {
            record["contender"]: (record["peak_bytes"] / 2**20, record["time_ratio"])
            for record in results
            # A size lands on the count that it keeps, and "all" on the default.
            if not (record["problem"] or re.search(":|MiB|=all", record["contender"]))
        }
        line = sorted(x for name, x in points.items() if "keep" in name or name == "mpcl")
        axes.plot(*zip(*line, strict=True))
        for name, point in points.items():
            is_ours = name.startswith("mpcl")
            axes.plot(*point, "o", color="tab:blue" if is_ours else "grey")
            label = name + _NOTES.get(name, "")
            offset = (6, 5 if is_ours else -12)
            axes.annotate(label, point, xytext=offset, textcoords="offset points")
        axes.set(xlabel="peak memory, MiB", ylabel="time ÷ plain accumulation's")
        axes.set_title(_HEADING.format(**results[0]), loc="left", fontsize=9)
        axes.margins(x=0.2, y=0.12)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)
