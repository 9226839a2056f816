"""The step under Hugging Face Accelerate: on one process, DDP, FSDP2 or DeepSpeed's ZeRO."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpcl.extras import needs_extra
from mpcl.step import Keep, LossLike, Outputs, ReplayTolerance, Step, sequential
from mpcl.step.pytorch import PyTorch

with needs_extra("accelerate"):
    from accelerate import Accelerator, DistributedType

__all__ = ["cached_backward"]

_AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}


def cached_backward(
    accelerator: Accelerator,
    model: nn.Module,
    loss: LossLike,
    chunks: Iterable[Any],
    *,
    keep: Keep = "auto",
    once: Iterable[Any] = (),
    outputs: Outputs = None,
    replay_tolerance: ReplayTolerance = "auto",
) -> Tensor:
    """Take the place of the forward, the loss and `accelerator.backward`, for the whole batch.

    Under `accelerator.accumulate` the calls are averaged, and each has negatives of its own. The
    other arguments, and the result, are those of [`mpcl.cached_backward`][].

    Tensor, context and sequence parallelism, Megatron-LM, XLA, `nn.DataParallel`, LOMO and FP8 with
    delayed scaling are refused, here and in mpcl's Hugging Face trainers.

    Args:
        accelerator: Your `Accelerator`.
        model: The model that `accelerator.prepare` returned. Any other is refused.

    Examples:
        ```python
        model, optimizer = accelerator.prepare(model, optimizer)
        microbatches = zip(images.split(16), texts.split(16))
        value = cached_backward(accelerator, model, mpcl.ClipLoss(), microbatches)
        optimizer.step()
        ```
    """
    weight = 1 / accelerator.gradient_accumulation_steps
    options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
    return run_step(accelerator, model, loss, chunks, once, outputs, weight, **options).value


def run_step(
    accelerator: Accelerator,
    model: nn.Module,
    loss: LossLike,
    chunks: Iterable[Any],
    once: Iterable[Any],
    outputs: Outputs,
    weight: float,
    *,
    is_last: bool = True,
    keep: Keep = "auto",
    replay_tolerance: ReplayTolerance = "auto",
) -> Step:
    """Adds `weight` times the loss's gradient.

    Args:
        is_last: False leaves DeepSpeed's optimizer step to a later call.
    """
    refuse_other_layouts(accelerator, model)
    engine: sequential.Engine
    if has_deepspeed := accelerator.distributed_type == DistributedType.DEEPSPEED:
        from mpcl.integrations.deepspeed.engine import log_stats
        from mpcl.integrations.deepspeed.zero import Zero

        engine = Zero(model)
        weight *= model.gradient_accumulation_steps()  # type: ignore[operator]
        steps = is_last and accelerator.sync_gradients
        model.set_gradient_accumulation_boundary(steps)  # type: ignore[operator]
    else:
        engine = PyTorch(model, accelerator.scaler)
        if accelerator.num_processes > 1 and engine.layout.group is None:
            raise ValueError(
                "nothing would reduce this model's gradients over the processes. "
                "Pass the model that accelerator.prepare returned."
            )
    # Accelerate puts its autocast inside the model's forward.
    engine.layout.dtypes = [*engine.layout.dtypes, autocast_dtype(accelerator)]
    options: Any = {"keep": keep, "replay_tolerance": replay_tolerance, "weight": weight}
    step = sequential.run_step(engine, loss, chunks, once, outputs, **options)
    if has_deepspeed:
        log_stats(model, step.stats)
        if steps:  # as `accelerator.backward` does: its optimizer's step is a no-op
            model.step()  # type: ignore[operator]
    return step


def autocast_dtype(accelerator: Accelerator) -> torch.dtype | None:
    return _AUTOCAST_DTYPES.get(accelerator.mixed_precision)


def refuse_other_layouts(accelerator: Accelerator, model: nn.Module) -> None:
    kind, layout = accelerator.distributed_type, accelerator.parallelism_config
    if kind in (DistributedType.MEGATRON_LM, DistributedType.XLA):
        raise ValueError(
            f"mpcl does not support Accelerate's {kind.value}. Use DDP, FSDP2 or DeepSpeed, or "
            "for Megatron mpcl.integrations.megatron."
        )
    if kind == DistributedType.DEEPSPEED and accelerator.num_processes != dist.get_world_size():
        raise ValueError(
            "without a GPU, Accelerate's DeepSpeed takes each process for the only one, and gives "
            "all the same data. On the CPU use DDP, or mpcl.integrations.deepspeed."
        )
    for axis in ("tp_size", "cp_size", "sp_size"):
        if getattr(layout, axis, 1) > 1:
            raise ValueError(
                f"under Accelerate mpcl takes every process for a replica, so with {axis}="
                f"{getattr(layout, axis)} rows would count twice. Set {axis}=1."
            )
    if isinstance(model, nn.DataParallel):
        raise ValueError(
            "nn.DataParallel cannot repeat its GPUs' random numbers. Start one process for each "
            "GPU, with torchrun or accelerate launch, or choose one with CUDA_VISIBLE_DEVICES."
        )
    recipe, is_fp8 = accelerator.te_recipe_handler, accelerator.mixed_precision == "fp8"
    if (
        is_fp8
        and accelerator.fp8_backend == "TE"
        and not (recipe and recipe.use_mxfp8_block_scaling)
    ):
        raise ValueError(
            "under Transformer Engine's delayed FP8 scaling each microbatch moves the scales, so "
            "the second pass would be quantised otherwise than the first. Pass "
            "TERecipeKwargs(use_mxfp8_block_scaling=True), or AORecipeKwargs(), which keep no "
            "history."
        )
    if accelerator.has_lomo_optimizer:
        raise ValueError(
            "LOMO steps within each backward, before the batch's gradient is whole. "
            "Use another optimizer."
        )
