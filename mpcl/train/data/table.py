"""open_clip's TSV or CSV: a column of image paths and a column of captions.

These give the same records as a clean file: empty rows, a title above the header, a repeated
header with its columns in any order, another case, spaces, `_` or `-` in a column's name,
separators at the end of every row, unused last columns that every row lacks, spaces around a cell,
and backslashes in a path. A cell that is all in double quotes may hold separators, line breaks and
doubled quotes. Other quotes are text.
"""

import bisect
import csv
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from mpcl.train.data.config import DataConfig
from mpcl.train.data.images import SUFFIXES
from mpcl.train.data.records import DataError, Picture
from mpcl.train.data.text_file import Line, TextFile

HEADER_LINES = 100
_QUOTING = 'If a quote belongs to the text, write the cell as """text".'


class Table:
    """The csv module splits the rows. A row that could be read in two ways is refused."""

    def __init__(self, file: TextFile, config: DataConfig, captions: bool) -> None:
        self.file, lines = file, file.lines()
        self._wanted = [config.image_column, *([config.text_column] if captions else [])]
        self._headers: list[tuple[int, list[int]]] = []  # each one's line and wanted columns
        self._find_header(lines, config.separator or "\t,;|")
        self.format = f"a table ({file.encoding}, separated by {self._separator!r})"
        first, have_text = None, set()
        for line in lines:
            header, columns, number = self._header, self._columns, line.number
            width, used, cells = len(header), max(columns) + 1, self._cells(line, lines)
            self._refuse_stray_quote(number, cells)
            if not any(cells := [cell.strip() for cell in cells]):
                continue
            if not _is_image(self._name(cells)) and self._take_header(number, cells):
                first = first if self._header == header else None  # Files were joined.
                continue
            if len(cells) < used or any(cells[width:]):
                raise self._uneven(number, cells, width, "the header")
            # Rows may be short or end in separators, unless that could hide a shifted caption.
            if used > 1 and (any(cells[used:]) or (len(cells) <= width and any(header[used:]))):
                first = first or (len(cells), f"line {number}")
                if len(cells) != first[0]:
                    raise self._uneven(number, cells, *first)
            if not cells[columns[0]]:
                raise file.error(number, "the image's path is empty")
            have_text.add(bool(cells[columns[-1]]))
            file.mark(line)
        if have_text == {False}:
            raise DataError(f"{file.path}: the column {self._wanted[-1]!r} is empty in every row")

    def parse(self, lines: Iterator[Line]) -> Picture:
        cells = self._cells(line := next(lines), lines)
        at = bisect.bisect(self._headers, line.number, key=lambda header: header[0]) - 1
        name, *rest = (cells[column].strip() for column in self._headers[at][1])
        text = rest[0] if rest else None
        return Picture(self.file.location(line.number), name, text, folder=self.file.path.parent)

    def _find_header(self, lines: Iterator[Line], separators: str) -> None:
        """Consume the lines up to the first that names the columns, under any separator."""
        seen = []
        for number, _, line in itertools.islice(lines, HEADER_LINES):
            for self._separator in sorted(separators, key=line.count, reverse=True):
                cells = next(self._reader([line[: 2**16]], strict=False))
                if self._take_header(number, cells):
                    return
                seen.append((len(cells) < 2, number, line.strip()[:200]))
        _, number, text = min(seen)
        raise self.file.error(
            number,
            f"expected a header with {' and '.join(map(repr, self._wanted))}, but found {text!r}. "
            "Add a header, or set data.image_column, data.text_column or data.separator.",
        )

    def _take_header(self, number: int, cells: list[str]) -> bool:
        """If these cells name the wanted columns, they hold for the rows below."""
        names = list(map(plain, cells))
        if not all(plain(name) in names for name in self._wanted):
            return False
        if twice := [name for name in self._wanted if names.count(plain(name)) > 1]:
            raise self.file.error(number, f"two columns are named {twice[0]!r}")
        self._header, self._columns = names, [names.index(plain(name)) for name in self._wanted]
        self._headers.append((number, self._columns))
        return True

    def _reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        skip = self._separator != " "
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=skip, strict=strict)

    def _cells(self, line: Line, following: Iterator[Line]) -> list[str]:
        """The row that starts on `line`. A quoted cell may take the following lines too."""
        if '"' not in line.text:
            return line.text[:-1].split(self._separator)
        reader = self._reader(more.text for more in itertools.chain([line], following))
        try:
            return next(reader)
        except csv.Error as error:
            if reader.line_num == 1 and "expected after" in str(error):
                # Only a cell that is all in quotes is quoted. In `"Hi" she said` they are text.
                cell = r'(?: *"((?:[^"]|"")*+)" *|([^{0}]*)){0}'.format(re.escape(self._separator))
                found = re.findall(cell, line.text[:-1] + self._separator)
                return [quoted.replace('""', '"') or bare for quoted, bare in found]
            cause = f"cannot tell where a quoted cell ends ({error}). {_QUOTING}"
            raise self.file.error(line.number, cause) from None

    def _refuse_stray_quote(self, number: int, cells: list[str]) -> None:
        """It would swallow the rows up to the next quote."""
        rows = [row.split(self._separator) for row in self._separator.join(cells).split("\n")]
        names = [self._name(row) for row in rows if len(row) > max(self._columns)]
        if names[1:] and sum(map(_is_image if _is_image(self._name(cells)) else bool, names)) > 1:
            cause = f"a quote opens a cell whose lines look like rows. Join them. {_QUOTING}"
            raise self.file.error(number, cause)

    def _name(self, cells: list[str]) -> str:
        return "".join(cells[self._columns[0] :][:1])

    def _uneven(self, number: int, cells: list[str], usual: int, where: str) -> DataError:
        return self.file.error(
            number,
            f"the row has {len(cells)} cell(s), but {where} has {usual}. Cells are separated by "
            f"{self._separator!r}; put one that contains it in double quotes.",
        )


def _is_image(path: str) -> bool:
    return os.path.splitext(path.strip().strip('"'))[1][1:].lower() in SUFFIXES


def plain(name: str) -> str:
    """A column's name without its case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
