"""The fenced code blocks of the README and the docs, each with the marker line above it."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"(?:^<!-- ([^\n]*?) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    line: int
    marker: str | None
    language: str
    code: str


def blocks(page):
    """The blocks of a page, given by its path from the repository's root."""
    text = (ROOT / page).read_text()
    return [
        Block(page, text.count("\n", 0, match.start()) + 1, *match.groups())
        for match in _BLOCK.finditer(text)
    ]
