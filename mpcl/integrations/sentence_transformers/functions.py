"""Gives a `whole_batch` function a window's columns, in their order, and its labels."""

import inspect
from typing import Any

from sentence_transformers.base.data_collator import DEFAULT_LABEL_COLUMNS
from torch import Tensor

from mpcl.integrations.sentence_transformers.columns import Microbatch
from mpcl.integrations.sentence_transformers.features import Features
from mpcl.integrations.sentence_transformers.window import Cutter, Source, Work, dealt, named
from mpcl.losses.common.base import Arguments
from mpcl.step.whole_batch import WholeBatch


def function_work(loss: WholeBatch, source: Source, cutter: Cutter) -> Work:
    """The rows are not sorted, since each column would have an order of its own."""
    ours, labels = _OnColumns(loss, source), source.labels(cutter.device)
    microbatches: list[Microbatch] = []
    for name, column in zip(ours.positional, cutter.columns(source, sorts=False), strict=True):
        of_column = named(column, name)
        if not microbatches and labels is not None and ours.label_name:
            for microbatch, rows in dealt(labels, of_column):
                microbatch.more["labels"] = rows
        microbatches += of_column
    return Work(ours, microbatches, _arguments)


def _arguments(output: Features, microbatch: Microbatch) -> dict[str, Any]:
    if "sentence_embedding" not in output:
        raise ValueError(
            "a whole_batch function gets each column's sentence_embedding, which this model does "
            "not give. Write the loss as a module that calls the model."
        )
    return {microbatch.name: microbatch.take(output, "sentence_embedding"), **microbatch.more}


class _OnColumns(WholeBatch):
    """Takes the columns by their places, whatever the function calls them."""

    def __init__(self, loss: WholeBatch, source: Source) -> None:
        super().__init__(loss, (), loss.gather)
        self.positional = tuple(f"column {at}" for at in range(source.width))
        signature = loss.signature()
        self.label_name = next((x for x in DEFAULT_LABEL_COLUMNS if x in signature.parameters), "")
        has_labels = self.label_name and source.has_labels
        try:
            signature.bind(*self.positional, **{self.label_name: None} if has_labels else {})
        except TypeError as error:
            labels = "labels" if source.has_labels else "no labels"
            raise ValueError(
                f"the data set has {source.width} column(s) and {labels} for the function "
                f"{signature}: {error}. Give it a parameter for each column's embeddings, then one "
                "named `labels` if it needs those, and defaults for any other."
            ) from None

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.forward)

    def bind(self, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
        labels = {self.label_name: arguments["labels"]} if "labels" in arguments else {}
        return [arguments[name] for name in self.positional], labels

    def forward(self, *columns: Tensor, **labels: Tensor) -> Tensor:
        value = self.fn(*columns, **labels)
        self.stats = self.fn.stats  # type: ignore[attr-defined]
        return value
