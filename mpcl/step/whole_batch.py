"""Lets any function receive its arguments as an mpcl loss does."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import all_gather, gather_objects, gathered_over
from mpcl.kernels import HALF_DTYPES, float32_products
from mpcl.losses.common.base import Arguments, Loss, Options, watching
from mpcl.losses.custom import WANTS_FLOAT32
from mpcl.losses.queue import QueueState
from mpcl.step import private
from mpcl.step.loss_state import Advances
from mpcl.step.output import leaves_of, map_leaves, map_tensors, tensors_of


def whole_batch(
    fn: Callable[..., Tensor],
    shared: Sequence[str] = ("logit_scale", "logit_bias"),
    gather: bool | None = None,
) -> Loss:
    """Make `fn` a loss that the step calls on each argument's rows, joined over the microbatches.

    `fn` may be called again within a step, so keep its state in an [`mpcl.Queue`][], or make it a
    module with buffers. The step puts those back. A plain function must use the same queues in the
    same order in each call. Only in plain PyTorch may `fn` hold parameters of its own, and never
    one that belongs to a DDP or FSDP2 model.

    Half-precision features are widened to float32 for it. The statistics of the mpcl losses that it
    calls reach the step's results, under names such as `ClipLoss/candidates` if there are several.

    Args:
        fn: A function that takes the model's outputs by the names of its parameters, each as
            `[rows, ...]`, and returns the loss as a scalar. Inside it, `group=None` stands for the
            engine's data-parallel group.
        shared: The names of the parameters that have no rows. They are averaged over the
            microbatches.
        gather: Whose rows `fn` gets. With `None` it gets this rank's, and must return the loss of
            all ranks' rows, as mpcl's losses and [`mpcl.global_mean`][] do. A plain mean over
            equally many rows is allowed too, and anything else is refused. To tell them apart, the
            step now and then calls `fn` with some of another rank's rows, and with each row twice.
            With `True` it gets all ranks' rows, so a loss that was written for one process runs
            unchanged. With `False` it gets this rank's, and the loss is the mean of the ranks'
            results, without a check.

    Examples:
        >>> clip, siglip = mpcl.ClipLoss(), mpcl.SigLipLoss()
        >>> def both(a, b, logit_scale):
        ...     return clip(a, b, logit_scale) + siglip(a, b, logit_scale, -10)
        >>> model, rows, loss = torch.nn.Linear(4, 4), torch.randn(8, 4), mpcl.whole_batch(both)
        >>> value = mpcl.cached_backward(model, loss, rows.split(2), outputs=lambda y, x: (y, x, 2))
        >>> torch.allclose(value, both(model(rows), rows, 2))
        True
    """
    if isinstance(fn, type) or not callable(fn):
        raise ValueError(f"fn must be a function or a loss object; got {fn!r}.")
    if isinstance(shared, str) or not all(isinstance(name, str) for name in shared):
        raise ValueError(f'shared must list names, such as ("logit_scale",); got {shared!r}.')
    if not (gather is None or isinstance(gather, bool)):
        raise ValueError(f"gather must be True, False or None; got {gather!r}.")
    return fn if isinstance(fn, Loss) else WholeBatch(fn, tuple(shared), gather)


class _AgainInFloat32(BaseException):
    """No `except Exception` in the user's function must catch it."""


class WholeBatch(Loss):
    def __init__(
        self, fn: Callable[..., Tensor], shared: tuple[str, ...], gather: bool | None
    ) -> None:
        # Whatever `fn` does, the step cannot count on a handshake in it.
        super().__init__(Options(handshake=False))
        self.fn, self.shared, self.gather = fn, shared, gather
        # Those that `fn` has used and does not own, in that order, so that checkpoints hold them.
        self.queues = nn.ModuleList()
        self._in_float32 = False
        parameters = self.signature().parameters.values()
        by_position = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.positional = tuple(p.name for p in by_position if p.default is p.empty)
        self.optional = tuple(p.name for p in by_position if p.default is not p.empty)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.gather:
            names = (*self.positional, *self.optional, *[""] * len(args))
            args = tuple(map(self._gathered, names, args))
            kwargs = {name: self._gathered(name, kwargs[name]) for name in sorted(kwargs)}
        losses: dict[Loss, None] = {}
        advances, queues = Advances(), set(self.queues)
        advances.note(None if self._in_float32 else self.fn)
        borrowed: list[QueueState] = []

        def note(used: Any) -> None:
            if used is WANTS_FLOAT32 and not self._in_float32:
                raise _AgainInFloat32
            is_queue = isinstance(used, QueueState) and used.has_state and used not in borrowed
            if is_queue and (used in queues or used not in self.modules()):
                self._adopt(used, len(borrowed))
                borrowed.append(used)
            if isinstance(used, Loss):
                losses[used] = None
            advances.note(used)

        with gathered_over(self.peers()) if self.gather else nullcontext(), watching(note):
            try:
                value = self._call(args, kwargs)
            except _AgainInFloat32:
                advances.toggle()
                self._in_float32 = True
                value = self._call(args, kwargs)
        self.stats = _named_stats(list(losses)) | getattr(self.fn, "stats", {})
        return value

    def signature(self) -> inspect.Signature:
        fn = private.uncompiled(self.fn)
        return inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)

    def bind(self, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
        args, keywords = super().bind(arguments)
        return args, {name: x for name, x in keywords.items() if name in arguments}

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Two terms whose gradients cancel must both get float32 features, and the same ones."""
        if not self._in_float32:
            return self.fn(*args, **kwargs)
        args, kwargs = map_tensors(
            lambda x: x.float() if x.dtype in HALF_DTYPES else x, (args, kwargs)
        )
        devices = [x.device for x in tensors_of((args, kwargs))]
        with float32_products(max(devices, key=lambda device: device.type != "cpu")):
            return self.fn(*args, **kwargs)

    def _adopt(self, queue: QueueState, place: int) -> None:
        if place == len(self.queues):
            self.queues.append(queue)
        elif not isinstance(known := self.queues[place], QueueState):
            queue.load_state_dict(known.state_dict())
            self.queues[place] = queue
        elif known is not queue:
            raise ValueError(
                "the function uses other queues than in an earlier call, or in another order, so "
                "a checkpoint could not tell them apart. Make it an nn.Module that holds them all."
            )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """The state of a queue that `fn` has yet to use waits in a bare module."""
        for key in (key for key in state_dict if key.startswith(f"{prefix}queues.")):
            *_, place, name = key.split(".")
            self.queues.extend([nn.Module() for _ in range(len(self.queues), int(place) + 1)])
            if not isinstance(waiting := self.queues[int(place)], QueueState):
                waiting.register_buffer(name, torch.empty_like(state_dict[key]))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _gathered(self, name: str, value: Any) -> Any:
        if name in self.shared:
            return value
        if _is_numbers(value):
            return [number for part in gather_objects(self.peers(), value) for number in part]
        return map_tensors(all_gather, value)

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        if all(map(_is_numbers, parts)):
            return [number for part in parts for number in part]

        columns = [leaves_of(part, name) for part in parts]
        if any(column.keys() != columns[0].keys() for column in columns):
            raise ValueError(f"{name} holds other items in some microbatches. Return them alike.")

        def join(path: str, _: Any) -> Tensor | None:
            leaves = [column[path] for column in columns]
            if all(x is None for x in leaves):
                return None
            if not all(isinstance(x, Tensor) and x.ndim for x in leaves):
                raise ValueError(f"{path} has no rows to join. Name it in whole_batch's `shared`.")
            return torch.cat(leaves)

        return map_leaves(join, parts[0], name)


def _named_stats(losses: Sequence[Loss]) -> dict[str, Tensor]:
    """Under their own names if one loss has any, and otherwise as "ClipLoss/candidates"."""
    inner = {module for loss in losses for module in loss.modules() if module is not loss}
    losses = [loss for loss in losses if loss.stats and loss not in inner]
    kinds = [type(loss).__name__ for loss in losses]
    stats: dict[str, Tensor] = {}
    for place, (kind, loss) in enumerate(zip(kinds, losses, strict=True)):
        number = f".{kinds[:place].count(kind)}" if kinds.count(kind) > 1 else ""
        prefix = f"{kind}{number}/" if len(losses) > 1 else ""
        stats |= {prefix + name: x for name, x in loss.stats.items()}
    return stats


def _is_numbers(x: Any) -> bool:
    return type(x) is list and all(isinstance(item, Number) for item in x)
