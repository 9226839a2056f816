"""webdataset's tar shards, each read from front to back."""

import codecs
import json
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from webdataset.tariterators import group_by_keys

from mpcl.train.data.images import MAX_IMAGE_BYTES, SUFFIXES
from mpcl.train.data.records import DataError, Picture


def is_shard(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith((".tar", ".tar.gz", ".tgz")) and not name.startswith(".")


class Shards:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.format = f"{len(paths):,} webdataset shard(s)"

    def __iter__(self) -> Iterator[Picture]:
        for index in range(len(self.paths)):
            yield from self.read(index)

    def read(self, index: int) -> Iterator[Picture]:
        path = self.paths[index]
        try:
            for sample in group_by_keys(_members(path)):
                yield _picture(path, sample)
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


def _members(path: Path) -> Iterator[dict[str, Any]]:
    """Unlike webdataset's own reader, this notices a cut and checks a size before reading."""
    with tarfile.open(path, "r:*", tarinfo=_StrictHeader) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            name = member.name.rpartition("/")[2]
            # a.b.jpg is not the image of sample a, but it must show up as a sample without one.
            suffix = name.rpartition(".")[2].lower()
            used = suffix in (*SUFFIXES, "txt", "json", "cls") and not name.startswith((".", "__"))
            if member.isfile() and used:
                if member.size > MAX_IMAGE_BYTES:
                    raise ValueError(
                        f"{member.name} is over the limit of {MAX_IMAGE_BYTES:,} bytes"
                    )
                file = tar.extractfile(member)
                assert file is not None
                yield {"fname": member.name, "data": file.read(), "__url__": path}


def _picture(path: Path, sample: dict[str, Any]) -> Picture:
    key = sample["__key__"]
    suffix = next((suffix for suffix in SUFFIXES if suffix in sample), None)
    name = f"{key}.{suffix}" if suffix else key
    text = _decoded(sample.get("txt")) if "txt" in sample else _caption(sample.get("json"))
    label = _decoded(sample.get("cls"))
    return Picture(f"{path}:{name}", name, text, label, content=sample[suffix] if suffix else b"")


def _decoded(content: bytes | None) -> str | None:
    """None for what is missing or undecodable: one such sample must not end a job."""
    if content is None:
        return None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeError:
        return None


def _caption(metadata: bytes | None) -> str | None:
    try:
        return json.loads(metadata or "{}")["caption"].strip().encode(errors="replace").decode()
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return None
