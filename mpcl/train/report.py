"""A picture of a finished job: its curves and, for image-text, what some captions retrieve."""

import itertools
import textwrap
from pathlib import Path

import torch
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import PercentFormatter

from mpcl.train.config import Config
from mpcl.train.data import Dataset
from mpcl.train.errors import writing
from mpcl.train.evaluate import embed_batches, nearest_keys
from mpcl.train.metrics import read_metrics
from mpcl.train.model import Model

_CAPTIONS, _IMAGES, _CANDIDATES = 12, 5, 1024


def draw_report(model: Model, data: Dataset, config: Config, device: torch.device) -> Path:
    output = Path(config.output)
    has_examples = config.task == "image_text" and data.has_evaluation
    figure = Figure(figsize=(10, 7 if has_examples else 3), layout="constrained")
    panels = figure.subfigures(
        1 + has_examples, squeeze=False, height_ratios=[3, 4][: 1 + has_examples]
    )
    _draw_curves(panels[0, 0], output)
    if has_examples:
        _draw_examples(panels[1, 0], model, data, config.batch.microbatch, device)
    with writing(path := output / "report.png"):
        figure.savefig(path, dpi=100)
    return path


def _draw_curves(panel: SubFigure, output: Path) -> None:
    left, right = panel.subplots(1, 2)
    steps, scores = read_metrics(output, "train"), read_metrics(output, "eval")
    left.plot([line["step"] for line in steps], [line["loss"] for line in steps])
    left.set(title="Training loss", xlabel="step")
    right.set(title="Held out", xlabel="step")
    right.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for name in scores[-1] if scores else ():
        if name.endswith(("@1", "@10", "accuracy")):
            points = [(line["step"], line[name]) for line in scores if name in line]
            label = f"{name.replace('_', ' ')}: {points[-1][1]:.1%}"
            right.plot(*zip(*points, strict=True), marker=".", label=label)
    if right.lines:
        right.legend(fontsize=8, frameon=False)


def _draw_examples(
    panel: SubFigure, model: Model, data: Dataset, rows: int, device: torch.device
) -> None:
    batches = data.evaluation_batches(rows=rows, rank=0, world_size=1)
    kept = list(itertools.islice(batches, max(1, _CANDIDATES // rows)))
    held = embed_batches(model, kept, device)
    pixels = torch.cat([batch["image_pixels"][batch["valid"]] for batch in kept])
    captions = [c for batch in kept for c in itertools.compress(batch["captions"], batch["valid"])]
    panel.suptitle(
        f"Evenly spaced held-out captions, and the nearest of {len(pixels)} held-out images. "
        "The right one is framed.",
        fontsize=10,
    )
    cells = panel.subfigures(_CAPTIONS // 3, 3, squeeze=False, wspace=0.12).flat
    shown = range(len(captions))[:: max(1, len(captions) // _CAPTIONS)]
    for cell, row in zip(cells, shown, strict=False):
        cell.suptitle(textwrap.shorten(captions[row], 48), fontsize=8, parse_math=False)
        found = nearest_keys(held["text"][row], held["image"][:, 0], _IMAGES)[0].tolist()
        for axes, image in zip(
            cell.subplots(1, len(found), squeeze=False).flat, found, strict=True
        ):
            axes.imshow(pixels[image].permute(1, 2, 0))
            axes.set(xticks=[], yticks=[])
            is_right = bool(held["text_ids"][image] == held["text_ids"][row])
            axes.spines[:].set(visible=is_right, color="tab:green", linewidth=2.5)
