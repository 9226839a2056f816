"""A folder of images. The subfolder that holds an image is its label."""

import os
from array import array
from collections.abc import Iterator
from pathlib import Path

from mpcl.train.data.images import SUFFIXES
from mpcl.train.data.records import Picture, digest_of, sampled_digest
from mpcl.train.data.spool import Spool


class ImageFolder(Spool):
    def __init__(self, path: Path) -> None:
        super().__init__("a folder of images", [path], lambda x: zip(image_names(x)), _picture)

    def digest(self) -> str:
        """Of every name and size, and of the content of about 256 images."""
        paths = (Path(picture.location) for picture in self)
        sizes = array("q", (x.stat().st_size if x.is_file() else 0 for x in paths))
        some = [Path(self[i].location) for i in range(0, len(self), 1 + len(self) // 256)]
        sampled = sampled_digest([path for path in some if os.access(path, os.R_OK)])
        return digest_of([super().digest().encode(), sizes.tobytes(), sampled.encode()])


def _picture(folder: Path, name: str) -> Picture:
    label = name.partition("/")[0] if "/" in name else None
    return Picture(str(folder / name), name, label=label, folder=folder)


def image_names(
    folder: Path, prefix: str = "", above: frozenset[Path] = frozenset()
) -> Iterator[str]:
    """Image names in an order that all ranks share. Links are followed, but not in circles."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from image_names(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
        elif os.path.splitext(entry.name)[1][1:].lower() in SUFFIXES:
            yield prefix + entry.name
