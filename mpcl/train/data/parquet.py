"""Parquet files as Hugging Face publishes them. Queries are indexed, and images streamed.

If the default columns are missing, `image`, `img`, `jpg` or `png` is the image and `caption`,
`text` or `txt` the text, provided that only one of them is there. The file's writer chooses the
size of a page, and pyarrow may put 1,024 images into one.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow.parquet import ParquetFile

from mpcl.train.data.config import DataConfig
from mpcl.train.data.images import MAX_IMAGE_BYTES
from mpcl.train.data.jsonl import USED_KEYS
from mpcl.train.data.records import DataError, Picture
from mpcl.train.data.shards import Shards
from mpcl.train.data.table import plain
from mpcl.train.data.text_file import TextFile, temporary_copy

# What published sets call a column, tried if the setting has its default and no column has that.
_USUAL_NAMES = {"filepath": ("image", "img", "jpg", "png"), "title": ("caption", "text", "txt")}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[ParquetFile]:
    """With these options pyarrow holds a page of each column, however large a row group is."""
    options = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}
    try:
        with ParquetFile(path, **options) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{path}: cannot be read as Parquet. Download it again. {error}") from None


def _rows(file: ParquetFile, columns: list[str], groups: list[int] | None = None) -> Iterator[Any]:
    for batch in file.iter_batches(32, groups, columns, use_threads=False):
        yield from batch.to_pylist()


def has_queries(path: Path) -> bool:
    with _opened(path) as file:
        names = {name.strip().lower() for name in file.schema_arrow.names}
    return bool(names & {"query", "anchor"}) and any(name.startswith("pos") for name in names)


class ParquetLines(TextFile):
    """Rows of queries, copied as a JSONL file would have them."""

    encoding, unit = "from Parquet", "row "

    def _open(self, named: str) -> int:
        return temporary_copy(_json_lines(self.path))


def _json_lines(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        columns = [x for x in file.schema_arrow.names if x.strip().lower().startswith(USED_KEYS)]
        if twice := [name for name in columns if columns.count(name) > 1]:
            raise DataError(f"{path}: two columns are named {twice[0]!r}")
        for row in _rows(file, columns):
            # Bytes and dates become a value that is refused wherever it is used.
            yield json.dumps(row, ensure_ascii=False, default=lambda x: [[type(x).__name__]]) + "\n"


class ParquetPictures(Shards):
    """A shard is a shuffle buffer's worth of row groups, far apart since sets are often sorted."""

    def __init__(self, paths: list[Path], config: DataConfig, captions: bool) -> None:
        self.paths, rows = paths, 0
        self._groups: list[tuple[Path, list[str], int]] = []  # the file, its columns, the group
        for path in paths:
            with _opened(path) as file:
                names, metadata = file.schema_arrow.names, file.metadata
            image = _column(path, names, config.image_column)
            text = _column(path, names, config.text_column) if captions else ""
            columns = [image, text, next((x for x in names if plain(x) == "label"), "")]
            self._groups += [(path, columns, group) for group in range(metadata.num_row_groups)]
            rows += metadata.num_rows
        self.count = min(len(self._groups), math.ceil(rows / config.shuffle_buffer))
        shown = ", ".join(map(repr, filter(None, columns)))
        self.format = f"{len(paths):,} Parquet file(s) of images ({shown})"

    def __iter__(self) -> Iterator[Picture]:
        return _pictures(self._groups)

    def read(self, index: int) -> Iterator[Picture]:
        return _pictures(self._groups[index :: self.count])


def _pictures(groups: list[tuple[Path, list[str], int]]) -> Iterator[Picture]:
    for path, columns, group in groups:
        with _opened(path) as file:
            first = 1 + sum(file.metadata.row_group(x).num_rows for x in range(group))
            for number, row in enumerate(_rows(file, [x for x in columns if x], [group]), first):
                yield _picture(path, f"row {number}", row, columns)


def _column(path: Path, names: list[str], wanted: str) -> str:
    found = [name for name in names if plain(name) == plain(wanted)]
    found = found or [name for name in names if plain(name) in _USUAL_NAMES.get(wanted, ())]
    if len(found) != 1:
        raise DataError(
            f"{path}: expected one column {wanted!r}, but found {', '.join(map(repr, names[:20]))}."
            " Set data.image_column or data.text_column (SwAV and `mpcl data --no-captions` need no"
            " text). Retrieval needs 'query' or 'anchor', and 'pos' or 'positive'."
        )
    return found[0]


def _picture(path: Path, place: str, row: dict[str, Any], columns: list[str]) -> Picture:
    image, text, label = map(row.get, columns)
    name = image if isinstance(image, str) else place
    if isinstance(image, dict) and "bytes" in image:  # Hugging Face's Image
        name, image = image.get("path") or place, image["bytes"] or image.get("path")
    if isinstance(text, list):
        text = text[0] if text else None
    if not (isinstance(image, bytes | str | None) and isinstance(text, str | None)):
        raise DataError(
            f"{path}:{place}: expected an image or its path, and a text, but found "
            f"{type(image).__name__} and {type(text).__name__}. Set data.image_column or "
            "data.text_column."
        )
    flaw = "the row has no caption" if columns[1] and text is None else None
    if not image or len(image) > MAX_IMAGE_BYTES:
        flaw, image = f"the row has no image, or one of over {MAX_IMAGE_BYTES:,} bytes", b""
    text = (text or "").strip() if columns[1] else None
    label = None if label in (None, -1) else str(label)  # Test sets hide theirs as -1.
    content = image if isinstance(image, bytes) else None
    return Picture(f"{path}:{place}", name, text, label, path.parent, content, flaw)
