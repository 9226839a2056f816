"""Collects the microbatches' outputs, runs the loss on them, and hands each its gradient."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from mpcl.comm import Span, all_sum
from mpcl.errors import ReplayError
from mpcl.losses.common.base import Scorer
from mpcl.losses.common.call import Gradient, with_gradients
from mpcl.step.census import Place
from mpcl.step.faults import Faults
from mpcl.step.local_value import LocalValue
from mpcl.step.objective import Objective, refuse_other_parameters, rowless
from mpcl.step.output import MICROBATCH_LOSS, REPORT, Output, is_scalar, map_tensors, tensors_of
from mpcl.step.private import pytree
from mpcl.step.replay import ReplayCheck
from mpcl.step.terms import miscount
from mpcl.step.towers import Meeting


class GradientCache:
    """The last stage's share of a step.

    Args:
        reduced: the parameters that the loss may reach only through the model's output. None
            stands for any.
    """

    def __init__(
        self, objective: Objective, check: ReplayCheck, reduced: Iterable[Tensor] | None = None
    ) -> None:
        self._objective, self._check, self._reduced = objective, check, reduced
        self._shared_names = objective.shared_names
        self._constant = objective.spec.constant if objective.spec else ()
        # Each microbatch's tensors as leaves, whose `.grad` is the cache.
        self._leaves: list[Output] = []
        self._means: dict[str, _Mean] = {}
        self._shared: dict[Any, Any] = {}
        self._learned: set[str] = set()
        self._reports: list[Mapping[str, Any]] = []
        self._scorer: Scorer | None = None
        self._scale: Tensor | float | None = None
        self._result: Tensor | None = None
        self.value: Tensor | None = None
        self.stats: dict[str, Tensor] = {}
        # The loss's own parameters.
        self.parameters: list[Tensor] = []

    def collect(self, output: Output, shows_graphs: bool) -> None:
        """Unless the output `shows_graphs`, any float in it may have one when it is replayed."""
        output = output.map(
            lambda x: x.detach().requires_grad_(
                x.requires_grad if shows_graphs else x.is_floating_point()
            )
        )
        self._reports.append(map_tensors(Tensor.detach, output.arguments.get(REPORT, {})))
        with torch.no_grad():
            for name in self._shared_names & output.arguments.keys():
                if name not in self._means:
                    self._means[str(name)] = _Mean(
                        output.arguments[name], self._objective.is_built_in
                    )
                elif name not in self._constant:
                    self._means[str(name)].add(output.arguments[name])
        self._leaves.append(self._compared(output))

    def solve(
        self, faults: Faults, scale: Tensor | float | None, has_once: bool, probes: bool
    ) -> bool:
        """Run the loss, or open it for `score`. Returns whether all ranks know of any fault.

        Args:
            scale: the engine's loss scale, without which half-precision gradients would
                underflow; None to compute only the value.
            probes: whether to try a function whose value differs between ranks on other rows.
        """
        objective = self._objective
        # A one-element scale would broadcast a 0-dim gradient.
        self._scale = scale.reshape(()) if isinstance(scale, Tensor) else scale

        def work(learning: set[Any]) -> None:
            if has_once:
                objective.terms.announce(self._leaves, faults.device)
                self._scorer = objective.scorer(arguments)
            else:
                self._take_value(objective.call(arguments) if arguments else self._call(learning))

        with objective.evaluating() if scale is None else torch.enable_grad():
            arguments = {}
            with faults.recording():
                if faults.error is None:
                    self._shared = {name: mean.value() for name, mean in self._means.items()}
                    if objective.is_built_in:
                        self._make_leaves(None)
                        arguments = objective.joined(self._leaves, self._shared, has_once)
            outputs = [*self._leaves, Output(self._shared)]
            _, spans = objective.together(faults, outputs, work, self._figures)
        if spans and faults.error is None:
            with faults.recording():
                self._check_value(spans, probes)
        return spans is not None

    def solve_with_towers(
        self, meeting: Meeting, faults: Faults, place: Place, runs_loss: bool
    ) -> None:
        """In place of `solve`, on every rank of every tower. It raises any rank's fault."""
        objective, arguments, self._scale = self._objective, None, place.loss_scale

        with objective.evaluating() if self._scale is None else torch.enable_grad():
            with faults.recording():
                if runs_loss and faults.error is None:
                    self._shared = {name: mean.value() for name, mean in self._means.items()}
                    arguments = objective.joined(self._leaves, self._shared)
            value = meeting.solve(arguments, place, objective.call, self._leaves, objective.terms)
            objective.terms.means, self._reports = meeting.means, []
            with faults.recording():
                self._backward(value)

    def score(self, output: Output) -> Tensor:
        """The surrogate of a microbatch of `once`."""
        assert self._scorer is not None and self._objective.spec is not None
        first, report = self._objective.spec.positional[0], output.arguments.get(REPORT, {})
        if (names := list(output.without([REPORT, MICROBATCH_LOSS]).arguments)) != [first]:
            raise ValueError(
                f"a microbatch of `once` must return only {first}, and any {MICROBATCH_LOSS}; got "
                f"{names}. Return the rest, ids, scale and bias too, from the other microbatches."
            )
        if unknown := [name for name in report if not any(name in x for x in self._reports)]:
            raise ValueError(
                f"only the microbatches of `once` report {unknown}. Report it from the others too."
            )
        self._reports.append(report)
        return self._objective.terms.add_to_once(
            self._scorer.score(output.arguments[first]), output
        )

    def finish_once(self) -> None:
        if self._scorer is not None:
            scorer, self._scorer = self._scorer, None
            with self._objective.in_group(), torch.enable_grad():
                self._take_value(scorer.finish())
            scorer.check_complete()

    def surrogate(self, index: int, output: Output, is_replay: bool) -> Tensor:
        """A zero whose gradient is the cached one. Past the last microbatch, that is zero too."""
        tensors = output.tensors()
        # What the loss uses of any microbatch gets a gradient in all, so that their graphs match.
        learned = {name: x for name, x in tensors.items() if name in self._learned} or tensors
        if index >= len(self._leaves):
            return zero_gradients(learned)
        leaves = self._leaves[index].tensors()
        if is_replay:
            self._check.compare(index, leaves, self._compared(output).tensors())
        shares = dict.fromkeys(leaves, 1)
        for name, mean in self._means.items():
            of_mean = Output({name: self._shared[name]}).tensors()
            leaves |= of_mean
            shares |= dict.fromkeys(of_mean, mean.count)
        if late := [
            n for n, x in tensors.items() if x.requires_grad and not leaves.get(n, x).requires_grad
        ]:
            raise ReplayError(
                f"{late[0]} has a graph in the second pass, and had none in the first. "
                "Let forward build the same graph in both."
            )
        pairs = []
        for name, x in learned.items():
            if x.requires_grad:
                cached = leaves[name].grad if name in leaves else None
                if cached is None:
                    pairs.append((x, torch.zeros_like(x)))
                else:
                    # The engine applies the loss scale itself, before it narrows the gradient.
                    assert self._scale is not None
                    pairs.append((x, _wide(cached) / _on(cached, self._scale * shares[name])))
        return _zero_with_gradients(pairs)

    def publish(self) -> None:
        """Put the reports beside the loss's stats. The ranks have agreed on their names."""
        assert self.value is not None
        self.stats = self._objective.stats(self.value, self._reports)
        if self._objective.spec is not None:
            self._objective.spec.stats = self.stats

    def clear(self) -> None:
        self._leaves, self._means, self._shared, self._scorer = [], {}, {}, None

    def _make_leaves(self, learning: set[Any] | None) -> None:
        """None stands for every argument."""

        def leaves(arguments: Mapping[Any, Any]) -> dict[Any, Any]:
            return {
                name: map_tensors(
                    _as_leaf if not learning or name in learning else Tensor.detach, x
                )
                for name, x in arguments.items()
            }

        self._leaves = [Output(leaves(output.arguments)) for output in self._leaves]
        self._shared = leaves(self._shared)

    def _call(self, learning: set[Any]) -> Tensor:
        """A function gets what a direct call would: constants as such, and no leaves."""
        self._make_leaves(learning)
        try:
            return self._call_on(self._leaves)
        except (RuntimeError, IndexError) as error:
            names = [x for x in rowless(self._leaves) if x not in self._shared_names]
            if names and self._objective.spec and type(error) in (RuntimeError, IndexError):
                raise type(error)(
                    f"{error} The microbatches' {' and '.join(names)} were joined as rows. Name "
                    "a scale, or anything else that has none, in whole_batch's `shared`."
                ) from error
            raise

    def _call_on(self, outputs: Sequence[Output]) -> Tensor:
        shared = Output(self._shared).cloned().arguments
        return self._objective.call(self._objective.joined([x.cloned() for x in outputs], shared))

    def _figures(self) -> dict[str, Any]:
        if self._objective.is_built_in or self._objective.peers().size == 1:
            return {}
        return self._local_value().figures()

    def _local_value(self) -> LocalValue:
        return LocalValue(self._objective, self._leaves, self._result)

    def _check_value(self, spans: Mapping[str, Span], probes: bool) -> None:
        """The ranks' gradients are averaged, so values that differ stand for their mean."""
        assert self.value is not None
        objective, peers, local = self._objective, self._objective.peers(), self._local_value()
        if not spans["is finite"].low:  # so that all ranks undo their queues
            self.value = self.value.masked_fill(self.value.isfinite(), math.nan)
            return
        if self._scale is not None and not objective.is_trusted and spans["value"].varies:
            local.check_rows(spans)
            if probes and not spans["rows"].varies:
                others = [*self.parameters, *tensors_of(self._shared)]
                local.probe(spans, self._call_on, self._scale, others)
        if local.differs(spans):
            self.value = all_sum(peers, self.value.clone()) / peers.size

    def _take_value(self, value: Tensor) -> None:
        self._result = value.detach()
        value = self._objective.with_microbatch_loss(value, self._leaves)
        for name, is_wrong in self._objective.terms.miscounted.items():
            self._check.refuse_if(is_wrong, partial(miscount, name))
        self._backward(value)

    def _backward(self, value: Tensor) -> None:
        self.value = value.detach().clone()
        if self._scale is not None and value.requires_grad:
            outputs = [*self._leaves, Output(self._shared)]
            leaves = [item for output in outputs for item in output.tensors().items()]
            self.parameters = refuse_other_parameters(value, (x for _, x in leaves), self._reduced)
            with torch.autocast(value.device.type, enabled=False):
                (_wide(value) * self._scale).backward()
            self._learned = {name for name, x in leaves if x.grad is not None}

    def _compared(self, output: Output) -> Output:
        """Without shared arguments larger than a scalar, of which one copy is enough."""
        shared = self._shared_names & output.arguments.keys()
        return output.without([name for name in shared if not is_scalar(output.arguments[name])])


class _Mean:
    """A running mean, exact for equal terms."""

    def __init__(self, first: Any, is_built_in: bool) -> None:
        def widened(x: Tensor) -> Tensor:
            # A scalar's gradient sums over the batch, and under a loss scale could overflow
            # float16. In a function, one with a dimension would promote the features.
            is_scalar = x.numel() == 1 if is_built_in else x.ndim == 0
            return _wide(x) if is_scalar and x.is_floating_point() else x

        self._first, self.count = map_tensors(widened, first), 1
        self._offsets: Any = None
        self._learns = any(x.requires_grad for x in tensors_of(first))

    def add(self, term: Any) -> None:
        self._learns |= any(x.requires_grad for x in tensors_of(term))
        offsets = pytree.tree_map(
            lambda x, first: x - first if _is_float(x) else 0, term, self._first
        )
        if self._offsets is not None:
            offsets = pytree.tree_map(lambda x, y: x + y, self._offsets, offsets)
        self._offsets, self.count = offsets, self.count + 1

    def value(self) -> Any:
        def mean(first: Any, offset: Any) -> Any:
            return first + offset / self.count if _is_float(first) else first

        value = (
            self._first if self.count == 1 else pytree.tree_map(mean, self._first, self._offsets)
        )
        return map_tensors(_as_leaf if self._learns else Tensor.detach, value)


def zero_gradients(tensors: Mapping[str, Tensor]) -> Tensor:
    """A surrogate for padding and for a failed step, where the engine still needs a backward."""
    return _zero_with_gradients([(x, torch.zeros_like(x)) for x in tensors.values()])


def _zero_with_gradients(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    # Ids and a scale may be on the CPU while the features are not.
    device = next((x.device for x, _ in pairs if not x.is_cpu), torch.device("cpu"))
    is_double = any(x.dtype == torch.float64 for x, _ in pairs)
    zero = torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device=device)
    one = zero + 1
    return with_gradients(
        zero, [Gradient(x, g.to(device), one) for x, g in pairs if x.requires_grad]
    )


def _as_leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.is_floating_point() and torch.is_grad_enabled())


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _on(x: Tensor, number: Tensor | float) -> Tensor | float:
    return number.to(x.device) if isinstance(number, Tensor) else number


def _is_float(x: Any) -> bool:
    return x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, Real)
