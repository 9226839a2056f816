"""The results as records, a table and a plot."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from mpcl.tools.bench.contest import Contest

Record = dict[str, Any]
# A title, a key, a unit and a format.
Column = tuple[str, str, float, str]

_COLUMNS = (
    ("ms", "seconds", 1e-3, ".2f"),
    ("× mpcl", "time_over_mpcl", 1, ".2f"),
    ("CPU ms", "cpu_seconds", 1e-3, ".2f"),
    ("peak MiB", "peak_bytes", 2**20, ".0f"),
    ("- grads", "bytes_beyond_gradients", 2**20, ".0f"),
    ("error", "error", 1, ".1e"),
)
_TRAFFIC_COLUMNS = (
    ("sent MiB", "bytes_sent", 2**20, ".2f"),
    ("wait ms", "seconds_waited", 1e-3, ".1f"),
)


def records(contest: Contest) -> list[Record]:
    """One for each contender, from its fastest turn: noise only ever adds time."""
    setting, results = contest.setting, []
    for entry in contest.entries:
        record: Record = {
            "loss": setting.loss,
            "rows": setting.rows,
            "width": setting.width,
            "dtype": str(setting.dtype).removeprefix("torch."),
            "scale": setting.scale,
            "ranks": setting.peers.size,
            "threads": torch.get_num_threads(),
            "contender": entry.contender.name,
            "checked_rows": setting.checked_rows(),
            "error": entry.error,
            "problem": entry.problem,
        }
        if not entry.problem:
            record |= min(entry.turns)._asdict()
            record["all_seconds"] = [turn.seconds for turn in entry.turns]
            record["cpu_seconds"] = min(turn.cpu_seconds for turn in entry.turns)
            record["peak_bytes"] = max(turn.peak_bytes for turn in entry.turns)
            record["bytes_beyond_gradients"] = record["peak_bytes"] - contest.gradient_bytes
            if entry.contender.family != "mpcl":  # only mpcl's traffic is metered
                del record["bytes_sent"], record["seconds_waited"]
            if entry.contender.family == "matmuls":  # whose buffers exist beforehand
                del record["peak_bytes"], record["bytes_beyond_gradients"]
        results.append({key: _none_unless_finite(x) for key, x in record.items()})
    timed = [record for record in results if "seconds" in record]
    if ours := [record["seconds"] for record in timed if record["contender"].startswith("mpcl")]:
        for record in timed:
            record["time_over_mpcl"] = record["seconds"] / min(ours)
    return results


def table(results: Sequence[Record]) -> Iterator[str]:
    first = results[0]
    cut = "" if first["checked_rows"] == first["rows"] else f", checked on {first['checked_rows']}"
    yield (
        f"\n{first['loss']}: {first['rows']} rows{cut}, width {first['width']}, {first['dtype']}, "
        f"{first['ranks']} rank(s) of {first['threads']} thread(s)"
    )
    columns = _COLUMNS + (_TRAFFIC_COLUMNS if first["ranks"] > 1 else ())
    yield from rows(results, columns)


def rows(results: Sequence[Record], columns: Sequence[Column], margin: int = 20) -> Iterator[str]:
    yield " " * margin + "".join(f"{title:>10}" for title, *_ in columns)
    for record in results:
        cells = (
            "" if record.get(key) is None else format(record[key] / unit, style)
            for _, key, unit, style in columns
        )
        line = f"{record['contender']:{margin}}" + "".join(f"{cell:>10}" for cell in cells)
        yield f"{line}  {record['problem'] or ''}".rstrip()


def plot(contests: Sequence[Sequence[Record]], title: str, path: Path) -> None:
    """Bars of time and of memory for each contest. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure

    heights = [len(results) + 3 for results in contests]
    figure = Figure(figsize=(10, 0.28 * sum(heights) + 0.6), layout="constrained")
    figure.suptitle(title, fontsize=10)
    grid = figure.subplots(len(contests), 2, squeeze=False, sharey="row", height_ratios=heights)
    for results, pair in zip(contests, grid, strict=True):
        names = [record["contender"] for record in results]
        colours = ["tab:blue" if name.startswith("mpcl") else "silver" for name in names]
        for axes, (label, key, unit, style) in zip(pair, (_COLUMNS[0], _COLUMNS[3]), strict=True):
            values = [(record.get(key) or 0) / unit for record in results]
            bars = axes.barh(names, values, color=colours)
            axes.bar_label(bars, [format(x, style) if x else "" for x in values], padding=2)
            axes.set_xlabel(label)
            axes.margins(x=0.2)
        pair[0].invert_yaxis()
        pair[0].set_title(next(table(results)).strip(), loc="left", fontsize=9)
    figure.savefig(path, dpi=100)


def _none_unless_finite(x: Any) -> Any:
    return None if isinstance(x, float) and not math.isfinite(x) else x
