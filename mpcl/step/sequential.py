"""The step under any engine without a pipeline, which runs one microbatch after another."""

import logging
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import Span
from mpcl.errors import RankMismatchError
from mpcl.step.graph import leaves_behind
from mpcl.step.keep import InputSizes, Keep
from mpcl.step.layout import Counts, Key, Layout
from mpcl.step.objective import LossLike
from mpcl.step.output import Outputs, check_outputs, copy_batch, copying_outputs, tensors_of
from mpcl.step.replay import ReplayTolerance
from mpcl.step.replicas import highest
from mpcl.step.step import Step
from mpcl.step.terms import UnknownCounts

logger = logging.getLogger("mpcl")
_OTHER_MODULES = (
    "the ranks ran different sharded modules in the same turn, which mixes up their parameters and "
    "gradients. Order the microbatches alike on every rank, with as many for each tower; one may "
    "have no rows. Zero the gradients before you go on."
)
_NO_GRAPH = "no output of the model needs a gradient. Unfreeze the parameters that are to learn."
_UNEVEN_SEAM = (
    "the step goes without `once`, since a term's count is not announced, and then every rank of a "
    "sharded model needs equally many `chunks`. Announce the count, as (None, count), or add "
    "microbatches with no rows."
)
_LATE_TERM = (
    "a microbatch of `once` gave a term of microbatch_loss that the first one lacked, too late for "
    "its count to be known. Return it from all of them, with a count of 0 where there is nothing "
    "to add. No optimizer step was taken: zero the gradients, and call again."
)


class AdapterMicrobatch:
    """For adapters: a microbatch that calls the model itself."""

    def run(self, model: nn.Module) -> Any:
        raise NotImplementedError


class Engine:
    """Runs a microbatch's backward and reduces the gradients: PyTorch and its wrappers, or ZeRO."""

    # Whether every forward communicates, so that ranks with fewer microbatches repeat their last.
    forward_communicates = False
    # Whether every backward does, so that they need placeholders.
    reduces_every_backward = False
    # The module whose parameters can be read only until its forward returns, if there is one.
    sharded_root: nn.Module | None = None

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.model, self.layout = model, layout
        self.collectives = Collectives()
        self._syncs_norms = any(
            isinstance(module, nn.SyncBatchNorm) and module.training for module in model.modules()
        )
        if self._syncs_norms:
            self.run_in_lockstep()

    def run_in_lockstep(self) -> None:
        self.forward_communicates = self.layout.pads = True
        self.layout.lockstep_axes = [self.layout.group, *self.layout.model_axes]

    def running(self, step: Step) -> AbstractContextManager[None]:
        """Surrounds both passes. After an error it leaves the engine ready for another step."""
        raise NotImplementedError

    def loss_scale(self) -> float:
        raise NotImplementedError

    def after_first_forward(self, key: Key) -> None:
        """A sharded engine prefetches in backward by the order of the forward just before it."""
        raise NotImplementedError

    def before_backward(self, key: Key, is_kept: bool) -> None:
        """So for a kept graph it must be told of that order again."""
        raise NotImplementedError

    def backward(self, step: Step, surrogate: Tensor | None, is_last: bool) -> None:
        """`surrogate` is None where this rank has no gradient to add, but the others may."""
        raise NotImplementedError

    def numbers(self) -> dict[str, float]:
        """To compare between the ranks in the step's last handshake."""
        return {}

    def finish(self, step: Step, spans: Mapping[str, Span]) -> Mapping[str, Tensor | None]:
        """Runs if no rank had a fault. Returns the gradients that all replicas should now share."""
        raise NotImplementedError

    def own_rows_parameters(self) -> Iterable[Tensor]:
        """Those whose gradient comes from this rank's rows alone, unlike an expert's."""
        raise NotImplementedError

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For padding, whose backward would still add any loss that forward has attached."""
        with ExitStack() as stack:
            for p in () if self._syncs_norms else self.own_rows_parameters():
                if p.requires_grad:
                    stack.enter_context(p.register_hook(_zeros))
            yield


def run_step(
    engine: Engine,
    loss: LossLike,
    chunks: Iterable[Any],
    once: Iterable[Any],
    outputs: Outputs,
    *,
    keep: Keep,
    replay_tolerance: ReplayTolerance,
    weight: float = 1.0,
) -> Step:
    """Adds `weight` times the loss's gradient. The rest is as in `mpcl.cached_backward`."""
    options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
    step = Step(loss, engine.layout, **options)
    given = _Given(step, chunks, once, outputs)
    try:
        with step:
            step.start(given.counts)
            if given.seam is not None and engine.forward_communicates:
                _check_seam(step, given.seam)
            step.checks.strays.ignore(given.leaves())
            with engine.running(step):
                for key in step.forward_order():
                    while step.is_due(key) and _takes_turn(engine, step, key):
                        with (
                            _catching(step, engine.forward_communicates),
                            step.first_pass(key, given.sizes(key)),
                        ):
                            step.add(key, given.forward(engine, key))
                    engine.after_first_forward(key)

                # The loss's own parameters get their gradient here, and not from a surrogate.
                has_weight = engine.layout.loss_may_learn and weight and not step.towers
                step.compute_loss(engine.loss_scale() * (weight if has_weight else 1))

                keys, has_graph = step.backward_order(engine.reduces_every_backward), False
                for key in keys:
                    surrogate = None
                    if not key.once:
                        step.finish_once()
                    if _takes_turn(engine, step, key):
                        with (
                            _catching(step, engine.forward_communicates),
                            step.second_pass(key) as kept,
                        ):
                            surrogate = step.surrogate(key, kept or given.forward(engine, key))
                        kept = None
                    if key == Key(0, once=True):
                        step.check_counts()
                    has_graph |= _backward(engine, step, key, surrogate, weight, key == keys[-1])
                surrogate = None
                _conclude(engine, step, has_graph)
    except UnknownCounts as reason:
        if key != Key(0, once=True):
            raise ValueError(_LATE_TERM) from None
        if not step.replicas.rank:
            logger.warning("mpcl: %s", reason)
        surrogate = None
    else:
        return step
    return run_step(engine, loss, *given.parts(), outputs, weight=weight, **options)


def _check_seam(step: Step, seam: int) -> None:
    """Padding comes last, so before it the ranks would run different towers."""
    if step.meet(seam=seam)["seam"].varies:
        step.refuse(RankMismatchError(_UNEVEN_SEAM))


def _conclude(engine: Engine, step: Step, has_graph: bool) -> None:
    spans = step.conclude(graph=has_graph, order=engine.collectives.order, **engine.numbers())
    if spans["order"].varies:
        step.refuse(RankMismatchError(_OTHER_MODULES))
    if not (spans["graph"].high or (step.towers and step.towers.learns)):
        step.refuse(ValueError(_NO_GRAPH))
    step.check_gradients(engine.finish(step, spans))


class Collectives:
    """Checks that all ranks gather and reduce the same sharded modules, in the same order."""

    def __init__(self) -> None:
        self.order = 0
        # In an audit, the forward that is running.
        self._audited: tuple[Step, Key] | None = None

    def note(self, number: int) -> None:
        """Call it before the collective. Only an audit can refuse before sizes clash."""
        self.order = zlib.crc32(repr(number).encode(), self.order)
        if self._audited:
            step, key = self._audited
            if key.once or not step.has_loss:
                high, low = highest(step.replicas, [number, -number], step.layout.device)
                if high != -low:
                    step.faults.record(error := RankMismatchError(_OTHER_MODULES))
                    raise error

    def note_gathered(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        if self._audited:
            step, key = self._audited
            step.checks.gathered(key, dict(parameters), step.has_loss)

    @contextmanager
    def in_forward(self, step: Step, key: Key) -> Iterator[None]:
        self._audited = (step, key) if step.checks.audits else None
        try:
            yield
            self.note(-1)
        finally:
            self._audited = None


class _Given:
    """A step's microbatches, and how each gives the loss's arguments."""

    def __init__(self, step: Step, chunks: Any, once: Any, outputs: Outputs) -> None:
        self._step, self._outputs = step, outputs
        self._first: list[Any] = []
        self._once: list[Any] = []
        with step.faults.recording():
            check_outputs(outputs)
            self._first, self._once = _listed("chunks", chunks), _listed("once", once)
            if not self._first:
                raise ValueError(
                    "chunks is empty. Every rank passes at least one microbatch, which may have no "
                    "rows; if an iterator ended early, give every rank the same number of batches."
                )
        # Where the microbatches of `once` begin, if they have joined the others.
        self.seam = len(self._first) if step.checks.histories[0].has_unknown_counts else None
        if self.seam is not None:
            self._first, self._once = self._first + self._once, []
        self.counts = Counts(len(self._first), len(self._once))

    def parts(self) -> tuple[list[Any], list[Any]]:
        return self._first, self._once

    def leaves(self) -> list[Tensor]:
        """Inputs that take a gradient, which is each rank's own."""
        tensors = [x for x in tensors_of([self._first, self._once]) if x.requires_grad]
        return [x for x in (*tensors, *leaves_behind(tensors)) if not isinstance(x, nn.Parameter)]

    def __getitem__(self, key: Key) -> Any:
        """Past a rank's last microbatch, that one runs again."""
        given = self._once if key.once else self._first
        return given[min(key.number, len(given) - 1)]

    def sizes(self, key: Key) -> InputSizes:
        return tuple(x.numel() for x in tensors_of(self[key]))

    def forward(self, engine: Engine, key: Key) -> Any:
        microbatch, model, root = self[key], engine.model, engine.sharded_root

        def arguments(output: Any) -> Any:
            return output if self._outputs is None else self._outputs(output, microbatch)

        with ExitStack() as stack:
            if engine.forward_communicates:
                stack.enter_context(engine.collectives.in_forward(self._step, key))
            if root is not None:
                stack.enter_context(copying_outputs(root, arguments))
            if isinstance(microbatch, AdapterMicrobatch):
                output = microbatch.run(model)
            elif isinstance(microbatch, Mapping):
                output = model(**microbatch)
            else:
                output = model(*microbatch) if isinstance(microbatch, tuple) else model(microbatch)
        return arguments(output) if root is None else output


def _backward(
    engine: Engine, step: Step, key: Key, surrogate: Tensor | None, weight: float, is_last: bool
) -> bool:
    """Returns whether the surrogate had a graph."""
    if surrogate is None or not surrogate.requires_grad:
        surrogate = None
    elif weight != 1:
        surrogate = surrogate * weight
    with (
        _catching(step, is_last or engine.layout.pads or engine.reduces_every_backward),
        engine.muted() if step.is_padding(key) else nullcontext(),
        torch.autocast(engine.layout.device.type, enabled=False),
    ):
        engine.before_backward(key, step.is_kept(key))
        engine.backward(step, surrogate, is_last)
    return surrogate is not None


def _takes_turn(engine: Engine, step: Step, key: Key) -> bool:
    if engine.forward_communicates:
        return True
    return step.faults.error is None and (engine.layout.pads or not step.is_padding(key))


def _catching(step: Step, communicates: bool) -> AbstractContextManager[None]:
    if not communicates:
        return step.faults.recording()
    return _raising_alone(step) if step.has_peers else nullcontext()


@contextmanager
def _raising_alone(step: Step) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if error is not step.faults.error:
            error.add_note(
                "The other ranks may be waiting in one of the engine's collectives, where mpcl "
                "cannot reach them. Let this process exit, so that the launcher ends the job."
            )
        raise


def _zeros(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def _listed(name: str, chunks: Any) -> list[Any]:
    if isinstance(chunks, Mapping | str) or not isinstance(chunks, Iterable):
        raise ValueError(
            f"{name} must hold one item per microbatch; got a {type(chunks).__name__}. "
            "For a single microbatch pass [microbatch]."
        )
    # An iterator may yield the same tensors each time, filled anew.
    return list(chunks if isinstance(chunks, Sequence) else map(copy_batch, chunks))
