"""The ring schedules, run for every rank in step, without processes."""

import pytest

from mpcl.comm.ring_plan import LANES, Parcel, ring_plan


def simulate(size, lanes, gradients, plan=ring_plan):
    """Asserts that no step can deadlock, and that each block and each gradient term comes once."""
    everyone = (1 << size) - 1
    held = [{Parcel(lane, rank): 0 for lane in range(len(lanes))} for rank in range(size)]
    seen = [[0] * len(lanes) for _ in range(size)]
    # Sets of ranks are bit masks: whose terms a gradient holds, and whose blocks a rank has seen.
    home = [[1 << rank] * len(lanes) for rank in range(size)]
    plans = [plan(rank, size, lanes, gradients) for rank in range(size)]
    for steps in zip(*plans, strict=True):
        wires = {}
        for rank, step in enumerate(steps):
            for parcel, peer in step.sends:
                assert (peer - rank) % size in (1, size - 1), "not a neighbour"
                wires.setdefault((rank, peer), []).append((parcel, held[rank][parcel]))
        for rank, step in enumerate(steps):
            now = {}
            for parcel in step.visits:
                lane, owner, _ = parcel
                assert parcel in held[rank] and not seen[rank][lane] >> owner & 1, "seen twice"
                seen[rank][lane] |= 1 << owner
                now[lane, owner, True] = 1 << rank
            for parcel, peer in step.receives:
                assert wires.get((peer, rank)), "a receive has no send"
                sent, terms = wires[peer, rank].pop(0)
                assert sent == parcel, "messages out of order"
                if parcel.is_gradient and parcel.owner == rank:
                    assert not home[rank][parcel.lane] & terms, "a term counted twice"
                    home[rank][parcel.lane] |= terms
                else:
                    assert not now.get(parcel, 0) & terms, "a term counted twice"
                    now[parcel] = now.get(parcel, 0) | terms
            assert len(now) <= 2 * len(lanes)
            held[rank] = now
        assert not any(wires.values()), "a send has no receive"
    assert all(owners == everyone for rank in seen for owners in rank), "a block never came"
    assert not gradients or all(terms == everyone for rank in home for terms in rank)


@pytest.mark.parametrize("kind", LANES)
@pytest.mark.parametrize("gradients", [False, True])
def test_small_rings(kind, gradients):
    for size in (*range(1, 20), 63, 64):
        simulate(size, LANES[kind], gradients)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LANES)
def test_a_ring_of_1024(kind):
    simulate(1024, LANES[kind], gradients=True)


def test_the_simulation_catches_receives_in_the_wrong_order():
    def swapped(*arguments):
        for step in ring_plan(*arguments):
            yield step._replace(receives=step.receives[::-1])

    with pytest.raises(AssertionError, match="out of order"):
        simulate(2, LANES["bidir"], True, swapped)
