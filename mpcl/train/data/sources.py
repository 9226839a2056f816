"""Finds the format of the data that a name stands for."""

import bisect
import contextlib
import glob
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from braceexpand import braceexpand

from mpcl.train.data.config import DataConfig
from mpcl.train.data.emoji import Emoji
from mpcl.train.data.folder import ImageFolder, image_names
from mpcl.train.data.jsonl import JsonLines
from mpcl.train.data.parquet import ParquetLines, ParquetPictures, has_queries
from mpcl.train.data.records import DataError, Indexed, Record, digest_of
from mpcl.train.data.shards import Shards, is_shard
from mpcl.train.data.table import Table
from mpcl.train.data.text_file import TextFile

Source = Indexed | Shards

_HELD_OUT = re.compile(r"(?<![a-z])(test|dev|eval|val)(?:id|idation|uation|ing)?(?![a-z])")


class TextRecords(Indexed):
    """The records of tables or of files of queries, one file after the other."""

    def __init__(self, parts: Sequence[Table | JsonLines]) -> None:
        self.format = parts[0].format + f", in {len(parts):,} files" * (len(parts) > 1)
        self._parts, self._starts = parts, [0, *itertools.accumulate(len(x.file) for x in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        part = self._parts[at := bisect.bisect(self._starts, index) - 1]
        return part.parse(part.file.record(index - self._starts[at]))

    def digest(self) -> str:
        return digest_of(part.file.hash.digest() for part in self._parts)


def open_source(
    name: str, config: DataConfig, *, captions: bool = True, negatives: bool = False
) -> Source:
    """A source of at least one record. A table must have `captions`, and a query `negatives`."""
    try:
        source = _open(name, config, captions, negatives)
    except OSError as error:
        raise DataError(f"{error.filename or name}: {error.strerror}") from None
    if next(iter(source), None) is None:
        raise DataError(f"{name}: found {source.format}, but no record")
    return source


def _open(name: str, config: DataConfig, captions: bool, negatives: bool) -> Source:
    if name in ("emoji", "emoji:eval"):
        return Emoji("train" if name == "emoji" else "eval")
    path = Path(os.path.expanduser(name))
    paths = _in_folder(path) if path.is_dir() else [path] if path.exists() else _expand(name)
    if isinstance(paths, ImageFolder):
        return paths
    for path in paths:
        if not path.is_file():
            raise DataError(f"{path}: not a regular file. Data is read more than once; save it.")
        if _kind(path) != _kind(paths[0]):
            raise DataError(f"{name}: {paths[0]} and {path} differ in format. Give one format.")
    if is_shard(path):
        return Shards(paths)
    kind = _kind(path)
    if kind == ".parquet" and not has_queries(paths[0]):
        return ParquetPictures(paths, config, captions)
    files = [(ParquetLines if kind == ".parquet" else TextFile)(x, config.encoding) for x in paths]
    if not (files := list(filter(_first_character, files))):
        raise DataError(f"{name}: the file is empty")
    if kind in (".jsonl", ".json") or (kind != ".csv" and _first_character(files[0]) == "{"):
        return TextRecords([JsonLines(file, negatives, config.teacher_scores) for file in files])
    return TextRecords([Table(file, config, captions) for file in files])


def _first_character(file: TextFile) -> str:
    return next((line.text.lstrip()[0] for line in file.lines() if line.text.strip()), "")


def _kind(path: Path) -> str:
    suffix = ".tar" if is_shard(path) else Path(path.name.lower().removesuffix(".gz")).suffix
    return {".ndjson": ".jsonl", ".tsv": ".csv"}.get(suffix, suffix)


def _in_folder(path: Path) -> ImageFolder | list[Path]:
    if shards := sorted(filter(is_shard, path.iterdir())):
        with contextlib.suppress(PermissionError):  # such as a volume's lost+found
            if image := next(image_names(path), None):
                raise DataError(
                    f"{path}: the folder has both tar shards ({shards[0].name}) and images "
                    f"({image}). For the shards, give the pattern {path / '*'}{shards[0].suffix}. "
                    "For the images, move the tar files out."
                )
        return shards
    # Beside Hugging Face's numbered parts, an image belongs to the README.
    files = [*path.glob("*-of-*.parquet"), *path.glob("data/*-of-*.parquet")]
    if not files and len(images := ImageFolder(path)):
        return images
    for found in (path.iterdir(), files, path.rglob("*")):
        files = sorted(x for x in found if _kind(x) in (".jsonl", ".parquet") and x.is_file())
        if files := [x for x in files if "/." not in f"/{x.relative_to(path)}"]:
            return _one_set(path, files)
    raise DataError(f"{path}: found no images, shards, Parquet or JSONL. For a table, name it.")


def _one_set(folder: Path, files: list[Path]) -> list[Path]:
    """A published folder may hold several splits or subsets, a part twice, or only some parts."""
    files = [x for x in files if x.suffix != ".gz" or not x.with_suffix("").exists()]
    sets = {(x.parent, tuple(_HELD_OUT.findall(x.name.lower()))): x for x in reversed(files)}
    total = re.search(r"\d-of-(\d+)", files[0].name)
    if len(sets) > 1:
        cause = "several splits or subsets: " + ", ".join(map(str, sorted(sets.values())[:4]))
    elif total and len(files) < int(total[1]):
        cause = f"only {len(files)} of {int(total[1])} parts"
    else:
        return files
    example = next((x for x in files if "train" in str(x.relative_to(folder))), files[0])
    pattern = example.with_name(re.sub(r"\d[^.]*", "*", example.name))
    raise DataError(f"{folder}: the folder has {cause}. Name the files to read, such as {pattern}")


def _expand(name: str) -> list[Path]:
    """The files of a pattern with braces or wildcards, or of several joined by `::`."""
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
    return paths
