"""A job's claim on its output folder, which costs no other job its results."""

import fcntl
import itertools
from contextlib import suppress
from pathlib import Path
from typing import IO

from mpcl.train.config import Config
from mpcl.train.errors import JobError

_RESULTS = ("model.safetensors", "encoder", "report.png", "tensorboard", "metrics.jsonl")


def refuse_inputs_in_output(config: Config) -> None:
    output, model = Path(config.output).resolve(), config.model
    for key, name in (("pretrained", model.pretrained), ("text.tokenizer", model.text.tokenizer)):
        if name is None:
            continue
        folder = Path(name).resolve()
        if folder == output or folder.is_relative_to((output / "encoder").resolve()):
            raise JobError(
                f"model.{key} is {name}, where this job writes its results. "
                "Set output to another folder"
            )


def lock(output: Path) -> IO[str]:
    """Keep other jobs out until the returned file is closed or this process ends."""
    output.mkdir(parents=True, exist_ok=True)
    file = (output / ".lock").open("a")
    with suppress(OSError):  # some file systems have no locks
        try:
            # Unlike flock's, this lock does not live on in the forked workers of a killed rank.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            file.close()
            raise JobError(
                f"another job is running in {output}. End it, or set output to another folder"
            ) from None
    return file


def set_results_aside(output: Path) -> Path | None:
    """Move an earlier job's results, if there are any, into a new folder and return it."""
    results = [output / name for name in _RESULTS if (output / name).exists()]
    if not results:
        return None
    folders = (output / f"earlier-{number}" for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir()
    for path in results:
        path.rename(folder / path.name)
    return folder
