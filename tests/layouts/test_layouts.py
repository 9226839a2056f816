"""Each loss in each layout, for two steps with dropout on, against one process."""

import re
from importlib import import_module
from importlib.util import find_spec

import pytest

from tests.harness.compare import assert_equal
from tests.harness.docs import ROOT
from tests.harness.ranks import run_ranks
from tests.layouts.formulas import FORMULA_CASES
from tests.layouts.table import CASES, STEPS

# Each engine's module, and the package that it needs.
ENGINES = {"pytorch": "torch", "deepspeed": "deepspeed", "megatron": "megatron"}
ROWS = {
    engine: import_module(f"tests.layouts.{engine}_engine").LAYOUTS
    for engine, package in ENGINES.items()
    if find_spec(package) and find_spec(f"tests.layouts.{engine}_engine")
}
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

    def work(rank):
        compared = set()
        for case, step, what, actual, expected in layout.run(rank, cases):
            assert_equal(actual, expected, layout.tolerance, f"{case}, step {step}, {what}")
            compared.add((case.name, step))
        assert compared == {(case.name, step) for case in cases for step in range(STEPS)}

    run_ranks(layout.ranks, work)


@pytest.mark.parametrize("engine", ROWS)
def test_the_docs_list_exactly_these_layouts(engine):
    page = (ROOT / "docs/layouts.md").read_text()
    (section,) = (part for part in page.split("\n## ") if part.lower().startswith(engine))
    listed = re.findall(r"^\| (.+?) \| (\d+) \| (\S+) \|$", section, re.MULTILINE)
    rows = [(row.name, row.ranks, row.tolerance) for row in ROWS[engine]]
    assert [(name, int(ranks), float(bound)) for name, ranks, bound in listed] == rows
