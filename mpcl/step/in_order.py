"""Makes every rank start its reductions in one order, whatever order its backward takes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item", bound=Hashable)


class InOrder(Generic[_Item]):
    """Starts each item once it and all before it are ready. `flush` starts the rest."""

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
