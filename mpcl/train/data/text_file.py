"""Reads text files in any common encoding, line by line once and then by position."""

import codecs
import io
import os
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mpcl.train.data.records import DataError

MAX_LINE = 2**24  # characters

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
    b"PAR1": "a Parquet file. Convert it to TSV, JSONL or tar shards",
    b"\x89PNG": "an image. Give its folder",
    b"\xff\xd8\xff": "an image. Give its folder",
}


class Line(NamedTuple):
    number: int
    offset: int
    text: str


class TextFile:
    """A file, and an index of 16 bytes for each record that a reader has marked in it."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()
        head = os.pread(self._descriptor, 256, 0)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise DataError(f"{path}: this is {what}.")
        self._start, self.encoding = _detect_encoding(head, encoding)
        self._offsets, self._numbers = array("q"), array("q")

    def lines(self) -> Iterator[Line]:
        """Every line with its line end, which may be LF, CRLF or CR."""
        # Undecodable bytes become surrogates, which fail to encode on the line that has them.
        errors = "surrogatepass" if self.encoding[:6] in ("utf-16", "utf-32") else "surrogateescape"
        number, offset = 1, self._start
        with self.path.open("rb") as binary:
            binary.seek(offset)
            file = io.TextIOWrapper(binary, self.encoding, errors, newline="")
            try:
                while text := file.readline(MAX_LINE + 1):
                    if len(text) > MAX_LINE:
                        raise self.error(number, f"over the limit of {MAX_LINE:,} characters")
                    if "\0" in text:
                        raise self.error(number, "a NUL byte: the file is damaged or is not text")
                    size = len(text.encode(self.encoding))
                    # Files that were joined with `cat` have a mark at each seam.
                    yield Line(number, offset, text.removeprefix("\ufeff"))
                    number, offset = number + 1, offset + size
            except UnicodeError:
                raise self.error(
                    number,
                    f"not valid {self.encoding}. Save the file as UTF-8, or set data.encoding "
                    "(Excel on Western Windows writes cp1252).",
                ) from None

    def mark(self, line: Line) -> None:
        """Note that a record starts on this line."""
        self._offsets.append(line.offset)
        self._numbers.append(line.number)

    def __len__(self) -> int:
        return len(self._offsets)

    def record(self, index: int) -> Iterator[Line]:
        """The lines from one mark to the next. Forked workers may call this at the same time."""
        if self._current_version() != self._version:
            raise DataError(f"{self.path}: the file has changed since the job opened it")
        start = self._offsets[index]
        stop = self._offsets[index + 1] if index + 1 < len(self) else self._version[0]
        text = os.pread(self._descriptor, stop - start, start).decode(self.encoding)
        for number, line in enumerate(io.StringIO(text, newline=""), self._numbers[index]):
            yield Line(number, start, line.removeprefix("\ufeff"))

    def location(self, number: int) -> str:
        return f"{self.path}:{number}"

    def error(self, number: int, cause: str) -> DataError:
        return DataError(f"{self.location(number)}: {cause}")

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def _detect_encoding(head: bytes, given: str | None) -> tuple[int, str]:
    """The length of the byte-order mark, and a codec that neither expects nor writes one."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return len(mark), encoding
    name = codecs.lookup(given).name if given else None
    # Headers and JSON keys are ASCII, so UTF-16 without a mark has a zero in every other byte.
    if name in (None, "utf-16"):
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if name or (max(even, odd) > len(head) // 8 and min(even, odd) < max(even, odd) // 4):
            return 0, "utf-16-le" if odd >= even else "utf-16-be"
    return 0, {"utf-8-sig": "utf-8", "utf-32": "utf-32-le"}.get(name or "", name or "utf-8")
