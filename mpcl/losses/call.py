"""What every rank knows of a call once the handshake is over."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mpcl.comm import Exchange, Part, Peers, disagreement, handshake, open_exchange
from mpcl.errors import RankMismatchError
from mpcl.kernels import compute_dtype
from mpcl.losses.inputs import Inputs, nan_unless_finite
from mpcl.losses.options import Options

# A scale that was averaged over another number of microbatches may differ in its last bits.
_SHARED_VALUE_TOLERANCE = 1e-5


@dataclass
class Solution:
    """One rank's share of a loss. The value, the scalars' gradients and the stats are summed."""

    value: Tensor
    # The whole gradient of this rank's rows, once multiplied by `factor`.
    gradients: dict[str, Tensor] = field(default_factory=dict)
    factor: Tensor | float = 1.0
    scalar_gradients: dict[str, Tensor] = field(default_factory=dict)
    # Each figure is a mean, given as its sum and its count.
    stats: dict[str, tuple[Tensor, Tensor | float]] = field(default_factory=dict)
    # Saved with the inputs under `dump_dir`.
    evidence: dict[str, object] = field(default_factory=dict)
    has_late_rows: bool = False


class Call:
    """Opens with the handshake. Ranks branch only on what it holds, so all take the same path."""

    def __init__(
        self, caller: str, peers: Peers, options: Options, inputs: Inputs, problem: str | None
    ) -> None:
        self.caller, self.peers, self.inputs, self.options = caller, peers, inputs, options
        if problem:
            handshake(peers if options.handshake else Peers(), caller, problem=problem)
        self.tensors = inputs.tensors
        self.zero = torch.zeros((), dtype=compute_dtype(inputs.dtype), device=inputs.device)
        unsearched = () if options.on_nonfinite == "raise" else inputs.spoil_the_value
        searched = [x for name, x in inputs.floats().items() if name not in unsearched]
        self.poison = sum(map(nan_unless_finite, searched), self.zero).to(self.zero.dtype)

        # Sorted, because a scalar that is a tensor on one rank may be a number on another.
        self._learnable = sorted({*inputs.row_counts, *inputs.shared})
        figures: dict[str, float | Tensor] = {
            "learning": sum(self.learns_here(name) << i for i, name in enumerate(self._learnable)),
            **inputs.row_counts,
        }
        if options.handshake:
            self._table = self._shake_hands(options, figures)
        else:
            self._table = {name: [float(x)] * peers.size for name, x in figures.items()}
            for suspicion, confirmed in inputs.suspicions.items():
                torch._assert_async(~confirmed, f"{caller}: {suspicion}")

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def get(self, name: str) -> Tensor | None:
        return self.tensors.get(name)

    def counts(self, name: str) -> list[int]:
        return [int(count) for count in self._table[name]]

    def total(self, name: str) -> int:
        return sum(self.counts(name))

    def span(self, name: str) -> slice:
        """This rank's rows in the global batch."""
        counts, rank = self.counts(name), self.peers.rank
        return slice(sum(counts[:rank]), sum(counts[: rank + 1]))

    def part(self, rows: Tensor, counted_as: str) -> Part:
        return Part(rows, self.counts(counted_as))

    def exchange(self, columns: Callable[["Call"], Mapping[str, Part]]) -> Exchange:
        """Shows this rank what `columns` gives on every rank."""
        return open_exchange(self.options.exchange, self.peers, columns(self))

    def learns(self, name: str) -> bool:
        """Whether any rank needs this input's gradient."""
        return any(int(bits) >> self._learnable.index(name) & 1 for bits in self._table["learning"])

    def learns_here(self, name: str) -> bool:
        return name in self.inputs.differentiable

    def saw_nonfinite_input(self) -> bool:
        """Known only under `on_nonfinite="raise"`."""
        return any(map(math.isnan, self._table.get("poison", ())))

    def _shake_hands(
        self, options: Options, figures: dict[str, float | Tensor]
    ) -> dict[str, list[float]]:
        peers, inputs = self.peers, self.inputs
        shared = {f"{name}'s value": x for name, x in inputs.shared.items() if peers.size > 1}
        figures |= shared
        if options.on_nonfinite == "raise":
            figures["poison"] = self.poison
        # A rank may have nothing to suspect, and the message must keep its layout.
        suspected = [confirmed * (i + 1) for i, confirmed in enumerate(inputs.suspicions.values())]
        if suspected or peers.size > 1:
            figures["suspicion"] = torch.stack([self.zero, *suspected]).max()
        terms = options.terms() | inputs.terms
        table = handshake(peers, self.caller, terms=terms, figures=figures, device=inputs.device)
        if any(table.get("suspicion", ())):
            problem = [None, *inputs.suspicions][int(table["suspicion"][peers.rank])]
            handshake(peers, self.caller, problem=problem)
        for name in shared:
            if _differ(table[name]):
                raise RankMismatchError(
                    f"{self.caller}: {disagreement(peers, name, [f'{x:.7g}' for x in table[name]])}"
                    " Start every rank from the same value or checkpoint, and update it alike."
                )
        return table


def _differ(values: list[float]) -> bool:
    return all(map(math.isfinite, values)) and not math.isclose(
        min(values), max(values), rel_tol=_SHARED_VALUE_TOLERANCE
    )
