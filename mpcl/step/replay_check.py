"""Compares the second pass's outputs with the first's, in one host sync for the whole step."""

import itertools
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from mpcl.errors import ReplayError
from mpcl.step.graph import nodes_behind

ReplayTolerance: TypeAlias = Literal["auto"] | float | None

# Kernels may round differently with and without a graph; another dropout mask is far beyond this.
_AUTO = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_HALF = {torch.float16, torch.bfloat16}
_INSPECTED_NODES = 64
_REMEDY = (
    "The model must give the same output when it is run again on the same data: draw random "
    "numbers from the global generators, leave the batch unchanged, and keep state in "
    "buffers. If the difference is only rounding, raise replay_tolerance. No optimizer step was "
    "taken; zero the gradients before you go on."
)


def check_tolerance(tolerance: object) -> None:
    is_number = isinstance(tolerance, Real) and float(tolerance) >= 0
    if not (is_number or tolerance is None or tolerance == "auto"):
        raise ValueError(
            f'replay_tolerance must be "auto", a number of at least 0, or None; got {tolerance!r}.'
        )


class ReplayCheck:
    """A difference is the norm of the change over the norm of the first pass's tensor."""

    def __init__(
        self, tolerance: ReplayTolerance, model_dtypes: Iterable[torch.dtype] = ()
    ) -> None:
        check_tolerance(tolerance)
        # A float32 output may have been computed in half precision.
        self._narrow_dtypes = _HALF.intersection(model_dtypes)
        self._inspected: set[tuple[str, ...]] = set()
        self._tolerance = tolerance
        self._differences: list[tuple[str, Tensor, float]] = []

    def compare(self, index: int, first: Mapping[str, Tensor], again: Mapping[str, Tensor]) -> None:
        """Raises ReplayError at once for another structure; `conclude` does for other values."""
        shapes, new_shapes = ({n: list(x.shape) for n, x in xs.items()} for xs in (first, again))
        if shapes != new_shapes:
            raise ReplayError(
                f"microbatch {index} gave {shapes} in the first pass and {new_shapes} in the "
                f"second. {_REMEDY}"
            )
        if self._tolerance is None:
            return
        if self._tolerance == "auto" and tuple(again) not in self._inspected:
            self._inspected.add(tuple(again))
            self._narrow_dtypes |= _HALF & _recent_dtypes(again.values())
        for name, old in first.items():
            old, new = old.detach(), again[name].detach().to(old.device)
            if old.is_floating_point():
                wide = torch.promote_types(old.dtype, torch.float32)
                old, change = old.to(wide), (new.to(wide) - old.to(wide)).norm()
                # The loss scaler must see non-finite outputs, so they are no mismatch.
                difference = torch.where(change.isfinite(), change / old.norm(), 0)
                tolerance = self._tolerance_for(new)
            else:
                difference, tolerance = (old != new).any(), 0.0
            self._differences.append((f"{name} of microbatch {index}", difference, tolerance))

    def conclude(self) -> None:
        checks, self._differences = self._differences, []
        if not checks:
            return
        device = checks[0][1].device
        found = torch.stack([x.to(device, torch.float32) for _, x, _ in checks]).tolist()
        for (what, _, tolerance), difference in zip(checks, found, strict=True):
            if difference > tolerance:
                raise ReplayError(
                    f"{what} differs between the two passes by {difference:.3g} of its norm "
                    f"(replay_tolerance is {tolerance:g}). {_REMEDY}"
                )

    def _tolerance_for(self, x: Tensor) -> float:
        if self._tolerance != "auto":
            return float(self._tolerance or 0)
        dtypes = [x.dtype, *self._narrow_dtypes]
        if x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
            dtypes.append(torch.get_autocast_dtype(x.device.type))
        return max(_AUTO.get(dtype, _AUTO[torch.bfloat16]) for dtype in dtypes)


def _recent_dtypes(outputs: Iterable[Tensor]) -> set[torch.dtype]:
    """What the last operations gave, which shows an autocast inside the model's forward."""
    nodes = itertools.islice(nodes_behind(outputs), _INSPECTED_NODES)
    return {result.dtype for node in nodes for result in node._input_metadata}
