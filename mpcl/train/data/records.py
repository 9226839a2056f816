"""What every format is read into."""

import hashlib
import os
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np


class DataError(ValueError):
    """A data file cannot be used. The message gives the file, the line and the cause."""


class UnreadableError(Exception):
    """One record's image cannot be used, which training tolerates up to a limit."""


@dataclass(frozen=True)
class Picture:
    """An image, not yet opened. `content` is None while it is still the file `name` in `folder`.

    `flaw` is why a shard's sample cannot be used, whatever its image holds.
    """

    location: str
    name: str
    text: str | None = None
    label: str | None = None
    folder: Path = Path()
    content: bytes | np.ndarray | None = None
    flaw: str | None = None


@dataclass(frozen=True)
class Query:
    """A query with its passages and, if a teacher has scored them, one score for each."""

    location: str
    text: str
    positives: list[str]
    negatives: list[str]
    positive_scores: list[float] | None = None
    negative_scores: list[float] | None = None
    prompt: str | None = None  # in the place of data.query_prefix


Record = Picture | Query


class Indexed(Sequence[Record]):
    """A source whose records can be read in any order."""

    format: str

    @abstractmethod
    def digest(self) -> str:
        """Changes with the records or their order, but not with a file's place or time."""


def digest_of(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()


def sampled_digest(paths: Sequence[Path]) -> str:
    """Of each file's size, start, end and two places between: 64 MiB in all, or 16 KiB a file."""
    window = max(2**12, 2**24 // max(1, len(paths)))

    def sample(path: Path) -> bytes:
        with path.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            at = sorted({max(0, size - window) * third // 3 for third in range(4)})
            return f"{size} {digest_of(os.pread(file.fileno(), window, x) for x in at)}".encode()

    with ThreadPoolExecutor(16) as pool:  # On a network's disk, the time goes into waiting.
        return digest_of(pool.map(sample, paths))


def stable_id(content: str | bytes) -> int:
    """A non-negative int64 that depends on the content alone, so that ranks agree unasked."""
    if isinstance(content, str):
        content = unicodedata.normalize("NFC", content).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1
