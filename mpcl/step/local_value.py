"""Judges a function whose value differs between ranks.

The engine averages the ranks' gradients, which is right only for a plain mean over equally many
rows. Such a mean does not care which rank holds a row, or whether all rows are there twice.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from mpcl.comm import Span, handshake, neighbour_exchange
from mpcl.step import private
from mpcl.step.objective import Objective, rowless
from mpcl.step.output import MICROBATCH_LOSS, Output
from mpcl.step.replay import RandomState, rounding

# The function may round to bfloat16 inside, whatever its arguments' dtype.
_GRADIENT_TOLERANCE = 2e-2
Call = Callable[[Sequence[Output]], Tensor]


class LocalValue:
    """`result` is what the function gave this rank for `outputs`, whose tensors are leaves."""

    def __init__(
        self, objective: Objective, outputs: Sequence[Output], result: Tensor | None
    ) -> None:
        self._objective, self._outputs = objective, outputs
        self._result = torch.tensor(torch.nan, device="cpu") if result is None else result
        # The microbatches' parts of each tensor that has rows.
        columns: dict[str, list[Tensor]] = {}
        without = {*rowless(outputs)}
        for output in outputs:
            for name, x in (
                output.without([MICROBATCH_LOSS, *objective.shared_names]).tensors().items()
            ):
                if name not in without and x.ndim:
                    columns.setdefault(name, []).append(x)
        self._columns = dict(sorted(columns.items()))

    def figures(self) -> dict[str, Any]:
        """The other methods take their ranges over the ranks."""
        rows = [sum(map(len, parts)) for parts in self._columns.values()]
        widths = [{(x.shape[1:], x.dtype) for x in parts} for parts in self._columns.values()]
        can_deal = len(set(rows)) == 1 and all(len(x) == 1 for x in widths)
        return {
            "value": self._result.nan_to_num(0, 0, 0),
            "is finite": self._result.isfinite(),
            "rows": zlib.crc32(repr(rows).encode()),
            "widths": can_deal and zlib.crc32(repr(widths).encode()),
        }

    def differs(self, spans: Mapping[str, Span]) -> bool:
        """By more than rounding."""
        return spans["value"].high - spans["value"].low > self._tolerance(spans)

    def check_rows(self, spans: Mapping[str, Span]) -> None:
        if spans["rows"].varies and self.differs(spans):
            _refuse(spans, "they hold different numbers of rows")

    def probe(
        self, spans: Mapping[str, Span], call: Call, scale: Any, parameters: Sequence[Tensor]
    ) -> None:
        """Call the function on rows that are arranged otherwise. All ranks do so together.

        Args:
            scale: the factor in the leaves' gradients.
            parameters: what else the function reaches. Their gradients stay as they are.
        """
        can_deal = bool(spans["widths"].low) and not spans["widths"].varies
        outputs = [x.map(lambda leaf: _leaf_like(leaf, leaf)) for x in self._outputs]
        dealt, expected = self._dealt(outputs) if can_deal else (outputs, [])
        with self._without_trace(parameters), private.Collectives() as collectives:
            value = call(dealt)
            if value.requires_grad:
                with torch.autocast(value.device.type, enabled=False):
                    (value.float() * scale).backward()
        pairs = [
            (_gradient(x).float() / scale, gradient.float() / scale) for x, gradient in expected
        ]
        sums = self._sums(
            change=(value.detach() - self._result) / self._objective.peers().size,
            error=sum((x - y).square().sum() for x, y in pairs),
            size=sum(y.square().sum() for _, y in pairs),
            communicates=collectives.ran,
        )
        tolerance = self._tolerance(spans)
        if abs(sums["change"]) > tolerance or sums["error"] > _GRADIENT_TOLERANCE**2 * sums["size"]:
            how = "dealt to other ranks" if can_deal else "given to it again"
            _refuse(spans, f"it changes when the same rows are {how}")
        if not sums["communicates"]:  # or its terms over all ranks would rightly change
            with self._without_trace(()), torch.no_grad():
                change = (call([*self._outputs] * 2) - self._result) / self._objective.peers().size
            if abs(self._sums(change=change)["change"]) > tolerance:
                _refuse(spans, "it changes when each row is there twice, as a mean would not")

    def _dealt(self, outputs: Sequence[Output]) -> tuple[list[Output], list[tuple[Tensor, Tensor]]]:
        """Half of the rows are the neighbour's. Each new leaf stands with its rows' gradient."""

        def deal(parts: Sequence[Tensor]) -> list[Tensor]:
            rows = torch.cat([x.detach() for x in parts])
            half = neighbour_exchange(rows[: len(rows) // 2], self._objective.peers().group)
            return list(torch.cat([half, rows[len(half) :]]).split([len(x) for x in parts]))

        rows = {}
        expected: list[tuple[Tensor, Tensor]] = []
        for name, parts in self._columns.items():
            rows[name] = list(map(_leaf_like, deal(parts), parts))
            if parts[0].is_floating_point():
                expected += zip(rows[name], deal(list(map(_gradient, parts))), strict=True)
        dealt = [
            x.replaced({n: rows[n].pop(0) for n in x.tensors() if rows.get(n)}) for x in outputs
        ]
        return dealt, expected

    @contextmanager
    def _without_trace(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(RandomState().restore)
            for x in parameters:
                stack.callback(setattr, x, "grad", x.grad)
                x.grad = None
            stack.enter_context(self._objective.advances.rewound())
            stack.enter_context(self._objective.in_group())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _sums(self, **numbers: Any) -> dict[str, float]:
        peers, device = self._objective.peers(), self._result.device
        table = handshake(peers, "the check of the loss", numbers=numbers, device=device)
        return {name: sum(values) for name, values in table.items()}

    def _tolerance(self, spans: Mapping[str, Span]) -> float:
        dtypes = {x.dtype for parts in self._columns.values() for x in parts}
        relative = rounding(self._result, (x for x in dtypes if x.is_floating_point))
        return relative * max(map(abs, spans["value"]))


def _leaf_like(x: Tensor, old: Tensor) -> Tensor:
    return x.detach().requires_grad_(old.requires_grad)


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _refuse(spans: Mapping[str, Span], reason: str) -> NoReturn:
    low, high = spans["value"]
    raise ValueError(
        f"the loss's value differs between the ranks, from {low:.6g} to {high:.6g}, and {reason}, "
        "so it is not the whole batch's, or is random or has state. Use mpcl.whole_batch(fn, "
        "gather=True) to give the function all ranks' rows, or reduce over them with "
        "mpcl.global_mean or mpcl.all_gather. If the mean of the ranks' values is what you want, "
        "pass gather=False."
    )
