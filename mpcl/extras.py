"""Turns a missing optional dependency into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata


class MissingExtraError(ImportError):
    """A feature needs a package that is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that the given extra of mpcl provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"In mpcl's checkout run: pip install '.[{extra}]'"
        if error.name == "triton":  # which no extra has, so that a container keeps its own
            remedy = "A torch for GPUs brings it along. Beside any other, run: pip install triton"
        raise MissingExtraError(
            f"this part of mpcl needs {error.name!r}, which is not installed. {remedy}",
            name=error.name,
        ) from error


def require(package: str, owner: object, names: str) -> None:
    """Refuse a version of `package` in which `owner` lacks one of these private names."""
    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        kind = getattr(owner, "__name__", type(owner).__name__)
        raise ImportError(
            f"mpcl does not support {package} {metadata.version(package)}, whose {kind} has no "
            f"{', '.join(missing)}. Install a version of {package} that mpcl's manual names."
        )
