"""Rank 0's record of a job: a progress bar, JSON lines and TensorBoard events."""

import json
from collections import deque
from pathlib import Path
from statistics import fmean

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from mpcl.train.errors import writing


class Metrics:
    def __init__(self, output: Path, done: int, steps: int) -> None:
        first_step = done + 1 if done else 0  # step 0 is the evaluation before training
        self.path, self.events = output / "metrics.jsonl", output / "tensorboard"
        _drop_lines_from(self.path, first_step)
        with writing(self.events):
            self.board = SummaryWriter(str(self.events), purge_step=first_step)
        self.bar = tqdm(
            total=steps, initial=done, unit="step", mininterval=1, disable=done == steps
        )
        self.recent: deque[dict[str, float]] = deque(maxlen=20)

    def log_step(self, step: int, figures: dict[str, float]) -> None:
        self._write(step, "train", figures)
        self.recent.append(figures)
        means = {key: fmean(x[key] for x in self.recent) for key in ("loss", "rows_per_second")}
        self.bar.set_postfix({key: f"{x:.4g}" for key, x in means.items()}, refresh=False)
        self.bar.update()

    def log_evaluation(self, step: int, scores: dict[str, float]) -> None:
        self._write(step, "eval", scores)
        # Short enough for one line: "recall@1 20.0% @5 40.0%".
        shown = ""
        for name, score in scores.items():
            stem, at, cutoff = name.replace("_", " ").partition("@")
            shown += f" {'' if stem in shown else f' {stem}'}{at}{cutoff} {score:.1%}"
        self.bar.write(f"step {step}, held out:{shown}")

    def close(self) -> None:
        self.bar.close()
        with writing(self.events):
            self.board.close()

    def _write(self, step: int, split: str, figures: dict[str, float]) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps({"step": step, "split": split} | figures) + "\n")
        with writing(self.events):
            for name, value in figures.items():
                self.board.add_scalar(f"{split}/{name}", value, step)


def read_metrics(output: Path, split: str) -> list[dict[str, float]]:
    with (output / "metrics.jsonl").open() as lines:
        return [record for record in map(json.loads, lines) if record["split"] == split]


def _drop_lines_from(path: Path, step: int) -> None:
    """A resumed job takes again the steps after its checkpoint, and a kill can tear a line."""
    with path.open("a+b") as file:
        file.seek(0)
        kept = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] >= step:
                    break
            except ValueError:
                break
            kept += len(line)
        file.truncate(kept)
