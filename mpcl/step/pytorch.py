"""The step in plain PyTorch, under DDP and under FSDP2."""

import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mpcl.comm import Span, all_max, resolve
from mpcl.step.chunks import ChunkEngine, Outputs
from mpcl.step.ddp import Replicas, wrappers_around
from mpcl.step.fsdp import Shards
from mpcl.step.half_sums import HalfSums
from mpcl.step.keep import Keep
from mpcl.step.objective import LossLike
from mpcl.step.replay_check import ReplayTolerance
from mpcl.step.step import Step


def cached_backward(
    model: nn.Module,
    loss: LossLike,
    chunks: Iterable[Any],
    *,
    keep: Keep = 0,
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
        keep: how many chunks keep their graph, and so run forward only once: a count, "all", or
            a size such as "12GiB" for their activations.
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
    engine = PyTorchEngine(model, loss, chunks, once, outputs, scaler)
    return engine.run(loss, keep, replay_tolerance).value


class PyTorchEngine(ChunkEngine):
    def __init__(
        self,
        model: nn.Module,
        loss: LossLike,
        chunks: Iterable[Any],
        once: Iterable[Any],
        outputs: Outputs,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self.shards, self._scaler = Shards(model), scaler
        units, wrappers = self.shards.units, _find_ddp(model, _may_be_wrapped(loss))
        self._replicas, self._half_sums = Replicas(wrappers), HalfSums(model.parameters())
        self.averages, self.pads = False, self._replicas.records_graph
        if wrappers:
            self.group, self.averages = wrappers[0].process_group, not wrappers[0]._comm_hooks
        elif units:
            self.group, self.averages = self.shards.group(), units[0].gradient_divide_factor is None
        super().__init__(model, chunks, once, outputs)
        if units:
            self.run_in_lockstep()
            root = getattr(model, "_orig_mod", model)
            self.sharded_root = root if root in self.shards.roots else None
        # As they are now: FSDP2 swaps them for whole ones during the step.
        self._parameters = [p for owner in (model, *wrappers) for p in owner.parameters()]

    def watching(self) -> AbstractContextManager[None]:
        return self.shards.watching(self.note_collective, skip=self.sharded_root)

    def first_pass(self, step: Step) -> None:
        self._replicas.begin()
        with self._replicas.deferring():
            super().first_pass(step)

    def second_pass(self, step: Step) -> None:
        with self._replicas.deferring():
            super().second_pass(step)
        self._replicas.end(failed=False)

    def backward(self, step: Step, surrogate: Tensor | None, is_last: bool) -> None:
        def run(value: Tensor | None = surrogate) -> None:
            if value is not None:
                (self._scaler.scale(value) if self._scaler else value).backward()
                self.shards.reduce_leftovers()

        replicas = self._replicas
        self._half_sums.before_backward(is_last)
        if replicas.is_static and (is_last or replicas.records_graph):
            # No placeholder can repeat a static graph, so a failed rank must be heard first.
            step.conclude() if is_last else step.meet()
            replicas.reduce_static(step.value if surrogate is None else surrogate, run)
        elif is_last:
            replicas.reduce(run)
        else:
            run()

    def loss_scale(self) -> float:
        return self._scaler.get_scale() if self._scaler else 1.0

    def reduced_parameters(self) -> Sequence[Tensor]:
        return [] if self.group is None else self._parameters

    def device(self) -> torch.device:
        # FSDP2 may keep its shards on the host.
        return self.shards.units[0].device if self.shards.units else super().device()

    def dtypes(self) -> set[torch.dtype]:
        return super().dtypes() | {unit.mp_policy.param_dtype for unit in self.shards.units}

    def numbers(self) -> dict[str, float]:
        unused = {*self._replicas.unused, *self.shards.unused()}
        self._is_used = [parameter not in unused for parameter in self._parameters]
        return super().numbers() | {"used": zlib.crc32(bytes(self._is_used))}

    def finish(self, numbers: Mapping[str, Span]) -> None:
        """A parameter that no rank used keeps `grad=None`, or weight decay would change it."""
        super().finish(numbers)
        is_used = self._is_used
        if numbers["used"].varies:
            peers = resolve(self.group)
            flags = torch.tensor(is_used, dtype=torch.int64, device=peers.device(self.device()))
            is_used = all_max(peers, flags).tolist()
        for parameter, used in zip(self._parameters, is_used, strict=True):
            if not used:
                parameter.grad = None

    def abandon(self) -> None:
        self._replicas.end(failed=True)
        self.shards.abandon()


def _may_be_wrapped(loss: LossLike) -> bool:
    """With a local loss, a rank may use the bare module on its own."""
    return getattr(getattr(loss, "options", None), "group", None) != "local"


def _find_ddp(model: nn.Module, may_be_wrapped: bool) -> list[DistributedDataParallel]:
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if any(isinstance(module, getattr(composable, "DDP", ())) for module in model.modules()):
        raise ValueError(
            "cached_backward does not support the composable replicate(). "
            "Wrap the model in torch.nn.parallel.DistributedDataParallel."
        )
    inside = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    looks_around = may_be_wrapped and not inside
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    if engine and (isinstance(model, engine) or (looks_around and wrappers_around(model, engine))):
        raise ValueError(
            "the model is a DeepSpeed engine, or a part of one. "
            "Use mpcl.integrations.deepspeed.cached_backward, and pass the engine."
        )
    around = wrappers_around(model, DistributedDataParallel) if looks_around else []
    if len(around) > 1:
        raise ValueError(
            "the model is a part of several DistributedDataParallel modules. "
            "Pass the one that is to reduce its gradients."
        )
    return inside or around
