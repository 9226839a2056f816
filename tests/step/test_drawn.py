"""A short run of drawn cases. See drawn.py for a long one, or for one seed."""

from tests.step import drawn


def traits(case):
    """Each thing that was drawn, together with the kind of engine that meets it."""
    kind = case.engine.split()[0] if case.ranks > 1 else "one rank"
    fields = ("engine", "ranks", "layout", "loss", "form", "scale", "returns", "box")
    values = [*case.habits, *case.keep, *((name, getattr(case, name)) for name in fields)]
    return {(kind, value) for value in values}


def covering(seeds):
    """A few of the seeds that have all their traits between them."""
    new, chosen = {seed: traits(drawn.draw(seed)) for seed in seeds}, []
    while any(new.values()):
        chosen.append(best := max(new, key=lambda seed: len(new[seed])))
        new = {seed: own - new[best] for seed, own in new.items()}
    return chosen


def test_drawn_cases_equal_one_process_or_are_refused_on_every_rank():
    verdicts = drawn.run(covering(range(120)))
    kinds = [verdict.kind for verdict in verdicts]
    assert "failed" not in kinds, drawn.report(verdicts)
    assert kinds.count("equal") >= 0.7 * len(kinds), drawn.report(verdicts)
