"""A model's output for one microbatch, read as the arguments of a loss."""

from collections.abc import Callable, Container, Mapping
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from mpcl.losses.common.base import Loss
from mpcl.losses.common.inputs import describe

MICROBATCH_LOSS, REPORT = "microbatch_loss", "report"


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
            _check_microbatch_loss(arguments[MICROBATCH_LOSS])
        if REPORT in arguments:
            arguments[REPORT] = _checked_report(arguments[REPORT])
        return cls(dict(sorted(arguments.items())))

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, however nested, under the name that a message gives it."""
        found = {}
        for name, value in self.arguments.items():
            label = name if isinstance(name, str) else f"output {name}"
            if isinstance(value, Tensor):
                found[label] = value
            elif name != REPORT:
                leaves = pytree.tree_flatten_with_path(value)[0]
                found |= {label + pytree.keystr(at): x for at, x in leaves if isinstance(x, Tensor)}
        return found

    def map(self, function: Callable[[Tensor], Tensor]) -> "Output":
        return Output({name: map_tensors(function, x) for name, x in self.arguments.items()})

    def cloned(self) -> "Output":
        """A view would keep a whole activation alive."""
        return self.map(Tensor.clone)

    def without(self, names: Container[str | int]) -> "Output":
        return Output({name: x for name, x in self.arguments.items() if name not in names})


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    # A bare tensor is the usual case, and a pytree's walk costs more than a small kernel.
    if isinstance(value, Tensor):
        return function(value)
    return pytree.tree_map_only(Tensor, function, value)


def is_scalar(x: Any) -> bool:
    return isinstance(x, Real) or (isinstance(x, Tensor) and x.numel() == 1)


def _check_microbatch_loss(value: Any) -> None:
    if not (isinstance(value, tuple | list) and len(value) == 2 and all(map(is_scalar, value))):
        raise ValueError(
            f"{MICROBATCH_LOSS} must be (sum, count), two numbers or one-element tensors; "
            f"got {describe(value)}."
        )


def _checked_report(report: Any) -> dict[str, Any]:
    if not isinstance(report, Mapping):
        raise ValueError(f"{REPORT} must be a dict of numbers by name; got {describe(report)}.")
    for name, x in report.items():
        if not isinstance(name, str) or name == "loss" or not is_scalar(x):
            raise ValueError(
                f'{REPORT} takes a number or a one-element tensor under any name but "loss"; '
                f"got {describe(x)} under {name!r}."
            )
    return map_tensors(Tensor.detach, dict(report))
