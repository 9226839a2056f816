"""The sequence of a step, for every engine.

1. The ranks meet: each has its data, and its settings are sound.
2. First pass: each microbatch runs forward, and keeps its graph or what it needs to run again.
3. The loss runs once, on all microbatches of all replicas, and their gradients are cached.
4. Second pass: each microbatch, kept or replayed, backpropagates a surrogate, a zero whose gradient
   is the cached one. The microbatches of `once` come first, and the loss ends after them.
5. The ranks meet again, before the optimizer may step.

Each meeting drains a GPU's queue. Without model parallelism, the loss's own handshake stands for
the two around step 3.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import Span, all_max, resolve
from mpcl.step import keep as keeping
from mpcl.step.engine import Counts, Engine
from mpcl.step.faults import Faults, fewest_groups
from mpcl.step.gradients import GradientCache, zero_gradients
from mpcl.step.keep import Budget, Keep, Limits
from mpcl.step.microbatches import Microbatches
from mpcl.step.objective import LossLike, Objective
from mpcl.step.output import Output
from mpcl.step.replay_check import ReplayCheck, ReplayTolerance, check_tolerance
from mpcl.step.state import RandomState, forget_cached_weights, without_fast_path

Run = Callable[[], Any]
# bfloat16 has 8 bits: a sum of equal terms loses 3% at 64 of them, and stops growing at 256.
_BFLOAT16_WARNING_TERMS, _BFLOAT16_MOST_TERMS = 32, 256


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
    """One step. `run` drives the engine, whose passes call the other public methods.

    Args:
        training: False takes only the first pass, gives the value and leaves a loss's state alone.
    """

    def __init__(
        self,
        engine: Engine,
        loss: LossLike,
        *,
        keep: Keep = 0,
        replay_tolerance: ReplayTolerance = "auto",
        training: bool = True,
    ) -> None:
        self.objective = Objective(loss, engine.group, engine.averages, engine.token_axes)
        self.faults, self.training = Faults(engine.device()), training
        self._engine, self._keep = engine, keep
        check = ReplayCheck(replay_tolerance, engine.dtypes())
        self._cache = GradientCache(self.objective, check, engine.reduced_parameters())
        timeout = self.objective.timeout
        self._replicas = resolve(engine.group or self.objective.peers().group or "local", timeout)
        self._model_axes = [resolve(axis, timeout) for axis in engine.model_axes]
        self._everyone = fewest_groups([self._replicas, *self._model_axes])
        self._lockstep = fewest_groups(
            [resolve(axis, timeout) if axis else self._replicas for axis in engine.lockstep_axes]
        )
        self._parts: list[Microbatches] = []
        self._concluded = False
        # This rank's microbatches, and the most of any rank.
        self.counts = self.most = Counts(0)

    @property
    def value(self) -> Tensor:
        """The global loss, where the loss runs; zero until it is known."""
        value = self._cache.value
        return torch.zeros((), device=self._engine.device()) if value is None else value

    @property
    def has_peers(self) -> bool:
        return bool(self._everyone)

    @property
    def stats(self) -> dict[str, Tensor]:
        """The loss's stats and the model's reports, once the step has run."""
        return self._cache.stats

    def run(self) -> None:
        engine = self._engine
        try:
            self._start()
            with without_fast_path(self.training):
                engine.first_pass(self)
                self._solve()
                if self.training:
                    self._settle_kept_graphs()
                    forget_cached_weights(casts=True)
                    engine.second_pass(self)
                    self.restore_buffers()
                    self.conclude()
            if engine.runs_loss:
                self._cache.publish()
            if self._budget.logs:
                keeping.log(engine.parts[0], self.counts, [x.records for x in self._parts])
        except Exception:
            engine.abandon()
            raise
        finally:
            # An error's traceback holds this object, and must not hold the graphs.
            self._parts.clear()
            forget_cached_weights()

    def run_first(self, run: Run, part: int = 0, padding: bool = False) -> Any:
        """The next microbatch's output from `run`, or None where it goes to the loss."""
        call = self._parts[part].run_first if self.training else _without_graph
        if not self._feeds_loss(part):
            return call(run, padding)
        output = call(lambda: self._read(run()).cloned(), padding)
        if not padding and self.faults.error is None:
            with self.faults.recording():
                self._cache.collect(output)
        return None

    def may_replay(self, index: int) -> bool:
        """False if this microbatch's batch will not be needed again."""
        return self.training and not self._budget.is_certain(index)

    def is_kept(self, index: int, part: int = 0) -> bool:
        return self._parts[part].records[index].is_kept

    def run_once(self, run: Run, part: int = 0, padding: bool = False) -> Any:
        """The next `once` microbatch's output, or its surrogate where it goes to the loss."""
        output = self._parts[part].run_once(run, padding)
        if not self._feeds_loss(part):
            return output
        output = self._read(output)
        with self.faults.recording():
            if not padding and self.faults.error is None:
                return self._cache.score(output)
        return zero_gradients(output.tensors())

    def finish_once(self) -> None:
        """Sum the other side's gradient over the replicas. A rank with a fault takes part too."""
        with self.faults.recording():
            self._cache.finish_once()

    def run_again(self, index: int, run: Run, part: int = 0) -> Any:
        """A microbatch's output with a graph, or its surrogate. A kept one does not call `run`."""
        if not self._feeds_loss(part):
            return self._parts[part].run_again(index, run)
        self.finish_once()
        is_replay = not self.is_kept(index, part)
        output = self._parts[part].run_again(index, lambda: self._read(run()))
        with self.faults.recording():
            if self.faults.error is None:
                return self._cache.surrogate(index, output, is_replay)
        return zero_gradients(output.tensors())

    def restore_buffers(self) -> None:
        """Leave the buffers as one pass would have. Call it sooner to change them in the pass."""
        for part in self._parts:
            part.restore_buffers()

    def meet(self, **numbers: float) -> dict[str, Span]:
        """Raise any rank's fault on every rank."""
        with self.faults.recording():
            self._cache.check.conclude()
        return self.faults.meet(self._everyone, numbers)

    def conclude(self) -> None:
        """The last meeting. Only the first call counts."""
        if not self._concluded:
            self._concluded = True
            self._engine.finish(self.meet(**self._engine.numbers()))

    def _start(self) -> None:
        engine, limits = self._engine, Limits(0)
        with self.faults.recording():
            limits = keeping.limits(self._keep)
            if self.training and not torch.is_grad_enabled():
                raise ValueError("the step needs gradients. Call it outside torch.no_grad().")
            self.counts = engine.prepare(self)
            if self.counts.once:
                self.objective.check_once()
            if self.training:
                self._check_bfloat16_sums()
        numbers = {**self.counts._asdict(), "keep": 0 if engine.cannot_keep else limits.code}
        spans = self.faults.meet(self._everyone, numbers, engine.has_data)
        self.most = Counts(int(spans["first"].high), int(spans["once"].high))
        if self.most.once and not spans["once"].low:
            raise ValueError(
                "`once` is empty on some ranks only. Give every rank at least one such "
                "microbatch, which may have no rows."
            )
        turns = self.most if engine.pads else self.counts
        if engine.cannot_keep or not self.training:
            if self.training and limits.graphs:
                keeping.warn_once(engine.parts[0], str(engine.cannot_keep))
            limits = Limits(0)
        elif sum(turns) == 1:  # a replay would build the same graph
            limits = Limits(1)
        # Under a size, only a rank itself knows what fits.
        settles = bool(self._lockstep) and (spans["keep"].varies or spans["keep"].low < 0)
        speaks = self.training and not any(x.rank for x in (self._replicas, *self._lockstep))
        logs = speaks and keeping.is_due_to_log(engine.parts[0])
        self._budget = Budget(*limits, engine.device(), settles, logs)
        devices = {engine.device(), *(p.device for x in engine.parts for p in x.parameters())}

        def random_state() -> RandomState:
            return RandomState(devices, engine.trackers())

        self._parts = [
            Microbatches(part, self._budget, random_state, self.objective.loss)
            for part in engine.parts
        ]

    def _solve(self) -> None:
        engine = self._engine
        peers = self.objective.peers() if engine.runs_loss else None
        reaches_everyone = not any(axis.size > 1 for axis in self._model_axes) and (
            peers is not None and peers.group is self._replicas.group
        )
        if not reaches_everyone:
            # Before the loss, whose state must not advance on a failed stage's placeholders.
            self.faults.meet(self._everyone)
        all_know = False
        if engine.runs_loss:
            scale = engine.loss_scale() if self.training else None
            all_know = self._cache.solve(self.faults, scale, has_once=bool(self.counts.once))
        if not reaches_everyone or not (self.training or all_know):
            self.faults.meet(self._everyone)
        elif all_know and self.faults.error:
            raise self.faults.error
        # Any other fault came after the loss's last message, and waits for the last meeting.

    def _settle_kept_graphs(self) -> None:
        """Ranks that communicate inside forward replay every microbatch that any of them must."""
        if not self._budget.settles:
            return
        records = [record for part in self._parts for record in part.records]
        replays = torch.tensor([not record.is_kept for record in records], dtype=torch.int64)
        for peers in self._lockstep:
            replays = all_max(peers, replays.to(peers.device(self._engine.device())))
        for record, must_replay in zip(records, replays.tolist(), strict=True):
            if must_replay:
                record.drop_graph()

    def _check_bfloat16_sums(self) -> None:
        remedy, terms = self._engine.float32_sums_remedy, sum(self.counts)
        if remedy and terms > _BFLOAT16_WARNING_TERMS:
            message = (
                f"the engine adds up the gradients of {terms} microbatches in bfloat16, where "
                f"small terms are lost. {remedy}, or use fewer, larger microbatches."
            )
            if terms > _BFLOAT16_MOST_TERMS:
                raise ValueError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _feeds_loss(self, part: int) -> bool:
        return self._engine.runs_loss and part == len(self._parts) - 1

    def _read(self, output: Any) -> Output:
        with self.faults.recording():
            return self.objective.read(output)
        return Output.unnamed(output)


def _without_graph(run: Run, padding: bool) -> Any:
    with torch.no_grad():
        return run()
