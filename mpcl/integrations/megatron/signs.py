"""Signs that an embedder's input is wrong. Reading one needs a sync, so a step reads them once."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from mpcl.comm import Peers
from mpcl.step import Counts, Key
from mpcl.step.private import assert_on_device, current_backward
from mpcl.step.replicas import highest
from mpcl.step.state import to_host

Flag = Tensor | bool
NEVER_ARRIVED = (
    "the embedder's head got no pooling_mask, and would pool padding: a pooling_mask, loss_mask, "
    "attention_mask or labels given to a stage or a wrapper leaves tokens out, or a wrapper hides "
    "the tokens behind decoder_input. Pass pooling_mask=, [rows, sequence] and true on the tokens "
    "that count, through every wrapper, and on the last stage too, which then needs the batch."
)

_NOT_ON_EVERY_STAGE = (
    "one stage of the embedder got an attention_mask or packed_seq_params that hides padding or "
    "other sequences from its tokens, but this stage got neither. Pass it on every stage."
)


class Signs:
    """What one microbatch's forwards have shown on this rank."""

    def __init__(self) -> None:
        self.padded: list[Flag] = []
        # For each call of a head, whether it knew of no padding.
        self.blind: list[Flag] = []
        # Whether attention needs the mask or the pack that it got, and whether it got neither.
        self.hides: list[Flag] = []
        self.is_unmasked = False
        self.refusals: list[tuple[str, Flag]] = []
        # What the outermost wrapper got, and may not have passed on.
        self.keywords: Mapping[str, Any] = {}


_signs: ContextVar[Signs | None] = ContextVar("mpcl_signs", default=None)
# The stages that have read the tensor that they last received.
_have_read: WeakSet[nn.Module] = WeakSet()


def current() -> Signs:
    """Outside a step nobody reads them."""
    return _signs.get() or Signs()


def refuse_if(flag: Flag, message: str) -> None:
    """Call it after the model's collectives: outside a step it raises on this rank alone."""
    if (signs := _signs.get()) is not None:
        signs.refusals.append((message, flag))
    elif isinstance(flag, Tensor) and not flag.is_cpu:
        assert_on_device(~flag, message)  # reading it would drain the GPU's queue
    elif flag:
        raise ValueError(message)


def any_of(flags: Sequence[Flag]) -> Flag:
    return functools.reduce(operator.or_, flags) if flags else False


def is_embedder(module: nn.Module) -> bool:
    return vars(module).get("is_embedder", False)


def set_input_tensor(stage: Any, tensors: Any) -> None:
    """The method of the module that holds an embedder's received tensor."""
    _have_read.discard(stage)
    type(stage).set_input_tensor(stage, tensors)


def read_input(stage: nn.Module) -> None:
    """For each forward of a stage that receives its input. A recomputation is no second one."""
    if current_backward() != -1:
        return
    if stage in _have_read:
        raise ValueError(
            "forward_step called the embedder twice, but a pipeline stage receives one tensor for "
            "each microbatch, which both calls would read. Put the queries and the passages into "
            'one call and split its features, or pass once="split" and ask runs_tower.'
        )
    _have_read.add(stage)


class Watch:
    """One step's signs, with those of padding that only another stage or a wrapper has seen."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._signs: dict[int, Signs] = defaultdict(Signs)

    @contextmanager
    def microbatch(self, key: Key) -> Iterator[None]:
        token = _signs.set(signs := self._signs[key.number + key.once * self._counts.first])
        _have_read.clear()  # a forward that ran out of memory starts again on the same input
        try:
            yield
        finally:
            signs.keywords = {}
            _signs.reset(token)

    @contextmanager
    def wrappers(self, parts: Sequence[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for part in (x for x in parts if any(map(is_embedder, x.modules()))):
                stack.enter_context(part.register_forward_pre_hook(_of_wrapper, with_kwargs=True))
            yield

    def check(self, stages: Peers, device: torch.device) -> None:
        """Every stage calls it, and the one that has the sign raises."""
        signs = [self._signs[number] for number in range(sum(self._counts))]
        padded = [x.padded for x in signs]
        wrong: dict[str, list[Flag]] = defaultdict(list)
        if stages.size > 1:
            found = highest(stages, _any_of_each([*padded, *(x.hides for x in signs)]), device)
            padded, hides = [[bool(x)] for x in found[: len(signs)]], found[len(signs) :]
            wrong[_NOT_ON_EVERY_STAGE] = [
                x.is_unmasked for x, is_needed in zip(signs, hides, strict=True) if is_needed
            ]
        for x, flags in zip(signs, padded, strict=True):
            for message, flag in x.refusals:
                wrong[message].append(flag)
            if x.blind and all(is_blind is not False for is_blind in x.blind):
                wrong[NEVER_ARRIVED].append(functools.reduce(operator.and_, x.blind, any_of(flags)))
        for message, is_wrong in zip(wrong, _any_of_each([*wrong.values()]), strict=True):
            if is_wrong:
                raise ValueError(message)


def _of_wrapper(_: nn.Module, __: Any, keywords: Mapping[str, Any]) -> None:
    current().keywords = keywords


def _any_of_each(flags: Sequence[Sequence[Flag]]) -> list[int]:
    """In one sync, or in none if no flag is a tensor."""
    return list(map(int, to_host([torch.as_tensor(any_of(x)) for x in flags])))
