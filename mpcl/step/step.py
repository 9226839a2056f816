"""The step that makes microbatches one batch. An adapter drives it, in this order:

    with Step(loss, layout, keep=keep) as step:
        step.start(counts)                          # the ranks meet
        for key in step.forward_order():
            with step.first_pass(key):              # keeps a graph, or what a replay needs
                step.add(key, model(microbatch))
        step.compute_loss()                         # once, on all microbatches of all replicas
        for key in step.backward_order():           # those of `once` come first
            with step.second_pass(key) as kept:
                surrogate = step.surrogate(key, kept or model(microbatch))
            surrogate.backward()                    # a zero whose gradient is the cached one
        step.conclude()                             # the ranks meet, before the optimizer may step

Each meeting drains a GPU's queue. Without model parallelism, the loss's own handshake stands for
two more around the loss. An *audit* is a step that also runs the checks that need a sync.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mpcl.comm import Span, resolve
from mpcl.errors import ReplayError
from mpcl.step import graph, private
from mpcl.step import keep as keeping
from mpcl.step.faults import Faults, fewest_groups
from mpcl.step.gradients import GradientCache, zero_gradients
from mpcl.step.keep import Budget, Keep, Limits
from mpcl.step.layout import Counts, Key, Layout
from mpcl.step.microbatches import Microbatches, Record
from mpcl.step.objective import LossLike, Objective
from mpcl.step.output import Output, tensors_of
from mpcl.step.replay import (
    RandomState,
    ReplayCheck,
    ReplayTolerance,
    check_tolerance,
    forget_cached_weights,
    without_fast_path,
)
from mpcl.step.replicas import Strays, are_equal, highest
from mpcl.step.state import Habits, State, fingerprint

# A model's first steps are audits, and then one in so many.
FIRST_AUDITS, AUDIT_EVERY = 3, 100
# bfloat16 has 8 bits: a sum of equal terms loses 3% at 64 of them, and stops growing at 256.
_MOST_BFLOAT16_TERMS = 32


@dataclass
class _History:
    """What the step remembers of one part of a model."""

    steps: int = 0
    # Which modules trained and which parameters learned in its audits. A new mode gets one too.
    modes: set[int] = field(default_factory=set)
    habits: Habits = field(default_factory=Habits)


_histories: WeakKeyDictionary[nn.Module, _History] = WeakKeyDictionary()


def check_options(
    loss: LossLike, keep: Keep, replay_tolerance: ReplayTolerance, has_once: bool = False
) -> None:
    """For adapters that take their options long before the first step."""
    objective = Objective(loss)
    if has_once:
        objective.check_once()
    keeping.limits(keep)
    check_tolerance(replay_tolerance)


class Step:
    """One step. A rank records its errors in `faults`, and all raise when they next meet.

    Args:
        training: False takes only the first pass, gives the value and leaves a loss's state alone.
    """

    def __init__(
        self,
        loss: LossLike,
        layout: Layout,
        *,
        keep: Keep = 0,
        replay_tolerance: ReplayTolerance = "auto",
        training: bool = True,
    ) -> None:
        self.objective = Objective(loss, layout.group, layout.averages, layout.token_axes)
        self.layout, self.training, self._keep = layout, training, keep
        self.faults = Faults(layout.device)
        self._names = {p: name for name, p in layout.named_parameters().items()}
        dtypes = {*layout.dtypes, *(p.dtype for p in self._names)}
        self._check = ReplayCheck(replay_tolerance, dtypes)
        refused = layout.reduced if layout.loss_may_learn else None
        self._cache = GradientCache(self.objective, self._check, refused)
        timeout = self.objective.timeout
        self.replicas = resolve(layout.group or self.objective.peers().group or "local", timeout)
        self._model_axes = [resolve(axis, timeout) for axis in layout.model_axes]
        self._everyone = fewest_groups([self.replicas, *self._model_axes])
        self._lockstep = fewest_groups(
            [resolve(axis, timeout) if axis else self.replicas for axis in layout.lockstep_axes]
        )
        self._histories = [_histories.setdefault(part, _History()) for part in layout.parts]
        self._parts: list[Microbatches] = []
        self._running: Record | None = None
        self._gathered: dict[tuple[Key, str], Tensor] = {}
        self._stack = ExitStack()
        self.audits = self.has_loss = self._is_first_step = False
        # This rank's microbatches, and the most of any rank.
        self.counts = self.most = Counts(0)

    def __enter__(self) -> "Step":
        self._stack.enter_context(without_fast_path(self.training))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            try:
                if kind is None:
                    self._report()
            finally:
                # An error's traceback holds this object, and must not hold the graphs.
                self._parts.clear()
                self._running = None
                self._cache.clear()
                self.faults.clear()
                forget_cached_weights()

    @property
    def value(self) -> Tensor:
        """The global loss, where the loss runs; zero until it is known."""
        value = self._cache.value
        return torch.zeros((), device=self.layout.device) if value is None else value

    @property
    def stats(self) -> dict[str, Tensor]:
        """The loss's stats and the model's reports, once the block has ended."""
        return self._cache.stats

    @property
    def has_peers(self) -> bool:
        return bool(self._everyone)

    # 1. The ranks meet.

    def start(self, counts: Counts, has_data: bool = True) -> None:
        """Raises StopIteration if every rank has recorded `DataEnded` or has no data."""
        layout, limits, self.counts = self.layout, Limits(0), counts
        with self.faults.recording():
            limits = keeping.limits(self._keep)
            if counts.once:
                self.objective.check_once()
            if self.training:
                self._check_training()
        numbers = {**counts._asdict(), "keep": 0 if layout.cannot_keep else limits.code}
        spans = self.faults.meet(self._everyone, numbers | {"audit": self._audit_due()}, has_data)
        self.most = Counts(int(spans["first"].high), int(spans["once"].high))
        self.audits, self._is_first_step = spans["audit"].high > 0, spans["audit"].high > 1
        if self.most.once and not spans["once"].low:
            raise ValueError(
                "`once` is empty on some ranks only. Give every rank at least one such "
                "microbatch, which may have no rows."
            )
        self._budget = self._plan(limits, spans["keep"])
        if self.training:
            self._watch_model()

    # 2. The first pass.

    def forward_order(self) -> list[Key]:
        return [Key(number) for number in range(self._turns().first)]

    @contextmanager
    def first_pass(self, key: Key) -> Iterator[None]:
        """The block runs the forward, and gives its output to `add`."""
        if not self.training:
            with torch.no_grad():
                yield
            return
        with self._parts[key.part].first_pass(key.number, self.is_padding(key)) as self._running:
            yield
        self._refuse_unfreezing(self._running)

    def add(self, key: Key, output: Any) -> None:
        if self.feeds_loss(key.part):
            output = self._read(output).cloned()
            if not self.is_padding(key) and self.faults.error is None:
                with self.faults.recording():
                    self._cache.collect(output)
        if self._running:
            self._running.output = output

    # 3. The loss.

    def compute_loss(self, scale: Tensor | float = 1.0) -> None:
        """`scale` is what the engine multiplies a loss by."""
        if self.training and self.faults.error is None:
            with self.faults.recording():
                self._end_first_pass()
        peers = self.objective.peers() if self.layout.runs_loss else None
        reaches_everyone = not any(axis.size > 1 for axis in self._model_axes) and (
            peers is not None and peers.group is self.replicas.group
        )
        if not reaches_everyone:
            # Before the loss, whose state must not advance on a failed stage's placeholders.
            self.faults.meet(self._everyone)
        all_know = self.layout.runs_loss and self._cache.solve(
            self.faults, scale if self.training else None, self.counts.once > 0, self._is_first_step
        )
        if not reaches_everyone or not (self.training or all_know):
            self.faults.meet(self._everyone)
        elif all_know and self.faults.error:
            raise self.faults.error
        # Any other fault came after the loss's last message, and waits for the last meeting.
        self.has_loss = True
        if self.training:
            self._settle_kept_graphs()
            forget_cached_weights(casts=True)

    # 4. The second pass.

    def backward_order(self, of_any_rank: bool = False) -> list[Key]:
        """`of_any_rank` adds the turns that only other ranks have."""
        turns = self.most if of_any_rank else self._turns()
        return [Key(n, once=True) for n in range(turns.once)] + list(map(Key, range(turns.first)))

    def finish_once(self) -> None:
        """Sum the other side's gradient over the replicas. A rank with a fault takes part too."""
        with self.faults.recording():
            self._cache.finish_once()

    @contextmanager
    def second_pass(self, key: Key) -> Iterator[Any]:
        """Yields a kept microbatch's output. For any other, the block runs the forward."""
        part = self._parts[key.part]
        if key.once:
            with part.once(self.is_padding(key)) as self._running:
                yield None
            self._refuse_unfreezing(self._running)
            return
        if self.feeds_loss(key.part):
            self.finish_once()
        with part.second_pass(key.number) as record:
            self._running = record
            self._check_kept(key, record)
            kept, record.output = record.output, None
            yield kept

    def surrogate(self, key: Key, output: Any) -> Tensor:
        """A zero whose gradient for `output` is the loss's. For padding or after a fault, zero."""
        output = output if isinstance(output, Output) else self._read(output)
        self.inspect(key, output)
        with self.faults.recording():
            if self.faults.error is None and not key.once:
                return self._cache.surrogate(key.number, output, not self.is_kept(key))
            if self.faults.error is None and not self.is_padding(key):
                return self._cache.score(output)
        return zero_gradients(output.tensors())

    def inspect(self, key: Key, output: Any) -> None:
        """Learn what a backward from `output` will reach. `surrogate` does so by itself."""
        habits, record = self._histories[key.part].habits, self._running
        if record is None or not (self.audits or habits.switches or self.replicas.size > 1):
            return
        with self.faults.recording():
            tensors = tensors_of(output)
            if self.audits:
                graph.claim(tensors)
            leaves = graph.leaves_behind(tensors)
            self._strays.note(leaves)
            # Autograd would skip these, though they learned when forward used them.
            record.frozen = [x for x in leaves if not x.requires_grad]
            if record.frozen:
                habits.switches = True
                self._refuse_switching(self._names.get(record.frozen[0], "a parameter"))

    def before_backward(self, record: Record | None = None) -> None:
        """Call it between `second_pass` and that microbatch's backward."""
        record = record or self._running
        for parameter in record.frozen if record and self.layout.may_switch else ():
            parameter.requires_grad = True

    def restore_state(self) -> None:
        """Leave the model as one pass would have. `conclude` does, but an engine may need it."""
        for part in self._parts:
            part.finish()
        self._parts_are_final = True

    # 5. The ranks meet again.

    def meet(self, **numbers: float) -> dict[str, Span]:
        """Raise any rank's fault on every rank."""
        with self.faults.recording():
            self._check.conclude()
        return self.faults.meet(self._everyone, numbers)

    def conclude(self, **numbers: float) -> dict[str, Span]:
        """The last meeting, which compares `numbers` too. Then strays are averaged."""
        self._running = None
        with self.faults.recording():
            if not self._parts_are_final:
                self.restore_state()
            self._refuse_written_parameters()
            self._strays.note(self._cache.parameters)
        has_strays = not self.objective.sums and self._strays.have_gradients()
        spans = self.meet(strays=has_strays, **numbers)
        self._averaged = {}
        if spans["strays"].high:
            with self.faults.recording():
                self._averaged = self._strays.average()
            self._raise_together()
        return spans

    def check_gradients(self, gradients: Mapping[str, Tensor | None]) -> None:
        """In an audit, refuse unless these, and the strays', are the same on all replicas."""
        if not (self.audits and self.has_peers):
            return
        gradients = {**gradients, **{name: p.grad for name, p in self._averaged.items()}}
        none = torch.zeros((), dtype=torch.int64)
        prints = [none if x is None else fingerprint(x) for x in gradients.values()]
        equal = are_equal(self.replicas, prints, self.layout.device)
        if names := [name for name, is_equal in zip(gradients, equal, strict=True) if not is_equal]:
            self.faults.record(
                ValueError(
                    f"the gradient of {_listed(names)} differs between the data-parallel replicas "
                    "after the engine has reduced it. Pass the wrapper that covers it, and let "
                    "nothing else change a gradient during backward."
                )
            )
        self._raise_together()

    # What an adapter may ask or tell.

    def feeds_loss(self, part: int) -> bool:
        return self.layout.runs_loss and part == len(self.layout.parts) - 1

    def is_padding(self, key: Key) -> bool:
        return key.number >= (self.counts.once if key.once else self.counts.first)

    def is_kept(self, key: Key) -> bool:
        records = self._parts[key.part].records if self.training and not key.once else {}
        return key.number in records and records[key.number].is_kept

    def may_replay(self, key: Key) -> bool:
        """False if this microbatch's batch will not be needed again."""
        return self.training and not self._budget.is_certain(key.number)

    def backward_hook(self, key: Key) -> Any:
        """After `second_pass`, for an engine that runs other forwards before this backward."""
        state, record = self._parts[key.part].state, self._running

        def hook(_: object) -> None:
            if record and record.after:
                state.restore(record.after)
                self.before_backward(record)
                record.after = None

        return hook

    def ignore(self, tensors: Iterable[Tensor]) -> None:
        """These leaves are the engine's or the batch's, and no parameters."""
        self._strays.ignore(tensors)

    def note_gathered(self, key: Key, parameters: Mapping[str, Tensor]) -> None:
        """In an audit, for weights that the engine gathers: a replay must find the same."""
        for name, x in parameters.items():
            if not self.has_loss:
                self._gathered.setdefault((key, name), fingerprint(x))
            elif (first := self._gathered.pop((key, name), None)) is not None:
                self._check.refuse_if(first != fingerprint(x), partial(_written, [name]))

    def _turns(self) -> Counts:
        return self.most if self.layout.pads else self.counts

    def _check_training(self) -> None:
        if not torch.is_grad_enabled():
            raise ValueError("the step needs gradients. Call it outside torch.no_grad().")
        remedy, terms = self.layout.float32_sums_remedy, sum(self.counts)
        if remedy and terms > _MOST_BFLOAT16_TERMS:
            raise ValueError(
                f"the engine adds up the gradients of {terms} microbatches in bfloat16, where "
                f"small terms are lost. {remedy}, or use at most {_MOST_BFLOAT16_TERMS}."
            )

    def _audit_due(self) -> int:
        """2 in a model's first step, 1 in any other audit."""
        modes = [module.training for part in self.layout.parts for module in part.modules()]
        self._mode = hash((*modes, *(p.requires_grad for p in self._names)))
        history = self._histories[0]
        is_due = history.steps < FIRST_AUDITS or history.steps % AUDIT_EVERY == 0
        return self.training * ((is_due or self._mode not in history.modes) + (not history.steps))

    def _plan(self, limits: Limits, codes: Span) -> Budget:
        layout = self.layout
        if layout.cannot_keep or not self.training:
            if self.training and limits.graphs:
                keeping.warn_once(layout.parts[0], str(layout.cannot_keep))
            return Budget(device=layout.device)
        if sum(self._turns()) == 1:  # a replay would build the same graph
            limits = Limits(1)
        # Under a size, only a rank itself knows what fits.
        differ = codes.varies or codes.low < 0
        speaks = not any(peers.rank for peers in (self.replicas, *self._lockstep))
        return Budget(
            *limits,
            layout.device,
            builds=True,
            may_deviate=differ or self.audits or not self._lockstep,
            takes_free=differ or not self._lockstep,
            settles=bool(self._lockstep) and (differ or self.audits),
            logs=speaks and keeping.is_due_to_log(layout.parts[0]),
        )

    def _watch_model(self) -> None:
        layout = self.layout
        devices = {layout.device, *(p.device for p in self._names)}
        generators = partial(RandomState, devices, layout.trackers)
        stored = layout.stored
        if stored is None and layout.cannot_keep:
            stored = layout.named_parameters()
        for part, history in zip(layout.parts, self._histories, strict=True):
            state = State(
                part,
                history.habits,
                audits=self.audits,
                # Each part checks them all, which no other part's forward may change.
                stored=stored,
                engine_attributes=layout.engine_attributes,
                skip=self.objective.loss,
            )
            self._parts.append(Microbatches(state, self._budget, generators, self.audits))
        self._strays = Strays(layout, self.replicas)
        self._gradients_before = self._read_gradients()
        self._parts_are_final = False

    def _read_gradients(self) -> list[tuple[int, int] | None]:
        grads = (parameter.grad for parameter in self._names)
        return [None if x is None else (id(x), private.version(x)) for x in grads]

    def _end_first_pass(self) -> None:
        for part, history in zip(self._parts, self._histories, strict=True):
            part.end_first_pass()
            for name, has_changed in part.state.unseen_writes().items():
                self._check.refuse_if(has_changed, partial(_seen_late, [name], history.habits))
        replays = any(not x.is_kept for part in self._parts for x in part.records.values())
        pairs = zip(self._gradients_before, self._read_gradients(), strict=True)
        changed = [n for n, (old, new) in zip(self._names.values(), pairs) if old != new]  # noqa: B905
        if replays and changed:
            raise ValueError(
                f"{_listed(changed)} got a gradient inside forward, which a replay would add "
                'again. Return that term as a "microbatch_loss", or pass keep="all".'
            )

    def _settle_kept_graphs(self) -> None:
        """Ranks that communicate inside forward replay every microbatch that any of them must."""
        records = [record for part in self._parts for record in part.records.values()]
        if self._budget.settles:
            replays = [int(not record.is_kept) for record in records]
            for peers in self._lockstep:
                replays = highest(peers, replays, self.layout.device)
            for record, must_replay in zip(records, replays, strict=True):
                if must_replay:
                    record.drop_graph()
        for record in records:
            if record.changes and record.changes.overwritten and not record.is_kept:
                self.faults.record(_seen_late(record.changes.overwritten))

    def _check_kept(self, key: Key, record: Record) -> None:
        saved, record.saved = record.saved, []
        for x, before in saved:
            message = (
                f"the kept graph of microbatch {key.number} saved a tensor of shape "
                f"{list(x.shape)} that has since been overwritten. Use its clone() in forward, "
                "or make it a buffer of the model."
            )
            self._check.refuse_if(before != fingerprint(x), partial(ReplayError, message))

    def _refuse_unfreezing(self, record: Record) -> None:
        if record.changes and record.changes.unfrozen:
            with self.faults.recording():
                self._refuse_switching(record.changes.unfrozen[0])

    def _refuse_switching(self, name: str) -> None:
        if not self.layout.may_switch:
            raise ValueError(
                f"forward switches requires_grad of {name}, as PEFT's set_adapter does, and this "
                "engine would lose its gradient. Let all that learns keep requires_grad=True, as "
                "with `adapter_names` in PEFT's forward, or use DDP."
            )

    def _refuse_written_parameters(self) -> None:
        if self.faults.error is None:
            for part in self._parts:
                if names := part.state.written_since_forward():
                    raise _written(names)

    def _raise_together(self) -> None:
        """Without a handshake while all is well."""
        failed = [int(self.faults.error is not None)]
        for peers in self._everyone:
            failed = highest(peers, failed, self.layout.device)
        if failed[0]:
            self.faults.meet(self._everyone)

    def _read(self, output: Any) -> Output:
        with self.faults.recording():
            return self.objective.read(output)
        return Output.unnamed(output)

    def _report(self) -> None:
        if self.layout.runs_loss:
            self._cache.publish()
        if self.training:
            self._histories[0].steps += 1
            self._histories[0].modes.add(self._mode)
        if self._budget.logs:
            records = [x for part in self._parts for x in part.records.values() if not x.is_padding]
            sizes = ([x.graph_bytes for x in records if x.is_kept == y] for y in (True, False))
            keeping.log(self.layout.parts[0], self.counts, *sizes)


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
