"""Reads text files in any common encoding, line by line once and then by position."""

import codecs
import io
import math
import os
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from mpcl.train.data.records import DataError, digest_of

MAX_LINE = 2**24  # characters

# These keep a byte-order mark as a character, so that a line's length in bytes is its own.
_ENCODINGS = ["utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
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
        self.encoding = detect_encoding(head, encoding or "utf-8")
        self._offsets, self._numbers = array("q"), array("q")

    def lines(self) -> Iterator[Line]:
        """Every line with its line end, which may be LF, CRLF or CR."""
        # Undecodable bytes become surrogates, which fail to encode on the line that has them.
        errors = "surrogatepass" if self.encoding[:6] in ("utf-16", "utf-32") else "surrogateescape"
        number, offset = 1, 0
        with self.path.open("rb") as binary:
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

    def digest(self) -> str:
        starts = range(0, self._version[0], 2**16)
        return digest_of(os.pread(self._descriptor, 2**16, start) for start in starts)

    def location(self, number: int) -> str:
        return f"{self.path}:{number}"

    def error(self, number: int, cause: str) -> DataError:
        return DataError(f"{self.location(number)}: {cause}")

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def detect_encoding(head: bytes, otherwise: str = "utf-8") -> str:
    """The codec of a file with this start. A wrong guess fails on the line that shows it."""
    # The library weighs a mark against the text after it, and emoji can outweigh it.
    marked = [name for name in _ENCODINGS if head.startswith("\ufeff".encode(name))]
    is_open = codecs.lookup(otherwise).name in ("utf-8", "utf-16", "utf-32")
    # Headers and JSON keys are mostly ASCII, so its first bytes tell a file's byte order best.
    start = head[:16] if b"\0" in head[:16] else head
    if not marked and is_open and start.count(0) > len(start) // 8:
        guess = from_bytes(start, cp_isolation=_ENCODINGS[1:], threshold=math.inf).best()
        otherwise = guess.encoding if guess else otherwise
    return codecs.lookup(marked[-1] if marked else otherwise).name.removesuffix("-sig")
