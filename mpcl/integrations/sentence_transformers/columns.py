"""Cuts batches of columns into mini-batches of texts of like length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from sentence_transformers.base.losses import gradcache
from torch import Tensor, nn

from mpcl.extras import require
from mpcl.step.sequential import Chunk

Features = dict[str, Any]
_PRIVATE_NAMES = "_create_minibatch _get_batch_size _minibatch_ranges"


@dataclass
class MiniBatch(Chunk):
    """Some texts of one column. `side` is the loss's argument that they are."""

    side: str
    features: Features
    # Fewer than the texts where one only stands in, since a model may not take an empty batch.
    rows: int
    # The loss's other arguments that come with these rows.
    more: dict[str, Any] = field(default_factory=dict)

    def run(self, model: nn.Module) -> Any:
        return model(dict(self.features))  # it writes its outputs into the dict


class Columns:
    """Each batch is a list of columns: the anchors, their positives, and any hard negatives.

    The loss gets the queries in the order of their mini-batches, and the passages, once `order`
    has been applied, in those queries' runs.

    Args:
        size, tokens: a mini-batch's most texts, or if given its most real tokens.
    """

    def __init__(
        self, batches: Sequence[Sequence[Features]], size: int, tokens: int | None
    ) -> None:
        require("sentence-transformers", gradcache, _PRIVATE_NAMES)
        self.queries: list[MiniBatch] = []
        self.passages: list[MiniBatch] = []
        self.passage_counts: list[int] = []
        self.ids: dict[str, Tensor] = {}
        order, taken = [torch.zeros(0, dtype=torch.int64)], 0
        for anchors, *others in batches:
            if not others:
                raise ValueError("the data set needs two columns or more: anchors and positives.")
            query_order, places = _longest_first(anchors), []
            self.queries += _mini_batches("queries", anchors, query_order, size, tokens)
            for column in others:
                own_order = _longest_first(column)
                self.passages += _mini_batches("passages", column, own_order, size, tokens)
                places.append(taken + own_order.argsort()[query_order])
                taken += len(own_order)
            order.append(torch.stack(places, 1).flatten())
            self.passage_counts += [len(others)] * len(query_order)
        self.order = torch.cat(order)

    def stand_in(self, column: Features) -> None:
        """A rank without rows still runs each side once, on the first text of `column`."""
        text = gradcache._create_minibatch(column, 0, 1)
        self.queries, self.passages = ([MiniBatch(x, text, 0)] for x in ("queries", "passages"))

    def mark_duplicates(self) -> None:
        """Give equal texts equal ids, in the order in which the loss gets them."""
        queries, passages = (
            torch.cat([_ids(x.features)[: x.rows] for x in side])
            for side in (self.queries, self.passages)
        )
        self.ids = {"query_ids": queries, "passage_ids": passages[self.order.to(passages.device)]}


def _ids(features: Features) -> Tensor:
    """A hash of each text's tokens. What is not plain padded text gets ids that never repeat."""
    tensors = [x for x in features.values() if isinstance(x, Tensor)]
    tokens, mask = features.get("input_ids"), features.get("attention_mask")
    generator = torch.Generator()
    if tokens is None or mask is None or any(x.is_floating_point() for x in tensors):
        generator.seed()
        ids = torch.randint(2**62, (gradcache._get_batch_size(features),), generator=generator)
        return ids.to(tensors[0].device)
    factors = torch.randint(2**62, (mask.shape[1] + 1,), generator=generator.manual_seed(0))
    return ((tokens + 1) * mask * factors.to(mask.device)[mask.cumsum(1)]).sum(1)


def _longest_first(column: Features) -> Tensor:
    """On the host. Packed texts have no padding to save, and images' patches are not by row."""
    rows, mask = gradcache._get_batch_size(column), column.get("attention_mask")
    is_by_row = all(x.shape[:1] == (rows,) for x in column.values() if isinstance(x, Tensor))
    if mask is None or mask.ndim != 2 or not is_by_row or "pixel_values" in column:
        return torch.arange(rows)
    return mask.sum(1).cpu().argsort(descending=True, stable=True)


def _mini_batches(
    side: str, column: Features, order: Tensor, size: int, tokens: int | None
) -> Iterator[MiniBatch]:
    if not torch.equal(order, torch.arange(len(order))):
        column = {name: x[order] if isinstance(x, Tensor) else x for name, x in column.items()}
    for start, stop in gradcache._minibatch_ranges(column, size, tokens):
        # This cuts off the padding that all of the mini-batch's texts end with.
        yield MiniBatch(side, gradcache._create_minibatch(column, start, stop), stop - start)
