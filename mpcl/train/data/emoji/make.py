"""Makes pictures.npz and names.tsv from Debian's fonts-noto-color-emoji and unicode-data.

python -m mpcl.train.data.emoji.make OUTPUT_FOLDER
"""

import argparse
import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFont, features

from mpcl.train.data.emoji import NAMES, PICTURES

FONT = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
EMOJI_TEST = Path("/usr/share/unicode/emoji/emoji-test.txt")
SIZE = 32
_FONT_SIZE, _GLYPH_WIDTH, _GLYPH_HEIGHT = 109, 136, 128  # The font has bitmaps of one size.


def listed_emoji() -> Iterator[dict[str, str]]:
    group = ""
    for line in EMOJI_TEST.read_text(encoding="utf-8").splitlines():
        if line.startswith("# group: "):
            group = line.removeprefix("# group: ")
        elif match := re.match(r"([0-9A-F ]+?) *; fully-qualified *# \S+ E[\d.]+ (.+)", line):
            yield {"code": match[1], "name": match[2], "group": group}


def family(name: str) -> str:
    """The name without skin tones. Only a pair in two tones is spelt "kiss: person, person"."""
    base, _, details = name.partition(": ")
    kept = [d for d in details.split(", ") if d not in ("", "person") and "skin tone" not in d]
    return ", ".join([base, *kept])


def draw(code: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
    image = Image.new("RGB", (_GLYPH_WIDTH, _GLYPH_WIDTH), "white")
    text = "".join(chr(int(point, 16)) for point in code.split())
    top = (_GLYPH_WIDTH - _GLYPH_HEIGHT) // 2
    ImageDraw.Draw(image).text((0, top), text, font=font, embedded_color=True)
    return np.asarray(image.resize((SIZE, SIZE), Image.Resampling.LANCZOS))


def held_out_families(names: list[str]) -> set[str]:
    """Whole families, drawn at random, that hold a fifth of the pictures."""
    sizes = Counter(map(family, names))
    families = sorted(sizes)
    Random(0).shuffle(families)
    chosen, room = set(), len(names) // 5
    for candidate in families:
        if sizes[candidate] <= room:
            chosen.add(candidate)
            room -= sizes[candidate]
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    if not (FONT.exists() and EMOJI_TEST.exists() and features.check("raqm")):
        parser.error("needs: apt install fonts-noto-color-emoji unicode-data libfribidi0")
    font = ImageFont.truetype(FONT, _FONT_SIZE, layout_engine=ImageFont.Layout.RAQM)
    # Some territories share a flag, and some tones do not show. The first name is kept.
    distinct: dict[bytes, tuple[dict[str, str], np.ndarray]] = {}
    for row in listed_emoji():
        picture = draw(row["code"], font)
        distinct.setdefault(picture.tobytes(), (row, picture))
    rows, pictures = zip(*distinct.values(), strict=True)
    held_out = held_out_families([row["name"] for row in rows])
    output.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(output / PICTURES.name, pixels=np.stack(pictures))
    with (output / NAMES.name).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "split"], delimiter="\t", lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow(row | {"split": "eval" if family(row["name"]) in held_out else "train"})


if __name__ == "__main__":
    main()
