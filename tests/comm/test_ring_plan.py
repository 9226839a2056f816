"""The ring schedules, run for every rank in step, without processes."""

import itertools

import pytest

from mpcl.comm.ring_plan import LANES, Parcel, ring_plan


def simulate(size, lanes, gradients, hops_per_visit=1, plan=ring_plan):
    """Asserts that no step can deadlock, and that each block and each gradient term comes once."""
    everyone = (1 << size) - 1
    # Sets of ranks are bit masks: whose terms a gradient holds, and whose blocks a rank has seen.
    held = [{Parcel(lane, rank): 0 for lane in range(len(lanes))} for rank in range(size)]
    seen = [[0] * len(lanes) for _ in range(size)]
    plans = [plan(rank, size, lanes, gradients, hops_per_visit) for rank in range(size)]
    for steps in zip(*plans, strict=True):
        wires = {}
        for rank, step in enumerate(steps):
            for parcel, peer in step.sends:
                assert (peer - rank) % size in (1, size - 1), "not a neighbour"
                terms = held[rank].pop(parcel) if parcel.is_gradient else held[rank][parcel]
                wires.setdefault((rank, peer), []).append((parcel, terms))
        for rank, step in enumerate(steps):
            for hop, (lane, shift) in itertools.product(step.visit, enumerate(lanes)):
                owner = (rank - hop * shift) % size
                assert (
                    held[rank].pop(Parcel(lane, owner)) == 0 and not seen[rank][lane] >> owner & 1
                )
                seen[rank][lane] |= 1 << owner
                if gradients:
                    held[rank][Parcel(lane, owner, True)] = 1 << rank
            for parcel, peer in step.receives:
                assert wires.get((peer, rank)), "a receive has no send"
                sent, terms = wires[peer, rank].pop(0)
                assert sent == parcel, "messages out of order"
                own = held[rank][parcel] if parcel.is_gradient else 0
                assert not own & terms, "a term counted twice"
                held[rank][parcel] = own | terms
            assert len(held[rank]) <= (1 + 3 * hops_per_visit) * len(lanes)
        assert not any(wires.values()), "a send has no receive"
    assert all(owners == everyone for rank in seen for owners in rank), "a block never came"
    for rank, left in enumerate(held if gradients else ()):
        assert left == {Parcel(lane, rank, True): everyone for lane in range(len(lanes))}


@pytest.mark.parametrize("kind", LANES)
@pytest.mark.parametrize("gradients", [False, True])
def test_small_rings(kind, gradients):
    for size, hops_per_visit in itertools.product((*range(1, 20), 63, 64), (1, 2, 5, 18)):
        simulate(size, LANES[kind], gradients, max(min(hops_per_visit, size - 1), 1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", LANES)
def test_a_ring_of_256(kind):
    simulate(256, LANES[kind], gradients=True)


def test_the_simulation_catches_receives_in_the_wrong_order():
    def swapped(*arguments):
        for step in ring_plan(*arguments):
            yield step._replace(receives=step.receives[::-1])

    with pytest.raises(AssertionError, match="out of order"):
        simulate(2, LANES["bidir"], True, plan=swapped)
