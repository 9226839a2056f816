"""The step in plain PyTorch, under DDP and under FSDP2."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.comm import Span
from mpcl.step import private
from mpcl.step.keep import Keep
from mpcl.step.layout import Key, Layout
from mpcl.step.objective import LossLike
from mpcl.step.output import Outputs
from mpcl.step.replay import ReplayTolerance
from mpcl.step.replicas import highest
from mpcl.step.sequential import Engine, run_step
from mpcl.step.step import Step
from mpcl.step.wrappers import Replicas, Shards

# In half precision `.grad` takes this many terms before it is moved to the total.
_TERMS = 8
# What DeepSpeed's optimizers leave on a parameter.
_DEEPSPEED_MARKS = frozenset(["ds_id", "param_idx_in_group", "_hp_mapping"])


def cached_backward(
    model: nn.Module,
    loss: LossLike,
    chunks: Iterable[Any],
    *,
    keep: Keep = "auto",
    once: Iterable[Any] = (),
    outputs: Outputs = None,
    scaler: torch.amp.GradScaler | None = None,
    replay_tolerance: ReplayTolerance = "auto",
) -> Tensor:
    """Add the gradient of the loss of all ranks' chunks to `.grad`, one chunk at a time.

    This is gradient caching (Gao et al., 2021, arXiv:2101.06983). It returns the detached loss.

    Args:
        model: maps a chunk to some or all of the loss's arguments, as a tuple or a dict by name.
            It may be, or hold, DDP and FSDP2 modules, whose group `group=None` then stands for.
        loss: an mpcl loss, a `whole_batch` function, or a callable that takes a list of chunks'
            values for each argument.
        chunks: each is run as `model(*tuple)`, `model(**dict)` or `model(anything_else)`. Ranks
            may hold different numbers of them, but at least one.
        keep: how many chunks keep their graph, and so run forward only once: "auto" for as many
            as memory safely allows, a count, "all", or a size such as "12GiB".
        once: chunks that give only the loss's first argument, SigLIP's images or a retrieval
            loss's queries. Each runs forward and backward once, and keeps nothing.
        outputs: maps `(what the model returned, the chunk)` to the loss's arguments.
        scaler: multiplies the gradients by its scale, as `scaler.scale(loss).backward()` does.
        replay_tolerance: the relative difference between the passes that raises `ReplayError`.

    Example:
        >>> import mpcl
        >>> class Towers(nn.Linear):
        ...     def forward(self, images, texts):
        ...         return super().forward(images), super().forward(texts), 10.0
        >>> model, pairs = Towers(4, 2), torch.randn(2, 8, 4)
        >>> chunks = zip(pairs[0].split(2), pairs[1].split(2))
        >>> value = cached_backward(model, mpcl.ClipLoss(), chunks)
        >>> torch.allclose(value, mpcl.ClipLoss()(*model(*pairs)))
        True
    """
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model must be an nn.Module; got {type(model).__name__}. Wrap the towers in one, so "
            "that their buffers and their DDP or FSDP2 wrappers can be found."
        )
    engine = PyTorch(model, scaler)
    options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
    return run_step(engine, loss, chunks, once, outputs, **options).value


class PyTorch(Engine):
    def __init__(self, model: nn.Module, scaler: torch.amp.GradScaler | None) -> None:
        _refuse_deepspeed(model)
        self._shards, self._replicas = shards, replicas = Shards(model), Replicas(model)
        # As they are now: FSDP2 swaps them for whole ones during the step.
        self._parameters = dict(model.named_parameters())
        self._scaler, self._half_sums = scaler, _HalfSums(self._parameters.values())
        self._orders: dict[Key, list[Any]] = {}
        devices = (parameter.device for parameter in self._parameters.values())
        layout = Layout(
            parts=[model],
            device=next(devices, torch.device("cpu")),
            pads=replicas.records_graph,
            averages=False,
            skips_overflow=scaler is not None and scaler.is_enabled(),
            reduced=[*replicas.parameters(), *shards.parameters()],
            outside_kinds=(Tensor,),
            loss_may_learn=True,
            may_switch=not (shards.units or replicas.is_static),
        )
        if shards.units:
            layout.group = shards.group()
            layout.averages = shards.units[0].gradient_divide_factor is None
            # It may keep its shards on the host.
            layout.device, layout.stored = shards.units[0].device, self._parameters
            layout.dtypes = {unit.mp_policy.param_dtype for unit in shards.units}
        if replicas.wrappers:
            layout.group = replicas.wrappers[0].process_group
            layout.averages = not private.has_comm_hook(replicas.wrappers[0])
        super().__init__(model, layout)
        if shards.units:
            self.run_in_lockstep()
            root = private.uncompiled(model)
            self.sharded_root = root if root in shards.roots else None

    @contextmanager
    def running(self, step: Step) -> Iterator[None]:
        with self._replicas.deferring(), self._shards.watching(self.collectives, self.sharded_root):
            yield

    def loss_scale(self) -> float:
        return self._scaler.get_scale() if self._scaler else 1.0

    def after_first_forward(self, key: Key) -> None:
        self._orders[key] = self._shards.take_forward_order()

    def before_backward(self, key: Key, is_kept: bool) -> None:
        private.repeat_forward_order(self._orders[key] if is_kept else ())

    def backward(self, step: Step, surrogate: Tensor | None, is_last: bool) -> None:
        replicas, shards = self._replicas, self._shards
        if surrogate is None and self.sharded_root is not None and shards.units:
            surrogate = shards.placeholder(self.sharded_root)

        def run(value: Tensor | None = surrogate) -> None:
            if value is not None:
                (self._scaler.scale(value) if self._scaler else value).backward()
                shards.reduce_leftovers()

        self._half_sums.before_backward(is_last)
        if replicas.is_static and (is_last or replicas.records_graph):
            # No placeholder can repeat a static graph, so a failed rank must be heard first.
            step.meet()
            replicas.reduce_static(step.value if surrogate is None else surrogate, run)
        elif is_last:
            replicas.reduce(run)
        else:
            run()
        if is_last:
            shards.reshard()
            step.checks.strays.ignore(shards.wholes())
            with step.faults.recording():
                shards.check()

    def own_rows_parameters(self) -> Iterable[Tensor]:
        return [*self._parameters.values(), *self._shards.wholes(experts=False)]

    def numbers(self) -> dict[str, float]:
        unused = {*self._replicas.unused, *self._shards.unused()}
        self._is_used = [int(p not in unused) for p in self.layout.reduced or ()]
        return {"used": zlib.crc32(bytes(self._is_used))}

    def finish(self, step: Step, spans: Mapping[str, Span]) -> Mapping[str, Tensor | None]:
        """A parameter that no rank used keeps `grad=None`, or weight decay would change it."""
        is_used = self._is_used
        if spans["used"].varies:
            is_used = highest(step.replicas, is_used, self.layout.device)
        for parameter, used in zip(self.layout.reduced or (), is_used, strict=True):
            if not used:
                parameter.grad = None
        replicated = set(self._replicas.replicated() if step.checks.audits else ())
        return {name: p.grad for name, p in self._parameters.items() if p in replicated}


def _refuse_deepspeed(model: nn.Module) -> None:
    is_engine = any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)
    if is_engine or any(not _DEEPSPEED_MARKS.isdisjoint(vars(p)) for p in model.parameters()):
        raise ValueError(
            "the model is a DeepSpeed engine, or a part of one. "
            "Use mpcl.integrations.deepspeed.cached_backward, and pass the engine."
        )


class _HalfSums:
    """Adds up many chunks' gradients in half precision without losing the small terms.

    It is Kahan's summation, with `.grad` as the compensation, and costs one more copy of it.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [p for p in parameters if p.dtype.itemsize == 2]
        self._totals: dict[Tensor, Tensor] = {}
        self._terms = 0

    @torch.no_grad()
    def before_backward(self, is_last: bool) -> None:
        if is_last:  # whose gradient is reduced as it comes
            while self._totals:
                parameter, total = self._totals.popitem()
                assert parameter.grad is not None
                parameter.grad += total
        elif self._terms and self._terms % _TERMS == 0:
            for parameter in self._parameters:
                if (grad := parameter.grad) is not None and not grad.is_sparse:
                    old = self._totals.get(parameter, 0)
                    self._totals[parameter] = new = old + grad
                    grad -= new - old
        self._terms += 1
