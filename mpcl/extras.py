"""Turns a missing optional dependency into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ImportError):
    """A feature needs a package that is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that the given extra of mpcl provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this part of mpcl needs {error.name!r}, which is not installed. "
            f"In mpcl's checkout run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
