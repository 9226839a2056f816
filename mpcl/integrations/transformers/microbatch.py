"""One device's batch as a microbatch of the step, and what the loss gets of it if it is filler."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Number
from typing import Any

from torch import Tensor, nn

from mpcl.losses.common.base import Loss
from mpcl.step.output import MICROBATCH_LOSS, REPORT, Output, map_tensors
from mpcl.step.sequential import AdapterMicrobatch


@dataclass
class Microbatch(AdapterMicrobatch):
    for_model: dict[str, Any]
    for_loss: dict[str, Any]
    is_filler: bool

    def run(self, model: nn.Module) -> Any:
        with _on_copies_of_buffers(model) if self.is_filler else nullcontext():
            return model(**self.for_model)


def without_rows(output: Any, loss: Loss | None) -> Any:
    """The same arguments with the same graph, so that the rank joins every collective.

    `loss` is None for a plain callable, which does not say what has no rows. There a single float
    is taken for a scale or a bias.
    """
    read, rowless = Output.of(output, loss), (*loss.shared, *loss.constant) if loss else ()

    def cut(x: Tensor) -> Tensor:
        is_scale = loss is None and x.shape == (1,) and x.is_floating_point()
        return x if is_scale or not x.ndim else x[:0]

    arguments: dict[Any, Any] = {}
    for name, value in read.arguments.items():
        if name in rowless or value is None:
            arguments[name] = value
        elif name == REPORT:
            arguments[name] = dict.fromkeys(value)
        elif name == MICROBATCH_LOSS:
            arguments[name] = {n: (_zero(x), 0) for n, (x, _) in read.terms().items()}
        elif isinstance(value, list) and all(isinstance(x, Number) for x in value):
            arguments[name] = []
        else:
            arguments[name] = map_tensors(cut, value)
    return arguments if loss or isinstance(output, Mapping) else tuple(arguments.values())


def _zero(term: Any) -> Any:
    # Not a product, which would keep a NaN.
    return term.flatten()[:0].sum() if isinstance(term, Tensor) else 0


@contextmanager
def _on_copies_of_buffers(model: nn.Module) -> Iterator[None]:
    """Running statistics must not count the filler's rows."""
    buffers = [(m, *item) for m in model.modules() for item in m.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
