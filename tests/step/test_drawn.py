"""A short run of drawn cases. See drawn.py for a long one, or for one seed."""

from tests.step import drawn


def test_drawn_cases_equal_one_process_or_are_refused_on_every_rank():
    verdicts = drawn.run(range(120))
    kinds = [verdict.kind for verdict in verdicts]
    assert "failed" not in kinds, drawn.report(verdicts)
    assert kinds.count("equal") >= 0.7 * len(kinds), drawn.report(verdicts)
