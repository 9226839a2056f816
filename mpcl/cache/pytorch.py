"""The two-pass step in plain PyTorch, under DDP and under FSDP2."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mpcl.cache.chunks import ChunkRunner
from mpcl.cache.step import LossLike, ReplayTolerance, TwoPassStep
from mpcl.comm import GroupLike


def cached_backward(
    model: nn.Module,
    loss: LossLike,
    chunks: Iterable[Any],
    *,
    scaler: torch.amp.GradScaler | None = None,
    replay_tolerance: ReplayTolerance = "auto",
) -> Tensor:
    """Add the gradient of the loss of all ranks' chunks to `.grad`, one chunk at a time.

    This is gradient caching (Gao et al., 2021, arXiv:2101.06983). It returns the detached loss.

    Args:
        model: maps a chunk to the loss's arguments, as a tuple or a dict by name. It may be, or
            hold, DDP and FSDP2 modules, whose group a loss's `group=None` then stands for.
        loss: an mpcl loss, or a callable that takes a list of chunks' values for each argument.
        chunks: each is run as `model(*tuple)`, `model(**dict)` or `model(anything_else)`. Ranks
            may hold different numbers of them, but at least one.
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
    deepspeed = sys.modules.get("deepspeed")
    if isinstance(model, getattr(deepspeed, "DeepSpeedEngine", ())):
        raise ValueError(
            "the model is a DeepSpeed engine. Use mpcl.integrations.deepspeed.cached_backward."
        )
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if any(isinstance(module, getattr(composable, "DDP", ())) for module in model.modules()):
        raise ValueError(
            "cached_backward does not support the composable replicate(). "
            "Wrap the model in torch.nn.parallel.DistributedDataParallel."
        )
    return _PyTorchRunner(model, loss, scaler, replay_tolerance).run(chunks)


class _PyTorchRunner(ChunkRunner):
    def __init__(
        self,
        model: nn.Module,
        loss: LossLike,
        scaler: torch.amp.GradScaler | None,
        replay_tolerance: ReplayTolerance,
    ) -> None:
        self._ddps = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        self._scaler = scaler
        self._shards = shards = _fsdp_parameter_groups(model)
        self.forward_communicates = bool(shards)
        # DDP records a static graph in its first backward, which fails under `no_sync`.
        self.backward_communicates = any(
            ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued
            for ddp in self._ddps
        )
        group: GroupLike = None
        averages = False
        if self._ddps:
            group, averages = self._ddps[0].process_group, not self._ddps[0]._comm_hooks
        elif shards:
            group, averages = _fsdp_group(shards), shards[0].gradient_divide_factor is None
        # A wrapper reduces only the gradients that come through its own forward.
        self._reduced = [] if group is None else list(model.parameters())
        dtypes = {parameter.dtype for parameter in model.parameters()}
        step = TwoPassStep(
            loss,
            group=group,
            replay_tolerance=replay_tolerance,
            engine_averages=averages,
            model_dtypes=dtypes | {shard.mp_policy.param_dtype for shard in shards},
        )
        super().__init__(model, step, [group or step.peers().group or "local"])

    def run(self, chunks: Iterable[Any]) -> Tensor:
        try:
            return super().run(chunks)
        except Exception:
            for ddp in self._ddps:
                # It may be waiting for a backward that will not come.
                ddp.reducer._reset_state()
                ddp.require_forward_param_sync = True
            # Left whole, a module would hide its sharded gradients from `zero_grad`.
            for shard in self._shards:
                shard.reshard()
            raise

    def begin(self) -> None:
        # Left to DDP's first forward, the broadcast would be undone with the first pass.
        for ddp in self._ddps:
            if ddp.will_sync_module_buffers():
                ddp._sync_buffers()
            ddp.require_forward_param_sync = False

    def solve(self) -> None:
        scale = self._scaler.get_scale() if self._scaler else 1.0
        self.step.solve(loss_scale=scale, own_parameters_except=self._reduced)

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if not (is_last or self.backward_communicates):
                for ddp in self._ddps:
                    stack.enter_context(ddp.no_sync())
            for ddp in self._ddps:
                ddp.require_forward_param_sync = False
            yield

    def backward(self, surrogate: Tensor, is_last: bool) -> None:
        (self._scaler.scale(surrogate) if self._scaler else surrogate).backward()


def _fsdp_parameter_groups(model: nn.Module) -> list[Any]:
    # A program that uses FSDP has imported it, and the others need not wait for that.
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    groups: list[Any] = []
    for module in model.modules():
        if isinstance(module, fsdp.FullyShardedDataParallel):
            raise ValueError(
                "cached_backward does not support FullyShardedDataParallel. "
                "Shard the model with torch.distributed.fsdp.fully_shard."
            )
        if isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            several = getattr(state, "_fsdp_param_groups", None)  # older torch has at most one
            groups += [state._fsdp_param_group] if several is None else several
    return [group for group in groups if group is not None]


def _fsdp_group(shards: list[Any]) -> GroupLike:
    # Experts may be sharded over fewer ranks than hold the batch.
    mesh = max((shard.mesh_info.mesh for shard in shards), key=lambda mesh: mesh.size())
    if mesh.ndim == 1:
        return mesh.get_group()
    return dist.group.WORLD if mesh.size() == dist.get_world_size() else mesh._flatten().get_group()
