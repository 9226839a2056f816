"""Each loss in each layout, for two steps with dropout on, against one process."""

import re

import pytest

from tests.harness.docs import ROOT
from tests.harness.ranks import run_ranks
from tests.layouts.formulas import FORMULA_CASES
from tests.layouts.rows import ROWS
from tests.layouts.table import CASES

# One row of each adapter runs the losses over `reduce_pairs` too.
WITH_FORMULAS = (
    "DDP, two passes, uneven microbatches",
    "ZeRO 3, two passes, uneven microbatches",
    "Pipeline of 2 stages × DP2, ZeRO 1",
    "PP2×DP2",
)


@pytest.mark.parametrize(
    "layout",
    [pytest.param(row, id=f"{engine}: {row.name}") for engine in ROWS for row in ROWS[engine]],
)
def test_every_loss_matches_one_process(layout):
    cases = CASES + FORMULA_CASES * (layout.name in WITH_FORMULAS)
    run_ranks(layout.ranks, layout.check, cases, layout.tolerance)


@pytest.mark.parametrize("engine", ROWS)
def test_the_docs_list_exactly_these_layouts(engine):
    page = (ROOT / "docs/layouts.md").read_text()
    (section,) = (part for part in page.split("\n## ") if part.lower().startswith(engine))
    listed = re.findall(r"^\| (.+?) \| (\d+) \| (\S+) \|$", section, re.MULTILINE)
    rows = [(row.name, row.ranks, row.tolerance) for row in ROWS[engine]]
    assert [(name, int(ranks), float(bound)) for name, ranks, bound in listed] == rows


def test_the_rows_with_formulas_exist():
    assert {row.name for rows in ROWS.values() for row in rows} >= set(WITH_FORMULAS)
