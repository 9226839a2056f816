"""Gives files that can only be read from front to back an index, by way of a temporary copy."""

import hashlib
import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from mpcl.train.data.records import Indexed, Record

Row = tuple[Any, ...]
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Spool(Indexed):
    """`read(path)` gives the rows once, and `record(path, *row)` makes a record of one.

    Memory holds 8 bytes for each row. The copy ends with the process.
    """

    def __init__(
        self,
        format: str,
        paths: list[Path],
        read: Callable[[Path], Iterable[Row]],
        record: Callable[..., Record],
    ) -> None:
        self.format = format if len(paths) == 1 else f"{format}, in {len(paths):,} files"
        self._paths, self._record = paths, record
        self._offsets, self._hash = array("q", [0]), hashlib.sha256()
        with tempfile.TemporaryFile() as file:
            for part, path in enumerate(paths):
                for row in read(path):
                    # A file's name has surrogates for the bytes that are not UTF-8.
                    encoded = _encode((part, *row)).encode(errors="surrogatepass")
                    self._offsets.append(self._offsets[-1] + file.write(encoded))
                    self._hash.update(encoded)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        start, stop = self._offsets[index], self._offsets[index + 1]
        # Forked workers share the descriptor, so none may seek.
        part, *row = json.loads(os.pread(self._descriptor, stop - start, start))
        return self._record(self._paths[part], *row)

    def digest(self) -> str:
        return self._hash.hexdigest()
