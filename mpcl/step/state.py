"""Watches what forward changes in a model, so that a replay and a backward can find it as it was.

Only what a forward has changed is ever put back. What the engine sets between forwards, and what
only a backward changes, is left alone.

State inside other objects that the modules hold, or in containers of over 4,096 items, is not put
back. BatchNorm's running statistics advance once even under activation checkpointing.

If forward begins to write a parameter through `.data` in the middle of training, replays repeat the
write until the next audit. In the step that finds it, earlier microbatches may be replayed with the
new value, if the parameter is over 64 KiB and the model is past its third step or over 1 GiB. Only
the replay check sees that.
"""

import itertools
import operator
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from mpcl.step import private

_CONTAINERS = (dict, list, set, deque, OrderedDict, defaultdict, Counter)
# A longer container is taken for a table, such as a vocabulary, and is not watched.
_MOST_ITEMS = 4096
_SMALL_BYTES = 64 * 1024
# A new model of at most this size is copied to the host, in case its forward writes to it.
INSURED_BYTES = 2**30
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A prime, or a constant with few digits would sum to zero over a power of two of rows.
_LANES = 251
_ABSENT, _CONTENTS = object(), object()

# The id of a dict and one of its keys, or the id of another container and `_CONTENTS`.
_Slot = tuple[int, Any]


def fingerprint(x: Tensor) -> Tensor:
    """Fletcher's checksum of the bits, on the tensor's own device and without a copy of it."""
    x = private.local(x.coalesce().values() if x.is_sparse else x)
    if not _is_plain(x):
        return torch.zeros((), dtype=torch.int64)
    bits = x.data.reshape(-1).view(_INTEGERS.get(x.itemsize, torch.int64))
    rows = max(len(bits) - 1, 0) // _LANES
    lanes = bits[: rows * _LANES].view(rows, _LANES).sum(0, dtype=bits.dtype)
    return torch.cat([lanes, bits[rows * _LANES :]]).cumsum(0).sum() + len(bits)


def to_host(numbers: Sequence[Tensor]) -> list[Any]:
    """In one sync."""
    device = next((x.device for x in numbers if not x.is_cpu), None)
    return torch.stack([x.to(device) for x in numbers]).tolist() if numbers else []


@dataclass
class Habits:
    """What earlier steps have shown of a model."""

    # The parameters and large tensors that its forward writes to.
    written: set[str] = field(default_factory=set)
    # Whether its forward switches `requires_grad`.
    switches: bool = False


class Snapshot(NamedTuple):
    attributes: dict[_Slot, tuple[Any, Any]]
    small: list[Tensor]
    copies: dict[Tensor, Tensor]
    versions: dict[Tensor, int]
    flags: list[bool]


class Changes(NamedTuple):
    """What a forward did that its replay could not do again, and what it unfroze."""

    set_up: bool
    overwritten: list[str]
    unfrozen: list[str]


class State:
    """A model's attributes, buffers, parameters and `requires_grad` flags during one step.

    Small tensors are compared on their device, which needs no sync. Large ones and parameters show
    a write by their version counter. One through `.data` shows only to a fingerprint in an audit,
    and is remembered in `habits`.

    Args:
        is_new: the model has had too few steps to show its habits.
        stored, engine_attributes: see `Layout`.
        skip: a module that advances its own state, once.
    """

    def __init__(
        self,
        model: nn.Module,
        habits: Habits,
        *,
        audits: bool = False,
        is_new: bool = False,
        stored: Mapping[str, Tensor] | None = None,
        engine_attributes: Collection[str] = (),
        skip: object = None,
    ) -> None:
        self._habits, self.audits, self._is_new = habits, audits, is_new
        self._is_insured = False
        skipped = set(skip.modules()) if isinstance(skip, nn.Module) else set()
        modules = {
            name: module
            for name, module in model.named_modules()
            if module not in skipped and not isinstance(module, DistributedDataParallel)
        }
        self._attributes = _Attributes(modules.values(), engine_attributes, stored is not None)
        self._registries = [x for module in modules.values() for x in private.registries(module)]
        self._parameters: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._flags = self._read_flags()
        names, buffers = {}, set()
        for name, x, is_buffer in _tensors_in(modules, engine_attributes):
            if not isinstance(x, nn.Parameter):
                names[x] = name
                buffers |= {x} if is_buffer else set()
        self.tensors = [*self._parameters, *names]
        self._lazy = [x for x in self.tensors if is_lazy(x)]
        names = {x: name for x, name in names.items() if _is_writable(x)}
        self._small = _Small([x for x in names if _is_small(x)])
        self._large = {x: name for x, name in names.items() if not _is_small(x)}
        if stored is None:
            self._large |= {p: name for p, name in self._parameters.items() if _is_writable(p)}
        self._checked = self._parameters if stored is None else {x: n for n, x in stored.items()}
        # The tensors that are copied one by one, and the values that earlier snapshots lack.
        self._written = dict.fromkeys(x for x, n in self._large.items() if n in habits.written)
        self._originals = {x: x.data.clone() for x in self._large if x in buffers}
        self._buffers = list(self._originals)
        self._watched = [*self._small.tensors, *self._large]
        self._bumped: dict[Tensor, int] = {}
        self._prints = self._read_prints()

    @property
    def is_lazy(self) -> bool:
        return bool(self._lazy)

    def insure(self) -> None:
        """Before a forward that may be replayed: a first write could not otherwise be undone."""
        if self._is_insured:
            return
        self._is_insured = True
        rest = [x for x in self._large if x not in self._originals and x not in self._written]
        takes_all = self._is_new and sum(x.nbytes for x in rest) <= INSURED_BYTES
        for x in rest:
            if x.nbytes <= _SMALL_BYTES:
                self._originals[x] = x.data.clone()
            elif takes_all:
                self._originals[x] = x.data.to("cpu", copy=True)

    def before_forward(self) -> None:
        self._attributes.look(by_forward=False)
        self._versions = list(map(private.version, self._watched))
        self._registered = sum(map(len, self._registries))

    def after_forward(self, can_keep: bool) -> Changes:
        """Without `can_keep`, the attributes of a forward that set the model up stay as it left
        them, so that its replay does not add the same hooks again.
        """
        lazy, self._lazy = self._lazy, [x for x in self._lazy if is_lazy(x)]
        set_up = len(self._lazy) < len(lazy) or sum(map(len, self._registries)) > self._registered
        self._written |= {x: None for x in lazy if not (is_lazy(x) or x in self._parameters)}
        self._attributes.look(by_forward=True, forgets=set_up and not can_keep)
        changed = []
        if (versions := list(map(private.version, self._watched))) != self._versions:
            for x, old, new in zip(self._watched, self._versions, versions, strict=True):
                if old != new:
                    self._bumped.setdefault(x, old)
                    changed.append(x)
        prints, self._prints = self._prints, self._read_prints()
        changed += [x for x, old in prints.items() if old != self._prints[x]]
        fresh = [x for x in dict.fromkeys(changed) if x in self._large and x not in self._written]
        self._written |= dict.fromkeys(fresh)
        self._habits.written.update(self._large[x] for x in fresh)
        flags, self._flags = self._flags, self._read_flags()
        unfrozen = []
        if flags != self._flags:
            self._habits.switches = True
            names = self._parameters.values()
            unfrozen = list(itertools.compress(names, map(operator.lt, flags, self._flags)))
        return Changes(
            set_up, [self._large[x] for x in fresh if x not in self._originals], unfrozen
        )

    def snapshot(self, by_forward: bool = False) -> Snapshot:
        """`by_forward` says that only forwards have run since the last snapshot."""
        for x, value in self._small.release_moved():
            self._originals[x], self._written[x] = value, None
        attributes = self._attributes.read()
        # A tensor that one forward assigned may be updated in place by the next.
        assigned = (x for x, _ in attributes.values() if isinstance(x, Tensor))
        tensors = [*self._written, *(x for x in assigned if _is_writable(x) and x.is_leaf)]
        return Snapshot(
            attributes,
            self._small.read(by_forward),
            {x: x.data.clone() for x in tensors},
            {x: private.version(x) for x in (*self._bumped, *tensors)},
            self._flags if by_forward or not self._habits.switches else self._read_flags(),
        )

    def restore(self, snapshot: Snapshot) -> None:
        for x, value in self._small.release_moved():
            self._originals[x], self._written[x] = value, None
        self._attributes.write(snapshot.attributes)
        self._small.write(snapshot.small)
        originals = {x: self._originals[x] for x in self._written if x in self._originals}
        # In place, since a kept graph may have saved the tensor itself.
        for x, value in (originals | snapshot.copies).items():
            if (x.shape, x.dtype) == (value.shape, value.dtype):
                x.data.copy_(value)
            else:
                x.data = value.clone()
        if versions := self._bumped | snapshot.versions:
            private.set_versions(list(versions), list(versions.values()))
        if self._habits.switches:
            for parameter, flag in zip(self._parameters, snapshot.flags, strict=True):
                if parameter.requires_grad != flag:
                    parameter.requires_grad = flag

    def unseen_writes(self) -> dict[str, Tensor]:
        """For each large buffer that no forward seemed to write, whether it has changed."""
        return {
            self._large[x]: fingerprint(x) != fingerprint(self._originals[x])
            for x in self._buffers
            if x not in self._written
        }

    def written_since_forward(self) -> list[str]:
        """In an audit, the parameters that are not as the last forward of one pass left them."""
        prints = self._read_prints()
        return [name for x, name in self._checked.items() if prints.get(x) != self._prints.get(x)]

    def _read_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _read_prints(self) -> dict[Tensor, int]:
        tensors = list(self._large | self._checked) if self.audits else []
        return dict(zip(tensors, to_host(list(map(fingerprint, tensors))), strict=True))


class _Attributes:
    """What the modules' attributes refer to, and what their containers hold.

    Args:
        swaps: the engine swaps parameters, so whatever refers to one is the engine's.
    """

    def __init__(self, modules: Iterable[nn.Module], ignored: Collection[str], swaps: bool) -> None:
        self._ignored, self._swaps = ignored, swaps
        self._holders: dict[int, Any] = {}
        for module in modules:
            own = (x for _, x in _own_attributes(module, ignored) if _is_container(x))
            # A scripted module's are no dicts.
            members = (x for x in private.members(module, not swaps) if isinstance(x, dict))
            self._holders |= {id(x): x for x in (vars(module), *members, *own)}
        self._views = [_items(holder) for holder in self._holders.values()]
        self._copies = {key: holder.copy() for key, holder in self._holders.items()}
        self._seen = list(itertools.chain.from_iterable(self._views))
        # The slots that a forward has changed, with what they held before.
        self._originals: dict[_Slot, Any] = {}
        self._foreign: set[_Slot] = set()

    def look(self, by_forward: bool, forgets: bool = False) -> None:
        seen, self._seen = self._seen, list(itertools.chain.from_iterable(self._views))
        if _are_same(seen, self._seen):
            return
        for slot, old in self._changes():
            if not (forgets or slot in self._originals or slot in self._foreign):
                if by_forward and not (self._swaps and self._holds_parameter(slot, old)):
                    self._originals[slot] = old
                else:
                    self._foreign.add(slot)

    def read(self) -> dict[_Slot, tuple[Any, Any]]:
        """Each changed slot's value, and if that is a container its contents."""
        found = {}
        for key, name in self._originals:
            holder = self._holders[key]
            value = holder if name is _CONTENTS else holder.get(name, _ABSENT)
            found[key, name] = value, value.copy() if type(value) in _CONTAINERS else None
        return found

    def write(self, values: Mapping[_Slot, tuple[Any, Any]]) -> None:
        for (key, name), original in self._originals.items():
            holder = self._holders[key]
            default = (holder, original) if name is _CONTENTS else (original, None)
            value, contents = values.get((key, name), default)
            if contents is not None:
                value.clear()
                (value.extend if isinstance(value, list | deque) else value.update)(contents)
            if value is _ABSENT:
                holder.pop(name, None)
            elif name is not _CONTENTS:
                holder[name] = value

    def _holds_parameter(self, slot: _Slot, old: Any) -> bool:
        holder, name = self._holders[slot[0]], slot[1]
        values = old, holder if name is _CONTENTS else holder.get(name)
        items = (y for x in values for y in (_items(x) if _is_container(x) else [x]))
        return any(isinstance(x() if type(x) is weakref.ref else x, nn.Parameter) for x in items)

    def _changes(self) -> Iterator[tuple[_Slot, Any]]:
        for (key, holder), view in zip(self._holders.items(), self._views, strict=True):
            if _are_same(view, _items(old := self._copies[key])):
                continue
            self._copies[key] = holder.copy()
            if not isinstance(holder, dict):
                yield (key, _CONTENTS), old
                continue
            for name in holder.keys() | old.keys():
                was = old.get(name, _ABSENT)
                if was is not holder.get(name, _ABSENT) and name not in self._ignored:
                    yield (key, name), was


@dataclass
class _Group:
    """Tensors on one device, of one element size, as integers."""

    tensors: list[Tensor]
    views: list[Tensor]
    sizes: list[int]
    # All their values in a row: at first, and when last read or written.
    first: Tensor
    last: Tensor
    mask: Tensor


class _Small:
    """Small tensors, packed so that a snapshot of all takes a few launches.

    A mask on the device says which elements a forward has changed.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._groups: list[_Group] = []
        self._places: dict[Tensor, tuple[int, torch.Size, torch.dtype]] = {}
        kinds = defaultdict(list)
        for x in tensors:
            kinds[x.device, x.itemsize].append(x)
        for kind in kinds.values():
            self._add(kind, kind)

    def read(self, by_forward: bool) -> list[Tensor]:
        for group in self._groups:
            old, group.last = group.last, torch.cat(group.views)
            if by_forward:
                group.mask |= old != group.last
        return [group.last for group in self._groups]

    def write(self, values: Sequence[Tensor]) -> None:
        for index, group in enumerate(self._groups):
            value = values[index] if index < len(values) else group.first
            group.last = torch.where(group.mask, value, torch.cat(group.views))
            private.copy_each(group.views, group.last.split(group.sizes))

    def release_moved(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Those that were given other memory or another shape, with their last value."""
        moved = {x for x, place in self._places.items() if _place(x) != place}
        for group in list(self._groups) if moved else ():
            for at, bits in enumerate(group.last.split(group.sizes)):
                if (x := group.tensors[at]) in moved:
                    _, shape, dtype = self._places.pop(x)
                    group.tensors[at] = group.views[at] = bits.clone()
                    value = bits.clone().view(dtype).view(shape)
                    if x.shape == shape and x.dtype != dtype and _is_small(x):
                        self._add([x], [value.to(x)])  # a cast is no write
                    else:
                        yield x, value

    def _add(self, tensors: list[Tensor], values: Sequence[Tensor]) -> None:
        first = torch.cat([_bits(x) for x in values])
        views, sizes = [_bits(x) for x in tensors], [x.numel() for x in tensors]
        mask = torch.zeros_like(first, dtype=torch.bool)
        self._groups.append(_Group(tensors, views, sizes, first, first, mask))
        self._places |= {x: _place(x) for x in tensors}


def _place(x: Tensor) -> tuple[int, torch.Size, torch.dtype]:
    return x.data_ptr(), x.shape, x.dtype


def _own_attributes(module: nn.Module, ignored: Collection[str]) -> list[tuple[str, Any]]:
    attributes = vars(module)
    names = attributes.keys() - private.MODULE_FIELDS
    return [(name, attributes[name]) for name in names if name not in ignored]


def _tensors_in(
    modules: Mapping[str, nn.Module], ignored: Collection[str]
) -> Iterator[tuple[str, Tensor, bool]]:
    """Each with its name, and whether it is a buffer."""
    for path, module in modules.items():
        prefix = f"{path}." if path else ""
        for name, x in private.own_buffers(module).items():
            if x is not None:
                yield prefix + name, x, True
        for name, value in _own_attributes(module, ignored):
            if isinstance(value, Tensor):
                yield prefix + name, value, False
            elif _is_container(value) or (type(value) is tuple and len(value) <= _MOST_ITEMS):
                for at, x in enumerate(_items(value)):
                    if isinstance(x, Tensor):
                        yield f"{prefix}{name}[{at}]", x, False


def _is_container(x: Any) -> bool:
    return type(x) in _CONTAINERS and len(x) <= _MOST_ITEMS


def _items(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def _are_same(these: Collection[Any], those: Collection[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _is_plain(x: Tensor) -> bool:
    """Whether its memory is its elements, one after another."""
    if is_lazy(x) or x.layout != torch.strided or x.is_meta or x.is_quantized or x.is_nested:
        return False
    if type(x) not in (Tensor, nn.Parameter) and type(x.data) is not Tensor:
        return False
    # A sharded engine frees the memory of tensors that it has gathered.
    return x.numel() == 0 or x.untyped_storage().nbytes() > 0


def _is_writable(x: Tensor) -> bool:
    x = private.local(x)
    return _is_plain(x) and not x.is_inference() and (x.is_contiguous() or 0 not in x.stride())


def _is_small(x: Tensor) -> bool:
    is_packed = type(x) is Tensor and x.is_contiguous() and x.itemsize in _INTEGERS
    return is_packed and x.nbytes <= _SMALL_BYTES


def _bits(x: Tensor) -> Tensor:
    return x.data.view(-1).view(_INTEGERS[x.itemsize])
