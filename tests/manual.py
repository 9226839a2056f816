"""The code blocks of the README and the docs, by the test that runs them."""

from pathlib import Path

from tests.harness.docs import ROOT, blocks

PAGES = ["README.md", *(str(page.relative_to(ROOT)) for page in sorted(ROOT.glob("docs/**/*.md")))]
BLOCKS = [block for page in PAGES for block in blocks(page)]


def own_blocks(file):
    """All that are marked as tested in `file`. Unpack or run them all, so that none is left out."""
    marker = f"tested in {Path(file).relative_to(ROOT)}"
    return [block for block in BLOCKS if block.marker == marker]
