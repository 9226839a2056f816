"""Runs a forward again with the same random numbers, and checks that it gave the same output."""

import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from mpcl.errors import ReplayError
from mpcl.step import private
from mpcl.step.graph import nodes_behind, saved_tensors
from mpcl.step.state import to_host

ReplayTolerance: TypeAlias = Literal["auto"] | float | None

# Kernels may round differently from run to run; another dropout mask is far beyond this.
_AUTO = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_HALF = {torch.float16, torch.bfloat16}
_INSPECTED_NODES = 64
_REMEDY = (
    "The model must give the same output when it is run again on the same data: draw random "
    "numbers from the global generators, leave the batch unchanged, and keep state in the "
    "model. If the difference is only rounding, raise replay_tolerance. No optimizer step was "
    "taken; zero the gradients before you go on."
)
_is_replay = ContextVar("mpcl_is_replay", default=False)


def is_replay() -> bool:
    """Whether a microbatch is running forward for the second time.

    The step puts back the state that a model's modules hold. Use this to keep any other counter
    from counting a microbatch twice.

    Examples:
        >>> model, replays = torch.nn.Linear(4, 4), []
        >>> def outputs(output, x):
        ...     replays.append(mpcl.is_replay())
        ...     return output, x, 1.0
        >>> microbatches = torch.randn(8, 4).split(4)
        >>> _ = mpcl.cached_backward(model, mpcl.ClipLoss(), microbatches, outputs=outputs, keep=0)
        >>> replays
        [False, False, True, True]
    """
    return _is_replay.get()


class Tracker(Protocol):
    """Named random states, which Megatron and DeepSpeed keep for tensor-parallel dropout."""

    def get_states(self) -> dict[str, Any]: ...
    def set_states(self, states: dict[str, Any]) -> None: ...


class RandomState:
    """The global generators as they are now: Python's, NumPy's, the CPU's and the current
    device's, and those of `devices` and `trackers`.
    """

    def __init__(
        self, devices: Iterable[torch.device] = (), trackers: Iterable[Tracker] = ()
    ) -> None:
        devices = {device for device in devices if device.type not in ("cpu", "meta")}
        if torch.accelerator.is_available():
            kind = torch.accelerator.current_accelerator()
            # Asking an unused device for its state would create a context on it.
            if kind and getattr(torch.get_device_module(kind), "is_initialized", bool)():
                devices.add(torch.device(kind.type, torch.accelerator.current_device_index()))
        self._python, self._cpu = random.getstate(), torch.get_rng_state()
        numpy = sys.modules.get("numpy")
        self._numpy = numpy and numpy.random.get_state(legacy=False)
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}
        self._trackers = [(tracker, _copied(tracker.get_states())) for tracker in trackers]

    def now(self) -> "RandomState":
        """The same generators' present state."""
        return RandomState(self._devices, [tracker for tracker, _ in self._trackers])

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy"].random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for tracker, states in self._trackers:
            present, restored = tracker.get_states(), _copied(states)
            for name, state in states.items():
                # In place, since a captured CUDA graph goes on drawing from the same generator.
                if isinstance(state, torch.Generator) and name in present:
                    restored[name] = present[name].set_state(state.get_state())
            tracker.set_states(restored)


@contextmanager
def replaying(state: RandomState) -> Iterator[None]:
    """The block draws what was drawn after `state`, and leaves the generators as it found them."""
    present, token = state.now(), _is_replay.set(True)
    state.restore()
    try:
        yield
    finally:
        _is_replay.reset(token)
        present.restore()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """The block draws the same on every rank, and leaves the generators as it found them."""
    present = RandomState([device] if device else [])
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    try:
        yield
    finally:
        present.restore()


def _copied(states: dict[str, Any]) -> dict[str, Any]:
    """A tracker keeps the dict that it is given, and a graph-safe one advances its generators."""
    return {
        name: state.clone_state() if isinstance(state, torch.Generator) else state
        for name, state in states.items()
    }


def forget_cached_weights(casts: bool = False) -> None:
    """A weight that was cached in another forward has no graph, or shares that forward's."""
    private.forget_parametrized_weights()
    if casts:
        torch.clear_autocast_cache()


@contextmanager
def without_fast_path(active: bool = True) -> Iterator[None]:
    """`nn.Transformer`'s layers in `eval()` pad and round differently when they build no graph."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(enabled and not active)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def check_tolerance(tolerance: object) -> None:
    is_number = isinstance(tolerance, Real) and float(tolerance) >= 0
    if not (is_number or tolerance is None or tolerance == "auto"):
        raise ValueError(
            f'replay_tolerance must be "auto", a number of at least 0, or None; got {tolerance!r}.'
        )


class ReplayCheck:
    """Collects findings on the device, and reads those of a whole step in one host sync.

    A difference is the norm of the change over the norm of the first pass's tensor.
    """

    def __init__(self, tolerance: ReplayTolerance, model_dtypes: Iterable[object] = ()) -> None:
        check_tolerance(tolerance)
        # A float32 output may have been computed in half precision.
        self._narrow_dtypes = {dtype for dtype in model_dtypes if dtype in _HALF}
        self._inspected: set[tuple[str, ...]] = set()
        self._tolerance = tolerance
        self._differences: list[tuple[str, Tensor, float]] = []
        self._flags: list[tuple[Tensor, Callable[[], Exception]]] = []

    def refuse_if(self, flag: Tensor, error: Callable[[], Exception]) -> None:
        self._flags.append((flag, error))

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
        flags, checks, self._flags, self._differences = self._flags, self._differences, [], []
        found = to_host([x.float() for x in (*(x for x, _ in flags), *(x for _, x, _ in checks))])
        for (_, error), is_set in zip(flags, found, strict=False):
            if is_set:
                raise error()
        for (what, _, tolerance), difference in zip(checks, found[len(flags) :], strict=True):
            if difference > tolerance:
                raise ReplayError(
                    f"{what} differs between the two passes by {difference:.3g} of its norm "
                    f"(replay_tolerance is {tolerance:g}). {_REMEDY}"
                )

    def _tolerance_for(self, x: Tensor) -> float:
        if self._tolerance != "auto":
            return float(self._tolerance or 0)
        return rounding(x, self._narrow_dtypes)


def rounding(x: Tensor, narrow_dtypes: Iterable[Any] = ()) -> float:
    """The relative difference that rounding alone can make in `x`."""
    dtypes = [x.dtype, *narrow_dtypes]
    if x.dtype != torch.float64:
        dtypes.append(_float32_products())
        if torch.is_autocast_enabled(x.device.type):
            dtypes.append(torch.get_autocast_dtype(x.device.type))
    return max(_AUTO.get(dtype, _AUTO[torch.bfloat16]) for dtype in dtypes)


def _float32_products() -> torch.dtype:
    """The dtype with as many digits as they have. TF32 has float16's."""
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # it was lowered through `fp32_precision`, which this getter refuses
        precision = "high"
    return {"highest": torch.float32, "high": torch.float16}.get(precision, torch.bfloat16)


def _recent_dtypes(outputs: Iterable[Tensor]) -> set[torch.dtype]:
    """What the last operations gave and saved, which shows an autocast inside forward."""
    nodes = list(itertools.islice(nodes_behind(outputs), _INSPECTED_NODES))
    results = {dtype for node in nodes for dtype in private.result_dtypes(node)}
    return results | {x.dtype for x in saved_tensors(nodes)}
