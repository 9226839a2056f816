"""One loss at one size: every contender is checked, then they are timed in turns."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mpcl.comm import Peers, all_sum, gather_objects
from mpcl.tools.bench.cases import CASES, FEATURES, Arguments, leaves, share
from mpcl.tools.bench.contenders import Contender, Step
from mpcl.tools.bench.meters import Turn, free_bytes, take_turn

# The dense float64 definition takes about 50 bytes a logit. A larger batch is checked on a cut.
_MOST_CHECKED_LOGITS, _CUT_LOGITS = 2**26, 2**23
_DENSE_BYTES_PER_LOGIT = 32
# The relative error above which a result is wrong. Peers round their logits to the inputs' dtype.
_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 5e-3, torch.float16: 5e-3}
_PEER_LIMITS = {torch.float32: 1e-2, torch.bfloat16: 0.2, torch.float16: 0.2}
# A faster call is repeated within its turn.
_SHORTEST_TURN_SECONDS = 0.1


@dataclass(frozen=True)
class Setting:
    loss: str
    rows: int
    width: int
    scale: float
    dtype: torch.dtype
    device: torch.device
    peers: Peers

    def inputs(self, rows: int) -> Arguments:
        return CASES[self.loss].inputs(rows, self.width, self.scale, self.dtype, self.device)

    def logits(self, rows: int) -> int:
        return rows * CASES[self.loss].columns(rows)

    def checked_rows(self) -> int:
        rows, size = self.rows, self.peers.size
        if self.logits(rows) > _MOST_CHECKED_LOGITS:
            while self.logits(rows) > _CUT_LOGITS and rows > size:
                rows = max(rows // (2 * size), 1) * size
        return rows


@dataclass
class Entry:
    """A contender's part in a contest. With a `problem` it is not timed."""

    contender: Contender
    step: Step | None = None
    error: float | None = None
    problem: str | None = None
    calls: int = 1
    turns: list[Turn] = field(default_factory=list)


class Contest:
    def __init__(self, setting: Setting, contenders: Sequence[Contender]) -> None:
        self.setting, self.entries = setting, [Entry(contender) for contender in contenders]
        torch.compiler.reset()
        checked = setting.inputs(setting.checked_rows())
        expected = _dense_result(setting, checked)
        is_whole = setting.checked_rows() == setting.rows
        everyone = checked if is_whole else setting.inputs(setting.rows)
        own = leaves(everyone, setting.peers)
        self.gradient_bytes = sum(x.nbytes for name, x in own.items() if name in FEATURES)
        for entry in self.entries:
            with self._attempt(entry):
                self._require_memory(entry.contender)
            if entry.problem:
                continue
            with self._attempt(entry):
                entry.step = entry.contender.prepare(leaves(checked, setting.peers), checked)
                self._check(entry, entry.step(), expected)
                if not is_whole:
                    entry.step = entry.contender.prepare(own, everyone)
                    if setting.device.type == "cuda":
                        entry.step()

    def time(self, repeats: int) -> None:
        """Replace each entry's turns. Taking turns spreads the machine's moods over all."""
        for entry in self.entries:
            entry.turns = []
            if entry.contender.compiles and entry.step and not entry.problem:
                with self._attempt(entry):
                    entry.step()  # a new size or number of threads compiles again
        for _ in range(repeats):
            for entry in self.entries:
                if not entry.problem:
                    with self._attempt(entry):
                        entry.turns.append(self._turn(entry))

    def _turn(self, entry: Entry) -> Turn:
        assert entry.step is not None
        turn = take_turn(entry.step, entry.calls, self.setting.peers, self.setting.device)
        if entry.calls == 1 and turn.seconds < _SHORTEST_TURN_SECONDS:
            entry.calls = math.ceil(_SHORTEST_TURN_SECONDS / turn.seconds)
            return self._turn(entry)
        return turn

    def _require_memory(self, contender: Contender) -> None:
        setting = self.setting
        needed = _DENSE_BYTES_PER_LOGIT * setting.logits(setting.rows)
        if contender.holds_all_logits and needed > free_bytes(setting.device):
            raise MemoryError(f"it might need {needed / 2**30:.0f} GiB")

    def _check(
        self,
        entry: Entry,
        result: tuple[Tensor, Arguments] | None,
        expected: tuple[Tensor, Arguments],
    ) -> None:
        """Averaged over the ranks, as DDP would, each result must be the dense one."""
        if result is None:
            return
        peers, (value, gradients) = self.setting.peers, result
        mean = all_sum(peers, value.double().reshape(1).clone()) / peers.size
        errors = [((mean - expected[0]) / expected[0]).abs().sum()]
        for name, whole in expected[1].items():
            difference = gradients[name].double() / peers.size - share(name, whole, peers)
            errors.append(all_sum(peers, difference.square().sum()).sqrt() / whole.norm())
        entry.error = float(torch.stack(errors).max())
        limits = _LIMITS if entry.contender.family == "mpcl" else _PEER_LIMITS
        if not entry.error <= limits[self.setting.dtype]:
            entry.problem = "wrong: it differs from the dense float64 result"

    @contextmanager
    def _attempt(self, entry: Entry) -> Iterator[None]:
        """A contender that fails on any rank is out on all, and the others go on."""
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError) as error:
            entry.problem = f"out of memory: {_first_line(error)}"
        except Exception as error:
            entry.problem = f"failed: {type(error).__name__}: {_first_line(error)}"
        problems = gather_objects(self.setting.peers, entry.problem, self.setting.device)
        entry.problem = next(filter(None, problems), None)


def _dense_result(setting: Setting, arguments: Arguments) -> tuple[Tensor, Arguments]:
    wide = {name: x.double() if x.is_floating_point() else x for name, x in arguments.items()}
    features = {name: x.requires_grad_() for name, x in wide.items() if name in FEATURES}
    value = CASES[setting.loss].dense(**wide)
    gradients = torch.autograd.grad(value, list(features.values()))
    return value.detach(), dict(zip(features, gradients, strict=True))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:120]
