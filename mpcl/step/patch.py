"""Changes an attribute of someone else's object for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_INHERITED = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    # Not `unittest.mock`, which takes a tenth of a second to import and is slow to enter.
    original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
