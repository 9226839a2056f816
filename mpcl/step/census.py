"""What the ranks of separate towers tell each other, and which rows each then takes to the loss.

Every rank reads the same entries, so an error in them is raised on all alike.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcl.comm import Block, Peers, by_rank
from mpcl.errors import RankMismatchError
from mpcl.step.replay import rounding
from mpcl.validation import describe

COUNTS = "passage_counts"
_SAMPLE = 16
Entry = dict[str, Any]


class Place(NamedTuple):
    """A rank in its own tower."""

    # Its data-parallel rank and size. None is no engine: each rank then holds rows of its own.
    replica: int = 0
    replicas: int | None = None
    # What its engine multiplies a loss by, or None in evaluation.
    loss_scale: float | None = 1.0
    # Whether its optimizer skips a step whose gradients have overflowed.
    skips_overflow: bool = False


def columns_of(name: str, value: Any) -> list[Tensor]:
    """An argument with rows, as tensors."""
    is_list = isinstance(value, list | tuple)
    if is_list and all(isinstance(x, Real) for x in value):
        is_whole = all(isinstance(x, int) for x in value)
        return [torch.tensor(value, dtype=torch.int64 if is_whole else torch.float64, device="cpu")]
    tensors = list(value) if is_list else [value]
    if not all(isinstance(x, Tensor) and x.ndim and len(x) == len(tensors[0]) for x in tensors):
        raise ValueError(
            f"between separate towers {name} must be a tensor with its rows first, a list of such "
            f"tensors of one length, or a list of numbers; got {describe(value)}."
        )
    return tensors


def entry_of(
    place: Place, rows: Mapping[str, Any], shared: Mapping[str, Any], others: Sequence[str]
) -> Entry:
    """`others` are the names that a tower's ranks must agree on, besides the arguments'."""
    entry: Entry = {"place": list(place), "others": others, "rows": {}, "shared": {}}
    for name, value in rows.items():
        first, *_ = tensors = columns_of(name, value)
        is_listed = isinstance(value, list | tuple)
        entry["rows"][name] = {
            "kind": "tensor" if not is_listed else "list" if _holds_tensors(value) else "numbers",
            "shapes": [list(x.shape) for x in tensors],
            "dtypes": [str(x.dtype).removeprefix("torch.") for x in tensors],
            "learns": any(x.requires_grad for x in tensors),
            # To tell copies of one rank's rows from other rows. The counts say where to cut.
            "sample": (first if name == COUNTS else _sample(first)).tolist(),
            "rounding": rounding(first) if first.is_floating_point() else 0,
        }
    for name, x in shared.items():
        if not (isinstance(x, Real) or (isinstance(x, Tensor) and x.numel() == 1)):
            raise ValueError(
                f"between separate towers {name} must be one number; got {describe(x)}."
            )
        entry["shared"][name] = {"value": x, "dtype": None, "learns": False}
        if isinstance(x, Tensor):
            found = {"value": x.item(), "shape": list(x.shape), "learns": x.requires_grad}
            entry["shared"][name] = found | {"dtype": str(x.dtype).removeprefix("torch.")}
    return entry


class Tower:
    """The ranks that gave the same arguments: those of a tower's last stage.

    Args:
        twins: for each rank, the first that has always held the same rows. It is updated.
    """

    def __init__(self, peers: Peers, entries: Mapping[int, Entry], twins: dict[int, int]) -> None:
        self.entries, self.ranks = entries, list(entries)
        first = entries[self.ranks[0]]
        self.row_names, self.shared_names = list(first["rows"]), list(first["shared"])
        self.place, self.others = Place(*first["place"]), first["others"]
        self.name = f"the tower that gives {' and '.join(self.row_names or self.shared_names)}"
        self.learned = {
            name
            for entry in entries.values()
            for name, x in (entry["rows"] | entry["shared"]).items()
            if x["learns"]
        }
        forms = [_form(entries[rank]) if rank in entries else None for rank in range(peers.size)]
        if len(set(forms) - {None}) > 1:
            raise RankMismatchError(
                f"the ranks of {self.name} disagree: {by_rank(peers, forms)}. Return the same "
                "items on all of them, under one engine."
            )
        # For each data-parallel rank in turn, the ranks that hold its rows.
        self.replicas = self._replicas(peers, twins)

    def blocks(self, name: str, column: int) -> list[Block]:
        found, start = [], 0
        for holders in self.replicas:
            given = self.entries[holders[0]]["rows"][name]
            (count, *shape), dtype = given["shapes"][column], given["dtypes"][column]
            found.append(Block(range(start, start + count), shape, getattr(torch, dtype), holders))
            start += count
        return found

    def of_replicas(self, part: str, name: str) -> list[Entry]:
        return [self.entries[holders[0]][part][name] for holders in self.replicas]

    def _replicas(self, peers: Peers, twins: dict[int, int]) -> list[list[int]]:
        size = self.place.replicas
        groups = defaultdict(list)
        for rank, entry in self.entries.items():
            groups[Place(*entry["place"]).replica].append(rank)
        are_copies = all(
            _same_rows(self.entries[ranks[0]], self.entries[rank])
            for ranks in groups.values()
            for rank in ranks
        )
        # A frozen tower has no wrapper to say which ranks are its replicas.
        if size is None or (size == 1 and not self.learned):
            return self._by_their_rows(twins)
        if sorted(groups) != list(range(size)) or not are_copies:
            raise RankMismatchError(
                f"{self.name} has a data-parallel size of {size}, but {peers.name(self.ranks)} "
                f"hold {'the rows of ' + str(len(groups)) if are_copies else 'more different rows'}"
                ". Wrap each tower over a group of its own ranks, and have tensor- and "
                "context-parallel peers return the same features."
            )
        twins |= {rank: ranks[0] for ranks in groups.values() for rank in ranks}
        return [groups[replica] for replica in range(size)]

    def _by_their_rows(self, twins: dict[int, int]) -> list[list[int]]:
        """Tensor-parallel peers hold the same rows in every call, and come in equal numbers."""
        groups: list[list[int]] = []
        for rank, entry in self.entries.items():
            for ranks in groups:
                were_twins = twins.get(ranks[0]) == twins.get(rank)
                if were_twins and _same_rows(self.entries[ranks[0]], entry):
                    ranks.append(rank)
                    break
            else:
                groups.append([rank])
        if len(set(map(len, groups))) > 1:
            groups = [[rank] for rank in self.ranks]
        twins |= {rank: ranks[0] for ranks in groups for rank in ranks}
        return groups


def towers_of(peers: Peers, entries: Sequence[Entry | None], twins: dict[int, int]) -> list[Tower]:
    by_names: dict[frozenset[str], dict[int, Entry]] = defaultdict(dict)
    for rank, entry in enumerate(entries):
        if entry is not None:
            by_names[frozenset([*entry["rows"], *entry["shared"]])][rank] = entry
    towers = [Tower(peers, x, twins) for x in by_names.values()]
    givers = defaultdict(list)
    for tower in towers:
        for name in (*tower.row_names, *tower.shared_names):
            givers[name].append(peers.name(tower.ranks))
    for name, ranks in givers.items():
        if len(ranks) > 1:
            raise RankMismatchError(
                f"{name} comes from {' and from '.join(ranks)}, which give other arguments "
                "besides. Let one tower give it, on all the ranks of its last stage."
            )
    if len({x.place.loss_scale is None for x in towers}) > 1:
        raise RankMismatchError(
            "one tower trains while another evaluates. Make the same call on every rank, also for "
            "a frozen tower."
        )
    if len({x.place.skips_overflow for x in towers if x.learned}) > 1:
        raise RankMismatchError(
            "one tower has a loss scaler and another has none, so only one could skip a step that "
            "overflows. Give each tower that learns a scaler, or train them all in bfloat16."
        )
    return towers


def shares(towers: Sequence[Tower], first: str, ranks: int) -> dict[str, list[range]]:
    """Each argument's rows for each rank, so that those which pair up land together."""
    totals = {name: x.blocks(name, 0)[-1].rows.stop for x in towers for name in x.row_names}
    rows = totals[first]
    cuts = [rows * rank // ranks for rank in range(ranks + 1)]
    counts = [
        n
        for x in towers
        if COUNTS in x.row_names
        for given in x.of_replicas("rows", COUNTS)
        for n in given["sample"]
    ]
    starts = [0, *accumulate(counts)]
    has_runs = len(counts) == rows and all(isinstance(n, int) and n > 0 for n in counts)
    found = {}
    for name, total in totals.items():
        if has_runs and total == starts[-1]:
            own = [starts[cut] for cut in cuts]
        elif total % rows == 0 if rows else not total:
            own = [cut * (total // max(rows, 1)) for cut in cuts]
        else:
            raise RankMismatchError(
                f"the towers give {rows} rows of {first} and {total} of {name}, which do not pair "
                "up. Give every tower the same batch: its data-parallel size times the rows of its "
                "microbatches."
            )
        found[name] = [range(*x) for x in pairwise(own)]
    return found


def _sample(x: Tensor) -> Tensor:
    """A few numbers from each of a few rows, evenly spread."""
    rows = x.detach()[:: max(len(x) // _SAMPLE, 1)]
    return rows.reshape(len(rows), math.prod(x.shape[1:]))[:, :_SAMPLE].flatten()


def _holds_tensors(items: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) for x in items)


def _form(entry: Entry) -> str:
    """What the ranks of a tower have in common."""
    items = [f"{name} as {', '.join(x['dtypes'])}" for name, x in entry["rows"].items()]
    others = [x for x in entry["others"] if x not in (*entry["rows"], *entry["shared"])]
    return f"{'; '.join(items + others)}, with {Place(*entry['place']).replicas} replicas"


def _same_rows(a: Entry, b: Entry) -> bool:
    for name, x in a["rows"].items():
        y = b["rows"][name]
        if x["shapes"] != y["shapes"]:
            return False
        if math.dist(x["sample"], y["sample"]) > x["rounding"] * math.hypot(*x["sample"]):
            return False
    return True
