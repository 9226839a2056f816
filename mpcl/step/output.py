"""Finds the tensors in a batch or an output, and reads an output as the arguments of a loss."""

import copy
import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from mpcl.losses.common.base import Loss
from mpcl.step.graph import is_parameter
from mpcl.step.private import outside_compilation, pytree
from mpcl.validation import describe

MICROBATCH_LOSS, REPORT = "microbatch_loss", "report"
_SEARCH_DEPTH = 3

Outputs: TypeAlias = Callable[[Any, Any], Any] | None


class Output(NamedTuple):
    """Arguments by name, or by position for a plain callable."""

    arguments: dict[str | int, Any]

    @classmethod
    def unnamed(cls, output: Any) -> "Output":
        """For an output that could not be read, whose tensors still need a backward."""
        return cls({0: dict(output) if isinstance(output, Mapping) else output})

    @classmethod
    def of(cls, output: Any, loss: Loss | None) -> "Output":
        """`loss` is None for a plain callable. For any other, None leaves an argument out."""
        if isinstance(output, Mapping):
            arguments = dict(output)
        else:
            names = None if loss is None else (*loss.positional, *loss.optional)
            # SwAV's only positional argument may itself be a list, of heads.
            takes_one = names is not None and len(names) == 1
            is_one = not isinstance(output, tuple | list) or (takes_one and type(output) is list)
            values = [output] if is_one else output
            if loss and names is not None and not len(loss.positional) <= len(values) <= len(names):
                raise ValueError(
                    f"the model returned {len(values)} values, but the loss takes "
                    f"({', '.join(names)}). Return those as a tuple, or a dict by name."
                )
            arguments = dict(zip(names or range(len(values)), values, strict=False))
        arguments = {
            name: value
            for name, value in arguments.items()
            if value is not None or (loss is None and name not in (MICROBATCH_LOSS, REPORT))
        }
        if MICROBATCH_LOSS in arguments:
            _check_microbatch_loss(arguments[MICROBATCH_LOSS], arguments.get(REPORT))
        for name, value in arguments.items():
            if not isinstance(value, Tensor | Real):
                map_leaves(_refuse_hidden_graph, value, _label(name))
        if REPORT in arguments:
            arguments[REPORT] = _checked_report(arguments[REPORT])
        return cls(dict(sorted(arguments.items())))

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, however nested, under the name that a message gives it."""
        return {
            path: x
            for name, value in self.arguments.items()
            if name != REPORT
            for path, x in leaves_of(value, _label(name)).items()
            if isinstance(x, Tensor)
        }

    def terms(self) -> dict[str, tuple[Any, Any]]:
        """Each `(sum, count)` of its `microbatch_loss`, by name."""
        given = self.arguments.get(MICROBATCH_LOSS, {})
        named = given if isinstance(given, Mapping) else {MICROBATCH_LOSS: given}
        return {name: (x[0], x[1]) for name, x in named.items() if x is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Output":
        return Output({name: map_tensors(function, x) for name, x in self.arguments.items()})

    def replaced(self, tensors: Mapping[str, Tensor]) -> "Output":
        """With others for some of `tensors()`."""
        items = self.arguments.items()
        return Output({name: map_leaves(tensors.get, x, _label(name)) for name, x in items})

    def cloned(self) -> "Output":
        """A view would keep a whole activation alive."""
        return self.map(Tensor.clone)

    def without(self, names: Container[str | int]) -> "Output":
        return Output({name: x for name, x in self.arguments.items() if name not in names})


def given_names(outputs: Sequence[Output]) -> list[str]:
    """All that any of the microbatches gave."""
    names = {str(name) for x in outputs for name, value in x.arguments.items() if value is not None}
    names |= {f"{REPORT} {name}" for x in outputs for name in x.arguments.get(REPORT, ())}
    for name, (term, _) in (item for x in outputs for item in x.terms().items()):
        if name != MICROBATCH_LOSS or term is None:
            names.add(f"{'the count of' if term is None else MICROBATCH_LOSS} {name}")
    return sorted(names)


def map_leaves(function: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """A copy of any nest of containers, with `function(path, leaf)` in each leaf's place."""
    # A bare tensor is the usual case, and a pytree's walk costs more than a small kernel.
    if isinstance(value, Tensor):
        return function(path, value)
    pairs, spec = pytree.tree_flatten_with_path(value)
    leaves = []
    for at, x in pairs:
        where, fields = path + pytree.keystr(at), _fields(x)
        if fields is None:
            leaves.append(function(where, x))
        else:
            mapped = {name: map_leaves(function, y, f"{where}.{name}") for name, y in fields}
            leaves.append(_with_fields(x, mapped))
    return pytree.tree_unflatten(leaves, spec)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return map_leaves(lambda _, x: function(x) if isinstance(x, Tensor) else x, value)


def leaves_of(value: Any, path: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, value, path)
    return found


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Output):
        return list(value.tensors().values())
    found = []
    for x in pytree.tree_leaves(value):
        if isinstance(x, Tensor):
            found.append(x)
        for _, field in _fields(x) or ():
            found += tensors_of(field)
    return found


def copy_batch(batch: Any) -> Any:
    """A copy that neither the model nor the batch's source can change.

    `deepcopy` would copy all that a slice was cut from.
    """
    return pytree.tree_map(_copy_leaf, batch)


def check_outputs(outputs: Outputs) -> Outputs:
    if not (outputs is None or callable(outputs)):
        raise ValueError(
            f"outputs must be a function of (output, microbatch), or None; got {outputs!r}."
        )
    return outputs


def copying_outputs(module: nn.Module, change: Callable[[Any], Any] | None = None) -> Any:
    """A context in which `change` maps the module's output before the engine's own hooks run.

    A parameter in it is copied: it would be emptied by them, or escape their notice.
    """

    def own(x: Tensor) -> Tensor:
        return x.clone() if is_parameter(x) else x

    @outside_compilation
    def hook(_: nn.Module, __: Any, output: Any) -> Any:
        output = change(output) if change else output
        # Only where needed, since a walk rebuilds the containers.
        return map_tensors(own, output) if any(map(is_parameter, tensors_of(output))) else output

    return module.register_forward_hook(hook, prepend=True)


def is_scalar(x: Any) -> bool:
    return isinstance(x, Real) or (isinstance(x, Tensor) and x.numel() == 1)


def _check_microbatch_loss(value: Any, report: Any) -> None:
    taken = {"loss", *(report if isinstance(report, Mapping) else ())}
    for name, x in value.items() if isinstance(value, Mapping) else [(MICROBATCH_LOSS, value)]:
        is_pair = isinstance(x, tuple | list) and len(x) == 2
        if not (x is None or (is_pair and is_scalar(x[1]) and (x[0] is None or is_scalar(x[0])))):
            raise ValueError(
                f"{MICROBATCH_LOSS} must be (sum, count), two numbers or one-element tensors, or a "
                f"dict of such pairs by name; got {describe(x)} for {name}."
            )
        if not isinstance(name, str) or name in taken:
            raise ValueError(
                f"each term of {MICROBATCH_LOSS} is logged by its name, which must be a string "
                f'other than "loss" and the names in {REPORT}; got {name!r}.'
            )


def _checked_report(report: Any) -> dict[str, Any]:
    if not isinstance(report, Mapping):
        raise ValueError(f"{REPORT} must be a dict of numbers by name; got {describe(report)}.")
    for name, x in report.items():
        if not isinstance(name, str) or name == "loss" or not (x is None or is_scalar(x)):
            raise ValueError(
                f'{REPORT} takes a number or a one-element tensor under any name but "loss"; '
                f"got {describe(x)} under {name!r}."
            )
    return map_tensors(Tensor.detach, dict(report))


def _label(name: str | int) -> str:
    return name if isinstance(name, str) else f"output {name}"


def _fields(x: Any) -> list[tuple[Any, Any]] | None:
    """The items of a container that is no pytree, or None for a leaf."""
    if isinstance(x, MutableMapping):
        return list(x.items())
    if isinstance(x, SimpleNamespace):
        return list(vars(x).items())
    if dataclasses.is_dataclass(x) and not isinstance(x, type | nn.Module):
        names = (field.name for field in dataclasses.fields(x))
        return [(name, getattr(x, name)) for name in names if hasattr(x, name)]
    return None


def _with_fields(x: Any, fields: Mapping[Any, Any]) -> Any:
    duplicate = copy.copy(x)
    for name, value in fields.items():
        if isinstance(duplicate, MutableMapping):
            duplicate[name] = value
        else:
            object.__setattr__(duplicate, name, value)
    return duplicate


def _copy_leaf(item: Any) -> Any:
    if isinstance(item, Tensor):
        if item.is_cpu and torch.cuda.is_initialized() and item.is_pinned():
            return torch.empty_like(item, pin_memory=True).copy_(item)
        with torch.enable_grad():
            return item.clone()
    if (fields := _fields(item)) is not None:
        return _with_fields(item, {name: copy_batch(x) for name, x in fields})
    return copy.copy(item) if hasattr(item, "__array__") else item


def _refuse_hidden_graph(path: str, leaf: Any) -> Any:
    if not isinstance(leaf, Tensor) and any(x.requires_grad for x in _hidden(leaf, _SEARCH_DEPTH)):
        raise ValueError(
            f"{path} is a {type(leaf).__name__} that holds a tensor with a graph, which mpcl "
            "cannot take out of it to give it a gradient. Return that tensor itself, or in a "
            "tuple, list, dict or dataclass."
        )
    return leaf


def _hidden(x: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif depth and not isinstance(x, nn.Module | type | str | bytes | Real):
        children = list(getattr(x, "__dict__", {}).values())
        children += [getattr(x, name, None) for name in getattr(x, "__slots__", ())]
        if isinstance(x, Mapping | tuple | list | set | frozenset):
            children += x.values() if isinstance(x, Mapping) else x
        for child in children:
            yield from _hidden(child, depth - 1)
