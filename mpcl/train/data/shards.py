"""webdataset's tar shards, each read from front to back."""

import itertools
import json
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mpcl.train.data.images import MAX_IMAGE_BYTES, SUFFIXES
from mpcl.train.data.records import DataError, Picture, sampled_digest

UNSORTED = "`tar --sort=name` keeps a sample's files together"


def is_shard(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith((".tar", ".tar.gz", ".tgz")) and not name.startswith(".")


class Shards:
    def __init__(self, paths: list[Path]) -> None:
        self.paths, self.count = paths, len(paths)
        self.format = f"{len(paths):,} webdataset shard(s)"

    def __iter__(self) -> Iterator[Picture]:
        for index in range(self.count):
            yield from self.read(index)

    def digest(self) -> str:
        return sampled_digest(self.paths)

    def read(self, index: int) -> Iterator[Picture]:
        path = self.paths[index]
        try:
            for key, files in itertools.groupby(_members(path), lambda file: file.key):
                yield _picture(path, key, list(files))
        except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
            raise DataError(f"{path}: the shard is damaged or cut short ({error})") from None
        except ValueError as error:
            raise DataError(f"{path}: {error.args[0]}") from None


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        # tarfile takes a missing or damaged header for the archive's end, which is zeros.
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from None


class _File(NamedTuple):
    key: str  # the name up to its first dot
    field: str  # the rest, such as "jpg" or "input.jpg"
    content: bytes


def _members(path: Path) -> Iterator[_File]:
    """Unlike webdataset's own reader, this notices a cut and checks a size before reading."""
    with tarfile.open(path, "r:*", tarinfo=_StrictHeader) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            name = member.name.rpartition("/")[2]
            suffix = name.rpartition(".")[2].lower()
            used = suffix in (*SUFFIXES, "txt", "json", "cls") and not name.startswith((".", "__"))
            if member.isfile() and used and "." in name and (file := tar.extractfile(member)):
                if member.size > MAX_IMAGE_BYTES:
                    raise ValueError(f"{name} is over the limit of {MAX_IMAGE_BYTES:,} bytes")
                field = name.partition(".")[2]
                yield _File(member.name.removesuffix(f".{field}"), field.lower(), file.read())


def _picture(path: Path, key: str, files: list[_File]) -> Picture:
    def find(*suffixes: str) -> list[_File]:
        """`jpg` goes before `mask.png`."""
        plain = ([file for file in files if file.field == suffix] for suffix in suffixes)
        named = [file for file in files if file.field.rpartition(".")[2] in suffixes]
        return next(filter(None, plain), named)

    def only(suffix: str, read: Callable[[bytes], str | None]) -> str | None:
        """Of two that are equally good, neither is right."""
        return read(found[0].content) if len(found := find(suffix)) == 1 else None

    fields, images, flaw = {file.field for file in files}, find(*SUFFIXES), None
    if len(images) > 1:
        first, second = (f"{key}.{file.field}" for file in images[:2])
        flaw = f"{first} and {second} are in one sample. Give each its own name before the dot"
    # `txt` goes before a caption in `json`, and that before `ocr.txt`.
    text = only("json", _caption) if "json" in fields and "txt" not in fields else None
    if text is None:
        text = only("txt", _decoded) if find("txt") else only("json", _caption)
    name, content = (f"{key}.{images[0].field}", images[0].content) if images else (key, b"")
    return Picture(f"{path}:{name}", name, text, only("cls", _decoded), content=content, flaw=flaw)


def _decoded(content: bytes) -> str | None:
    """None for what is undecodable: one such sample must not end a job."""
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").strip()
    except UnicodeError:
        return None


def _caption(metadata: bytes) -> str | None:
    try:
        caption = json.loads(metadata)["caption"]
        caption = caption[0] if isinstance(caption, list) else caption
        return caption.strip().encode(errors="replace").decode()
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return None
