"""One two-pass step, as every engine's adapter drives it."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mpcl.cache import solve
from mpcl.cache.output import MICROBATCH_LOSS, Output
from mpcl.cache.replay_check import ReplayCheck, ReplayTolerance
from mpcl.comm import (
    DEFAULT_TIMEOUT,
    GroupLike,
    Peers,
    engine_group,
    handshake,
    raise_together,
    resolve,
)
from mpcl.errors import RankMismatchError, ReplayError
from mpcl.losses.backward import Gradient, with_gradients
from mpcl.losses.base import Loss
from mpcl.losses.clip import image_text_contrastive_loss
from mpcl.losses.swav import swav_loss

__all__ = ["LossLike", "ReplayTolerance", "TwoPassStep"]

LossLike: TypeAlias = Callable[..., Tensor]
CALLER = "the two-pass step"
_MODULE_FORMS = {
    id(image_text_contrastive_loss): "mpcl.ClipLoss() with logit_scale = 1 / temperature",
    id(swav_loss): "mpcl.SwAVLoss(...)",
}


class TwoPassStep:
    """The order of a step is:

    1. `collect` each microbatch's output, computed without a graph.
    2. `solve`, on the ranks that collected. Then `raise_errors`, on all the model's ranks.
    3. Replay each microbatch, and backpropagate its `surrogate`. Then `raise_errors` again.

    Only `raise_errors` raises. The rest record their error, so that a pipeline can drain.

    Args:
        loss: an mpcl loss, or a callable that takes a list of microbatches for each argument.
        group: the engine's data-parallel group, which a loss's `group=None` then stands for.
        engine_averages: the engine is known to average the gradients over that group.
        token_groups: further groups that the engine averages over, whose ranks hold the same rows
            but may hold other tokens of a `microbatch_loss`.
        model_dtypes: what the model computes in, which an "auto" tolerance allows for.
    """

    def __init__(
        self,
        loss: LossLike,
        *,
        group: GroupLike = None,
        replay_tolerance: ReplayTolerance = "auto",
        engine_averages: bool = True,
        token_groups: Sequence[GroupLike] = (),
        model_dtypes: Iterable[torch.dtype] = (),
    ) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise ValueError(
                f"loss must be a loss object, such as mpcl.ClipLoss(), or a function; got {loss!r}."
            )
        if module := _MODULE_FORMS.get(id(getattr(loss, "func", loss))):
            raise ValueError(
                f"this function cannot merge microbatches. Use {module}, which is the same loss."
            )
        self._loss, self._group, self._token_groups = loss, group, token_groups
        self._options = loss.options if isinstance(loss, Loss) else None
        self._sums = self._options is not None and self._options.grad_reduction == "sum"
        if self._sums and engine_averages:
            raise ValueError(
                'the loss has grad_reduction="sum", but this engine averages gradients over the '
                'data-parallel group. Use the default, grad_reduction="mean".'
            )
        self._check = ReplayCheck(replay_tolerance, model_dtypes)
        self._outputs: list[Output] = []
        self._gradients: list[dict[str, Tensor]] = []
        self.timeout = self._options.timeout if self._options else DEFAULT_TIMEOUT
        self.error: Exception | None = None
        # Set by `solve`: the global loss, and the figures of a loss with `stats=True`.
        self.value: Tensor | None = None
        self.stats: dict[str, Tensor] = {}

    def peers(self) -> Peers:
        """The ranks whose rows make up the loss's batch."""
        with engine_group(self._group):
            return resolve(self._options.group if self._options else None, self.timeout)

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Keep the first error for `raise_errors`, and carry on after the block."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def collect(self, output: Any) -> None:
        with self.recording_errors():
            # A copy, since a view would keep a whole activation alive.
            self._outputs.append(self._read(output).map(lambda x: x.detach().clone()))

    def solve(
        self,
        *,
        training: bool = True,
        loss_scale: Tensor | float | None = None,
        own_parameters_except: Iterable[Tensor] | None = None,
        one_pass: bool = False,
    ) -> None:
        """Run the loss on all that was collected. Every rank of its group must call this.

        Args:
            training: False computes only the value, and leaves a loss's state as it is.
            loss_scale: what the engine multiplies a loss by.
            own_parameters_except: lets a plain callable use parameters that do not come through
                the model's output, except these, which the engine reduces. None refuses all.
            one_pass: this runs for every microbatch, so a loss's `handshake=False` holds here too.
        """
        mode = torch.enable_grad() if training else solve.evaluating(self._loss)
        with self.recording_errors(), engine_group(self._group), mode:
            leaves = [solve.as_leaves(x, widen=self._options is not None) for x in self._outputs]
            value = self._evaluate(leaves, one_pass)
            self.value, self.stats = value.detach().clone(), dict(getattr(self._loss, "stats", {}))
            if training:
                solve.refuse_other_leaves(value, leaves, own_parameters_except)
                self._cache_gradients(value, leaves, loss_scale)

    def surrogate(self, index: int, output: Any, factor: float = 1.0) -> Tensor:
        """A zero whose gradient is `factor` times the one cached for microbatch `index`.

        Each microbatch gives its gradient once. With `factor=0` it can be replayed again as
        padding. After an error the gradient is zero, but still reaches every output.
        """
        with self.recording_errors():
            if self.error is None:
                return self._surrogate(index, self._read(output).tensors(), factor)
        tensors = Output({0: dict(output) if hasattr(output, "keys") else output}).tensors()
        return _zero_with_gradients([(x, torch.zeros_like(x)) for x in tensors.values()], 0.0)

    def raise_errors(self, groups: Sequence[GroupLike]) -> None:
        """Raise any rank's error on every rank. `groups` are the axes of the parallel layout."""
        with self.recording_errors():
            self._check.conclude()
        # A rank that times out in the loss must still find the others listening.
        raise_together(self.error, [resolve(g, self.timeout + 5) for g in groups], CALLER)

    def _read(self, output: Any) -> Output:
        return Output.of(output, self._loss.positional if isinstance(self._loss, Loss) else None)

    def _evaluate(self, leaves: Sequence[Output], one_pass: bool) -> Tensor:
        peers = self.peers()
        with self.recording_errors():
            call = solve.merged_call(self._loss, self._outputs, leaves)
        given = [
            name for output in leaves[:1] for name, x in output.arguments.items() if x is not None
        ]
        trusts_ranks = one_pass and self._options is not None and not self._options.handshake
        self._agree(Peers() if trusts_ranks else peers, given)
        value = call() if self._options else self._call_together(call, peers)
        if MICROBATCH_LOSS in given:
            groups = [peers, *(resolve(group, self.timeout) for group in self._token_groups)]
            value = value + solve.microbatch_mean(leaves, groups, value, averaged=not self._sums)
        return value

    def _agree(self, peers: Peers, given: Sequence[str | int]) -> None:
        """One handshake when all is well; a second makes the error when it is not."""
        figures = {"failed": self.error is not None, "given": zlib.crc32(repr(given).encode())}
        table = handshake(peers, CALLER, figures=figures)
        if any(table["failed"]):
            raise_together(self.error, [peers], CALLER)
        if len(set(table["given"])) > 1:
            handshake(peers, CALLER, terms={"what the model returns": given})

    def _call_together(self, call: Callable[[], Tensor], peers: Peers) -> Tensor:
        """Unlike an mpcl loss, a plain callable can fail on one rank alone."""
        with self.recording_errors():
            value = solve.checked_value(call())
        try:
            raise_together(self.error, [peers], CALLER)
        except RankMismatchError as mismatch:
            if self.error is None or mismatch is self.error:
                raise
            # We met the others in one of the callable's collectives. They now come here too.
            raise_together(self.error, [peers], CALLER)
        return value

    def _cache_gradients(
        self, value: Tensor, leaves: Sequence[Output], loss_scale: Tensor | float | None
    ) -> None:
        # A one-element scale would broadcast a 0-dim gradient.
        scale = loss_scale.reshape(()) if isinstance(loss_scale, Tensor) else loss_scale or 1.0
        if value.requires_grad:
            (value * scale).backward()
        elif self._options is None:
            raise ValueError("the loss's result has no gradient. Return it without detaching it.")
        # Copies: several leaves' gradients may share their memory, and backward overwrites it.
        self._gradients = [
            {
                name: x.grad.to(torch.promote_types(x.dtype, torch.float32)) / scale
                for name, x in output.tensors().items()
                if x.grad is not None
            }
            for output in leaves
        ]

    def _surrogate(self, index: int, tensors: dict[str, Tensor], factor: float) -> Tensor:
        if index >= len(self._gradients):
            raise ReplayError(
                f"the second pass has more than the first's {len(self._gradients)} microbatches. "
                "Compute the loss's arguments once for each microbatch."
            )
        cached = self._gradients[index]
        if factor:
            self._check.compare(index, self._outputs[index].tensors(), tensors)
        if factor and cached:
            pairs = [(tensors[name], gradient) for name, gradient in cached.items()]
        else:  # padding, or a microbatch that the loss ignored: the engine still needs a backward
            pairs = [(tensors[name], torch.zeros_like(tensors[name])) for name in cached or tensors]
        return _zero_with_gradients(pairs, factor)


def _zero_with_gradients(pairs: Sequence[tuple[Tensor, Tensor]], factor: float) -> Tensor:
    # Ids and a scale may be on the CPU while the features are not.
    device = next((x.device for x, _ in pairs if not x.is_cpu), torch.device("cpu"))
    is_double = any(x.dtype == torch.float64 for x, _ in pairs)
    zero = torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device=device)
    gradients = [Gradient(x, g.to(device), zero + factor) for x, g in pairs if x.requires_grad]
    return with_gradients(zero, gradients)
