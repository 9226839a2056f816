"""The three ways to show every rank every block, and to carry each block's gradient home."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

from torch import Tensor

from mpcl.comm import wire
from mpcl.comm.groups import Peers
from mpcl.comm.ring_plan import LANES, Parcel, ring_plan
from mpcl.comm.rows import gather_rows, sum_rows_home

EXCHANGES = ("auto", "gather", *LANES)
# "auto" gathers while the gathered blocks fit in these. On a GPU only memory speaks against it.
# On a CPU a block costs nothing to launch, so a ring soon wins by overlapping its transfers.
GATHER_BUDGET_BYTES, CPU_GATHER_BUDGET_BYTES = 2 * 2**30, 8 * 2**20


class Part(NamedTuple):
    """One tensor of this rank's block, and how many rows of it each rank has."""

    rows: Tensor
    counts: Sequence[int]


class Visit(NamedTuple):
    """Some rows of each part, their place in the global batch, and where to add their gradient."""

    rows: Mapping[str, Tensor]
    starts: Mapping[str, int]
    gradients: Mapping[str, Tensor]


class Exchange(Protocol):
    def visits(self, gradients: Mapping[str, Tensor] | None = None) -> Iterator[Visit]:
        """Show each row of the global batch once, in the same order at every call.

        For the parts named in `gradients`, what all ranks add to a visit's gradient has been
        added to the owner's tensor when the iteration ends. Every rank must run it to the end.
        """


def open_exchange(kind: str, peers: Peers, block: Mapping[str, Part]) -> Exchange:
    if peers.size == 1:
        return _Ring(peers, block, LANES["ring"])
    if kind == "auto":
        gathered_bytes = sum(
            peers.size * max(counts) * rows.shape[1:].numel() * rows.element_size()
            for rows, counts in block.values()
        )
        on_cpu = all(part.rows.is_cpu for part in block.values())
        budget = CPU_GATHER_BUDGET_BYTES if on_cpu else GATHER_BUDGET_BYTES
        kind = "gather" if gathered_bytes <= budget else "bidir"
    return _Gather(peers, block) if kind == "gather" else _Ring(peers, block, LANES[kind])


class Gathered:
    """One visit to the whole batch, which is gathered once however often it is visited.

    Visits do not communicate: their gradients add up here until `send_home`.
    """

    def __init__(self, peers: Peers, block: Mapping[str, Part]) -> None:
        self._peers, self._block = peers, block
        self._rows = {name: gather_rows(peers, *part) for name, part in block.items()}
        self._sums: dict[str, Tensor] = {}

    def visits(self, gradients: Mapping[str, Tensor] | None = None) -> Iterator[Visit]:
        sums = {name: self._sum_for(name, home) for name, home in (gradients or {}).items()}
        yield Visit(self._rows, dict.fromkeys(self._rows, 0), sums)

    def send_home(self, gradients: Mapping[str, Tensor]) -> None:
        for name, home in gradients.items():
            home += sum_rows_home(self._peers, self._sum_for(name, home), self._block[name].counts)
            del self._sums[name]

    def _sum_for(self, name: str, home: Tensor) -> Tensor:
        if name not in self._sums:
            self._sums[name] = home.new_zeros(self._rows[name].shape)
        return self._sums[name]


class _Gather(Gathered):
    def visits(self, gradients: Mapping[str, Tensor] | None = None) -> Iterator[Visit]:
        yield from super().visits(gradients)
        self.send_home(gradients or {})


class _Ring:
    """Follows `ring_plan`. It holds at most three blocks and three gradients at any size."""

    def __init__(self, peers: Peers, block: Mapping[str, Part], lanes: Sequence[int]) -> None:
        self._peers, self._block, self._lanes = peers, block, lanes
        self._starts = {name: [0, *accumulate(part.counts)] for name, part in block.items()}

    def visits(self, gradients: Mapping[str, Tensor] | None = None) -> Iterator[Visit]:
        peers, homes = self._peers, gradients or {}
        own = {name: part.rows for name, part in self._block.items()}
        held: dict[Parcel, dict[str, Tensor]] = {}
        for lane in range(len(self._lanes)):
            parcel = Parcel(lane, peers.rank)
            held[parcel] = self._share_of(own, parcel)
        for hop, step in enumerate(ring_plan(peers.rank, peers.size, self._lanes, bool(homes))):
            arriving = {
                parcel: self._allocate(homes if parcel.is_gradient else own, parcel)
                for parcel, _ in step.receives
            }
            pending = wire.start_hop(
                peers,
                [(x, peer) for parcel, peer in step.sends for x in held[parcel].values()],
                [(x, peer) for parcel, peer in step.receives for x in arriving[parcel].values()],
            )
            made: dict[Parcel, dict[str, Tensor]] = {}
            if hop == 0:
                yield Visit(own, {name: at[peers.rank] for name, at in self._starts.items()}, homes)
            else:
                yield from (self._visit(parcel, held, homes, made) for parcel in step.visits)
            pending.wait()
            held = self._combine(arriving, made, homes)

    def _visit(
        self,
        parcel: Parcel,
        held: Mapping[Parcel, dict[str, Tensor]],
        homes: Mapping[str, Tensor],
        made: dict[Parcel, dict[str, Tensor]],
    ) -> Visit:
        terms = {name: x.zero_() for name, x in self._allocate(homes, parcel).items()}
        made[parcel._replace(is_gradient=True)] = terms
        starts = {
            name: at[parcel.owner] + self._span(name, parcel).start
            for name, at in self._starts.items()
        }
        return Visit(held[parcel], starts, terms)

    def _combine(
        self,
        arrived: dict[Parcel, dict[str, Tensor]],
        made: dict[Parcel, dict[str, Tensor]],
        homes: Mapping[str, Tensor],
    ) -> dict[Parcel, dict[str, Tensor]]:
        """Add the gradients that arrived to this rank's terms, or to their home."""
        for parcel in [parcel for parcel in arrived if parcel.is_gradient]:
            is_home = parcel.owner == self._peers.rank
            totals = self._share_of(homes, parcel) if is_home else made[parcel]
            for name, gradient in arrived.pop(parcel).items():
                totals[name].add_(gradient)
        return arrived | made

    def _span(self, name: str, parcel: Parcel) -> slice:
        count, lanes = self._block[name].counts[parcel.owner], len(self._lanes)
        return slice(count * parcel.lane // lanes, count * (parcel.lane + 1) // lanes)

    def _share_of(self, tensors: Mapping[str, Tensor], parcel: Parcel) -> dict[str, Tensor]:
        return {name: x[self._span(name, parcel)] for name, x in tensors.items()}

    def _allocate(self, like: Mapping[str, Tensor], parcel: Parcel) -> dict[str, Tensor]:
        spans = {name: self._span(name, parcel) for name in like}
        return {
            name: x.new_empty(spans[name].stop - spans[name].start, *x.shape[1:])
            for name, x in like.items()
        }
