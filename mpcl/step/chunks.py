"""The two passes of an engine without a pipeline, which runs one chunk after another."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpcl.comm import Span
from mpcl.errors import RankMismatchError
from mpcl.step.batch import copy_batch
from mpcl.step.engine import Counts, Engine
from mpcl.step.keep import Keep
from mpcl.step.objective import LossLike
from mpcl.step.output import map_tensors
from mpcl.step.replay_check import ReplayTolerance
from mpcl.step.state import is_parameter
from mpcl.step.step import Step

Outputs: TypeAlias = Callable[[Any, Any], Any] | None


class Chunk:
    """For adapters: a chunk that calls the model itself."""

    def run(self, model: nn.Module) -> Any:
        raise NotImplementedError


class ChunkEngine(Engine):
    """A subclass writes `backward`, and calls `run_in_lockstep` if its forward communicates."""

    # Whether every backward communicates, so that ranks with fewer chunks need placeholders.
    reduces_every_backward = False
    # Whether every forward does, so that they run their last chunk again.
    forward_communicates = False
    # The module whose parameters can be read only until its forward returns, if there is one.
    sharded_root: nn.Module | None = None
    # For a trainer on top of the engine: its factor on the gradient, and the dtype of an autocast
    # that it puts inside the model's forward.
    weight = 1.0
    autocast_dtype: torch.dtype | None = None

    def __init__(
        self, model: nn.Module, chunks: Iterable[Any], once: Iterable[Any], outputs: Outputs
    ) -> None:
        self.model, self.parts, self._outputs = model, [model], outputs
        self._given = chunks, once
        self._order = 0
        if any(isinstance(m, nn.SyncBatchNorm) and m.training for m in model.modules()):
            self.run_in_lockstep()

    def run(self, loss: LossLike, keep: Keep, replay_tolerance: ReplayTolerance) -> Step:
        step = Step(self, loss, keep=keep, replay_tolerance=replay_tolerance)
        with self.watching():
            step.run()
        return step

    def watching(self) -> AbstractContextManager[None]:
        """Surrounds the step, for `note_collective`."""
        return nullcontext()

    def run_in_lockstep(self) -> None:
        self.forward_communicates = self.pads = True
        self.lockstep_axes = [self.group, *self.model_axes]

    def backward(self, step: Step, surrogate: Tensor | None, is_last: bool) -> None:
        """`surrogate` is None where this rank has no gradient to add, but the others may."""
        raise NotImplementedError

    def note_collective(self, name: object) -> None:
        """Ranks that name different ones, or in another order, are refused when the step ends."""
        self._order = zlib.crc32(repr(name).encode(), self._order)

    def prepare(self, step: Step) -> Counts:
        check_outputs(self._outputs)
        self._chunks, self._once = map(_listed, ("chunks", "once"), self._given)
        if not self._chunks:
            raise ValueError(
                "chunks is empty. Every rank passes at least one chunk, which may have no rows; "
                "if an iterator ended early, give every rank the same number of batches."
            )
        return Counts(len(self._chunks), len(self._once))

    def first_pass(self, step: Step) -> None:
        for turn in range(step.most.first if self.pads else step.counts.first):
            self._attempt(step, self._chunks, turn, step.run_first)

    def second_pass(self, step: Step) -> None:
        turns = step.most if self.pads or self.reduces_every_backward else step.counts
        has_graph = False
        for turn in range(sum(turns)):
            if turn < turns.once:
                surrogate = self._attempt(step, self._once, turn, step.run_once)
            else:
                step.finish_once()
                index = turn - turns.once
                surrogate = self._attempt(
                    step, self._chunks, index, lambda run, padding, i=index: step.run_again(i, run)
                )
            if surrogate is not None and not surrogate.requires_grad:
                surrogate = None
            elif surrogate is not None and self.weight != 1:
                surrogate = surrogate * self.weight
            has_graph |= surrogate is not None
            is_last = turn == sum(turns) - 1
            if is_last and not has_graph and step.faults.error is None:
                step.faults.record(ValueError(_NO_GRAPH))
            communicates = is_last or self.pads or self.reduces_every_backward
            no_autocast = torch.autocast(self.device().type, enabled=False)
            with self._catching(step, communicates), no_autocast:
                self.backward(step, surrogate, is_last)

    def dtypes(self) -> set[torch.dtype]:
        return super().dtypes() | ({self.autocast_dtype} if self.autocast_dtype else set())

    def numbers(self) -> dict[str, float]:
        return {"order": self._order}

    def finish(self, numbers: Mapping[str, Span]) -> None:
        if numbers["order"].varies:
            raise RankMismatchError(
                "the ranks ran different sharded modules in the same turn, so their parameters "
                "and gradients were mixed up. Order the chunks alike on every rank, with as many "
                "for each tower; a chunk may have no rows. Zero the gradients before you go on."
            )

    def _attempt(self, step: Step, chunks: Sequence[Any], turn: int, call: Any) -> Tensor | None:
        """`call` is one of the step's ways to run a microbatch."""
        padding = turn >= len(chunks)
        if self.forward_communicates or (step.faults.error is None and (self.pads or not padding)):
            run = functools.partial(self._forward, chunks[min(turn, len(chunks) - 1)])
            with self._catching(step, self.forward_communicates):
                return call(run, padding=padding)
        return None

    def _forward(self, chunk: Any) -> Any:
        def arguments(output: Any) -> Any:
            return output if self._outputs is None else self._outputs(output, chunk)

        if self.sharded_root is None:
            return arguments(_call(self.model, chunk))
        with copying_outputs(self.sharded_root, arguments):
            return _call(self.model, chunk)

    def _catching(self, step: Step, communicates: bool) -> AbstractContextManager[None]:
        if not communicates:
            return step.faults.recording()
        return _raising_alone(step) if step.has_peers else nullcontext()


_NO_GRAPH = "no output of the model needs a gradient. Unfreeze the parameters that are to learn."


def check_outputs(outputs: Outputs) -> Outputs:
    if not (outputs is None or callable(outputs)):
        raise ValueError(
            f"outputs must be a function of (output, chunk), or None; got {outputs!r}."
        )
    return outputs


def copying_outputs(module: nn.Module, change: Callable[[Any], Any] | None = None) -> Any:
    """A context in which `change` maps the module's output before the engine's own hooks run.

    A parameter in it is copied: it would be emptied by them, or escape their notice.
    """

    def own(x: Tensor) -> Tensor:
        return x.clone() if is_parameter(x) else x

    @torch._disable_dynamo
    def hook(_: nn.Module, __: Any, output: Any) -> Any:
        output = change(output) if change else output
        # Only where needed, since a walk rebuilds the containers.
        tensors = (x for x in tree_leaves(output) if isinstance(x, Tensor))
        return map_tensors(own, output) if any(map(is_parameter, tensors)) else output

    return module.register_forward_hook(hook, prepend=True)


def _call(model: nn.Module, chunk: Any) -> Any:
    if isinstance(chunk, Chunk):
        return chunk.run(model)
    if isinstance(chunk, Mapping):
        return model(**chunk)
    return model(*chunk) if isinstance(chunk, tuple) else model(chunk)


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


def _listed(name: str, chunks: Any) -> list[Any]:
    if isinstance(chunks, Mapping | str) or not isinstance(chunks, Iterable):
        raise ValueError(
            f"{name} must hold one item per chunk; got a {type(chunks).__name__}. "
            "For a single chunk pass [chunk]."
        )
    # An iterator may yield the same tensors each time, filled anew.
    return list(chunks if isinstance(chunks, Sequence) else map(copy_batch, chunks))
