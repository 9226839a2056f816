"""Runs the loss once on all the microbatches, and leaves each one's gradient on its tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.cache.output import MICROBATCH_LOSS, Output
from mpcl.comm import Peers, all_sum
from mpcl.losses.base import Loss
from mpcl.losses.inputs import describe, mark_as_widened

_HALF = (torch.float16, torch.bfloat16)


def as_leaves(output: Output, widen: bool) -> Output:
    """A widened leaf's gradient is float32, and so survives until the loss scale is applied."""

    def leaf(x: Tensor) -> Tensor:
        x = x.float() if widen and x.dtype in _HALF else x.detach()
        return x.requires_grad_(x.is_floating_point() and torch.is_grad_enabled())

    return output.map(leaf)


def merged_call(
    loss: Callable[..., Tensor], originals: Sequence[Output], leaves: Sequence[Output]
) -> Callable[[], Tensor]:
    """The call of `loss` on all the microbatches. Preparing it does not communicate."""
    if not leaves:
        raise ValueError("there is no microbatch. Pass at least one, which may have no rows.")
    for index, output in enumerate(leaves):
        if output.arguments.keys() != leaves[0].arguments.keys():
            raise ValueError(
                f"microbatch {index} gave {list(output.arguments)} and microbatch 0 gave "
                f"{list(leaves[0].arguments)}. Return the same items for every microbatch."
            )
    names = [name for name in leaves[0].arguments if name != MICROBATCH_LOSS]
    if not isinstance(loss, Loss):
        lists = {name: [output.arguments[name] for output in leaves] for name in names}
        args = [lists.pop(name) for name in names if isinstance(name, int)]
        return lambda: loss(*args, **{str(name): parts for name, parts in lists.items()})

    try:
        merged = loss.merge([{str(n): output.arguments[n] for n in names} for output in leaves])
    except (RuntimeError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(
            f"the microbatches' outputs cannot be joined for {type(loss).__name__}: {error} "
            f"Return only the loss's arguments, of the same width in each; got {names}."
        ) from error
    for name in names:
        dtypes = {getattr(output.arguments[name], "dtype", None) for output in originals}
        if len(dtypes) == 1 and (dtype := dtypes.pop()) in _HALF:
            mark_as_widened(merged[str(name)], dtype)
    args = [merged.pop(name) for name in loss.positional]
    return lambda: loss(*args, **merged)


def checked_value(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError(f"the loss must return a one-element tensor; got {describe(value)}.")
    return value.reshape(())


def microbatch_mean(
    leaves: Sequence[Output], groups: Sequence[Peers], like: Tensor, averaged: bool
) -> Tensor:
    """Σ sum / Σ count over all microbatches and `groups`, for an engine that sums or averages."""
    zero = like.new_zeros((), dtype=torch.promote_types(like.dtype, torch.float32))
    pairs = [output.arguments[MICROBATCH_LOSS] for output in leaves]
    total, count = (
        sum((x.to(zero).reshape(()) if isinstance(x, Tensor) else x for x in column), zero)
        for column in zip(*pairs, strict=True)
    )
    sums, gain = torch.stack([total, count]).detach(), 1
    for peers in groups:
        sums, gain = all_sum(peers, sums), gain * (peers.size if averaged else 1)
    return (sums[0] + gain * (total - total.detach())) / torch.where(sums[1] == 0, 1, sums[1])


def refuse_other_leaves(
    value: Tensor, leaves: Sequence[Output], among: Iterable[Tensor] | None
) -> None:
    """Raise if `value` depends on a parameter that did not come through the model's output.

    With `among`, only those parameters are refused.
    """
    refused = None if among is None else set(map(id, among))
    ours = {id(x) for output in leaves for x in output.tensors().values()}
    seen, nodes = set(), [value.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaf = id(node.variable) if hasattr(node, "variable") else None
            if leaf and leaf not in ours and (refused is None or leaf in refused):
                raise ValueError(
                    "the loss uses a parameter that is not in the model's output, so the engine "
                    "would neither scale nor reduce its gradient. Make it part of the model, and "
                    "return it."
                )
            nodes += [child for child, _ in node.next_functions]


@contextmanager
def evaluating(loss: object) -> Iterator[None]:
    """No graph, and a loss's state stays as it is."""
    modules = [m for m in loss.modules() if m.training] if isinstance(loss, nn.Module) else []
    for module in modules:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in modules:
            module.training = True
