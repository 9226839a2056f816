"""Decides how a model's steps run under `once`, and runs a step again if it has chosen wrongly.

Megatron's schedule cannot be stopped or reordered once it has begun, so the step learns from each
run. It goes without `once` where that could not be exact, or would be slower.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpcl.integrations.megatron import private, tape
from mpcl.step import Counts, Key, RandomState, Step, UnknownCounts, copy_batch
from mpcl.step.output import tensors_of

logger = logging.getLogger("mpcl")
Once = int | Literal["split"]
_Result = TypeVar("_Result")
# The estimate of the towers' work is no finer than this.
_SLACK = 1.05


class _CannotJoin(Exception):
    """Raised on all ranks, before any backward."""


@dataclass
class Plan:
    once: Once = 0
    # Whether all microbatches take the first pass.
    goes_without: bool = False
    # Under "split", whether one call of `forward_step` runs both towers.
    joins: bool = False
    # None until that has been tried: a `forward_step` may be written for one tower at a time.
    can_join: bool | None = None
    # This rank's multiplications for one microbatch of each tower.
    work: list[float] | None = None

    @property
    def splits(self) -> bool:
        return self.once == "split" and not self.joins

    def counts(self, given: int) -> Counts:
        if self.once == "split":
            counts = Counts(given, given * self.splits)
        else:
            counts = Counts(given - self.once, self.once)
        return Counts(sum(counts)) if self.goes_without else counts

    def tower(self, key: Key, given: int) -> int | None:
        """The second tower runs first."""
        return int(not key.once and key.number < given) if self.splits else None

    @contextmanager
    def trying(self, step: Step) -> Iterator[None]:
        """Surrounds the passes."""
        is_trial = self.joins and self.can_join is None
        try:
            yield
        except Exception as error:
            if not (is_trial and error is step.faults.error and not step.has_loss):
                raise
            step.rewind()
            raise _CannotJoin(f"{type(error).__name__}: {error}") from None
        if is_trial:
            self.can_join = True

    @contextmanager
    def weighing(self, step: Step, parts: Sequence[nn.Module], given: int) -> Iterator[None]:
        """Surrounds the passes too. It counts the work of the model's first step."""
        if self.work is not None or not (self.splits and step.layout.stages > 1):
            yield
            return
        work = [0.0, 0.0]

        def count(module: nn.Module, inputs: Any, output: Any) -> None:
            if not torch.compiler.is_compiling() and (tower := tape.first_run_of()) is not None:
                work[tower] += _multiplications(module, inputs, output) / given

        with ExitStack() as stack:
            for module in (module for part in parts for module in part.modules()):
                if any(x.ndim > 1 for x in module.parameters(recurse=False)):
                    stack.enter_context(module.register_forward_hook(count))
            yield
        self.work = work

    def learn(self, step: Step) -> None:
        """Each tower's turns last as long as its slowest stage takes, while the others wait."""
        if not (self.work and self.splits and self.can_join is not False and step.checks.audits):
            return
        kept = [step.is_kept(key) for key in step.forward_order()]
        first, second = self.work
        spans = step.meet(
            first=first, second=second, both=first + second, kept=sum(kept) / len(kept)
        )
        # A forward costs 1 and a backward 2. Both towers' graphs fit no more often than one's.
        replayed = 4 - spans["kept"].high
        apart = 3 * spans["first"].high + replayed * spans["second"].high
        if apart > _SLACK * replayed * spans["both"].high:
            self.joins = True
            _say(
                "the towers lie unevenly on the stages, which would wait for each other under "
                'once="split". The next steps run both towers together.'
            )


_plans: WeakKeyDictionary[nn.Module, dict[Once, Plan]] = WeakKeyDictionary()


def run_with_plan(
    once: Once, keywords: dict[str, Any], run: Callable[[dict[str, Any], Plan], _Result]
) -> _Result:
    """`run` takes the schedule's keywords."""
    if not once:
        return run(keywords, Plan())
    model, data = keywords["model"], keywords["data_iterator"]
    parts = model if isinstance(model, list) else [model]
    plan = _plans.setdefault(parts[0], {}).setdefault(once, Plan(once))
    given = data if isinstance(data, list) else [data]
    sources = {id(x): _Rewindable(x) for x in given if hasattr(x, "__next__")}
    iterators = [sources.get(id(x), x) for x in given]
    keywords = keywords | {"data_iterator": iterators if data is given else iterators[0]}
    while True:
        try:
            return run(keywords, plan)
        except UnknownCounts as reason:
            plan.goes_without, plan.joins = True, once == "split" and plan.can_join is not False
            _say(str(reason))
            for part in parts:
                _zero_gradients(part)
        except _CannotJoin as reason:
            plan.joins = plan.can_join = False
            _say(f"forward_step cannot run both towers in one call, so they stay apart. {reason}")
        for source in sources.values():
            source.position = 0


class _Rewindable:
    """A data iterator that can give the step's batches, or its error, again."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator, self.position = iterator, 0
        self._read: list[tuple[Any, RandomState]] = []
        self._error: Exception | None = None

    def __next__(self) -> Any:
        if self.position < len(self._read):
            batch, generators = self._read[self.position]
            generators.restore()
        elif self._error:
            raise self._error
        else:
            try:
                batch = next(self._iterator)
            except Exception as error:
                self._error = error
                raise
            self._read.append((copy_batch(batch), RandomState(trackers=tape.trackers())))
        self.position += 1
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def _zero_gradients(part: nn.Module) -> None:
    """A MimoModel's own `zero_grad_buffer` fails on a frozen encoder, which has no DDP."""
    if not private.is_data_parallel(part):
        part.zero_grad()
    wrappers: list[Any] = [*filter(private.is_data_parallel, part.modules())]
    for wrapper in wrappers:
        wrapper.zero_grad_buffer()


def _multiplications(module: nn.Module, inputs: Any, output: Any) -> float:
    """Of a linear layer or a convolution, with or without a graph. A lookup has none."""
    results: list[Tensor] = tensors_of(output)
    if not results or any(not x.is_floating_point() for x in tensors_of(inputs)[:1]):
        return 0
    weights = (x for x in module.parameters(recurse=False) if x.ndim > 1)
    return results[0].numel() * sum(x.shape[1:].numel() for x in weights)


def _say(message: str) -> None:
    if dist.get_rank() == 0:
        logger.warning("mpcl: %s", message)
