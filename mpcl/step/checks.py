"""What must be true of any right step. A check that fails refuses on every rank.

Checks that cost nothing always run. Those that read every parameter or need a sync run in an
*audit*: a model's first steps, any step in a new mode, and one step in a hundred.

Under torch 2.8 an audit cannot check that a kept graph's saved tensors are unchanged.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mpcl.comm import Peers
from mpcl.errors import ReplayError
from mpcl.step import graph, private
from mpcl.step.faults import Faults
from mpcl.step.layout import Key, Layout
from mpcl.step.microbatches import Microbatches, Record
from mpcl.step.output import tensors_of
from mpcl.step.replay import ReplayCheck, ReplayTolerance
from mpcl.step.replicas import Strays, are_equal
from mpcl.step.state import Habits, fingerprint

FIRST_AUDITS, AUDIT_EVERY = 3, 100
# bfloat16 has 8 bits: a sum of equal terms loses 3% at 64 of them, and stops growing at 256.
_MOST_BFLOAT16_TERMS = 32


class Audit(IntEnum):
    """The ranks make the highest that any of them is due."""

    NONE, LATER, FIRST = range(3)


@dataclass
class History:
    """What the step remembers of one part of a model."""

    steps: int = 0
    # Which modules trained and which parameters learned, in each mode that has had an audit.
    modes: set[int] = field(default_factory=set)
    habits: Habits = field(default_factory=Habits)
    # Whether its microbatches of `once` have given a term whose count was not announced.
    has_unknown_counts: bool = False


_histories: WeakKeyDictionary[nn.Module, History] = WeakKeyDictionary()


class Checks:
    """The checks of one step, in the order in which it makes them."""

    def __init__(
        self, layout: Layout, replicas: Peers, faults: Faults, tolerance: ReplayTolerance
    ) -> None:
        self._layout, self._replicas, self._faults = layout, replicas, faults
        self.names = {p: name for name, p in layout.named_parameters().items()}
        self.replay = ReplayCheck(tolerance, {*layout.dtypes, *(p.dtype for p in self.names)})
        self.histories = [_histories.setdefault(part, History()) for part in layout.parts]
        modes = [module.training for part in layout.parts for module in part.modules()]
        self._mode = hash((*modes, *(p.requires_grad for p in self.names)))
        self._gathered: dict[tuple[Key, str], Tensor] = {}
        self._gathered_names: dict[Tensor, str] = {}
        self._averaged: dict[str, Tensor] = {}
        self._gradients: list[tuple[int, int] | None] = []
        self._learned_in_forward: list[str] = []
        self.audits = False

    def audit_due(self) -> Audit:
        steps, modes = self.histories[0].steps, self.histories[0].modes
        if steps < FIRST_AUDITS or steps % AUDIT_EVERY == 0 or self._mode not in modes:
            return Audit.LATER if steps else Audit.FIRST
        return Audit.NONE

    def settings(self, terms: int) -> None:
        if not torch.is_grad_enabled():
            raise ValueError("the step needs gradients. Call it outside torch.no_grad().")
        if (remedy := self._layout.float32_sums_remedy) and terms > _MOST_BFLOAT16_TERMS:
            raise ValueError(
                f"the engine adds up the gradients of {terms} microbatches in bfloat16, where "
                f"small terms are lost. {remedy}, or use at most {_MOST_BFLOAT16_TERMS}."
            )

    def begin(self, audits: bool, loss: object) -> None:
        self.audits, self.strays = audits, Strays(self._layout, self._replicas, loss)
        self._gradients = self._read_gradients()

    def weights(self, weights: Mapping[str, Tensor], groups: Sequence[Peers], remedy: str) -> None:
        prints, device = list(map(fingerprint, weights.values())), self._layout.device
        equal = [are_equal(peers, prints, device) for peers in groups]
        if names := [name for name, *same in zip(weights, *equal, strict=True) if not all(same)]:
            raise ValueError(
                f"the replicas start with different values of {_listed(names)}. {remedy}"
            )

    def forward(self, record: Record) -> None:
        if record.changes and record.changes.unfrozen:
            with self._faults.recording():
                self._switched(record.changes.unfrozen[0])

    def gathered(self, key: Key, parameters: Mapping[str, Tensor], is_replay: bool) -> None:
        """For weights that the engine gathers: a replay must find the frozen ones unchanged."""
        for name, x in parameters.items():
            self._gathered_names[x] = name
            if x.requires_grad:
                continue
            if not is_replay:
                self._gathered.setdefault((key, name), fingerprint(x))
            elif (first := self._gathered.pop((key, name), None)) is not None:
                self.replay.refuse_if(first != fingerprint(x), partial(_written, [name]))

    def end_first_pass(self) -> None:
        changes = zip(self.names.values(), self._gradients, self._read_gradients(), strict=False)
        self._learned_in_forward = [name for name, old, new in changes if old != new]

    def replays(self, parts: Sequence[Microbatches]) -> None:
        """Once it is settled what is replayed: nothing must stand in the way of that."""
        replayed = [x for part in parts for x in part.records.values() if not x.is_kept]
        if not replayed:
            return
        for part, history in zip(parts, self.histories, strict=True):
            for name, has_changed in part.state.unseen_writes().items():
                self.replay.refuse_if(has_changed, partial(_seen_late, [name], history.habits))
        if names := [name for x in replayed if x.changes for name in x.changes.overwritten]:
            raise _seen_late(names)
        if names := self._learned_in_forward:
            raise ValueError(
                f"{_listed(names)} got a gradient inside forward, which a replay would add again. "
                'Return that term as a "microbatch_loss", or pass keep="all".'
            )

    def kept(self, key: Key, record: Record) -> None:
        saved, record.saved = record.saved, []
        for x, before in saved:
            message = (
                f"the kept graph of microbatch {key.number} saved a tensor of shape "
                f"{list(x.shape)} that has since been overwritten. Use its clone() in forward, "
                "or make it a buffer of the model."
            )
            self.replay.refuse_if(before != fingerprint(x), partial(ReplayError, message))

    def backward(self, key: Key, record: Record, output: Any) -> None:
        """Learn what a backward from `output` will reach."""
        habits = self.histories[key.part].habits
        if not (self.audits or habits.switches or self._replicas.size > 1):
            return
        with self._faults.recording():
            tensors = tensors_of(output)
            if self.audits:
                graph.claim(tensors)
            leaves = graph.leaves_behind(tensors, later=self._note_hidden)
            self.strays.note(leaves)
            if frozen := [x for x in leaves if not x.requires_grad]:
                habits.switches = True
                self._switched((self._gathered_names | self.names).get(frozen[0], "a parameter"))
                record.frozen = frozen

    def second_pass(self, parts: Sequence[Microbatches], of_loss: Iterable[Tensor]) -> None:
        for part in parts:
            if names := part.state.written_since_forward():
                raise _written(names)
        self.strays.note(of_loss)

    def average_strays(self) -> None:
        self._averaged = self.strays.average()

    def gradients(self, reduced: Mapping[str, Tensor | None]) -> None:
        """These, and the strays', must be the same on all replicas. Every rank calls it."""
        gradients = {**reduced, **{name: p.grad for name, p in self._averaged.items()}}
        none = torch.zeros((), dtype=torch.int64)
        prints = [none if x is None else fingerprint(x) for x in gradients.values()]
        equal = are_equal(self._replicas, prints, self._layout.device)
        if names := [name for name, is_equal in zip(gradients, equal, strict=True) if not is_equal]:
            raise ValueError(
                f"the gradient of {_listed(names)} differs between the data-parallel replicas "
                "after it was reduced. Pass the wrapper that covers it, and let nothing else "
                "change a gradient during the step."
            )

    def count_step(self) -> None:
        self.histories[0].steps += 1
        self.histories[0].modes.add(self._mode)

    def _read_gradients(self) -> list[tuple[int, int] | None]:
        grads = (parameter.grad for parameter in self.names)
        return [None if x is None else (id(x), private.version(x)) for x in grads]

    def _note_hidden(self, leaves: list[Tensor]) -> None:
        with self._faults.recording():
            self.strays.note(leaves)

    def _switched(self, name: str) -> None:
        if not self._layout.may_switch:
            raise ValueError(
                f"forward switches requires_grad of {name}, as PEFT's set_adapter does, and this "
                "engine would lose its gradient. Let all that learns keep requires_grad=True, or "
                "use DDP."
            )


def _seen_late(names: list[str], habits: Habits | None = None) -> ValueError:
    if habits:
        habits.written.update(names)
    return ValueError(
        f"forward has begun to write to {_listed(names)}, too late for this step to replay it. The "
        "next step will. No optimizer step was taken: zero the gradients, and call again."
    )


def _written(names: list[str]) -> ValueError:
    return ValueError(
        f"{_listed(names)} changed during the step, where a replay cannot start from the weights "
        "that the first pass saw. Update it between steps, outside forward and backward."
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
