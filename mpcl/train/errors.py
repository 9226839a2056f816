from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class JobError(Exception):
    """A fault in the user's config, data or machine. It is printed without a traceback."""


@contextmanager
def writing(path: Path, also: type[Exception] = OSError) -> Iterator[None]:
    """The error of a failed write, unlike that of a failed open, does not name the file."""
    try:
        yield
    except (OSError, also) as error:
        raise JobError(f"cannot write {path}; is the disk full? {error}") from error
