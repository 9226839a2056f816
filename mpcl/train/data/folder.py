"""A folder of images. The subfolder that holds an image is its label."""

import os
from array import array
from collections.abc import Iterator
from pathlib import Path

from mpcl.train.data.images import SUFFIXES
from mpcl.train.data.records import Indexed, Picture, digest_of, sampled_digest


class ImageFolder(Indexed):
    format = "a folder of images"

    def __init__(self, path: Path) -> None:
        self._path = path
        # One buffer, since a forked worker copies every page on which it touches a Python object.
        self._names, self._offsets = bytearray(), array("q", [0])
        for name in image_names(path):
            self._names += os.fsencode(name)
            self._offsets.append(len(self._names))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Picture:  # type: ignore[override]
        name = os.fsdecode(bytes(self._names[self._offsets[index] : self._offsets[index + 1]]))
        label = name.partition("/")[0] if "/" in name else None
        return Picture(str(self._path / name), name, label=label, folder=self._path)

    def digest(self) -> str:
        """Of every name and size, and of the content of about 256 images."""
        paths = (Path(picture.location) for picture in self)
        sizes = array("q", (x.stat().st_size if x.is_file() else 0 for x in paths))
        some = [Path(self[i].location) for i in range(0, len(self), 1 + len(self) // 256)]
        sampled = sampled_digest([path for path in some if os.access(path, os.R_OK)])
        return digest_of([bytes(self._names), sizes.tobytes(), sampled.encode()])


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
