"""A DeepSpeed engine as one of several towers, each on ranks of its own."""

import math
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine, get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from mpcl.comm import handshake, resolve
from mpcl.integrations.deepspeed import private
from mpcl.integrations.deepspeed.engine import loss_scale
from mpcl.step.output import tensors_of
from mpcl.step.towers import SeparateTowers
from mpcl.validation import whole

_is_saving = ContextVar("mpcl_is_saving_tower", default=False)


class TowerMpu:
    """Deals the world's ranks to the towers, in order, for `deepspeed.initialize(mpu=...)`.

    All ranks make it together. Its attribute `tower` is the index of this rank's tower.

    Args:
        *sizes: How many ranks each tower gets.

    Examples:
        ```python
        mpu = TowerMpu(6, 2)  # on eight ranks
        model = ImageTower() if mpu.tower == 0 else TextTower()
        engine, *_ = deepspeed.initialize(model=model, config=config, mpu=mpu)
        ```
    """

    def __init__(self, *sizes: int) -> None:
        starts = [0, *accumulate(whole("each size", size, 1) for size in sizes)]
        if starts[-1] != dist.get_world_size():
            raise ValueError(
                f"the towers take {starts[-1]} ranks, but the job has {dist.get_world_size()}."
            )
        towers = [list(range(*x)) for x in pairwise(starts)]
        self.tower = next(i for i, ranks in enumerate(towers) if dist.get_rank() in ranks)
        self._replicas, _ = dist.new_subgroups_by_enumeration(towers)
        self._alone, _ = dist.new_subgroups(1)

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self._replicas

    def get_data_parallel_world_size(self) -> int:
        return self._replicas.size()

    def get_data_parallel_rank(self) -> int:
        return self._replicas.rank()

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self._alone

    def get_model_parallel_world_size(self) -> int:
        return 1

    def get_model_parallel_rank(self) -> int:
        return 0


def as_tower(engine: DeepSpeedEngine) -> AbstractContextManager[None]:
    """A context for your own forwards of a tower under ZeRO 3, as in an evaluation.

    Stage 3 would otherwise wait for the other towers, and expect them to run the same modules.
    `cached_backward` enters it by itself.

    Args:
        engine: The engine of this rank's tower.

    Examples:
        ```python
        with as_tower(engine), torch.no_grad():
            value = towers(**engine(batch))
        ```
    """
    replicas, device = resolve(engine.data_parallel_group), torch.device(engine.device)

    def compare(order: list[int]) -> None:
        handshake(replicas, "ZeRO 3", settings={"the order of the modules": order}, device=device)

    return private.comparing_traces_by(compare)


def clipping_together(
    engine: DeepSpeedEngine, towers: SeparateTowers
) -> AbstractContextManager[None]:
    """A context in which `engine.step()` applies `gradient_clipping` to the norm of all towers.

    It needs ZeRO's own optimizer. Stage 0 lacks that, and so does stage 1 with bfloat16 and float32
    sums.

    Args:
        engine: The engine of this rank's tower.
        towers: The loss that joins the towers.

    Examples:
        ```python
        with clipping_together(engine, towers):
            engine.step()
        ```
    """
    if not engine.zero_optimization() or isinstance(engine.optimizer, BF16_Optimizer):
        towers.refuse_norm(
            "clipping_together needs ZeRO's own optimizer, which stage 0 lacks, as does stage 1 "
            'with bfloat16 and float32 sums. Set "zero_optimization": {"stage": 2}.'
        )
    return towers.replacing_norm(engine.optimizer, private.norm_method(engine), loss_scale(engine))


def save_tower(engine: DeepSpeedEngine, folder: str | Path, name: str, **options: Any) -> None:
    """Save each tower into a subfolder of its own, in place of `engine.save_checkpoint`.

    Every rank calls it. A plain save is refused, as the towers' files would overwrite each other.

    Args:
        engine: The engine of this rank's tower.
        folder: The checkpoint's folder, the same for all towers.
        name: The name of this tower's subfolder.
        **options: Further arguments of `engine.save_checkpoint`.

    Examples:
        ```python
        save_tower(engine, "runs/towers", ["image", "text"][mpu.tower])
        ```
    """
    token = _is_saving.set(True)
    try:
        engine.save_checkpoint(str(Path(folder, name)), **options)
    finally:
        _is_saving.reset(token)


def load_tower(
    engine: DeepSpeedEngine, folder: str | Path, name: str, tag: str | None = None, **options: Any
) -> tuple[str | None, dict[str, Any] | None]:
    """Load what `save_tower` has written, in place of `engine.load_checkpoint`.

    The other arguments are those of [`save_tower`][].

    Args:
        tag: The checkpoint's tag, by default the latest.
        **options: Further arguments of `engine.load_checkpoint`.

    Returns:
        What `engine.load_checkpoint` returns, or `(None, None)` if there is no latest checkpoint.

    Examples:
        ```python
        path, client_state = load_tower(engine, "runs/towers", ["image", "text"][mpu.tower])
        ```
    """
    if tag is None:
        # Only rank 0 writes the file, once every tower has saved.
        if (latest := next(Path(folder).glob("*/latest"), None)) is None:
            return None, None
        tag = latest.read_text().strip()
    if not Path(folder, name, tag).is_dir():
        raise FileNotFoundError(f"{folder} has no checkpoint {tag} of a tower named {name!r}.")
    return engine.load_checkpoint(str(Path(folder, name)), tag, **options)


def refuse_plain_saves(engine: DeepSpeedEngine) -> None:
    """All towers' files have the same names, and only rank 0's folder would get a `latest`."""
    if getattr(engine, "mpcl_is_tower", False):
        return
    save = engine.save_checkpoint

    def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
        if not _is_saving.get():
            raise ValueError(
                "separate towers would overwrite each other's checkpoints, or not find them again. "
                "Use save_tower(engine, folder, name) and load_tower, from "
                "mpcl.integrations.deepspeed."
            )
        return save(*args, **kwargs)

    engine.save_checkpoint, engine.mpcl_is_tower = save_checkpoint, True


def own_gradients(engine: DeepSpeedEngine) -> list[Tensor]:
    """Those that this rank's optimizer looks at for an overflow."""
    get_accelerator().synchronize()  # ZeRO reduces on a stream of its own
    optimizer, found = engine.optimizer, [p.grad for p in engine.module.parameters()]
    if engine.zero_optimization_stage() == 3:
        # Not the buffers themselves: a NaN in their padding would never be overwritten.
        buffers = optimizer.grad_partitions_flat_buffers.values()
        found += [x.norm(math.inf) for x in buffers if x.numel()]
    elif isinstance(optimizer, BF16_Optimizer):
        found += optimizer.fp32_groups_gradients_flat
    elif _offloads(engine):
        found.append(torch.tensor(math.nan if optimizer.local_overflow else 0.0))
    elif isinstance(optimizer, DeepSpeedZeroOptimizer):
        found += optimizer.averaged_gradients.values()
    return tensors_of(found)


def force_overflow(engine: DeepSpeedEngine) -> None:
    """Where `own_gradients` gave only stand-ins."""
    if engine.zero_optimization_stage() == 3:
        engine.optimizer.inf_or_nan_tracker.fill_(True)
    elif _offloads(engine):
        engine.optimizer.local_overflow = True


def _offloads(engine: DeepSpeedEngine) -> bool:
    return isinstance(engine.optimizer, DeepSpeedZeroOptimizer) and engine.optimizer.cpu_offload
