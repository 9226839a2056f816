"""Sees to it that a parameter ends the step with the same gradient on all its replicas."""

import itertools
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mpcl.comm import Peers, all_max, all_sum, gather_objects
from mpcl.step import private
from mpcl.step.layout import Layout
from mpcl.step.state import fingerprint, to_host

_Item = TypeVar("_Item", bound=Hashable)
# Once a parameter has been equal on all replicas it stays replicated, even if rounding parts them.
# Each has a name that is the same on all ranks.
_replicated = WeakIdKeyDictionary()


class Strays:
    """The parameters that no wrapper reduces, in the model or outside it.

    One that is equal on all replicas is averaged. One that differs is the user's.
    """

    def __init__(self, layout: Layout, peers: Peers, loss: object) -> None:
        self._layout, self._peers, self._device = layout, peers, peers.device(layout.device)
        own = layout.named_parameters()
        if layout.loss_may_learn and isinstance(loss, nn.Module):
            of_model = set(own.values())
            own |= {n: p for n, p in loss.named_parameters("loss") if p not in of_model}
        self._known = {*own.values(), *(layout.reduced or ())}
        reduced = self._known if layout.reduced is None else set(layout.reduced)
        self._inside = {name: p for name, p in own.items() if p not in reduced and peers.size > 1}
        # Weak, so that a leaf which a forward made for itself goes with its graph.
        self._outside, self._ignored = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # Now, since forward may write to them.
        learning = (p for p in self._inside.values() if p.requires_grad)
        self._prints = {p: fingerprint(p) for p in learning if p not in _replicated}

    def ignore(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self._ignored[x] = True

    def note(self, leaves: Iterable[Tensor]) -> None:
        for x in leaves:
            is_outside = x not in self._known and x not in self._ignored
            if is_outside and isinstance(x, self._layout.outside_kinds):
                if self._layout.outside_problem and isinstance(x, nn.Parameter):
                    raise ValueError(
                        f"forward uses {_describe(x)}, and {self._layout.outside_problem}. "
                        "Make it part of the model."
                    )
                self._outside[x] = True

    def have_gradients(self) -> bool:
        """For the step's last handshake, so that a step without strays needs no other message."""
        strays = (*self._inside.values(), *self._reached_outside())
        return self._peers.size > 1 and any(x.grad is not None for x in strays)

    def average(self) -> dict[str, Tensor]:
        """Returns the replicated ones. All ranks call it, or none."""
        names = zlib.crc32(repr(list(self._inside)).encode())
        high, low, outside = self._highest([names, -names, len(self._reached_outside())])
        # Ranks whose models differ hold no replicas of them.
        found = self._replicated_inside() if high == -low else {}
        found |= self._replicated_outside() if outside else {}
        kinds = [0 if p.grad is None else 1 + p.grad.is_sparse for p in found.values()]
        for (name, parameter), kind in zip(found.items(), self._highest(kinds), strict=True):
            _replicated[parameter] = name
            self._average(parameter, is_sparse=kind == 2)
        return found

    def _replicated_inside(self) -> dict[str, Tensor]:
        used = self._highest([p.grad is not None for p in self._inside.values()])
        reached = dict(itertools.compress(self._inside.items(), used))
        prints = [self._print(p) for p in reached.values()]
        return dict(
            itertools.compress(reached.items(), are_equal(self._peers, prints, self._device))
        )

    def _replicated_outside(self) -> dict[str, Tensor]:
        """They have no names, so they are matched by shape and value, in the order of their use."""
        leaves = self._reached_outside()
        pairs = zip(leaves, to_host([self._print(x) for x in leaves]), strict=True)
        keys = [_replicated.get(x) or f"{_describe(x)} ({x.dtype}, {y:x})" for x, y in pairs]
        own = {f"{key}{'+' * keys[:i].count(key)}": leaves[i] for i, key in enumerate(keys)}
        counted = [x for x in leaves if isinstance(x, nn.Parameter)]
        report = list(own), [_describe(x) for x in counted], [x in _replicated for x in leaves]
        names, parameters, are_known = zip(
            *gather_objects(self._peers, report, self._device), strict=True
        )
        common = [name for name in names[0] if all(name in theirs for theirs in names)]
        known = itertools.compress(itertools.chain(*names), itertools.chain(*are_known))
        missing = [name for name in known if name not in common]
        if missing or len(set(map(len, parameters))) > 1:
            raise ValueError(
                f"only some ranks used {(missing or max(parameters, key=len))[-1]}, so its "
                "gradient cannot be averaged. Make it part of the model."
            )
        twins = [name for name in common if name.endswith("+") and own[name] not in _replicated]
        if twins and any([x for x in theirs if x in common] != common for theirs in names):
            raise ValueError(
                f"{_describe(own[twins[0]])} equals another, and the ranks use them in different "
                "orders, so they cannot be told apart. Make them part of the model."
            )
        return {name: own[name] for name in common}

    def _reached_outside(self) -> list[Tensor]:
        return [x for x in self._outside if x.grad is not None and x not in self._ignored]

    def _print(self, x: Tensor) -> Tensor:
        if x in _replicated:
            return torch.zeros((), dtype=torch.int64)
        return self._prints[x] if x in self._prints else fingerprint(x)

    @torch.no_grad()
    def _average(self, parameter: Tensor, is_sparse: bool) -> None:
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        grad = grad.to_dense() if grad.is_sparse else grad
        part = private.local(grad)
        share = (part / self._peers.size).to(self._device, memory_format=torch.contiguous_format)
        part.copy_(all_sum(self._peers, share.contiguous()))
        parameter.grad = grad.to_sparse(1) if is_sparse else grad

    def _highest(self, numbers: Sequence[int]) -> list[int]:
        return highest(self._peers, numbers, self._device)


def highest(peers: Peers, numbers: Sequence[int], device: torch.device) -> list[int]:
    """Each one's maximum over the ranks. It blocks the host."""
    return all_max(
        peers, torch.tensor(numbers, dtype=torch.int64).to(peers.device(device))
    ).tolist()


def are_equal(peers: Peers, numbers: Sequence[Tensor], device: torch.device) -> list[bool]:
    """Whether each 0-dim integer is the same on all ranks."""
    own = to_host(numbers)
    found = highest(peers, [*own, *(~x for x in own)], device)
    return [high == ~low for high, low in zip(found, found[len(own) :], strict=False)]


def _describe(x: Tensor) -> str:
    return f"a parameter of shape {list(x.shape)} from outside the model"


class InOrder(Generic[_Item]):
    """Starts every rank's reductions in one order, whatever order its backward takes.

    An item starts once it and all before it are ready. `flush` starts the rest.
    """

    def __init__(self, items: Sequence[_Item], start: Callable[[_Item], None]) -> None:
        self._items, self._start, self._started = items, start, 0
        # In the order in which they came.
        self.ready: dict[_Item, None] = {}

    def mark_ready(self, item: _Item) -> None:
        self.ready[item] = None
        while self._started < len(self._items) and self._items[self._started] in self.ready:
            self._start_next()

    def flush(self) -> None:
        while self._started < len(self._items):
            self._start_next()

    def _start_next(self) -> None:
        self._started += 1
        self._start(self._items[self._started - 1])
