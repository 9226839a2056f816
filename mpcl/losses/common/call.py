"""The course of every call: check, shake hands, compute, sum over the ranks, attach the gradients.

    call = Call(loss)
    with call.checking() as inputs:
        ...
    return call.solve(lambda: this rank's Share)

An error in either part is raised on every rank. Every branch that communicates follows from what
the handshake told all ranks, so all take the same path. Backward is one multiplication.

The gradients stay in float32 until the loss scale has been applied, so that they do not underflow.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from mpcl.comm import (
    Opening,
    Peers,
    all_sum,
    disagreement,
    handshake,
    raise_any_error,
    resolve,
    taking_part,
)
from mpcl.errors import RankMismatchError
from mpcl.kernels import compute_dtype, full_precision, nan_unless_finite
from mpcl.losses.common.base import Loss, Options, announce
from mpcl.losses.common.inputs import Features, Inputs, Prefixes, Scalar, check_device
from mpcl.losses.common.nonfinite import report_nonfinite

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

    def add(self, more: "Share") -> None:
        """Add the share of some more rows, but for their gradient."""
        self.total = self.total + more.total
        for scalar, grad in more.scalar_grads.items():
            self.scalar_grads[scalar] = self.scalar_grads[scalar] + grad
        for name, (value, count) in more.stats.items():
            self.stats[name] = self.stats[name][0] + value, self.stats[name][1] + count


class Call:
    """One call of `loss`, on all the ranks of its group."""

    def __init__(self, loss: Loss, prefixes: Prefixes | None = None, name: str = "") -> None:
        announce(loss)
        self.name, self.options = name or type(loss).__name__, loss.options
        self.peers, self.inputs, self._loss = loss.peers(), Inputs(prefixes), loss
        self.exchange = self.options["exchange"]
        # The ranks that compare notes: under `handshake=False` this one alone.
        self._listeners = (
            self.peers if self.options["handshake"] else Peers(ledger=self.peers.ledger)
        )
        self._has_nonfinite_input = False

    @contextmanager
    def checking(self) -> Iterator[Inputs]:
        """Ends with the handshake, which completes the inputs with what all ranks hold."""
        inputs = self.inputs
        with Opening(self.name, self._listeners) as opening:
            try:
                yield inputs
            finally:
                opening.device = inputs.device
            check_device(*next(iter(inputs.tensors.items())), self.peers)
            learnable: list[Features | Scalar] = [*inputs.sharded.values(), *inputs.scalars]
            opening.numbers = {name: len(x.rows) for name, x in inputs.sharded.items()}
            opening.numbers["learns"] = sum(x.learns << bit for bit, x in enumerate(learnable))
            opening.numbers |= inputs.sizes
            if self.options["handshake"]:
                self._add_checks(opening)
        table = opening.table
        if self.options["handshake"]:
            self._read_checks(table)
        else:
            table = opening.table = {name: x * self.peers.size for name, x in table.items()}
            for message, is_wrong in inputs.deferred_checks.items():
                torch._assert_async(~is_wrong, f"{self.name}: {message}")
        inputs.sizes = {name: int(max(table[name])) for name in inputs.sizes}
        for name, features in inputs.sharded.items():
            features.counts = opening.counts(name)
        for bit, x in enumerate(learnable):
            x.learns = any(int(bits) >> bit & 1 for bits in set(table["learns"]))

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

    def solve(self, work: Callable[[], Share], has_late_inputs: bool = False) -> Tensor:
        """The global loss, whose backward gives this rank's inputs their gradients.

        Args:
            work: gives this rank's share, and keeps the rules of `taking_part`.
            has_late_inputs: under `once`, the handshake came too early to search all rows for NaN.
        """
        options, peers = self.options, self.peers
        with self.computing():
            # Nothing is allocated after the last sum, where one rank could fail alone.
            share, terms, (value, factor, zero_or_nan) = taking_part(
                peers, lambda: self._sum(work())
            )
            total, scalar_grads, sums = terms.split(
                [1, len(share.scalar_grads), 2 * len(share.stats)]
            )
            torch.div(total[0], share.count, out=value)

            reports = options["dump_dir"] is not None or (
                options["on_nonfinite"] == "raise" and has_late_inputs
            )
            is_read = reports or self._listeners.size > 1
            is_finite = is_read and is_finite_on_host(value)
            if not is_finite:
                raise_any_error(self._listeners, self.name, self.inputs.device)
            if self._has_nonfinite_input or (reports and not is_finite):
                report_nonfinite(self.name, peers, options, self.inputs.tensors, share.dumped)
            means = sums[::2].div_(sums[1::2].clamp_(min=1)) if share.stats else ()
            self._loss.stats = dict(zip(share.stats, means, strict=True))

            # Added to every gradient's factor, so that all ranks' loss scalers skip the step.
            base = (
                None
                if is_finite and isinstance(share.count, int)
                else torch.mul(total[0], 0, out=zero_or_nan)
            )
            gradients = self.feature_gradients(share, base, factor)
            if share.scalar_grads:
                weight = self._grad_multiplier() / peers.size
                _scaled(base, scalar_grads, weight, share.count, scalar_grads)
                gradients += [
                    Gradient(scalar.source, None, grad)
                    for scalar, grad in zip(share.scalar_grads, scalar_grads, strict=True)
                    if scalar.source is not None
                ]
        return with_gradients(value, gradients)

    def feature_gradients(self, share: Share, base: Tensor | None, out: Tensor) -> list["Gradient"]:
        """Those that this rank needs. Their factor, `base` plus the share's, goes in `out`."""
        grads = [(x.source, grad) for x, grad in share.grads.items() if x.source is not None]
        if grads:
            _scaled(base, share.factor, self._grad_multiplier(), share.count, out)
        return [Gradient(source, grad, out) for source, grad in grads]

    def _sum(self, share: Share) -> tuple[Share, Tensor, list[Tensor]]:
        """The share, its terms summed over the ranks, and three spare scalars."""
        stats = [self._as_tensor(x) for both in share.stats.values() for x in both]
        terms = torch.stack([share.total, *share.scalar_grads.values(), *stats])
        spares = [terms.new_empty(()) for _ in range(3)]
        if self.peers.ledger.error:  # this is how the others learn of it
            terms.fill_(math.nan)
        return share, all_sum(self.peers, terms), spares

    def _grad_multiplier(self) -> int:
        """An engine will average over the ranks, of which only one holds a row's gradient."""
        return self.peers.size if self.options["grad_reduction"] == "mean" else 1

    def _as_tensor(self, x: Tensor | float) -> Tensor:
        return x.to(self.dtype) if isinstance(x, Tensor) else self.zeros().fill_(x)

    def _add_checks(self, opening: Opening) -> None:
        """What the ranks must agree on, and the checks whose results are on the device."""
        inputs, options = self.inputs, cast(dict[str, object], self.options)
        shared = ("exchange", "grad_reduction", "on_nonfinite", "stats")
        opening.settings = {name: options[name] for name in shared} | inputs.settings
        opening.settings["dump_dir"] = "unset" if options["dump_dir"] is None else "set"
        if self.peers.size > 1:
            opening.numbers |= {f"{name}'s value": x for name, x in inputs.equal_values.items()}
        # The 1-based index of a failed check, or 0. Always sent, so that messages have one layout.
        failed_check: float | Tensor = 0
        for number, is_wrong in enumerate(inputs.deferred_checks.values(), start=1):
            failed_check = torch.where(is_wrong, number, failed_check)
        opening.numbers["failed check"] = failed_check
        if options["on_nonfinite"] == "raise":
            opening.numbers["nan"] = nan_unless_finite(*inputs.tensors.values())

    def _read_checks(self, table: dict[str, list[float]]) -> None:
        peers, inputs = self.peers, self.inputs
        if any(table["failed check"]):
            problem = [None, *inputs.deferred_checks][int(table["failed check"][peers.rank])]
            handshake(peers, self.name, problem=problem, device=inputs.device)
        for name, values in table.items():
            if name.endswith("'s value") and _differ(values):
                raise RankMismatchError(
                    f"{self.name}: {disagreement(peers, name, [f'{x:.7g}' for x in values])}"
                    " Start every rank from the same value or checkpoint, and update it alike."
                )
        self._has_nonfinite_input = any(map(math.isnan, table.get("nan", ())))


@contextmanager
def before_call(caller: str, options: Options) -> Iterator[None]:
    """An error in the block is raised on every rank. The others wait in their handshake."""
    try:
        yield
    except Exception:
        peers = resolve(options.get("group")) if options.get("handshake", True) else Peers()
        with Opening(caller, peers):
            raise


def is_finite_on_host(value: Tensor) -> bool:
    return math.isfinite(value)


def _scaled(
    base: Tensor | None, x: Tensor | float, weight: float, count: Tensor | int, out: Tensor
) -> Tensor:
    """base + x * weight / count, in one launch."""
    if isinstance(count, Tensor):
        assert isinstance(x, Tensor) and base is not None
        return torch.addcdiv(base, x, count, value=weight, out=out)
    if base is not None:
        return torch.add(base, x, alpha=weight / count, out=out)
    return (
        torch.mul(x, weight / count, out=out)
        if isinstance(x, Tensor)
        else out.fill_(x * weight / count)
    )


def _differ(values: list[float]) -> bool:
    return all(map(math.isfinite, values)) and not math.isclose(
        min(values), max(values), rel_tol=_EQUAL_VALUE_TOLERANCE
    )


class Gradient(NamedTuple):
    """The gradient of `of` is `values * factor`, or without `values` the 0-dim `factor` alone.

    Backward may overwrite both.
    """

    of: Tensor
    values: Tensor | None
    factor: Tensor


def with_gradients(value: Tensor, gradients: Sequence[Gradient]) -> Tensor:
    """Puts `value`, a new 0-dim tensor, in the graph. Its backward yields `gradients`."""
    sources = [gradient.of for gradient in gradients]
    return _KnownGradients.apply((value, list(gradients)), *sources)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[Tensor, list[Gradient]], *_: Tensor) -> Tensor:
        # The value comes in a tuple: autograd would turn a returned input into a view, which the
        # caller could not scale in place. And the gradients are not in `save_for_backward`,
        # because checkpointing would then recompute the loss, and so communicate.
        value, ctx.gradients = known
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        if gradients is None:
            raise RuntimeError(
                "backward ran a second time through an mpcl loss, whose gradients were freed. "
                "Pass retain_graph=True to the first backward."
            )
        retained = torch._C._autograd._get_current_graph_task_keep_graph()
        if not retained:
            ctx.gradients = None
        # Gradients that share a factor share its product too, which saves a launch.
        factors = {id(factor): factor for _, _, factor in gradients}
        factors = {
            key: torch.mul(factor, upstream.detach(), out=None if retained else factor)
            for key, factor in factors.items()
        }
        results = []
        for x, values, factor in gradients:
            result = factors[id(factor)]
            if values is not None:
                # Scale before narrowing: a float16 gradient needs its loss scale not to underflow.
                out = None if retained else values
                if values.dtype != x.dtype and not values.is_cpu:  # a GPU does both in one pass
                    out = torch.empty_like(values, dtype=x.dtype)
                result = torch.mul(values.detach(), result, out=out)
            result = result.to(x.device, x.dtype)
            result = result if result.shape == x.shape else result.reshape(x.shape)
            if torch.is_grad_enabled():
                result = _NoSecondDerivative.apply(result, x, upstream)
            results.append(result)
        return None, *results


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "mpcl's losses have no second derivative: their gradients are computed in forward. "
            "Use the dense losses in mpcl.losses.reference for a gradient penalty or a Hessian."
        )
