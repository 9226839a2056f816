"""What every format is read into."""

import hashlib
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np


class DataError(ValueError):
    """A data file cannot be used. The message gives the file, the line and the cause."""


class UnreadableError(Exception):
    """One record's image cannot be used, which training tolerates up to a limit."""


@dataclass(frozen=True)
class Picture:
    """An image, not yet opened. `content` is None while it is still the file `name` in `folder`."""

    location: str
    name: str
    text: str | None = None
    label: str | None = None
    folder: Path = Path()
    content: bytes | np.ndarray | None = None


@dataclass(frozen=True)
class Query:
    """A query with its passages and, if a teacher has scored them, one score for each."""

    location: str
    text: str
    positives: list[str]
    negatives: list[str]
    positive_scores: list[float] | None = None
    negative_scores: list[float] | None = None


Record = Picture | Query


class Indexed(ABC):
    """A source whose records can be read in any order."""

    format: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Record: ...

    def __iter__(self) -> Iterator[Record]:
        return (self[index] for index in range(len(self)))


def stable_id(content: str | bytes) -> int:
    """A non-negative int64 that depends on the content alone, so that ranks agree unasked."""
    if isinstance(content, str):
        content = unicodedata.normalize("NFC", content).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1
