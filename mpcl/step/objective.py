"""Calls a loss of any kind on some microbatches' outputs, together with the other ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from mpcl.comm import (
    DEFAULT_TIMEOUT,
    GroupLike,
    Peers,
    Span,
    also_agreeing,
    engine_group,
    handshake,
    metered,
    resolve,
)
from mpcl.errors import NonFiniteError, RankMismatchError, RankTimeoutError
from mpcl.losses.clip import image_text_contrastive_loss
from mpcl.losses.common.base import Loss, Scorer, overrides_forward, watching
from mpcl.losses.swav import swav_loss
from mpcl.step import private
from mpcl.step.faults import Faults
from mpcl.step.graph import leaves_behind
from mpcl.step.loss_state import Advances
from mpcl.step.output import MICROBATCH_LOSS, REPORT, Output, given_names, is_scalar, tensors_of
from mpcl.step.terms import Terms, refuse_bare_announcements
from mpcl.step.towers import SeparateTowers
from mpcl.step.whole_batch import WholeBatch
from mpcl.validation import describe

LossLike: TypeAlias = Callable[..., Tensor]
_Result = TypeVar("_Result")
_MODULE_FORMS = {
    id(image_text_contrastive_loss): "mpcl.ClipLoss() with logit_scale = 1 / temperature",
    id(swav_loss): "mpcl.SwAVLoss(...)",
}
_RAISED_BY_ALL = (RankMismatchError, NonFiniteError, RankTimeoutError)


class Objective:
    """An mpcl loss, a `whole_batch` function, or a plain callable, which takes lists.

    Args:
        group, averages, token_axes: those of `Layout`.
    """

    def __init__(
        self,
        loss: LossLike,
        group: GroupLike = None,
        averages: bool = True,
        token_axes: Sequence[GroupLike] = (),
    ) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise ValueError(
                f"loss must be a loss object, such as mpcl.ClipLoss(), or a function; got {loss!r}."
            )
        if module := _MODULE_FORMS.get(id(getattr(loss, "func", loss))):
            raise ValueError(
                f"this function cannot merge microbatches. Use {module}, which is the same loss."
            )
        self.towers = loss if isinstance(loss, SeparateTowers) else None
        if self.towers:  # whose terms and reports are those of one tower's replicas
            loss, group = self.towers.loss, group or "local"
        inner = private.uncompiled(loss)
        self.loss, self._group, self._token_axes = loss, group, token_axes
        # What knows the names of the arguments and how to join them.
        self.spec = inner if isinstance(inner, Loss) else None
        self.shared_names = {*self.spec.shared, *self.spec.constant} if self.spec else set()
        self._options = self.spec.options if self.spec else None
        self.is_built_in = self.spec is not None and not isinstance(inner, WholeBatch)
        # Whether the user answers for a function whose value differs between ranks.
        self.is_trusted = isinstance(inner, WholeBatch) and inner.gather is not None
        self.sums = self._options is not None and self._options["grad_reduction"] == "sum"
        if self.sums and averages:
            raise ValueError(
                'the loss has grad_reduction="sum", but this engine averages gradients over the '
                'data-parallel group. Use the default, grad_reduction="mean".'
            )
        self.advances, self.terms = Advances(), Terms(self._axes, averages=not self.sums)
        self.timeout = self._options["timeout"] if self._options else DEFAULT_TIMEOUT

    def peers(self) -> Peers:
        """The ranks whose rows make up the loss's batch."""
        with engine_group(self._group):
            return resolve(self._options["group"] if self._options else None, self.timeout)

    def read(self, output: Any) -> Output:
        if self.towers and not isinstance(output, Mapping):
            raise ValueError(
                "under SeparateTowers each tower returns a dict of its own arguments, by name; got "
                f"{describe(output)}."
            )
        return Output.of(output, self.spec)

    def check_once(self) -> None:
        if self.towers:
            raise ValueError(
                "under SeparateTowers `once` would make the towers take turns. Leave it out."
            )
        owners = [self.spec, getattr(self.spec, "loss", None)] if self.is_built_in else []
        if own := next((x for x in owners if x is not None and overrides_forward(x)), None):
            raise ValueError(
                f"`once` does not call the loss's forward, which {type(own).__name__} overrides. "
                "Pass all the microbatches together, and save their second forward with `keep`."
            )
        if not (self.spec and self.spec.rows_stand_alone()):
            name = type(self.spec).__name__ if self.is_built_in else "a function"
            raise ValueError(
                "`once` needs a loss that scores each row of its first argument without the "
                "others: SigLipLoss, RetrievalLoss without all_pairs or directions, or "
                f"MatryoshkaLoss on either. Here {name} cannot. Pass all the microbatches "
                "together, and save their second forward with `keep`."
            )

    def joined(
        self, outputs: Sequence[Output], shared: Mapping[Any, Any], has_once: bool = False
    ) -> dict[Any, Any]:
        """The arguments of one call. `shared` holds those that have no rows."""
        if not has_once:
            refuse_bare_announcements(outputs)
        given = [output.without((MICROBATCH_LOSS, REPORT, *shared)).arguments for output in outputs]
        names = sorted({name for arguments in given for name in arguments}, key=repr)
        if self.spec is None:
            return {name: [x[name] for x in given if name in x] for name in names}
        if not self.towers:
            self._check_names([*map(str, names), *shared], has_once)
        try:
            return self.spec.merge([{str(n): x for n, x in y.items()} for y in given]) | {**shared}
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"the microbatches' outputs cannot be joined for {type(self.spec).__name__}: "
                f"{error} Return only the loss's arguments, of the same width in each; got {names}."
            ) from error

    def call(self, arguments: Mapping[Any, Any]) -> Tensor:
        if self.spec:
            args, keywords = self.spec.bind(arguments)
        else:
            keywords = dict(arguments)
            args = [keywords.pop(index) for index in sorted(filter(_is_index, keywords))]
        self.advances.note(self.loss)
        with watching(self.advances.note):
            value = self.loss(*args, **keywords)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError(f"the loss must return a one-element tensor; got {describe(value)}.")
        if torch.is_grad_enabled() and not (value.requires_grad or self.is_built_in):
            raise ValueError("the loss's result has no gradient. Return it without detaching it.")
        return value.reshape(())

    def of_one(self, output: Output) -> dict[Any, Any]:
        """The arguments of a call on one microbatch."""
        if self.towers:
            raise ValueError(
                "SeparateTowers needs all of a step's microbatches. Use cached_backward or "
                "global_batch_schedule, or call it yourself on each tower's arguments."
            )
        shared = {name: x for name, x in output.arguments.items() if name in self.shared_names}
        return self.joined([output], shared)

    def evaluate(self, output: Any) -> tuple[Tensor, list[Any]]:
        """The loss on one microbatch of each rank, and its positional arguments."""
        read = self.read(output)
        with self.evaluating(), self.in_group():
            value = self.with_microbatch_loss(self.call(self.of_one(read)), [read])
        names = self.spec.positional if self.spec else list(read.arguments)
        return value, [read.arguments[name] for name in names]

    def scorer(self, arguments: Mapping[str, Any]) -> Scorer:
        assert self.spec is not None
        return self.spec.scorer(arguments)

    def together(
        self,
        faults: Faults,
        outputs: Sequence[Output],
        work: Callable[[set[Any]], _Result],
        figures: Callable[[], Mapping[str, Any]] = dict,
        trusts_ranks: bool = False,
    ) -> tuple[_Result | None, dict[str, Span] | None]:
        """Do `work`, which calls the loss, unless a rank has a fault or gave other arguments.

        Returns its result, and the ranges of `figures` if the ranks of the loss's group have met
        since. If they have not, a fault may have come after the loss's last message.

        Args:
            work: gets the names of the arguments that have a graph. Under a function those are
                any rank's, so that its collectives run backward on all ranks or on none.
            trusts_ranks: a loss's `handshake=False` holds here too.
        """
        peers, settings = self.peers(), {"what the model returns": given_names(outputs)}
        shakes_hands = self._options is not None and self._options["handshake"]
        stays_silent = trusts_ranks and self.is_built_in and not shakes_hands
        result = None
        with metered() as traffic, faults.recording(), self.in_group():
            if faults.error is None:
                names, masks = _learning(outputs)
                if not (shakes_hands or stays_silent):
                    own = {"learns": masks[0]}
                    masks = handshake(
                        peers, "the loss", settings=settings, numbers=own, device=faults.device
                    )["learns"]
                learning = {n for i, n in enumerate(names) if any(int(x) & _bit(i) for x in masks)}
                with also_agreeing(settings if shakes_hands else {}):
                    result = work(learning)
        error = faults.error
        is_late = traffic.operations and not isinstance(error, _RAISED_BY_ALL)
        if stays_silent or (self.is_built_in and (error is None or is_late)):
            return result, {} if peers.size == 1 else None
        # A function can fail on one rank alone, so its ranks meet even when all is well.
        numbers: Mapping[str, Any] = {}
        with faults.recording():
            numbers = {} if error else figures()
        try:
            return result, faults.share([peers], numbers)
        except RankMismatchError as mismatch:
            # We met the others in a handshake of the loss. They now come here too.
            faults.record(mismatch)
            return result, faults.share([peers], numbers)

    def in_group(self) -> Any:
        return engine_group(self._group)

    def with_microbatch_loss(self, value: Tensor, outputs: Sequence[Output]) -> Tensor:
        """Adds Σ sum / Σ count over all microbatches and ranks, for each such term."""
        return self.terms.add(value, outputs, has_met=self.is_built_in or bool(self.towers))

    def stats(self, value: Tensor, reports: Iterable[Mapping[str, Any]]) -> dict[str, Tensor]:
        """The loss's own stats, and the terms' and reports' means over the whole batch."""
        means = {name: x for name, (x, _) in self.terms.reported(value, reports).items()}
        return {**getattr(self.spec or self.loss, "stats", {}), **self.terms.means, **means}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No graph, and a loss's state stays as it is."""
        modules: list[nn.Module] = []

        def pause(used: object) -> None:
            for module in used.modules() if isinstance(used, nn.Module) else ():
                if module.training:
                    modules.append(module)
                    module.training = False

        pause(self.loss)
        try:
            with torch.no_grad(), watching(pause):
                yield
        finally:
            for module in modules:
                module.training = True

    def _axes(self) -> list[Peers]:
        return [self.peers(), *(resolve(axis, self.timeout) for axis in self._token_axes)]

    def _check_names(self, names: Sequence[str], has_once: bool) -> None:
        assert self.spec is not None
        later = self.spec.positional[: int(has_once)]
        if both := [name for name in later if name in names]:
            raise ValueError(
                f"with `once`, only its microbatches may return {both[0]}, but the others do too. "
                "Run one tower in each microbatch."
            )
        self.spec.check_names([*names, *later])


def refuse_other_parameters(
    value: Tensor, inputs: Iterable[Tensor], among: Iterable[Tensor] | None = None
) -> list[Tensor]:
    """Raise if `value` depends on a parameter that did not come through `inputs`.

    With `among`, only those parameters are refused, and the others are returned: in a list
    that its backward may add to.
    """
    others: list[Tensor] = []

    def note(leaves: list[Tensor]) -> None:
        if leaves and (among is None or not set(among).isdisjoint(leaves)):
            raise ValueError(
                "the loss uses a parameter that is not in the model's output, so the engine would "
                "neither scale nor reduce its gradient. Make it part of the model, and return it."
            )
        others.extend(leaves)

    note(leaves_behind([value], inputs, later=note))
    return others


def rowless(outputs: Sequence[Output]) -> list[str]:
    """The tensors that are a single number in every microbatch."""
    columns: dict[str, bool] = {}
    for output in outputs:
        for name, x in output.without([MICROBATCH_LOSS]).tensors().items():
            columns[name] = columns.get(name, True) and is_scalar(x) and x.ndim < 2
    return [name for name, is_number in columns.items() if is_number]


def _learning(outputs: Sequence[Output]) -> tuple[list[Any], list[float]]:
    """The arguments' names, and as one number those that have a graph on this rank."""
    learns: dict[Any, bool] = {}
    for name, value in (item for output in outputs for item in output.arguments.items()):
        if value is not None:
            learns[name] = learns.get(name) or any(x.requires_grad for x in tensors_of(value))
    names = sorted(learns, key=repr)
    return names, [sum({_bit(index) for index, name in enumerate(names) if learns[name]})]


def _bit(index: int) -> int:
    return 1 << min(index, 52)  # exact in float64


def _is_index(name: object) -> bool:
    return isinstance(name, int)
