"""The course of every call: check, shake hands, solve, sum, attach the gradients."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mpcl.comm import GroupLike, Peers, all_sum, handshake, never_compiled, resolve
from mpcl.losses.backward import Gradient, with_gradients
from mpcl.losses.call import Call, Solution
from mpcl.losses.inputs import Inputs
from mpcl.losses.nonfinite import report_nonfinite
from mpcl.losses.options import Options

Arguments = Mapping[str, Any]


class Loss(nn.Module):
    """What the two-pass step and the adapters know of a loss."""

    # The names of `forward`'s positional arguments.
    positional: tuple[str, ...]

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.stats: dict[str, Tensor] = {}

    def peers(self) -> Peers:
        return resolve(self.options.group, self.options.timeout)

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        """The arguments of one call on all the microbatches, which have the same names."""
        return {
            name: self._merge(name, [arguments[name] for arguments in microbatches])
            for name in microbatches[0]
        }

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        if name not in ("logit_scale", "logit_bias"):
            return torch.cat(list(parts))
        # As a mean, each microbatch's replay carries its share of the gradient.
        return parts[0] + sum(part - parts[0] for part in parts) / len(parts)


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
        peers, inputs = self.peers(), Inputs(given)
        problem = self._find_problem(inputs, peers)
        inputs.differentiable = {
            name: x
            for name, x in inputs.differentiable.items()
            if x.requires_grad and torch.is_grad_enabled()
        }
        with torch.no_grad(), torch._C._DisableAutocast():
            call = Call(self._caller(), peers, self.options, inputs, problem)
            solution = self._solve(call)
            value, gradients = self._sum_over_ranks(call, solution)
            dumps = self.options.dump_dir is not None
            if call.saw_nonfinite_input() or (dumps and not value.isfinite()):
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
        size, averaged = call.peers.size, self.options.grad_reduction == "mean"
        groups = (
            (solution.gradients, one * solution.factor * (size if averaged else 1)),
            (scalars, one if averaged else one / size),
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
