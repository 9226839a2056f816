"""The course of every call: check, shake hands, compute, sum over the ranks, attach the gradients.

    call = Call(loss)
    with call.checking() as inputs:
        ...
    with call.computing():
        share = ...
    return call.finish(share)

Nothing raises before the handshake, or the other ranks would wait for this one. Every later branch
follows from what the handshake told all ranks, so all take the same path.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from mpcl.comm import GroupLike, Peers, RowCounts, all_sum, disagreement, handshake, resolve
from mpcl.errors import RankMismatchError
from mpcl.kernels import compute_dtype, full_precision
from mpcl.losses.common.backward import Gradient, with_gradients
from mpcl.losses.common.base import Loss
from mpcl.losses.common.inputs import Features, Inputs, Scalar
from mpcl.losses.common.nonfinite import nan_unless_finite, report_nonfinite
from mpcl.losses.common.prefixes import Prefixes

# A scale that was averaged over another number of microbatches may differ in its last bits.
_EQUAL_VALUE_TOLERANCE = 1e-5

# Each entry of `loss.stats` is a mean over all ranks, given as this rank's sum and count.
Stats = dict[str, tuple[Tensor, Tensor | float]]


@dataclass
class Share:
    """One rank's share of a loss, which is the sum of all ranks' `total`, divided by `count`."""

    total: Tensor
    count: Tensor | int
    # Times `factor`, the gradient of all ranks' totals by this rank's rows.
    grads: dict[Features, Tensor] = field(default_factory=dict)
    factor: Tensor | float = 1.0
    # The gradient of this rank's total alone.
    scalar_grads: dict[Scalar, Tensor] = field(default_factory=dict)
    stats: Stats = field(default_factory=dict)
    # Saved with the inputs under `dump_dir`.
    dumped: dict[str, Tensor] = field(default_factory=dict)


class Call:
    """One call of `loss`, on all the ranks of its group."""

    def __init__(self, loss: Loss, prefixes: Prefixes | None = None, name: str = "") -> None:
        self.name, self.options, self.peers = (
            name or type(loss).__name__,
            loss.options,
            loss.peers(),
        )
        self.inputs, self._loss = Inputs(prefixes), loss
        self.exchange = self.options.exchange
        self._has_nonfinite_input = False

    @contextmanager
    def checking(self) -> Iterator[Inputs]:
        """Ends with the handshake. A ValueError within the block is raised on every rank."""
        problem = None
        try:
            yield self.inputs
            self._check_device()
        except ValueError as error:
            problem = str(error)
        if problem:
            peers = self.peers if self.options.handshake else Peers()
            handshake(peers, self.name, problem=problem, device=self.inputs.device)
        with torch.no_grad():
            self._shake_hands()

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.no_grad(), full_precision():
            yield

    @property
    def dtype(self) -> torch.dtype:
        """Of the value, the sums and the gradients."""
        return compute_dtype(self.inputs.dtype)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.inputs.device)

    def finish(self, share: Share, has_late_inputs: bool = False) -> Tensor:
        """The global loss, whose backward gives this rank's inputs their gradients.

        Args:
            has_late_inputs: under `once`, the handshake came too early to search all rows for NaN.
        """
        with torch.no_grad():
            stats = [self._as_tensor(x) for both in share.stats.values() for x in both]
            terms = torch.stack([share.total, *share.scalar_grads.values(), *stats])
            total, scalar_grads, sums = all_sum(self.peers, terms).split(
                [1, len(share.scalar_grads), len(stats)]
            )
            value = total[0] / share.count
            means = sums[::2] / sums[1::2].clamp(min=1) if stats else ()
            self._loss.stats = dict(zip(share.stats, means, strict=True))

            raises = self.options.on_nonfinite == "raise"
            reads_value = self.options.dump_dir is not None or (raises and has_late_inputs)
            if self._has_nonfinite_input or (reads_value and not value.isfinite()):
                report_nonfinite(
                    self.name, self.peers, self.options, self.inputs.tensors, share.dumped
                )

            # Added to every gradient's factor, so that all ranks' loss scalers skip the step.
            nan_unless_value_is_finite = 0 * total[0]
            gradients = self.feature_gradients(share, nan_unless_value_is_finite)
            if share.scalar_grads:
                weight = self._grad_multiplier() / self.peers.size
                scalar_grads = _scaled(
                    nan_unless_value_is_finite, scalar_grads, weight, share.count
                )
                gradients += [
                    Gradient(scalar.source, None, grad)
                    for scalar, grad in zip(share.scalar_grads, scalar_grads, strict=True)
                    if scalar.source is not None
                ]
        return with_gradients(value, gradients)

    def feature_gradients(self, share: Share, zero_or_nan: Tensor) -> list[Gradient]:
        """Those that this rank needs. `zero_or_nan` is added to their factor."""
        grads = [(x.source, grad) for x, grad in share.grads.items() if x.source is not None]
        if not grads:
            return []
        factor = _scaled(zero_or_nan, share.factor, self._grad_multiplier(), share.count)
        return [Gradient(source, grad, factor) for source, grad in grads]

    def _grad_multiplier(self) -> int:
        """An engine will average over the ranks, of which only one holds a row's gradient."""
        return self.peers.size if self.options.grad_reduction == "mean" else 1

    def _as_tensor(self, x: Tensor | float) -> Tensor:
        return x.to(self.dtype) if isinstance(x, Tensor) else self.zeros().fill_(x)

    def _check_device(self) -> None:
        device = self.inputs.device
        if device is not None and not self.peers.carries(device):
            raise ValueError(
                f"the inputs are on {device}; move them to the group's {self.peers.device()}."
            )

    def _shake_hands(self) -> None:
        inputs = self.inputs
        learnable: list[Features | Scalar] = [*inputs.sharded.values(), *inputs.scalars]
        numbers: dict[str, float | Tensor] = {n: len(x.rows) for n, x in inputs.sharded.items()}
        numbers["learns"] = sum(x.learns << bit for bit, x in enumerate(learnable))
        numbers |= inputs.sizes
        if self.options.handshake:
            table = self._exchange_numbers(numbers)
        else:
            table = {name: [float(x)] * self.peers.size for name, x in numbers.items()}
            for message, is_wrong in inputs.deferred_checks.items():
                torch._assert_async(~is_wrong, f"{self.name}: {message}")
        inputs.sizes = {name: int(max(table[name])) for name in inputs.sizes}
        for name, features in inputs.sharded.items():
            features.counts = RowCounts([int(count) for count in table[name]])
        for bit, x in enumerate(learnable):
            x.learns = any(int(bits) >> bit & 1 for bits in set(table["learns"]))

    def _exchange_numbers(self, numbers: dict[str, float | Tensor]) -> dict[str, list[float]]:
        """Every rank's `numbers`, once the ranks are known to agree and to have valid inputs."""
        peers, inputs = self.peers, self.inputs
        values = {f"{name}'s value": x for name, x in inputs.equal_values.items() if peers.size > 1}
        # The 1-based index of a failed check, or 0. Always sent, so that messages have one layout.
        failed_check: float | Tensor = 0
        for number, is_wrong in enumerate(inputs.deferred_checks.values(), start=1):
            failed_check = torch.where(is_wrong, number, failed_check)
        numbers = numbers | values | {"failed check": failed_check}
        if self.options.on_nonfinite == "raise":
            numbers["nan"] = nan_unless_finite(*inputs.tensors.values())
        settings = self.options.settings() | inputs.settings
        table = handshake(
            peers, self.name, settings=settings, numbers=numbers, device=inputs.device
        )

        if any(table["failed check"]):
            problem = [None, *inputs.deferred_checks][int(table["failed check"][peers.rank])]
            handshake(peers, self.name, problem=problem, device=inputs.device)
        for name in values:
            if _differ(table[name]):
                raise RankMismatchError(
                    f"{self.name}: {disagreement(peers, name, [f'{x:.7g}' for x in table[name]])}"
                    " Start every rank from the same value or checkpoint, and update it alike."
                )
        self._has_nonfinite_input = any(map(math.isnan, table.get("nan", ())))
        return table


def refuse(caller: str, error: ValueError, group: GroupLike, shakes_hands: bool) -> NoReturn:
    """Raise an error from before a `Call` on every rank. The others wait in their handshake."""
    handshake(resolve(group) if shakes_hands else Peers(), caller, problem=str(error))
    raise error


def _scaled(base: Tensor, x: Tensor | float, weight: float, count: Tensor | int) -> Tensor:
    """base + x * weight / count, in one launch."""
    if not isinstance(count, Tensor):
        return torch.add(base, x, alpha=weight / count)
    assert isinstance(x, Tensor)
    return torch.addcdiv(base, x, count, value=weight)


def _differ(values: list[float]) -> bool:
    return all(map(math.isfinite, values)) and not math.isclose(
        min(values), max(values), rel_tol=_EQUAL_VALUE_TOLERANCE
    )
