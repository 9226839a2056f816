"""What the step and the adapters know of a loss: its options, its arguments and its state."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypedDict, cast

import torch
from torch import Tensor, nn

from mpcl.comm import DEFAULT_TIMEOUT, EXCHANGES, GroupLike, Peers, resolve
from mpcl.kernels import BACKENDS
from mpcl.validation import one_of, positive

Arguments = Mapping[str, Any]
_watchers: ContextVar[tuple[Callable[[object], None], ...]] = ContextVar(
    "mpcl_watchers", default=()
)


class Options(TypedDict, total=False):
    """The options that all losses share. See docs/losses.md for what each means."""

    group: GroupLike
    exchange: str
    grad_reduction: str
    backend: str
    handshake: bool
    timeout: float
    on_nonfinite: str
    dump_dir: str | os.PathLike[str] | None
    stats: bool | str


# The first of each is its default.
_CHOICES: dict[str, Sequence[object]] = {
    "exchange": EXCHANGES,
    "grad_reduction": ("mean", "sum"),
    "backend": BACKENDS,
    "handshake": (True, False),
    "on_nonfinite": ("propagate", "raise"),
    "stats": (False, True, "all"),
}
DEFAULTS = {"group": None, "timeout": DEFAULT_TIMEOUT, "dump_dir": None} | {
    name: choices[0] for name, choices in _CHOICES.items()
}


class _Checked(dict[str, Any]):
    def __deepcopy__(self, memo: Any) -> "_Checked":
        # Lets a model that holds a loss be copied, though a process group cannot be.
        return self


def checked(given: Mapping[str, Any]) -> Options:
    options = _Checked({**DEFAULTS, **given})
    for name, choices in _CHOICES.items():
        one_of(name, options[name], choices)
    positive("timeout", options["timeout"])
    if isinstance(options["group"], str):
        one_of("group, as a string,", options["group"], ("local",))
    if not isinstance(folder := options["dump_dir"], str | os.PathLike | None):
        raise ValueError(f"dump_dir must be a path or None; got {folder!r}.")
    if not options["handshake"] and (options["on_nonfinite"] == "raise" or folder is not None):
        raise ValueError(
            'handshake=False excludes on_nonfinite="raise" and dump_dir, which must read '
            "the device's values on the host. Drop one or the other."
        )
    return cast(Options, options)


class Scorer(Protocol):
    """Scores a loss's first argument a microbatch at a time, against all ranks' other side."""

    def score(self, rows: Tensor) -> Tensor:
        """A zero whose backward gives the next `rows` their gradient. It does not communicate."""

    def finish(self) -> Tensor:
        """The global loss, whose backward gives the other arguments theirs. All ranks call it."""

    def check_complete(self) -> None:
        """Raise if this rank has not scored all its rows."""


class Loss(nn.Module):
    # The names of `forward`'s positional arguments, and of those after them that may be None.
    positional: tuple[str, ...]
    optional: tuple[str, ...] = ()
    # Arguments without rows: averaged over the microbatches, or taken from the first.
    shared: tuple[str, ...] = ("logit_scale", "logit_bias")
    constant: tuple[str, ...] = ()
    # Keyword arguments that hold more of the second argument's features.
    more_features: tuple[str, ...] = ()
    # Those of `Options` that mean nothing to this loss.
    lacks: tuple[str, ...] = ()

    def __init__(self, options: Options) -> None:
        super().__init__()
        for name in options:
            if name not in DEFAULTS or name in self.lacks:
                raise TypeError(f"{type(self).__name__} has no option {name!r}.")
        self.options = checked(options)
        self.stats: dict[str, Tensor] = {}

    def peers(self) -> Peers:
        return resolve(self.options["group"], self.options["timeout"])

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.forward)

    def check_names(self, names: Sequence[str]) -> None:
        """Raise unless a model's output with these names makes a call."""
        signature = self.signature()
        keywords = (p for p in signature.parameters.values() if p.kind == p.KEYWORD_ONLY)
        required = (*self.positional, *(p.name for p in keywords if p.default is p.empty))
        if missing := [name for name in required if name not in names]:
            raise ValueError(
                f"the model's output has no {' or '.join(missing)}; it has {list(names)}. "
                "Name its items as the loss's arguments, or map it to them with `outputs`."
            )
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        unknown = [name for name in names if name not in signature.parameters]
        if unknown and inspect.Parameter.VAR_KEYWORD not in kinds:
            raise ValueError(
                f"the model's output has {' and '.join(unknown)}, but the loss takes "
                f"({', '.join(signature.parameters)}). Return only those, or pick them with "
                "`outputs`."
            )

    def bind(self, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
        """A call's arguments. An optional one may lack a default, as in open_clip's signature."""
        keywords = {**dict.fromkeys(self.optional), **arguments}
        return [keywords.pop(name) for name in self.positional], keywords

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        """Each argument's rows, joined over the microbatches that give it."""
        names = dict.fromkeys(name for arguments in microbatches for name in arguments)
        return {n: self._merge(n, [x[n] for x in microbatches if n in x]) for n in names}

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], list | tuple):
            return [self._merge(name, item) for item in zip(*parts, strict=True)]
        return self._join_rows(parts)

    def _join_rows(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    def rows_stand_alone(self) -> bool:
        """Whether each row of the first argument can be scored without the others."""
        return False

    def scorer(self, others: Arguments) -> Scorer:
        """Open a call on every argument but the first, if `rows_stand_alone`. All ranks call it."""
        raise NotImplementedError


@contextmanager
def watching(watcher: Callable[[object], None]) -> Iterator[None]:
    """`watcher` is given each loss and queue that the block uses, before it does anything."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def announce(used: object) -> None:
    for watcher in reversed(_watchers.get()):
        watcher(used)


def overrides_forward(loss: nn.Module) -> bool:
    """Whether a user's subclass has its own `forward`, which mpcl must then not bypass."""
    return not type(loss).forward.__module__.startswith("mpcl.")
