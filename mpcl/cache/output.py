"""A model's output for one microbatch, read as the arguments of a loss."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from mpcl.losses.inputs import describe

MICROBATCH_LOSS = "microbatch_loss"


class Output(NamedTuple):
    """Arguments by name, or by position for a plain callable. None means that one is left out."""

    arguments: dict[str | int, Any]

    @classmethod
    def of(cls, output: Any, positional: Sequence[str] | None) -> "Output":
        """`positional` names the loss's positional arguments; it is None for a plain callable."""
        if isinstance(output, Mapping):
            arguments = dict(output)
        else:
            # SwAV's only positional argument may itself be a list, of heads.
            takes_one = positional is not None and len(positional) == 1
            is_one = not isinstance(output, tuple | list) or (takes_one and type(output) is list)
            values = [output] if is_one else output
            if positional is not None and len(values) != len(positional):
                raise ValueError(
                    f"the model returned {len(values)} values, but the loss takes "
                    f"({', '.join(positional)}). Return those as a tuple, or a dict by name."
                )
            arguments = dict(zip(positional or range(len(values)), values, strict=True))
        if positional is not None:
            arguments = {name: value for name, value in arguments.items() if value is not None}
            if missing := [name for name in positional if name not in arguments]:
                raise ValueError(
                    f"the model's output has no {' or '.join(missing)}; it has {list(arguments)}. "
                    "Name its items as the loss's arguments."
                )
        if arguments.get(MICROBATCH_LOSS) is not None:
            _check_microbatch_loss(arguments[MICROBATCH_LOSS])
        return cls(dict(sorted(arguments.items())))

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, however nested, under the name that a message gives it."""
        return {
            f"{_label(name)}{pytree.keystr(path)}": leaf
            for name, value in self.arguments.items()
            for path, leaf in pytree.tree_flatten_with_path(value)[0]
            if isinstance(leaf, Tensor)
        }

    def map(self, function: Any) -> "Output":
        return Output(pytree.tree_map_only(Tensor, function, self.arguments))


def _label(name: str | int) -> str:
    return name if isinstance(name, str) else f"output {name}"


def _check_microbatch_loss(value: Any) -> None:
    def is_scalar(x: Any) -> bool:
        return isinstance(x, Real) or (isinstance(x, Tensor) and x.numel() == 1)

    if not (isinstance(value, tuple | list) and len(value) == 2 and all(map(is_scalar, value))):
        raise ValueError(
            f"{MICROBATCH_LOSS} must be (sum, count), two numbers or one-element tensors; "
            f"got {describe(value)}."
        )
