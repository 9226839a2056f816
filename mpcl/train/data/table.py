"""open_clip's TSV or CSV: a column of image paths and a column of captions."""

import bisect
import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator

from mpcl.train.data.config import DataConfig
from mpcl.train.data.images import SUFFIXES
from mpcl.train.data.records import DataError, Indexed, Picture
from mpcl.train.data.text_file import Line, TextFile

HEADER_LINES = 100
_SEPARATORS = "\t,;|"
_OPEN_QUOTE = (
    "a quote opens a cell and is not closed before the next row. Close it, or if it belongs to "
    'the text, write the cell as """text".'
)


class Table(Indexed):
    def __init__(self, file: TextFile, config: DataConfig, captions: bool) -> None:
        self._file, self._folder = file, file.path.parent
        wanted = [config.image_column, *([config.text_column] if captions else [])]
        self._wanted = [_plain(name) for name in wanted]
        lines = file.lines()
        self._separator, header = self._find_header(lines, wanted, config.separator)
        self._headers = [(0, header)]  # each with the index of its first record
        self._read_by(header)
        self.format = f"a table ({file.encoding}, separated by {self._separator!r})"
        has_text = False
        lengths: dict[int, int] = {}  # each number of cells, and the first line that has it
        for line in lines:
            cells = self._cells(line, lines)
            if later := self._as_header(cells):  # Files that were joined bring their own.
                header = later
                self._headers.append((len(file), header))
                self._read_by(header)
                lengths.clear()
            elif any(cells):
                self._check(line, cells)
                if self._may_be_shifted(cells, header):
                    lengths.setdefault(len(cells), line.number)
                    self._check_even(lengths)
                file.mark(line)
                has_text = has_text or bool(cells[self._columns[-1]])
        if len(file) and not has_text:
            raise DataError(f"{file.path}: the column {config.text_column!r} is empty in every row")

    def __len__(self) -> int:
        return len(self._file)

    def digest(self) -> str:
        return self._file.digest()

    def __getitem__(self, index: int) -> Picture:
        after = bisect.bisect(self._headers, index, key=lambda header: header[0])
        self._read_by(self._headers[after - 1][1])
        lines = self._file.record(index)
        line = next(lines)
        cells = self._cells(line, lines)
        name, *text = (cells[column] for column in self._columns)
        location = self._file.location(line.number)
        return Picture(location, name, text[0] if text else None, folder=self._folder)

    def _find_header(
        self, lines: Iterator[Line], wanted: list[str], separator: str | None
    ) -> tuple[str, list[str]]:
        """Consume the lines up to the first that names the columns, under any separator."""
        closest: tuple[tuple[int, int], int, list[str]] = ((-1, 0), 1, [])
        for line in itertools.islice(lines, HEADER_LINES):
            splits = {s: _header_cells(line.text, s) for s in separator or _SEPARATORS}
            for candidate, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
                names = [_plain(cell) for cell in cells]
                counts = [names.count(_plain(name)) for name in wanted]
                if min(counts) and max(counts) > 1:
                    twice = wanted[counts.index(max(counts))]
                    raise self._file.error(line.number, f"two columns are named {twice!r}")
                if min(counts):
                    return candidate, names
                if (likeness := (sum(counts), len(cells) > 1)) > closest[0]:
                    closest = (likeness, line.number, cells)
        _, number, cells = closest
        raise self._file.error(
            number,
            f"expected a header with {' and '.join(map(repr, wanted))}, but found "
            f"{', '.join(repr(cell[:40]) for cell in cells[:12])}. Add a header, or set "
            "data.image_column, data.text_column or data.separator.",
        )

    def _as_header(self, cells: list[str]) -> list[str] | None:
        # A quick way out for nearly every row.
        if any(map(_has_suffix, cells[self._columns[0] :][:1])):
            return None
        names = [_plain(cell) for cell in cells]
        return names if all(name in names for name in self._wanted) else None

    def _read_by(self, header: list[str]) -> None:
        self._width = len(header)
        self._columns = [header.index(name) for name in self._wanted]

    def _cells(self, line: Line, following: Iterator[Line]) -> list[str]:
        """The row that starts on `line`. A quoted cell may take more from `following`."""
        literal = [cell.strip() for cell in line.text.split(self._separator)]
        if '"' not in line.text:
            return literal
        continued, taken = False, [line]

        def texts() -> Iterator[str]:
            nonlocal continued
            yield line.text
            continued = True
            for more in following:
                if self._looks_like_row(more):
                    return
                taken.append(more)
                yield more.text

        try:
            cells = next(_reader(texts(), self._separator))
        except csv.Error as error:
            if "field limit" in str(error):
                cause = f"a quoted cell is over the limit of {csv.field_size_limit():,} characters"
                raise self._file.error(line.number, cause) from None
            if continued:
                raise self._file.error(line.number, _OPEN_QUOTE) from None
            return self._loosely_quoted(line.text)
        if continued and self._joins_rows(taken, cells):
            raise self._file.error(line.number, _OPEN_QUOTE)
        return [re.sub(r"\r\n?", "\n", cell.strip()) for cell in cells]

    def _loosely_quoted(self, text: str) -> list[str]:
        """Only a cell that is all in quotes is quoted. In `"Hi" she said` they are text."""
        separator = re.escape(self._separator)
        cell = rf'(?: *"((?:[^"]|"")*+)" *|([^{separator}]*)){separator}'
        found = re.findall(cell, text.rstrip("\r\n") + self._separator)
        return [(quoted.replace('""', '"') or bare).strip() for quoted, bare in found]

    def _looks_like_row(self, line: Line) -> bool:
        """Keeps a stray quote from swallowing the rows up to the next one."""
        before = line.text.split(self._separator)[: self._columns[0]]
        # With the path after the caption, a caption's last line also ends like a row.
        return _has_suffix(self._path_on(line)) and not any('"' in cell for cell in before)

    def _joins_rows(self, lines: list[Line], cells: list[str]) -> bool:
        """Whether several of one record's lines have something like its path in that column."""
        own = cells[self._columns[0]].strip() if len(cells) > self._columns[0] else ""
        paths = [path for line in lines if (path := self._path_on(line))]
        if _has_suffix(own):
            paths = [path for path in paths if _has_suffix(path)]
        elif self._separator != "\t":  # Captions often hold commas, but hardly ever tabs.
            paths = [path for path in paths if _shape(path) == _shape(own)]
        return len(paths) > 1

    def _path_on(self, line: Line) -> str:
        """The image's path if the line were a row of its own, or nothing if it is too short."""
        cells = line.text.split(self._separator)
        return cells[self._columns[0]].strip().strip('"') if len(cells) > max(self._columns) else ""

    def _may_be_shifted(self, cells: list[str], header: list[str]) -> bool:
        """Whether a lost cell or a stray separator could have changed what is read from the row."""
        unused = max(self._columns) + 1
        could_lack_one = len(cells) <= self._width and any(header[unused:])
        return self._columns != [0] and (could_lack_one or any(cells[unused:]))

    def _check_even(self, lengths: dict[int, int]) -> None:
        """Rows may be shorter than the header or end in separators, if all of them do."""
        if len(lengths) > 1:
            usual, odd = sorted(lengths, key=lambda length: length != self._width)
            raise self._file.error(
                lengths[odd],
                f"the row has {odd} cells, but line {lengths[usual]} has {usual}, so its columns "
                "may have shifted. Give every row the same number of cells, and put one that "
                f"contains {self._separator!r} in double quotes.",
            )

    def _check(self, line: Line, cells: list[str]) -> None:
        if any(cells[self._width :]) or len(cells) <= max(self._columns):
            raise self._file.error(
                line.number,
                f"the row has {len(cells)} cell(s), but the header has {self._width}. Cells are "
                f"separated by {self._separator!r}; put one that contains it in double quotes.",
            )
        if not cells[self._columns[0]]:
            raise self._file.error(line.number, "the image's path is empty")


def _reader(texts: Iterator[str], separator: str, strict: bool = True) -> Iterator[list[str]]:
    return csv.reader(texts, delimiter=separator, skipinitialspace=separator != " ", strict=strict)


def _header_cells(text: str, separator: str) -> list[str]:
    try:
        return next(_reader(iter([text]), separator, strict=False), [])
    except csv.Error:
        return []


def _has_suffix(path: str) -> bool:
    stem, _, suffix = path.lower().rpartition(".")
    return bool(stem) and suffix in SUFFIXES


def _shape(path: str) -> list[bool]:
    """Whether it has folders, digits and spaces, which tells most paths from prose."""
    return [bool(re.search(kind, path)) for kind in (r"[/\\]", r"\d", r"\s")]


def _plain(name: str) -> str:
    """A column's name without its case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
