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
    """The keyword arguments that every built-in loss takes besides its own.

    Attributes:
        group: The ranks that share a batch: a process group, a one-dimensional `DeviceMesh`, a
            callable that returns either, or `"local"` for no communication. It is looked up at each
            call. The default, `None`, is the engine's data-parallel group inside an adapter.
            Elsewhere it is the default process group, or this process alone if there is none. There
            `None` is refused if Megatron or DeepSpeed has a data-parallel group that is smaller
            than the world, because the world would then hold some rows twice.
        exchange: How the ranks see each other's rows. `"gather"` fetches all rows at once, and
            `"sliced"` fetches them in slices to save memory. `"ring"` passes them from neighbour to
            neighbour, and `"bidir"` does so in both directions. The default, `"auto"`, gathers, and
            goes over to slices when the rows exceed a memory budget.
        grad_reduction: How your engine combines the ranks' gradients. The default, `"mean"`, suits
            DDP, FSDP2, Megatron and DeepSpeed. Pass `"sum"` if you add the gradients up yourself,
            and the loss divides its gradients by the number of ranks.
        backend: Which kernels compute the loss: `"torch"`, `"triton"` or the default, `"auto"`. If
            you name one that cannot run, the loss raises an error. `"auto"` picks Triton on NVIDIA
            GPUs from Ampere on, after comparing it once with torch on each device and dtype. If
            that fails, it warns and uses torch. That first call waits for the device, so make it
            before you capture a CUDA graph. Results repeat bit for bit on the same hardware and
            number of threads.
        handshake: By default each call opens with a small exchange, which checks that the ranks
            agree. On several ranks the host waits for the device there, and again at the end to
            learn whether a rank has failed. With `False` you promise that all ranks pass valid
            inputs of equal shapes, and that the same inputs need gradients. The call then never
            waits for the device, so a CUDA graph can capture it if all its tensors, and
            `passage_counts`, are on the GPU. In return, a rank that fails inside the call raises
            alone, and you cannot use `on_nonfinite="raise"` or `dump_dir`.
        timeout: How many seconds to wait for the other ranks, by default 600.
        on_nonfinite: What happens when any rank's input holds a NaN or an infinity. The default,
            `"propagate"`, makes the loss and all gradients NaN on every rank, so that loss scalers
            skip the step together. `"raise"` raises [`mpcl.NonFiniteError`][] on every rank.
        dump_dir: A folder in which each rank saves its inputs when the loss is not finite. The
            file, `<loss>-rank<r>-<n>.pt`, holds a dict of tensors by argument name, and SwAV's
            assignments too. Each call then waits for the device once more. The default is `None`.
        stats: With `True`, each call fills `loss.stats`, which the adapters add to the engine's
            log. `"all"` adds the recall, which costs one more matrix product and one more exchange.
            The default is `False`.

    Features of two dtypes are multiplied in the wider one, and float64 features ignore autocast.
    TF32 and `allow_fp16_accumulation` are off inside a loss. Under `no_grad` a loss skips the work
    for the gradients. A side that is frozen on all ranks costs no gradient product either, unless
    the scale learns, which needs one side's product, or both under `all_pairs`.

    A rank may have no rows, and an empty batch gives 0. Under `torch.compile` a loss runs eagerly,
    as a graph break. On NCCL a loss stops waiting ten seconds before the watchdog would end the
    process, whatever its `timeout`. Only that watchdog may report a rank that dies within an
    exchange, or any missing rank under `handshake=False`.

    `loss.stats` holds the last call's statistics as detached tensors, which are the same on every
    rank. SwAV has only `assignment_entropy`.

    - `positive_logit` and `negative_logit` are the mean logit of each kind of pair. They include
      SigLIP's bias, and leave masked pairs out.
    - `candidates` is the mean number of logits that a row really faced, its positives included.
      GIST, late interaction and distillation take one more pass for these three figures, and report
      those of their first softmax.
    - `recall@1`, under `"all"`, is the share of rows whose own positive outscores every negative in
      the batch. A tie is a miss. `"all"` also gives `logit_scale` and `logit_bias` as they were
      passed.
    - `contrastive_loss` and `distill_loss` are the two terms of `DistillClipLoss`, without their
      weights.
    - `assignment_entropy` is the mean entropy of a row's soft assignment in SwAV. If it is near the
      logarithm of the number of prototypes, the model has collapsed.
    - `loss/<dim>` and `<key>/<dim>` are the value and the statistics of each prefix under
      `MatryoshkaLoss`.

    Examples:
        >>> loss = mpcl.ClipLoss(group="local", stats=True)
        >>> value = loss(torch.eye(4), torch.eye(4), 10.0)
        >>> loss.stats["positive_logit"].item(), loss.stats["candidates"].item()
        (10.0, 4.0)
    """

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
