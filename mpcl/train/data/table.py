"""open_clip's TSV or CSV: a column of image paths and a column of captions.

These give the same records as a clean file: empty rows, a title above the header, a repeated
header, another case, spaces, `_` or `-` in a column's name, separators at the end of every row,
unused last columns that every row lacks, spaces around a cell, and backslashes in a path. A cell
that is all in double quotes may hold separators, line breaks and doubled quotes. Other quotes are
text.
"""

import csv
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mpcl.train.data.config import DataConfig
from mpcl.train.data.images import SUFFIXES
from mpcl.train.data.records import DataError, Picture
from mpcl.train.data.spool import Row
from mpcl.train.data.text_file import read_lines

HEADER_LINES = 100
_QUOTING = 'If a quote belongs to the text, write the cell as """text".'


class Table:
    """The csv module splits the rows. A row that could be read in two ways is refused."""

    def __init__(self, path: Path, config: DataConfig, captions: bool) -> None:
        self._path, self._lines = path, read_lines(path, config.encoding)
        self._wanted = [config.image_column, *([config.text_column] if captions else [])]
        self._header = self._find_header(config.separator or "\t,;|")
        self._columns = [self._header.index(plain(name)) for name in self._wanted]

    def __iter__(self) -> Iterator[Row]:
        header, columns = self._header, self._columns
        width, used, first, have_text = len(header), max(columns) + 1, None, set()
        for number, line in self._lines:
            if not any(cells := [cell.strip() for cell in self._cells(number, line)]):
                continue
            names = [] if _is_image(self._name(cells)) else list(map(plain, cells))
            if all(header[column] in names for column in columns):  # Files were joined.
                if names != header:
                    raise self._error(number, "the header has changed. Split the file here.")
                continue
            if len(cells) < used or any(cells[width:]):
                raise self._uneven(number, cells, width, "the header")
            # Rows may be short or end in separators, unless that could hide a shifted caption.
            if used > 1 and (any(cells[used:]) or (len(cells) <= width and any(header[used:]))):
                first = first or (len(cells), f"line {number}")
                if len(cells) != first[0]:
                    raise self._uneven(number, cells, *first)
            if not cells[columns[0]]:
                raise self._error(number, "the image's path is empty")
            have_text.add(bool(cells[columns[-1]]))
            yield number, *(cells[column] for column in columns)
        if have_text == {False}:
            raise DataError(f"{self._path}: the column {self._wanted[-1]!r} is empty in every row")

    def _find_header(self, separators: str) -> list[str]:
        """Consume the lines up to the first that names the columns, under any separator."""
        seen = []
        for number, line in itertools.islice(self._lines, HEADER_LINES):
            for self.separator in sorted(separators, key=line.count, reverse=True):
                names = list(map(plain, next(self._reader([line[: 2**16]], strict=False))))
                if all(plain(name) in names for name in self._wanted):
                    if twice := [name for name in self._wanted if names.count(plain(name)) > 1]:
                        raise self._error(number, f"two columns are named {twice[0]!r}")
                    return names
                seen.append((len(names) < 2, number, line.strip()[:200]))
        _, number, text = min(seen)
        raise self._error(
            number,
            f"expected a header with {' and '.join(map(repr, self._wanted))}, but found {text!r}. "
            "Add a header, or set data.image_column, data.text_column or data.separator.",
        )

    def _reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        skip = self.separator != " "
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=skip, strict=strict)

    def _cells(self, number: int, line: str) -> list[str]:
        """The row that starts on `line`. A quoted cell may take the following lines too."""
        if '"' not in line:
            return line.split(self.separator)
        reader = self._reader(itertools.chain([line], (more for _, more in self._lines)))
        try:
            cells = next(reader)
        except csv.Error as error:
            if reader.line_num == 1 and "expected after" in str(error):
                # Only a cell that is all in quotes is quoted. In `"Hi" she said` they are text.
                cell = r'(?: *"((?:[^"]|"")*+)" *|([^{0}]*)){0}'.format(re.escape(self.separator))
                found = re.findall(cell, line.rstrip("\n") + self.separator)
                return [quoted.replace('""', '"') or bare for quoted, bare in found]
            cause = f"cannot tell where a quoted cell ends ({error}). {_QUOTING}"
            raise self._error(number, cause) from None
        # A stray quote would swallow the rows up to the next one.
        rows = [row.split(self.separator) for row in self.separator.join(cells).split("\n")]
        names = [self._name(row) for row in rows if len(row) > max(self._columns)]
        if sum(map(_is_image if _is_image(self._name(cells)) else bool, names)) > 1:
            cause = f"a quote opens a cell whose lines look like rows. Join them. {_QUOTING}"
            raise self._error(number, cause)
        return cells

    def _name(self, cells: list[str]) -> str:
        return "".join(cells[self._columns[0] :][:1])

    def _uneven(self, number: int, cells: list[str], usual: int, where: str) -> DataError:
        return self._error(
            number,
            f"the row has {len(cells)} cell(s), but {where} has {usual}. Cells are separated by "
            f"{self.separator!r}; put one that contains it in double quotes.",
        )

    def _error(self, number: int, cause: str) -> DataError:
        return DataError(f"{self._path}:{number}: {cause}")


def picture_at(path: Path, line: int, name: str, text: str | None = None) -> Picture:
    return Picture(f"{path}:{line}", name, text, folder=path.parent)


def _is_image(path: str) -> bool:
    return os.path.splitext(path.strip().strip('"'))[1][1:].lower() in SUFFIXES


def plain(name: str) -> str:
    """A column's name without its case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
