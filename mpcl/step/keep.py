"""Decides which microbatches keep their graph from the first pass.

Each rank and stage may have its own `keep`. In a pipeline, a frozen tower runs once only on the
stages before the first that learns.
"""

import logging
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn

from mpcl.step.graph import Graph, counts_memory
from mpcl.step.layout import Counts, Layout
from mpcl.step.state import INSURED_BYTES

# "auto", a count, "all", or a size such as "12GiB".
Keep: TypeAlias = int | str
# The sizes of a microbatch's tensors, if the adapter sees them.
InputSizes: TypeAlias = tuple[int, ...]

logger = logging.getLogger("mpcl")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE)
# How the ranks tell each other of a `keep` that is no count.
SIZE, AUTO = -1, -2
# The first step makes the optimizer's state, and the second shows what a step needs beside it.
WARM_STEPS = 2
CPU_HEADROOM: float = 2 * 2**30
# The share of a device that "auto" leaves to NCCL, cuBLAS, fragmentation and longer batches. It is
# larger where running out of memory cannot be recovered from.
_MARGIN, _CAREFUL_MARGIN, _LEAST_MARGIN = 0.15, 0.25, 2 * 2**30


class Limits(NamedTuple):
    graphs: float
    bytes: float = math.inf
    is_auto: bool = False

    @property
    def code(self) -> float:
        """For the ranks to compare."""
        return AUTO if self.is_auto else self.graphs if self.bytes == math.inf else SIZE


def limits(keep: object) -> Limits:
    if isinstance(keep, Integral) and not isinstance(keep, bool) and int(keep) >= 0:
        return Limits(int(keep))
    if isinstance(keep, str) and keep in ("all", "auto"):
        return Limits(math.inf, is_auto=keep == "auto")
    if isinstance(keep, str) and (size := _SIZE.fullmatch(keep)):
        power = " kmgt".index((size[2] or " ").lower())
        return Limits(math.inf, float(size[1]) * (1024 if size[3] else 1000) ** power)
    raise ValueError(
        'keep must be "auto", a number of microbatches, "all", or a size such as "12GiB"; '
        f"got {keep!r}."
    )


class Memory(NamedTuple):
    """A device's bytes, as this process's allocator sees them."""

    # What it holds, and what it could still get.
    capacity: float
    allocated: int
    # The most that was ever allocated. It is the user's figure too, so it is never reset.
    peak: int


def read_memory(device: torch.device) -> Memory | None:
    """It does not wait for the device. The cache counts as free, since the allocator gives back
    its unused segments before it fails.
    """
    if not counts_memory(device):
        return None
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    capacity = free + module.memory_reserved(device)
    if hasattr(module, "get_per_process_memory_fraction"):
        capacity = min(capacity, total * module.get_per_process_memory_fraction(device))
    return Memory(capacity, module.memory_allocated(device), module.max_memory_allocated(device))


def headroom(memory: Memory | None, needed: float, can_recover: bool) -> float:
    """The bytes for graphs beyond those of a plain step, which itself takes `needed` more."""
    if memory is None:
        return CPU_HEADROOM
    margin = max(memory.capacity * (_MARGIN if can_recover else _CAREFUL_MARGIN), _LEAST_MARGIN)
    return max(memory.capacity - margin - memory.allocated - needed, 0)


@dataclass
class Usage:
    """What a model's steps have shown of its memory."""

    # Those under "auto".
    steps: int = 0
    # The peak of a step beyond what it began with, without the graphs in the headroom.
    needed: float = 0
    largest_graph: int = 0
    # The most headroom to use, once memory has run out.
    cap: float = math.inf
    # Whether forward takes a gradient itself, and so must find its saved tensors untouched.
    resists_hooks: bool = False
    # Whether the model or a hook holds on to a forward's graph.
    holds_graphs: bool = False
    has_logged: bool = False
    has_warned: bool = False


_usages: WeakKeyDictionary[nn.Module, Usage] = WeakKeyDictionary()
_NOTHING, _NO_TURNS = Limits(0), Counts(0)


def usage_of(model: nn.Module) -> Usage:
    return _usages.setdefault(model, Usage())


class Budget:
    """What one rank may still keep in this step.

    Graphs are kept from the first microbatch on, and the second pass takes the same order, so it
    has freed them before a replay needs their memory.

    Args:
        turns: this rank's forwards. Without any, no graph is even built.
        in_lockstep: other ranks wait for this one inside its forward.
        settles: other ranks may yet make this one drop a graph.
        speaks: this rank logs for its stage.
    """

    def __init__(
        self,
        layout: Layout,
        limits: Limits = _NOTHING,
        turns: Counts = _NO_TURNS,
        *,
        in_lockstep: bool = False,
        settles: bool = False,
        speaks: bool = False,
    ) -> None:
        self.device, self.settles = layout.device, settles
        self.usage = usage = usage_of(layout.parts[0])
        self.builds = turns.first > 0 and not layout.cannot_keep
        if not self.builds:
            if limits.graphs and not limits.is_auto:
                self._warn(str(layout.cannot_keep))
            limits = _NOTHING
        elif sum(turns) == 1:  # a replay would build the same graph
            limits = Limits(1)
        self._count, self._room, self.is_auto = limits
        self._is_sized = self.is_auto or self._room < math.inf
        # Whether it may keep a graph that the other ranks do not expect it to.
        self.may_deviate = settles or not in_lockstep or not self.builds
        self._can_recover = not (in_lockstep or layout.pads)
        self.may_retry = self._can_recover and self._count > 0
        # For each part, the graphs that cost nothing. Beside those of `once` none do.
        self._free = [0] * len(layout.parts)
        self._holds_any, self._taken = False, 0
        self._turns, self._sizes_seen = turns.first, set[InputSizes]()
        self._memory: Memory | None = None
        self._logs = speaks and not usage.has_logged and logger.isEnabledFor(logging.INFO)
        if self.is_auto:
            self._plan(layout, turns)

    def is_certain(self, number: int) -> bool:
        """Whether this microbatch is kept whatever its graph takes."""
        return number < self._count and not (self._is_sized or self.settles)

    def measures(self, number: int) -> bool:
        if not self.builds or (self.usage.resists_hooks and not counts_memory(self.device)):
            return False
        is_warming = self.is_auto and self.usage.steps < WARM_STEPS
        return self._logs or is_warming or (self._is_sized and (self._room > 0 or any(self._free)))

    def estimate(self, sizes: InputSizes) -> int | None:
        """A size that saves measuring, which slows forward where the allocator has no counters.

        It is given only if this step has measured such inputs, and has room for far more.
        """
        is_known = bool(sizes) and sizes in self._sizes_seen
        self._sizes_seen.add(sizes)
        if not (is_known and self.is_auto) or self._memory or self._logs:
            return None
        largest = self.usage.largest_graph
        return largest if 0 < 4 * self._turns * largest < self._room else None

    def limit(self, number: int, part: int) -> float:
        """The bytes at which a forward must let go of its graph, as others are held."""
        if self._free[part] or not self._holds_any or self.usage.resists_hooks:
            return math.inf
        if not self._is_sized:
            return math.inf if number < self._count else 0
        # Watching each saved tensor takes the host's time, so that is done only near the end.
        is_far = (
            self.is_auto and self._room > (2 if self._can_recover else 4) * self.usage.largest_graph
        )
        return math.inf if is_far else self._room

    def take(self, number: int, part: int, graph: Graph | None) -> bool:
        """Make room for a graph, if there is any. None stands for an output that has none."""
        if graph is None:
            return self._is_sized or number < self._count
        usage, size = self.usage, graph.size
        growth, usage.largest_graph = size - usage.largest_graph, max(size, usage.largest_graph)
        if growth > 0 and self._memory and usage.steps >= WARM_STEPS:
            # A longer batch needs more for its backward too.
            usage.needed, self._room = usage.needed + growth, max(self._room - growth, 0)
        if self._free[part]:
            self._free[part] -= 1
            fits = True
        elif not self._is_sized:
            fits = number < self._count
        elif fits := graph.is_whole and graph.is_measured and size <= self._room:
            self._room, self._taken = self._room - size, self._taken + size
        elif self.is_auto:
            self._room = 0  # a later one would still be held when this one is replayed
        self._holds_any |= fits
        return fits

    def back_off(self) -> None:
        """Memory has run out. This step keeps nothing more, and later ones half of what it had."""
        if self._taken and self.is_auto:
            self.usage.cap = self._taken / 2
        self._room, self._free, self._holds_any = 0, [0] * len(self._free), False
        self._memory = None

    def conclude(self, counts: Counts, kept: Sequence[int], replayed: Sequence[int]) -> None:
        """Learn from the step, and say once what it kept. The lists hold the graphs' sizes."""
        usage, before = self.usage, self._memory
        after = read_memory(self.device) if before else None
        if before and after and (usage.steps < WARM_STEPS or after.peak > before.peak):
            usage.needed = max(usage.needed, after.peak - before.allocated - self._taken)
        usage.steps += self.is_auto
        if self._logs:
            usage.has_logged = True
            message = _summary(counts, kept, replayed)
            if self.is_auto:  # nobody has asked for it, and only a warning shows without set-up
                logger.warning('mpcl: keep="auto" %s', message)
            else:
                logger.info(message)

    def _plan(self, layout: Layout, turns: Counts) -> None:
        usage, self._memory = self.usage, read_memory(self.device)
        is_warm = usage.steps >= WARM_STEPS
        self._room = min(headroom(self._memory, usage.needed, self._can_recover), usage.cap)
        self._room *= is_warm
        # Beside a kept graph a forward lets go of its own, and a write to a parameter could then
        # not be undone. In a pipeline the first microbatch has shown any such habit.
        is_exposed = layout.stages == 1 and layout.stored is None and not is_warm
        is_exposed = (
            is_exposed and sum(p.nbytes for p in layout.parts[0].parameters()) > INSURED_BYTES
        )
        if not (turns.once or usage.resists_hooks or is_exposed):
            self._free = [layout.in_flight] * len(layout.parts)
        is_first_rank = not dist.is_initialized() or dist.get_rank() == 0
        self._logs = is_warm and is_first_rank and not usage.has_logged

    def _warn(self, obstacle: str) -> None:
        if not self.usage.has_warned:
            self.usage.has_warned = True
            warnings.warn(
                f"no graph can be kept with {obstacle}, so `keep` has no effect and every "
                "microbatch runs forward twice.",
                RuntimeWarning,
                stacklevel=2,
            )


def _summary(counts: Counts, kept: Sequence[int], replayed: Sequence[int]) -> str:
    twice = counts.first * len(replayed) / (len(kept) + len(replayed))
    message = (
        f"kept the graphs of {counts.first - twice:g} of {counts.first} microbatches, "
        f"in {_mebibytes(kept)}."
    )
    if counts.once:
        message += f" Another {counts.once} ran once."
    if replayed:
        # A forward costs 1 and a backward 2.
        saving = twice / (3 * sum(counts) + twice)
        message += (
            f' With keep="all" the other {twice:g} would take {_mebibytes(replayed)} more, and '
            f"save about {saving:.0%} of the step."
        )
    return message


def _mebibytes(sizes: Sequence[int]) -> str:
    return f"{sum(sizes) / 2**20:,.1f} MiB"
