"""Emoji pictures with their names. README.md has the credits, and make.py makes the files."""

import csv
from pathlib import Path

import numpy as np

from mpcl.train.data.records import Indexed, Picture, digest_of

PICTURES = Path(__file__).with_name("pictures.npz")
NAMES = Path(__file__).with_name("names.tsv")


def read_names() -> list[dict[str, str]]:
    with NAMES.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


class Emoji(Indexed):
    format = "the emoji that ship with mpcl"

    def __init__(self, split: str) -> None:
        with np.load(PICTURES) as arrays:
            pixels = arrays["pixels"]
        self._pictures = [
            Picture(f"{NAMES.name}:{line}", row["code"], row["name"], row["group"], content=image)
            for line, (row, image) in enumerate(zip(read_names(), pixels, strict=True), start=2)
            if row["split"] == split
        ]

    def __len__(self) -> int:
        return len(self._pictures)

    def digest(self) -> str:
        return digest_of(f"{x.name}\t{x.text}\n".encode() for x in self._pictures)

    def __getitem__(self, index: int) -> Picture:  # type: ignore[override]
        return self._pictures[index]
