"""Reads a text file line by line once, and then by position."""

import errno
import io
import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow

from mpcl.train.data.records import DataError, digest_of

MAX_LINE = 2**24  # characters

_NOT_TEXT = {
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"): "compressed with zstd or xz. Unpack it first",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a zip archive or a workbook. Unpack it, or save as CSV",
    (b"PAR1",): "a Parquet file. End its name with .parquet",
    (b"\x89PNG", b"\xff\xd8\xff"): "an image. Give its folder",
}


class Line(NamedTuple):
    number: int
    offset: int
    text: str


class TextFile:
    """A file, and an index of 16 bytes for each record that a reader has marked in it.

    Plain UTF-8 is read in place. Anything else is read from a copy that ends with the process.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._offsets, self._numbers = path, array("q"), array("q")
        try:
            self._descriptor = self._open(encoding)
        except OSError as error:
            remedy = f"Set TMPDIR to a folder with more room than {tempfile.gettempdir()}."
            cause = error.strerror or f"the file is damaged or cut short ({error})"
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise DataError(f"{path}: {cause}. {remedy * is_full}") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()

    def _open(self, encoding: str | None) -> int:
        with self.path.open("rb") as file:
            packing = "gzip" if file.peek().startswith(b"\x1f\x8b") else None
            stream = io.BufferedReader(pyarrow.input_stream(file, packing))
            for magic, what in _NOT_TEXT.items():
                if stream.peek().startswith(magic):
                    raise DataError(f"{self.path}: this is {what}.")
            self.encoding = detect_encoding(stream.peek(), encoding)
            if not packing and self.encoding in ("utf-8", "utf-8-sig"):
                return os.dup(file.fileno())
            text = io.TextIOWrapper(stream, self.encoding, "surrogateescape", newline="")
            return temporary_copy(line.text for line in self._checked(text))

    def lines(self) -> Iterator[Line]:
        """Every line with its line end, which may be LF, CRLF or CR. One pass at a time."""
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            yield from self._checked(io.TextIOWrapper(file, "utf-8", "surrogateescape", newline=""))

    def _checked(self, file: io.TextIOWrapper) -> Iterator[Line]:
        number, offset = 1, 0
        try:
            while text := file.readline(MAX_LINE + 1):
                if len(text) > MAX_LINE:
                    raise self.error(number, f"over the limit of {MAX_LINE:,} characters")
                if "\0" in text:
                    raise self.error(number, "a NUL byte. Repair the file, or set data.encoding.")
                size = len(text.encode())  # This fails on the surrogates of undecodable bytes.
                # Files that were joined with `cat` have a byte-order mark at each seam.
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
        text = os.pread(self._descriptor, stop - start, start).decode()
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


def temporary_copy(texts: Iterator[str]) -> int:
    with tempfile.TemporaryFile("w", encoding="utf-8", newline="") as file:
        file.writelines(texts)
        return os.dup(file.fileno())


def detect_encoding(head: bytes, named: str | None = None) -> str:
    """The codec of a file with this start. Only a byte-order mark overrules the user's."""
    found = json.detect_encoding(head)
    return named if named and found not in ("utf-8-sig", "utf-16", "utf-32") else found
