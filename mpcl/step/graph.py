"""Walks an autograd graph."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge


def nodes_behind(outputs: Iterable[Tensor], stop_at: Iterable[Tensor] = ()) -> Iterator[Any]:
    """The nodes that made `outputs`, the nearest first, up to but without those of `stop_at`."""
    seen = {get_gradient_edge(x).node for x in stop_at if x.requires_grad}
    waiting: deque[Any] = deque(x.grad_fn for x in outputs)
    while waiting:
        if (node := waiting.popleft()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting.extend(child for child, _ in node.next_functions)
