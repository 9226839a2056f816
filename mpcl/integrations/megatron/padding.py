"""Finds an embedder's padding in what its forward was given, and refuses to pool it unseen."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import Peers, resolve
from mpcl.integrations.megatron.pooling import positions_in_sequence
from mpcl.step import Counts, Key
from mpcl.step.replicas import highest
from mpcl.step.state import to_host

_Flag = Tensor | bool
_NEVER_ARRIVED = (
    "the embedder's head got no pooling_mask, and would pool padding: a pooling_mask, loss_mask or "
    "attention_mask given to a stage or a wrapper leaves tokens out, or a wrapper hides the tokens "
    "behind decoder_input. Pass pooling_mask=, [rows, sequence] and true on the tokens that count, "
    "through every wrapper, and on the last stage too, which then needs the batch."
)


class _Signs:
    """What one microbatch's forwards have shown on this rank. Reading a tensor needs a sync."""

    def __init__(self) -> None:
        self.padded: list[_Flag] = []
        # For each call of a head: whether it knew of no padding, and whether that was in doubt.
        self.blind: list[_Flag] = []
        self.doubted: list[_Flag] = []


_signs: ContextVar[_Signs | None] = ContextVar("mpcl_signs_of_padding", default=None)


def finish_stage(model: Any, hidden: Tensor, given: Mapping[str, Any]) -> Any:
    """What an embedder's stage returns: its head's result, or without a head `hidden`.

    Within a step the stages compare their signs later. Elsewhere a head's stage judges alone.

    Args:
        given: the arguments of its forward, by name.
    """
    packings = (given.get(name) for name in ("cu_seqlens", "packed_seq_params"))
    mask, packing = given.get("pooling_mask"), next((x for x in packings if x is not None), None)
    is_told, signs = mask is not None or packing is not None, _signs.get() or _Signs()
    hints = [] if is_told else _hints(given)
    mask = mask if is_told else _from_megatrons_masks(model, hidden, given)
    if not hasattr(model, "head"):
        signs.padded += hints if mask is None else [*hints, _leaves_out(mask)]
        return hidden
    # First, so that no peer is left in the head's collectives.
    output = model.head(hidden, masks=[mask], cu_seqlens=[packing])
    is_blind = not is_told and (mask is None or mask.all())
    signs.blind.append(is_blind)
    signs.doubted += [hint & is_blind for hint in hints]
    if _signs.get() is None and any(signs.doubted):
        raise ValueError(_NEVER_ARRIVED)
    return output


def is_embedder(module: nn.Module) -> bool:
    return vars(module).get("is_embedder", False)


def is_dense(attention_mask: Any) -> bool:
    """Whether it is Megatron's `[rows, 1, queries, keys]`, which is true where a key is hidden."""
    is_tensor = isinstance(attention_mask, Tensor)
    return is_tensor and attention_mask.ndim == 4 and attention_mask.dtype == torch.bool


def _from_megatrons_masks(model: Any, hidden: Tensor, given: Mapping[str, Any]) -> Tensor | None:
    if (padding := given.get("padding_mask")) is not None:
        return ~padding.bool()
    mask: Any = given.get("attention_mask")
    if not is_dense(mask):
        return None
    config, (length, rows, _) = model.config, hidden.shape
    length *= config.tensor_model_parallel_size if config.sequence_parallel else 1
    # Context parallelism splits the queries, and leaves the keys whole.
    cp = resolve(model.pg_collection.cp) if config.context_parallel_size > 1 else Peers()
    own = positions_in_sequence(torch.arange(length, device=mask.device), length, cp)
    return ~mask.all(2).all(1)[:, own].expand(rows, -1)  # no token attends to padding


def _hints(given: Mapping[str, Any]) -> list[_Flag]:
    """Signs of padding that do not say where it is."""
    hints: list[_Flag] = []
    if given.get("decoder_input") is not None and "pooling_mask" not in given:
        hints.append(True)
    # It leaves out prompts and images too.
    if isinstance(mask := given.get("loss_mask"), Tensor):
        hints.append(_leaves_out(mask))
    # True is padding to Megatron, and a token to Hugging Face.
    if isinstance(mask := given.get("attention_mask"), Tensor) and mask.ndim == 2:
        hints.append(mask.bool().any() & _leaves_out(mask))
    return hints


class PaddingWatch:
    """One step's notes, for padding that only another stage or a wrapper has seen."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._signs: dict[int, _Signs] = defaultdict(_Signs)

    @contextmanager
    def microbatch(self, key: Key) -> Iterator[None]:
        token = _signs.set(self._signs[key.number + key.once * self._counts.first])
        try:
            yield
        finally:
            _signs.reset(token)

    @contextmanager
    def wrappers(self, parts: Sequence[nn.Module]) -> Iterator[None]:
        """Notes the masks that the outermost modules get, and may not pass on."""
        with ExitStack() as stack:
            for part in (x for x in parts if any(map(is_embedder, x.modules()))):
                stack.enter_context(part.register_forward_pre_hook(_of_wrapper, with_kwargs=True))
            yield

    def check(self, stages: Peers, device: torch.device) -> None:
        """Every stage calls it, and the head's raises."""
        signs = [self._signs[number] for number in range(sum(self._counts))]
        padded = [x.padded for x in signs]
        if stages.size > 1:
            padded = [[bool(x)] for x in highest(stages, _any_of_each(padded), device)]
        wrong = [flag for x in signs for flag in x.doubted]
        for x, flags in zip(signs, padded, strict=True):
            # A head that was told costs no sync.
            if x.blind and all(is_blind is not False for is_blind in x.blind):
                wrong += [functools.reduce(operator.and_, x.blind, flag) for flag in flags]
        if _any_of_each([wrong])[0]:
            raise ValueError(_NEVER_ARRIVED)


def _of_wrapper(_: nn.Module, __: Any, keywords: Mapping[str, Any]) -> None:
    signs, mask = _signs.get(), keywords.get("pooling_mask")
    if signs is not None:
        is_given = isinstance(mask, Tensor)
        signs.padded += [_leaves_out(mask)] if is_given else _hints(keywords)


def _leaves_out(mask: Any) -> Tensor:
    return ~mask.bool().all()


def _any_of_each(flags: Sequence[Sequence[_Flag]]) -> list[int]:
    """In one sync, or in none if no flag is a tensor."""
    found = [functools.reduce(operator.or_, x, False) for x in flags]
    return list(map(int, to_host([torch.as_tensor(x) for x in found])))
