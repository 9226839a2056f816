"""Collects the microbatches' outputs, runs the loss on them, and hands each its gradient."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from mpcl.losses.common.backward import Gradient, with_gradients
from mpcl.losses.common.base import Scorer
from mpcl.step.faults import Faults
from mpcl.step.objective import Objective, refuse_other_parameters
from mpcl.step.output import REPORT, Output, is_scalar, map_tensors
from mpcl.step.replay_check import ReplayCheck


class GradientCache:
    """The last stage's share of a step.

    Args:
        reduced: see `Engine.reduced_parameters`.
    """

    def __init__(
        self, objective: Objective, check: ReplayCheck, reduced: Iterable[Tensor] | None = None
    ) -> None:
        self._objective, self.check, self._reduced = objective, check, reduced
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
        self.value: Tensor | None = None
        self.stats: dict[str, Tensor] = {}

    def collect(self, output: Output) -> None:
        output = output.map(Tensor.detach)
        self._reports.append(output.arguments.get(REPORT, {}))
        for name in self._shared_names & output.arguments.keys():
            if name not in self._means:
                self._means[str(name)] = _Mean(output.arguments[name])
            elif name not in self._constant:
                self._means[str(name)].add(output.arguments[name])
        self._leaves.append(self._compared(output))

    def solve(self, faults: Faults, scale: Tensor | float | None, has_once: bool) -> bool:
        """Run the loss, or open it for `score`. Returns whether all ranks know of any fault.

        Args:
            scale: the engine's loss scale, without which half-precision gradients would
                underflow; None to compute only the value.
        """
        objective = self._objective
        # A one-element scale would broadcast a 0-dim gradient.
        self._scale = scale.reshape(()) if isinstance(scale, Tensor) else scale

        def work() -> None:
            if has_once:
                self._scorer = objective.scorer(arguments)
            else:
                self._take_value(objective.call(arguments))

        with objective.evaluating() if scale is None else torch.enable_grad():
            with faults.recording():
                if faults.error is None:
                    self._leaves = [output.map(_as_leaf) for output in self._leaves]
                    self._shared = {name: mean.as_leaf() for name, mean in self._means.items()}
                    arguments = objective.joined(self._leaves, self._shared, has_once)
            return objective.together(faults, [*self._leaves, Output(self._shared)], work)[1]

    def score(self, output: Output) -> Tensor:
        """The surrogate of a microbatch of `once`."""
        assert self._scorer is not None and self._objective.spec is not None
        first, report = self._objective.spec.positional[0], output.arguments.get(REPORT, {})
        if (names := list(output.without([REPORT]).arguments)) != [first]:
            raise ValueError(
                f"a microbatch of `once` must return only {first}; got {names}. "
                "Return the rest, ids, scale and bias too, from the other microbatches."
            )
        if unknown := [name for name in report if not any(name in x for x in self._reports)]:
            raise ValueError(
                f"only the microbatches of `once` report {unknown}. Report it from the others too."
            )
        self._reports.append(report)
        return self._scorer.score(output.arguments[first])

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
            self.check.compare(index, leaves, self._compared(output).tensors())
        shares = dict.fromkeys(leaves, 1)
        for name, mean in self._means.items():
            of_mean = Output({name: self._shared[name]}).tensors()
            leaves |= of_mean
            shares |= dict.fromkeys(of_mean, mean.count)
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

    def _take_value(self, value: Tensor) -> None:
        value = self._objective.with_microbatch_loss(value, self._leaves)
        self.value = value.detach().clone()
        if self._scale is not None and value.requires_grad:
            outputs = [*self._leaves, Output(self._shared)]
            leaves = [item for output in outputs for item in output.tensors().items()]
            refuse_other_parameters(value, (x for _, x in leaves), self._reduced)
            with torch.autocast(value.device.type, enabled=False):
                (_wide(value) * self._scale).backward()
            self._learned = {name for name, x in leaves if x.grad is not None}

    def _compared(self, output: Output) -> Output:
        """Without shared arguments larger than a scalar, of which one copy is enough."""
        shared = self._shared_names & output.arguments.keys()
        return output.without([name for name in shared if not is_scalar(output.arguments[name])])


class _Mean:
    """A running mean, exact for equal terms."""

    def __init__(self, first: Any) -> None:
        self._first, self.count = map_tensors(_wide_scalar, first), 1
        self._offsets: Any = None

    def add(self, term: Any) -> None:
        offsets = tree_map(lambda x, first: x - first if _is_float(x) else 0, term, self._first)
        if self._offsets is not None:
            offsets = tree_map(lambda x, y: x + y, self._offsets, offsets)
        self._offsets, self.count = offsets, self.count + 1

    def as_leaf(self) -> Any:
        def mean(first: Any, offset: Any) -> Any:
            return first + offset / self.count if _is_float(first) else first

        value = self._first if self.count == 1 else tree_map(mean, self._first, self._offsets)
        return map_tensors(_as_leaf, value)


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


def _wide_scalar(x: Tensor) -> Tensor:
    """A scalar's gradient sums over the batch, and under a loss scale could overflow float16."""
    return _wide(x) if x.numel() == 1 and x.is_floating_point() else x


def _on(x: Tensor, number: Tensor | float) -> Tensor | float:
    return number.to(x.device) if isinstance(number, Tensor) else number


def _is_float(x: Any) -> bool:
    return x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, Real)
