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

from mpcl.train.data.records import DataError, Indexed, Record

Row = tuple[Any, ...]  # a record's place in its file, and then its fields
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
        try:
            with tempfile.TemporaryFile() as file:
                for part, path in enumerate(paths):
                    for row in read(path):
                        self._hash.update(encoded := _encode((part, *row)).encode())
                        self._offsets.append(self._offsets[-1] + file.write(encoded))
                self._descriptor = os.dup(file.fileno())
        except OSError as error:
            remedy = f"Set TMPDIR to a folder with more room than {tempfile.gettempdir()}."
            raise DataError(f"cannot copy {paths[0]}: {error.strerror}. {remedy}") from None
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Record:
        start, stop = self._offsets[index], self._offsets[index + 1]
        # Forked workers share the descriptor, so none may seek.
        part, *row = json.loads(os.pread(self._descriptor, stop - start, start))
        return self._record(self._paths[part], *row)

    def digest(self) -> str:
        return self._hash.hexdigest()
