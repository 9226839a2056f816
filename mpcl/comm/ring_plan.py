"""A ring's schedule as data, so that it can be checked at any size without starting processes.

A lane carries a share of every block around the ring in one direction. A block's gradient follows
one hop behind it and collects each rank's term, so its last hop brings it home. Both therefore
travel while a rank computes, and only ever between neighbours.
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
    """Start the messages (a parcel and the other rank), compute on `visits`, then wait."""

    sends: list[tuple[Parcel, int]]
    receives: list[tuple[Parcel, int]]
    visits: list[Parcel]


def ring_plan(rank: int, size: int, lanes: Sequence[int], gradients: bool) -> Iterator[Step]:
    """The steps of one rank. The first visits its own block."""
    for hop in range(size + (gradients and size > 1)):
        step = Step([], [], [])
        # Both ends list their messages lane by lane, so they match by order in a ring of two.
        for lane, shift in enumerate(lanes):
            ahead, behind = (rank + shift) % size, (rank - shift) % size
            here = (rank - hop * shift) % size
            if hop < size - 1:
                step.sends.append((Parcel(lane, here), ahead))
                step.receives.append((Parcel(lane, (here - shift) % size), behind))
            if gradients and hop >= 2:
                step.sends.append((Parcel(lane, (here + shift) % size, True), ahead))
                step.receives.append((Parcel(lane, here, True), behind))
            if hop < size:
                step.visits.append(Parcel(lane, here))
        yield step
