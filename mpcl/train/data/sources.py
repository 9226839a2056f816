"""Finds the format of the data that a name stands for."""

import contextlib
import glob
import os
from collections.abc import Callable
from pathlib import Path

from braceexpand import braceexpand

from mpcl.train.data.config import DataConfig
from mpcl.train.data.emoji import Emoji
from mpcl.train.data.folder import ImageFolder, image_names
from mpcl.train.data.jsonl import JsonLines
from mpcl.train.data.records import DataError, Indexed, Joined, Query
from mpcl.train.data.shards import Shards, is_shard
from mpcl.train.data.table import Table
from mpcl.train.data.text_file import TextFile

Source = Indexed | Shards


def open_source(
    name: str,
    config: DataConfig,
    *,
    captions: bool = True,
    check: Callable[[Query], None] | None = None,
) -> Source:
    """Open a source of at least one record.

    With `captions`, a table must have a text column. `check` sees every query of a JSONL file.
    """
    try:
        source = _open(name, config, captions, check)
    except OSError as error:
        raise DataError(f"{error.filename or name}: {error.strerror}") from None
    if next(iter(source), None) is None:
        raise DataError(f"{name}: found {source.format}, but no record")
    return source


def _open(
    name: str, config: DataConfig, captions: bool, check: Callable[[Query], None] | None
) -> Source:
    if name in ("emoji", "emoji:eval"):
        return Emoji("train" if name == "emoji" else "eval")
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return _open_folder(path, config, check)
    if not path.exists():
        return Shards(_expand(name))
    if not path.is_file():
        raise DataError(f"{name}: not a regular file. Data is read more than once; save it first.")
    if is_shard(path):
        return Shards([path])
    file = TextFile(path, config.encoding)
    first = next((line.text.strip() for line in file.lines() if line.text.strip()), None)
    if first is None:
        raise DataError(f"{name}: the file is empty")
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or (
        suffix not in (".csv", ".tsv") and first.startswith("{")
    ):
        return JsonLines(file, check, config.teacher_scores)
    return Table(file, config, captions)


def _open_folder(path: Path, config: DataConfig, check: Callable[[Query], None] | None) -> Source:
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    if not (shards := [file for file in files if is_shard(file)]):
        images = ImageFolder(path)
        lines = [file for file in files if file.suffix.lower() in (".jsonl", ".ndjson")]
        if len(images) or not lines:
            return images
        texts = (TextFile(file, config.encoding) for file in lines)
        parts = [JsonLines(text, check, config.teacher_scores) for text in texts]
        return Joined(parts, f"{len(parts):,} file(s) of JSON lines of queries and passages")
    with contextlib.suppress(PermissionError):  # such as a volume's lost+found
        if image := next(image_names(path), None):
            raise DataError(
                f"{path}: the folder has both tar shards ({shards[0].name}) and images ({image}). "
                f"For the shards, give the pattern {path / '*'}{shards[0].suffix}. "
                "For the images, move the tar files out."
            )
    return Shards(shards)


def _expand(name: str) -> list[Path]:
    """The shards of a pattern with braces or wildcards, or of several joined by `::`."""
    if "://" in name or name.startswith("pipe:"):
        raise DataError(f"{name}: only local files are read. Download or mount the data.")
    paths: list[Path] = []
    for part in name.split("::"):
        try:
            patterns = braceexpand(os.path.expanduser(part), escape=False)
        except ValueError:
            raise DataError(f"{part}: no such file, and its braces do not pair up") from None
        for pattern in patterns:
            found = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern))
            if not found:
                raise DataError(f"{pattern}: no such file or folder")
            paths += map(Path, found)
    if other := next((path for path in paths if not is_shard(path)), None):
        raise DataError(f"{other}: a pattern may match only tar shards. Join other files into one.")
    return paths
