"""A ring's schedule as data, so that it can be checked at any size without starting processes.

A lane carries a share of every block around the ring in one direction. A block's gradient follows
one visit behind it and collects each rank's term, so its last hop brings it to the block's owner.
Both therefore travel while a rank computes, and only ever between neighbours.

In this ring of one lane, each rank keeps its images, and the texts T and their gradients dT move:

            rank 0       rank 1       rank 2       rank 3       what moves to the right
    hop 0   images0·T0   images1·T1   images2·T2   images3·T3   T
    hop 1   images0·T3   images1·T0   images2·T1   images3·T2   T
    hop 2   images0·T2   images1·T3   images2·T0   images3·T1   T, and hop 1's dT
    hop 3   images0·T1   images1·T2   images2·T3   images3·T0   hop 2's dT
    hop 4   dT0 is home  dT1 is home  dT2 is home  dT3 is home  hop 3's dT

"bidir" sends half of each block in each direction, to load both directions of every link.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# The direction of each lane.
LANES = {"ring": (1,), "bidir": (1, -1)}


class Parcel(NamedTuple):
    """One lane's share of the block of rank `owner`, or that share's gradient."""

    lane: int
    owner: int
    is_gradient: bool = False


class Step(NamedTuple):
    """Start the messages (a parcel and the other rank), compute on `visit`, then wait."""

    sends: list[tuple[Parcel, int]]
    receives: list[tuple[Parcel, int]]
    # The hops whose parcels to compute on. Hop h brings those that have travelled h ranks.
    visit: range


def ring_plan(
    rank: int, size: int, lanes: Sequence[int], gradients: bool, hops_per_visit: int = 1
) -> Iterator[Step]:
    """The steps of one rank. The first visits its own block, which is hop 0."""
    visited = 0
    for hop in range(size + hops_per_visit * (gradients and size > 1)):
        visits_now = hop < size and (hop % hops_per_visit == 0 or hop == size - 1)
        step = Step([], [], range(visited, hop + 1) if visits_now else range(0))
        visited += len(step.visit)
        # Both ends list their messages lane by lane, so they match by order in a ring of two.
        for lane, shift in enumerate(lanes):
            ahead, behind = (rank + shift) % size, (rank - shift) % size
            if hop < size - 1:
                owner = (rank - hop * shift) % size
                step.sends.append((Parcel(lane, owner), ahead))
                step.receives.append((Parcel(lane, (owner - shift) % size), behind))
            if gradients and hop > hops_per_visit:
                owner = (rank - (hop - hops_per_visit) * shift) % size
                step.sends.append((Parcel(lane, owner, True), ahead))
                step.receives.append((Parcel(lane, (owner - shift) % size, True), behind))
        yield step
