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

from mpcl.train.data.config import DataConfig
from mpcl.train.data.images import SUFFIXES
from mpcl.train.data.records import DataError, Indexed, Picture
from mpcl.train.data.text_file import Line, TextFile

HEADER_LINES = 100
_QUOTING = 'If a quote belongs to the text, write the cell as """text".'


class Table(Indexed):
    """The csv module splits the rows. A row that could be read in two ways is refused."""

    def __init__(self, file: TextFile, config: DataConfig, captions: bool) -> None:
        self._file, lines = file, file.lines()
        wanted = [config.image_column, *([config.text_column] if captions else [])]
        header = self._find_header(lines, wanted, config.separator or "\t,;|")
        self._columns = [header.index(plain(name)) for name in wanted]
        self.format = f"a table ({file.encoding}, separated by {self._separator!r})"
        width, used, has_text, first = len(header), max(self._columns) + 1, False, None
        for line in lines:
            if not any(cells := self._cells(line, lines)):
                continue
            names = [] if _is_image(self._path(cells)) else list(map(plain, cells))
            if all(header[column] in names for column in self._columns):  # Files were joined.
                if names != header:
                    raise file.error(line.number, "the header has changed. Split the file here.")
                continue
            if len(cells) < used or any(cells[width:]):
                raise self._uneven(line, cells, width, "the header")
            # Rows may be short or end in separators, unless that could hide a shifted caption.
            if used > 1 and (any(cells[used:]) or (len(cells) <= width and any(header[used:]))):
                first = first or (len(cells), f"line {line.number}")
                if len(cells) != first[0]:
                    raise self._uneven(line, cells, *first)
            if not self._path(cells):
                raise file.error(line.number, "the image's path is empty")
            file.mark(line)
            has_text = has_text or bool(cells[self._columns[-1]])
        if len(file) and not has_text:
            raise DataError(f"{file.path}: the column {config.text_column!r} is empty in every row")

    def __len__(self) -> int:
        return len(self._file)

    def digest(self) -> str:
        return self._file.digest()

    def __getitem__(self, index: int) -> Picture:
        lines = self._file.record(index)
        cells = self._cells(line := next(lines), lines)
        name, *text = (cells[column] for column in self._columns)
        location = self._file.location(line.number)
        return Picture(location, name, text[0] if text else None, folder=self._file.path.parent)

    def _find_header(self, lines: Iterator[Line], wanted: list[str], separators: str) -> list[str]:
        """Consume the lines up to the first that names the columns, under any separator."""
        seen = []
        for line in itertools.islice(lines, HEADER_LINES):
            for self._separator in sorted(separators, key=line.text.count, reverse=True):
                names = list(map(plain, self._split([line.text[: 2**16]], strict=False)))
                if all(plain(name) in names for name in wanted):
                    if twice := [name for name in wanted if names.count(plain(name)) > 1]:
                        raise self._file.error(line.number, f"two columns are named {twice[0]!r}")
                    return names
                seen.append((len(names) < 2, line.number, line.text.strip()[:200]))
        _, number, text = min(seen)
        raise self._file.error(
            number,
            f"expected a header with {' and '.join(map(repr, wanted))}, but found {text!r}. Add a "
            "header, or set data.image_column, data.text_column or data.separator.",
        )

    def _split(self, texts: Iterable[str], strict: bool = True) -> list[str]:
        skip = self._separator != " "
        rows = csv.reader(texts, delimiter=self._separator, skipinitialspace=skip, strict=strict)
        return [re.sub(r"\r\n?", "\n", cell.strip()) for cell in next(rows)]

    def _cells(self, line: Line, following: Iterator[Line]) -> list[str]:
        """The row that starts on `line`. A quoted cell may take more from `following`."""
        taken = [[cell.strip() for cell in line.text.split(self._separator)]]
        if '"' not in line.text:
            return taken[0]

        def texts() -> Iterator[str]:
            yield line.text
            for more in following:
                taken.append(more.text.split(self._separator))
                yield more.text

        try:
            cells = self._split(texts())
        except csv.Error as error:
            if len(taken) == 1 and "expected after" in str(error):
                # Only a cell that is all in quotes is quoted. In `"Hi" she said` they are text.
                cell = r'(?: *"((?:[^"]|"")*+)" *|([^{0}]*)){0}'.format(re.escape(self._separator))
                found = re.findall(cell, line.text.rstrip("\r\n") + self._separator)
                return [(quoted.replace('""', '"') or bare).strip() for quoted, bare in found]
            cause = f"cannot tell where a quoted cell ends ({error}). {_QUOTING}"
            raise self._file.error(line.number, cause) from None
        # A stray quote would swallow the rows up to the next one.
        paths = [self._path(row) for row in taken if len(row) > max(self._columns)]
        if sum(map(_is_image if _is_image(self._path(cells)) else bool, paths)) > 1:
            cause = f"a quote opens a cell whose lines look like rows. Join them. {_QUOTING}"
            raise self._file.error(line.number, cause)
        return cells

    def _path(self, cells: list[str]) -> str:
        return "".join(cells[self._columns[0] :][:1])

    def _uneven(self, line: Line, cells: list[str], usual: int, where: str) -> DataError:
        return self._file.error(
            line.number,
            f"the row has {len(cells)} cell(s), but {where} has {usual}. Cells are separated by "
            f"{self._separator!r}; put one that contains it in double quotes.",
        )


def _is_image(path: str) -> bool:
    return os.path.splitext(path.strip().strip('"'))[1][1:].lower() in SUFFIXES


def plain(name: str) -> str:
    """A column's name without its case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
