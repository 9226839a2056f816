"""The step that makes microbatches one batch. An adapter drives it, in this order:

    with Step(loss, layout, keep=keep) as step:
        step.start(counts)                          # the ranks meet
        for key in step.forward_order():
            while step.is_due(key):                 # once, unless memory runs out
                with step.first_pass(key):          # keeps a graph, or what a replay needs
                    step.add(key, model(microbatch))
        step.compute_loss()                         # on all microbatches of all replicas
        for key in step.backward_order():           # those of `once` come first
            with step.second_pass(key) as kept:
                surrogate = step.surrogate(key, kept or model(microbatch))
            surrogate.backward()                    # a zero whose gradient is the cached one
        step.conclude()                             # the ranks meet, before the optimizer may step

Each meeting drains a GPU's queue. Without model parallelism, the loss's own handshake stands for
two more around the loss.

So a step with `ClipLoss`, `SigLipLoss` or `RetrievalLoss` makes three handshakes, or five with
model parallelism. A function as the loss adds two, besides those of the losses that it calls.

Both passes run with gradients on wherever the framework allows, so that they take the same branches
and kernels.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from mpcl.comm import GroupLike, Peers, Span, resolve
from mpcl.step import keep as keeping
from mpcl.step.census import Place
from mpcl.step.checks import FIRST_AUDITS, Audit, Checks
from mpcl.step.faults import Faults, Restart, fewest_groups
from mpcl.step.gradients import GradientCache, zero_gradients
from mpcl.step.graph import reaches_only
from mpcl.step.keep import Budget, InputSizes, Keep, Limits
from mpcl.step.layout import Counts, Key, Layout
from mpcl.step.microbatches import Microbatches, Record, is_about_hooks
from mpcl.step.objective import LossLike, Objective
from mpcl.step.output import Output, map_tensors, tensors_of
from mpcl.step.replay import (
    RandomState,
    ReplayTolerance,
    check_tolerance,
    forget_cached_weights,
    without_fast_path,
)
from mpcl.step.replicas import highest
from mpcl.step.state import State
from mpcl.step.terms import UnknownCounts
from mpcl.step.towers import Meeting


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
        keep: Keep = "auto",
        replay_tolerance: ReplayTolerance = "auto",
        training: bool = True,
    ) -> None:
        self.objective = Objective(loss, layout.group, layout.averages, layout.token_axes)
        self.layout, self.training, self._keep = layout, training, keep
        timeout = self.objective.timeout
        self.replicas = resolve(layout.group or self.objective.peers().group or "local", timeout)
        self._model_axes = [resolve(axis, timeout) for axis in layout.model_axes]
        self._everyone = fewest_groups([self.replicas, *self._model_axes])
        if layout.everyone:
            self._everyone = self._model_axes = [resolve(layout.everyone, timeout)]
        self._lockstep = fewest_groups(
            [resolve(axis, timeout) if axis else self.replicas for axis in layout.lockstep_axes]
        )
        self.faults = Faults(layout.device)
        self.towers = self.objective.towers and Meeting(self.objective.towers, self.faults)
        # For separate towers: where the engine keeps its gradients, if not in `.grad`, and whether
        # they were spoilt because some tower's had overflowed.
        self.gradients: Sequence[Tensor] | None = None
        self.has_overflowed = False
        self.checks = Checks(layout, self.replicas, self.faults, replay_tolerance)
        refused = layout.reduced if layout.loss_may_learn else None
        self._cache = GradientCache(self.objective, self.checks.replay, refused)
        self._budget = Budget(layout)
        self._parts: list[Microbatches] = []
        # The microbatch whose forward ran last, and the loss's arguments if it gave any.
        self._record, self._added = Record(), Output({})
        self._tried: set[Key] = set()
        self._retry: Key | None = None
        self._generators: RandomState | None = None
        self._stack = ExitStack()
        self.has_loss = self._is_restored = False
        # This rank's microbatches, and the most of any rank.
        self.counts = self.most = Counts(0)

    def __enter__(self) -> "Step":
        self._stack.enter_context(without_fast_path(self.training))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: object) -> None:
        try:
            if self.towers:
                self._leave_towers(self.towers, error)
        except BaseException as of_any_tower:
            kind = type(of_any_tower)
            raise
        finally:
            self._end(kind)

    def _end(self, kind: type[BaseException] | None) -> None:
        with self._stack as afterwards:
            afterwards.callback(self._let_go)
            if kind is Restart:
                self.rewind()
            # A built-in loss sees its own value, on the device.
            may_not_know = self.objective.advances and not self.objective.is_built_in
            if kind is not None or (may_not_know and not self.value.isfinite()):
                self.objective.advances.toggle()
            if kind is None and self.layout.runs_loss:
                self._cache.publish()
            if kind is None and self.training:
                self.checks.count_step()
                records = [x for x in self._records() if not x.is_padding]
                sizes = ([x.graph_bytes for x in records if x.is_kept == y] for y in (True, False))
                self._budget.conclude(self.counts, *sizes)
            elif kind is not None and issubclass(kind, torch.OutOfMemoryError):
                self._budget.back_off()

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
        layout, checks, limits, self.counts = self.layout, self.checks, Limits(0), counts
        with self.faults.recording():
            limits = keeping.limits(self._keep)
            if counts.once:
                self.objective.check_once()
            if self.towers:
                self.towers.check_ranks([self.replicas, *self._model_axes])
            if self.training:
                checks.settings(sum(counts))
        numbers = {
            **counts._asdict(),
            "keep": 0 if layout.cannot_keep else limits.code,
            "audit": self.training and checks.audit_due(),
            "frozen": not all(parameter.requires_grad for parameter in checks.names),
        }
        spans = self._spans = self.faults.meet(self._everyone, numbers, has_data)
        self.most = Counts(int(spans["first"].high), int(spans["once"].high))
        if self.most.once and not spans["once"].low:
            raise ValueError(
                "`once` is empty on some ranks only. Give every rank at least one such "
                "microbatch, which may have no rows."
            )
        if not self.training:
            return
        checks.begin(spans["audit"].high > Audit.NONE, self.objective.loss)
        self._budget = Budget(
            layout,
            limits,
            self._turns(),
            in_lockstep=bool(self._lockstep),
            settles=bool(self._settling()),
            speaks=not any(peers.rank for peers in (self.replicas, *self._lockstep)),
        )

    def check_weights(
        self, replicated: Callable[[], Mapping[str, Tensor]], axes: Sequence[GroupLike], remedy: str
    ) -> None:
        """After `start`. Only in a model's first step, since rounding may part them later."""
        if self._spans["audit"].high == Audit.FIRST:
            with self._together():
                groups = [resolve(axis, self.objective.timeout) for axis in axes]
                self.checks.weights(replicated(), groups, remedy)

    # 2. The first pass.

    def forward_order(self) -> list[Key]:
        """Call it once the engine has prepared the model, as DDP does by sending its buffers."""
        if self.training and not self._parts:
            self._watch_model()
        return [Key(number) for number in range(self._turns().first)]

    def is_due(self, key: Key) -> bool:
        """Whether its first forward has yet to run, or ran out of memory and is to run again."""
        return key not in self._tried or key == self._retry

    @contextmanager
    def first_pass(self, key: Key, sizes: InputSizes = ()) -> Iterator[None]:
        """The block runs the forward, and gives its output to `add`."""
        may_retry = key not in self._tried
        self._tried.add(key)
        self._retry, self._record = None, Record()
        if not self.training:
            with torch.no_grad():
                yield
        else:
            try:
                part = self._parts[key.part]
                with part.first_pass(key.number, self.is_padding(key), sizes) as self._record:
                    yield
            except Exception as error:
                if not (may_retry and self._recovers(key, error)):
                    raise
                return
            self.checks.forward(self._record)
        added, self._added = self._added, Output({})
        if self.feeds_loss(key.part) and not self.is_padding(key) and self.faults.error is None:
            with self.faults.recording():
                self._cache.collect(added, shows_graphs=self._budget.builds)

    def add(self, key: Key, output: Any, received: Sequence[Tensor] = ()) -> None:
        """`received` are the leaves that came from the previous stage."""
        if self.feeds_loss(key.part):
            self._added = output = self._read(output).cloned()
        self._record.output = output
        if self._passes_on_frozen() and reaches_only(tensors_of(output), received):
            is_read = isinstance(output, Output)
            detached = output.map(Tensor.detach) if is_read else map_tensors(Tensor.detach, output)
            self._record.if_frozen = detached

    # 3. The loss.

    def compute_loss(self, scale: Tensor | float = 1.0) -> None:
        """`scale` is what the engine multiplies a loss by."""
        with self.faults.recording():
            for part in self._parts:
                part.end_first_pass()
            self.checks.end_first_pass()
        if self.towers:
            self._solve_with_towers(self.towers, scale)
        else:
            self._solve(scale)
        self.has_loss = True
        if self.training:
            self._settle_kept_graphs()
            self._skip_frozen_stages()
            with self.faults.recording():
                self.checks.replays(self._parts)
            forget_cached_weights(casts=True)

    def _solve_with_towers(self, towers: Meeting, scale: Tensor | float) -> None:
        replicas, layout = self.replicas, self.layout
        loss_scale = float(scale) if self.training else None
        place = Place(replicas.rank, replicas.size, loss_scale, layout.skips_overflow)
        self._cache.solve_with_towers(towers, self.faults, place, layout.runs_loss)

    def _solve(self, scale: Tensor | float) -> None:
        peers = self.objective.peers() if self.layout.runs_loss else None
        reaches_everyone = not any(axis.size > 1 for axis in self._model_axes) and (
            peers is not None and peers.group is self.replicas.group
        )
        if not reaches_everyone:
            # Before the loss, whose state must not advance on a failed stage's placeholders.
            self.faults.meet(self._everyone)
        all_know = self.layout.runs_loss and self._cache.solve(
            self.faults,
            scale if self.training else None,
            has_once=self.counts.once > 0,
            probes=self.checks.audits,
        )
        if not reaches_everyone or not (self.training or all_know):
            self.faults.meet(self._everyone)
        elif all_know and self.faults.error:
            raise self.faults.error
        # Any other fault came after the loss's last message, and waits for the last meeting.

    # 4. The second pass.

    def backward_order(self, of_any_rank: bool = False) -> list[Key]:
        """`of_any_rank` adds the turns that only other ranks have."""
        turns = self.most if of_any_rank else self._turns()
        return [Key(n, once=True) for n in range(turns.once)] + list(map(Key, range(turns.first)))

    def check_counts(self) -> None:
        """Raise `UnknownCounts` if any rank has them. `conclude` does, after the backwards."""
        if self._on_any_rank(bool(self.objective.terms.uncounted)):
            self.faults.meet(self._everyone)
            self._give_up_once()

    def rewind(self) -> None:
        """Put the model's state and the generators back, to run the step in another way."""
        for part in self._parts:
            part.rewind()
        if self._generators:
            self._generators.restore()

    def finish_once(self) -> None:
        """Sum the other side's gradient over the replicas. A rank with a fault takes part too."""
        with self.faults.recording():
            self._cache.finish_once()

    @contextmanager
    def second_pass(self, key: Key) -> Iterator[Any]:
        """Yields a kept microbatch's output. For any other, the block runs the forward."""
        part = self._parts[key.part]
        if key.once:
            with part.once(self.is_padding(key)) as self._record:
                yield None
            self.checks.forward(self._record)
        else:
            if self.feeds_loss(key.part):
                self.finish_once()
            with part.second_pass(key.number) as self._record:
                self.checks.kept(key, self._record)
                yield self._record.take_output()
        self._record.unfreeze()

    def surrogate(self, key: Key, output: Any) -> Tensor:
        """A zero whose gradient for `output` is the loss's. For padding or after a fault, zero."""
        output = output if isinstance(output, Output) else self._read(output)
        self.inspect(key, output)
        with self.faults.recording():
            if self.faults.error is None and not (key.once or self.objective.terms.uncounted):
                return self._cache.surrogate(key.number, output, not self.is_kept(key))
            if self.faults.error is None and key.once and not self.is_padding(key):
                surrogate = self._cache.score(output)
                if not self.objective.terms.uncounted:
                    return surrogate
        return zero_gradients(output.tensors())

    def inspect(self, key: Key, output: Any) -> None:
        """In place of `surrogate`, for an output that goes to the next stage."""
        self.checks.backward(key, self._record, output)

    def backward_hook(self, key: Key) -> Callable[[Any], None]:
        """After `second_pass`, for an engine that runs other forwards before this backward."""
        return partial(self._parts[key.part].before_backward, self._record)

    def restore_state(self) -> None:
        """Leave the model as one pass would have. `conclude` does, but an engine may need it."""
        for part in () if self._is_restored else self._parts:
            part.finish()
        self._is_restored = True

    # 5. The ranks meet again.

    def meet(self, **numbers: float) -> dict[str, Span]:
        """Raise any rank's fault on every rank."""
        with self.faults.recording():
            self.checks.replay.conclude()
        return self.faults.meet(self._everyone, numbers)

    def conclude(self, **numbers: float) -> dict[str, Span]:
        """The last meeting, which compares `numbers` too. Then strays are averaged."""
        with self.faults.recording():
            self.restore_state()
            if self.faults.error is None:
                self.checks.second_pass(self._parts, self._cache.parameters)
        has_strays = not self.objective.sums and self.checks.strays.have_gradients()
        spans = self.meet(strays=has_strays, counts=bool(self.objective.terms.uncounted), **numbers)
        if spans["counts"].high:
            self._give_up_once()
        if spans["strays"].high:
            with self._together():
                self.checks.average_strays()
        return spans

    def check_gradients(self, reduced: Mapping[str, Tensor | None]) -> None:
        """Call it last, with the gradients that the engine promises to be equal on all replicas."""
        if self.checks.audits and (self.replicas.size > 1 or self.layout.everyone):
            with self._together():
                self.checks.gradients(reduced)

    def refuse(self, error: Exception) -> NoReturn:
        """For what all the ranks of the model have found alike. Other towers hear of it too."""
        self.faults.record(error)
        raise self.faults.error or error

    # What an adapter may ask.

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

    def _watch_model(self) -> None:
        layout, checks = self.layout, self.checks
        devices = {layout.device, *(parameter.device for parameter in checks.names)}
        generators = partial(RandomState, devices, layout.trackers)
        self._generators, stored = generators(), layout.stored
        if stored is None and layout.cannot_keep:
            stored = layout.named_parameters()
        for index, (part, history) in enumerate(zip(layout.parts, checks.histories, strict=True)):
            state = State(
                part,
                history.habits,
                audits=checks.audits,
                is_new=checks.histories[0].steps < FIRST_AUDITS,
                stored=stored,
                engine_attributes=layout.engine_attributes,
                skip=self.objective.loss,
            )
            self._parts.append(Microbatches(state, self._budget, generators, index))

    def _turns(self) -> Counts:
        return self.most if self.layout.pads else self.counts

    def _records(self) -> list[Record]:
        return [record for part in self._parts for record in part.records.values()]

    def _recovers(self, key: Key, error: Exception) -> bool:
        """Put things back for another try, if the error may be the fault of what is kept."""
        part, budget = self._parts[key.part], self._budget
        is_memory = budget.is_auto and isinstance(error, torch.OutOfMemoryError)
        if not (is_memory or is_about_hooks(error)) or not part.undo(self._record):
            return False
        if is_memory:
            budget.back_off()
            for record in self._records():
                if not record.must_keep:
                    record.drop_graph()
        else:
            budget.usage.resists_hooks = True
        self._retry, self._added = key, Output({})
        return True

    def _settling(self) -> list[Peers]:
        """The groups whose ranks must replay alike, and cannot know that they will."""
        keep = self._spans["keep"]
        if keep.low == keeping.AUTO and sum(self.most) > 1:
            # A model may communicate inside forward in ways that no adapter knows of.
            return list(dict.fromkeys([*self._lockstep, *fewest_groups([self.replicas])]))
        # Under a size only a rank itself knows what fits, and an audit may have to keep a graph.
        may_differ = keep.varies or keep.low < 0 or self.checks.audits
        return self._lockstep if may_differ else []

    def _settle_kept_graphs(self) -> None:
        """Every rank replays what any must. It costs no time, as they would wait for that one."""
        if not self._budget.settles:
            return
        records = [part.records.get(n) for part in self._parts for n in range(self.most.first)]
        replays = [int(x is not None and not x.is_kept) for x in records]
        for peers in self._settling():
            replays = highest(peers, replays, self.layout.device)
        for record, must_replay in zip(records, replays, strict=True):
            if record and must_replay and (self._lockstep or not record.must_keep):
                record.drop_graph()

    def _passes_on_frozen(self) -> bool:
        has_stages = self.layout.stages > 1 and self.training
        return has_stages and self._spans["frozen"].high > 0 and self._spans["keep"].low < 0

    def _skip_frozen_stages(self) -> None:
        """A microbatch needs no second forward on the stages before the first that learns."""
        if not self._passes_on_frozen():
            return
        layout, numbers = self.layout, range(self.most.first)
        depths = [layout.stage + layout.stages * index for index in range(len(self._parts))]
        pairs = list(zip(depths, self._parts, strict=True))
        # Negated, so that the highest is the earliest.
        firsts = [
            -min((d for d, part in pairs if part.records[n].if_frozen is None), default=2**31)
            for n in numbers
        ]
        for peers in self._everyone:
            firsts = highest(peers, firsts, layout.device)
        for depth, part in pairs:
            for number, record in part.records.items():
                record.settle_frozen(depth < -firsts[number])

    @contextmanager
    def _together(self) -> Iterator[None]:
        """An error in the block is raised on all ranks, with no handshake while all is well."""
        with self.faults.recording():
            yield
        if self._on_any_rank(self.faults.error is not None):
            self.faults.meet(self._everyone)

    def _on_any_rank(self, flag: bool) -> bool:
        flags = [int(flag)]
        for peers in self._everyone:
            flags = highest(peers, flags, self.layout.device)
        return bool(flags[0])

    def _leave_towers(self, towers: Meeting, error: BaseException | None) -> None:
        """An error that is this rank's alone stays so: its own tower may never come."""
        if error is None:
            gradients = self.gradients
            if gradients is None:
                gradients = [p.grad for p in self.checks.names if p.grad is not None]
            self.has_overflowed = towers.share_overflow(gradients if self.training else [])
        elif not towers.has_raised and (error is self.faults.error or type(error) is StopIteration):
            towers.meet(has_data=error is self.faults.error)

    def _give_up_once(self) -> None:
        self.rewind()
        self.checks.histories[0].has_unknown_counts = True
        raise UnknownCounts(
            "the microbatches of `once` give a microbatch_loss, whose weight is unknown until all "
            "are counted, so this model goes without `once`. To keep it, announce each term's "
            "count from the other microbatches, as (None, count)."
        )

    def _read(self, output: Any) -> Output:
        with self.faults.recording():
            return self.objective.read(output)
        return Output.unnamed(output)

    def _let_go(self) -> None:
        """An error's traceback holds this object, and must not hold the graphs."""
        for part in self._parts:
            part.records.clear()
        self._parts.clear()
        self._record, self._added = Record(), Output({})
        self._cache.clear()
        self.faults.clear()
        forget_cached_weights()
