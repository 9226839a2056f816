"""The course of every call: check, shake hands, solve, sum, attach the gradients."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from mpcl.comm import GroupLike, Peers, all_sum, handshake, never_compiled, resolve
from mpcl.losses.backward import Gradient, with_gradients
from mpcl.losses.call import Call, Solution
from mpcl.losses.inputs import Inputs
from mpcl.losses.nonfinite import report_nonfinite
from mpcl.losses.options import Options

Arguments = Mapping[str, Any]


class Scorer(Protocol):
    """Scores a loss's first argument a microbatch at a time, against all ranks' other side."""

    def score(self, rows: Tensor) -> Tensor:
        """A zero whose backward gives the next `rows` their gradient. It does not communicate."""

    def finish(self) -> Tensor:
        """The global loss, whose backward gives the other arguments theirs. All ranks call it."""

    def check_complete(self) -> None:
        """Raise if this rank has not scored all its rows."""


class Loss(nn.Module):
    """What the step and the adapters know of a loss."""

    # The names of `forward`'s positional arguments, and of those after them that may be None.
    positional: tuple[str, ...]
    optional: tuple[str, ...] = ()
    # Arguments without rows: averaged over the microbatches, or taken from the first.
    shared: tuple[str, ...] = ("logit_scale", "logit_bias")
    constant: tuple[str, ...] = ()

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.stats: dict[str, Tensor] = {}

    def peers(self) -> Peers:
        return resolve(self.options.group, self.options.timeout)

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.forward)

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        """Each argument's rows, joined over the microbatches that give it."""
        names = dict.fromkeys(name for arguments in microbatches for name in arguments)
        return {n: self._merge(n, [x[n] for x in microbatches if n in x]) for n in names}

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        return torch.cat(list(parts))

    def rows_stand_alone(self) -> bool:
        """Whether each row of the first argument can be scored without the others."""
        return False

    def scorer(self, others: Arguments) -> Scorer:
        """Open a call on every argument but the first, if `rows_stand_alone`. All ranks call it."""
        raise NotImplementedError


class GlobalLoss(Loss):
    """A loss over all ranks' rows. A subclass checks its inputs and solves this rank's share."""

    def _check(self, inputs: Inputs) -> None:
        raise NotImplementedError

    def _solve(self, call: Call) -> Solution:
        raise NotImplementedError

    def _conclude(self, call: Call, value: Tensor) -> None:
        """Runs once the global value is known, for a loss that has state."""

    @never_compiled
    def _run(self, **given: Any) -> Tensor:
        call = self._open(given)
        with torch.no_grad(), torch._C._DisableAutocast():
            solution = self._solve(call)
        return self._close(call, solution)

    def _open(self, given: Arguments) -> Call:
        peers, inputs = self.peers(), Inputs(given)
        problem = self._find_problem(inputs, peers)
        inputs.differentiable = {
            name: x
            for name, x in inputs.differentiable.items()
            if x.requires_grad and torch.is_grad_enabled()
        }
        with torch.no_grad(), torch._C._DisableAutocast():
            return Call(self._caller(), peers, self.options, inputs, problem)

    def _close(self, call: Call, solution: Solution) -> Tensor:
        with torch.no_grad(), torch._C._DisableAutocast():
            value, gradients = self._sum_over_ranks(call, solution)
            # The handshake cannot have searched rows that came after it.
            reads_value = self.options.dump_dir is not None or (
                solution.has_late_rows and self.options.on_nonfinite == "raise"
            )
            if call.saw_nonfinite_input() or (reads_value and not value.isfinite()):
                report_nonfinite(call, self.options, solution.evidence)
            self._conclude(call, value)
        return with_gradients(value, gradients)

    def _caller(self) -> str:
        return type(self).__name__

    def _find_problem(self, inputs: Inputs, peers: Peers) -> str | None:
        """Nothing may raise before the handshake, or the other ranks would wait for this one."""
        try:
            self._check(inputs)
        except ValueError as error:
            return str(error)
        assert inputs.device is not None
        if not peers.carries(inputs.device):
            return f"the inputs are on {inputs.device}; move them to the group's {peers.device()}."
        return None

    def _rows_factor(self, call: Call) -> int:
        """Undoes the engine's mean over ranks, of which only one has a row's gradient."""
        return call.peers.size if self.options.grad_reduction == "mean" else 1

    def _sum_over_ranks(self, call: Call, solution: Solution) -> tuple[Tensor, list[Gradient]]:
        scalars, stats = solution.scalar_gradients, solution.stats
        shares = [solution.value + call.poison, *scalars.values()]
        shares += [call.zero + share for sum_and_count in stats.values() for share in sum_and_count]
        sums = iter(all_sum(call.peers, torch.stack(shares)))
        value = next(sums)
        scalars = {name: next(sums).clone() for name in scalars}
        self.stats = {name: next(sums) / next(sums).clamp(min=1) for name in stats}

        # NaN when the value is not finite, so that every rank's loss scaler skips the step.
        one = value * 0 + 1
        gain = self._rows_factor(call)
        groups = (
            (solution.gradients, one * solution.factor * gain),
            (scalars, one * (gain / call.peers.size)),
        )
        return value, [
            Gradient(call.inputs.differentiable[name], values, factor)
            for gradients, factor in groups
            for name, values in gradients.items()
            if call.learns_here(name)
        ]


def refuse(caller: str, error: ValueError, group: GroupLike, shakes_hands: bool) -> NoReturn:
    """Raise a function's invalid option on every rank, where the others wait in the handshake."""
    handshake(resolve(group) if shakes_hands else Peers(), caller, problem=str(error))
    raise error
