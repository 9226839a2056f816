"""Records a pipeline's real order of work, and replays it: a forward costs 1 and a backward 2."""

from contextlib import contextmanager

from mpcl.step import Stage, patched
from mpcl.step.microbatches import Microbatches


@contextmanager
def recording_work():
    """Gives this stage's list of (what, microbatch). A kept one's second turn is a "pass"."""
    work, waiting = [], []
    next_turn, before_backward = Stage.next_turn, Microbatches.before_backward

    def turn(self, *args):
        turn = next_turn(self, *args)
        is_first = ("first", turn.key.number) not in work
        work.append(("first" if is_first else "replay" if turn.is_due else "pass", turn.key.number))
        waiting.extend([] if is_first else [turn.key.number])
        return turn

    def backward(self, record, *args):
        if record.after:  # which it has only the first time
            work.append(("backward", waiting.pop(0)))
        before_backward(self, record, *args)

    with patched(Stage, "next_turn", turn), patched(Microbatches, "before_backward", backward):
        yield work


def duration(stages):
    """Messages take no time, and the ranks meet between the passes."""
    return sum(passes(stages))


def passes(stages, forward=1, message=0):
    """Each pass's time, from those of a stage's forward and of a message, which nothing hides."""
    first = [[x for x in work if x[0] == "first"] for work in stages]
    second = [[x for x in work if x[0] != "first"] for work in stages]
    return _duration(first, forward, message), _duration(second, forward, message)


def most_graphs(work):
    """The most that a stage holds at once."""
    held = most = sum(what == "pass" for what, _ in work)
    for what, _ in work:
        held += {"replay": 1, "backward": -1}.get(what, 0)
        most = max(most, held)
    return most


def _duration(stages, forward, message):
    ends, clocks, waiting = {}, [0] * len(stages), [list(work) for work in stages]
    while any(waiting):
        done = len(ends)
        for stage, work in enumerate(waiting):
            while work:
                what, number = work[0]
                is_backward = what == "backward"
                source = stage + (1 if is_backward else -1)
                if 0 <= source < len(stages) and (source, is_backward, number) not in ends:
                    break
                start = max(clocks[stage], ends.get((source, is_backward, number), 0))
                cost = forward * {"backward": 2, "pass": 0}.get(what, 1)
                cost += message * (0 <= source < len(stages))
                clocks[stage] = ends[stage, is_backward, number] = start + cost
                work.pop(0)
        assert len(ends) > done, "the stages wait for each other"
    return max(clocks)
