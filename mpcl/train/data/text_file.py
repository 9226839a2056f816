"""Reads a text file line by line once, and then by position."""

import codecs
import errno
import hashlib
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

from mpcl.train.data.records import DataError

MAX_LINE = 2**24  # characters


class Line(NamedTuple):
    number: int
    offset: int
    text: str


class TextFile:
    """A file, and an index of 16 bytes for each record that a reader has marked in it.

    Plain UTF-8 is read in place. Anything else is read from a copy that ends with the process.
    """

    unit = ""  # what a location puts before its number

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._offsets, self._numbers = path, array("q"), array("q")
        try:
            self._descriptor = self._open(codecs.lookup(encoding or "utf-8").name)
        except OSError as error:
            cause = error.strerror or f"the file is damaged or cut short ({error})"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                cause += ". Set TMPDIR to a folder with room for a copy of the data."
            raise DataError(f"{path}: {cause}") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()

    def _open(self, named: str) -> int:
        with self.path.open("rb") as file:
            packing = "gzip" if file.peek().startswith(b"\x1f\x8b") else None
            stream = io.BufferedReader(pyarrow.input_stream(file, packing))
            found = json.detect_encoding(stream.peek())
            # The setting yields to a byte-order mark, and counts only if it says more than "UTF".
            if found in ("utf-8-sig", "utf-16", "utf-32") or named in ("utf-8", "utf-16", "utf-32"):
                named = found
            self.encoding = named.removesuffix("-sig")  # The mark's bytes count in the offsets.
            if not packing and self.encoding == "utf-8":
                return os.dup(file.fileno())
            return temporary_copy(line.text for line in self._decoded(stream, self.encoding))

    def lines(self) -> Iterator[Line]:
        """Every line, from the start. A whole pass also leaves the text's hash in `hash`."""
        self.hash = hashlib.sha256()
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            for line in self._decoded(file, "utf-8"):
                self.hash.update(line.text.encode())
                yield line

    def _decoded(self, stream: io.BufferedReader, encoding: str) -> Iterator[Line]:
        file = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
        number, offset = 1, 0
        try:
            while text := file.readline(MAX_LINE + 1):
                if len(text) > MAX_LINE:
                    raise self.error(number, f"over the limit of {MAX_LINE:,} characters")
                if "\0" in text:
                    raise UnicodeError
                size = len(text.encode())  # This fails on the surrogates of undecodable bytes.
                yield Line(number, offset, _tidy(text))
                number, offset = number + 1, offset + size
        except UnicodeError:
            raise self.error(
                number,
                f"a NUL byte, or not valid {encoding}. Save the file as UTF-8 text, or set "
                "data.encoding (Excel on Western Windows writes cp1252). Unpack an archive, and "
                "save a workbook as CSV.",
            ) from None

    def mark(self, line: Line) -> None:
        """Note that a record starts on this line."""
        self._offsets.append(line.offset)
        self._numbers.append(line.number)

    def __len__(self) -> int:
        return len(self._offsets)

    def record(self, index: int) -> Iterator[Line]:
        """The lines from one mark to the next. Forked workers may call this at the same time."""
        start = self._offsets[index]
        stop = self._offsets[index + 1] if index + 1 < len(self) else self._version[0]
        content = os.pread(self._descriptor, stop - start, start)
        if self._current_version() != self._version:
            raise DataError(f"{self.path}: the file has changed since the job opened it")
        for number, line in enumerate(content.splitlines(), self._numbers[index]):
            yield Line(number, start, _tidy(line.decode()))

    def location(self, number: int) -> str:
        return f"{self.path}:{self.unit}{number}"

    def error(self, number: int, cause: str) -> DataError:
        return DataError(f"{self.location(number)}: {cause}")

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def _tidy(text: str) -> str:
    """Every line ends in LF. Files that were joined have a byte-order mark at each seam."""
    return text.lstrip("\ufeff").rstrip("\r\n") + "\n"


def temporary_copy(texts: Iterator[str]) -> int:
    with tempfile.TemporaryFile("w", encoding="utf-8") as file:
        file.writelines(texts)
        return os.dup(file.fileno())
