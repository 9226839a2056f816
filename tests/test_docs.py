"""Every code block of the README and the docs runs, or its marker says why not.

The marker is an HTML comment on the line above the block:
  run, run: slow, run: ranks=4    this file runs it; with ranks, as torchrun would
  tested in PATH                  that test file runs it
  needs a cluster                 nothing here can run it
"""

import re

import pytest

from tests.commands import run_block
from tests.harness.docs import ROOT, run_python
from tests.manual import BLOCKS, PAGES

CODE = [block for block in BLOCKS if block.language != "text"]


def test_every_block_has_a_marker():
    for block in CODE:
        where, marker = f"{block.page}:{block.line}", block.marker or ""
        if marker.startswith("tested in "):
            test = (ROOT / marker.split()[-1]).read_text()
            assert "own_blocks(__file__)" in test or f'blocks("{block.page}")' in test, where
        else:
            assert re.fullmatch(r"needs a cluster|run(:( ranks=\d+)?( slow)?)?", marker), where


def test_no_page_holds_a_placeholder():
    assert not [page for page in PAGES if re.search(r"@@\w|TODO", (ROOT / page).read_text())]


def test_every_link_leads_to_a_file_and_its_heading():
    for page in (ROOT / name for name in PAGES):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page} links to {name}#{anchor}"


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(
            block,
            id=f"{block.page}:{block.line}",
            marks=[pytest.mark.slow] * block.marker.endswith("slow"),
        )
        for block in CODE
        if (block.marker or "").startswith("run")
    ],
)
def test_the_block_runs(block, tmp_path):
    if block.language == "python":
        ranks = re.search(r"ranks=(\d+)", block.marker)
        run_python(block.code, tmp_path, ranks and int(ranks[1]))
    else:
        assert block.language in ("bash", "sh")
        run_block(block.code, cwd=ROOT, TMPDIR=tmp_path)
