"""The lines of a text file, which may be gzipped."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow

from mpcl.train.data.records import DataError

MAX_LINE = 2**24  # characters


def open_text(path: Path, encoding: str | None) -> io.TextIOWrapper:
    packing = "gzip" if path.suffix.lower() == ".gz" else None
    stream = io.BufferedReader(pyarrow.input_stream(path.open("rb"), packing))
    encoding = encoding or json.detect_encoding(stream.peek())
    return io.TextIOWrapper(stream, encoding, "surrogateescape")


def read_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each line with its number. LF, CRLF and CR all end a line, and become LF."""
    number = 1
    try:
        with open_text(path, encoding) as file:
            while text := file.readline(MAX_LINE + 1):
                if len(text) > MAX_LINE:
                    raise DataError(f"{path}:{number}: over the limit of {MAX_LINE:,} characters")
                text.encode()  # This fails on the surrogates of undecodable bytes.
                if "\0" in text:
                    raise UnicodeError
                # Files that were joined with `cat` have a byte-order mark at each seam.
                yield number, text.removeprefix("\ufeff")
                number += 1
    except UnicodeError:
        raise DataError(
            f"{path}:{number}: a NUL byte, or not valid {file.encoding}. Save the file as UTF-8 "
            "text, or set data.encoding (Excel on Western Windows writes cp1252). Unpack an "
            "archive, and save a workbook as CSV."
        ) from None
    except OSError as error:
        raise DataError(f"{path}: unreadable, damaged or cut short ({error})") from None
