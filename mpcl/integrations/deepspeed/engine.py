"""What both adapters need to know of an engine, and the settings that they refuse."""

import warnings
from collections.abc import Mapping
from weakref import WeakSet

import torch
from deepspeed import DeepSpeedEngine, checkpointing
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import Tensor

from mpcl.integrations.deepspeed import private
from mpcl.step import Layout

_warned: WeakSet[DeepSpeedEngine] = WeakSet()


def check_engine(engine: DeepSpeedEngine) -> None:
    """Refuse the settings under which DeepSpeed gives a wrong gradient without an error.

    `cached_backward` and `PipelineLoss` call it. Call it once yourself if you use a loss directly.

    Args:
        engine: What `deepspeed.initialize` returned.

    Examples:
        ```python
        check_engine(engine)
        engine.backward(loss(*engine(images, texts)))
        ```
    """
    if not isinstance(engine, DeepSpeedEngine):
        raise ValueError(
            f"engine must be what deepspeed.initialize returned; got {type(engine).__name__}."
        )
    private.require_names(engine)
    stage = engine.zero_optimization_stage()
    if stage == 0 and engine.fp16_enabled():
        raise ValueError(
            "with fp16 at ZeRO stage 0, DeepSpeed divides the gradients by a loss scale that it "
            'never applied. Set "zero_optimization": {"stage": 1}, or use bf16.'
        )
    if stage == 1 and engine.zero_overlap_comm():
        raise ValueError(
            "with overlap_comm at ZeRO stage 1, DeepSpeed loses the gradient of any parameter that "
            'the last backward misses. Set "overlap_comm": false in "zero_optimization".'
        )
    if engine.sequence_parallel_size > 1:
        raise ValueError(
            "mpcl does not support DeepSpeed's sequence parallelism. Set sequence_parallel_size "
            "to 1, or use context parallelism through mpcl.integrations.megatron."
        )
    if "gradient_clipping" not in private.users_config(engine) and engine not in _warned:
        _warned.add(engine)
        warnings.warn(
            'the DeepSpeed config has no "gradient_clipping", so gradients are clipped to a norm '
            f"of {engine.gradient_clipping():g}. Set it, to 0 for no clipping, to silence this.",
            stacklevel=3,
        )
    # The Hugging Face Trainers give the engine a clipping that takes them.
    if clips_unwrapped_gradients(engine) and "clip_fp32_gradients" not in vars(engine):
        for name, parameter in engine.module.named_parameters():
            if parameter.requires_grad and parameter.ndim == 0:
                raise ValueError(
                    f"DeepSpeed's clipping at ZeRO stage 0 fails on {name}, which has no "
                    'dimensions. Give it the shape (1,), or set "gradient_clipping": 0.'
                )


def clips_unwrapped_gradients(engine: DeepSpeedEngine) -> bool:
    """Whether the engine itself clips, there being no optimizer of DeepSpeed's to do it."""
    wrapped = engine.fp16_enabled() or engine.bfloat16_enabled() or engine.zero_optimization()
    return engine.gradient_clipping() > 0 and not wrapped


def layout_of(engine: DeepSpeedEngine) -> Layout:
    trackers = (checkpointing.get_cuda_rng_tracker(), private.megatrons_tracker())
    layout = Layout(
        parts=[engine.module],
        device=torch.device(engine.device),
        group=engine.data_parallel_group,
        model_axes=[engine.mpu.get_model_parallel_group()] if engine.mpu else [],
        skips_overflow=bool(engine.fp16_enabled() or engine.torch_autocast_z0_gradscaler),
        engine_attributes=private.MODULE_ATTRIBUTES,
        trackers=[x for x in trackers if x is not None and x.get_states()],
        dtypes=[engine.torch_autocast_dtype()] if engine.torch_autocast_enabled() else [],
    )
    if engine.get_data_types()[1] == torch.bfloat16:
        layout.float32_sums_remedy = 'Set "data_types": {"grad_accum_dtype": "fp32"}'
    if loss_scale(engine) != 1:
        layout.outside_problem = "DeepSpeed would leave the loss scale in its gradient"
    return layout


def loss_scale(engine: DeepSpeedEngine) -> float:
    if engine.torch_autocast_z0_gradscaler:
        return engine.torch_autocast_z0_gradscaler.get_scale()
    return float(getattr(engine.optimizer, "loss_scale", 1.0))


def replicated_gradients(engine: DeepSpeedEngine) -> dict[str, Tensor | None]:
    """After a reduction. ZeRO keeps its gradients in shards, and so has none to compare."""
    if engine.zero_optimization() or isinstance(engine.optimizer, BF16_Optimizer):
        return {}
    parameters = engine.module.named_parameters()
    return {name: p.grad for name, p in parameters if p.requires_grad and not is_moe_param(p)}


def log_stats(engine: DeepSpeedEngine, stats: Mapping[str, Tensor]) -> None:
    if engine.monitor.enabled and engine.global_rank == 0:
        engine.monitor.write_events(
            [
                (f"Train/Samples/{name}", x.item(), engine.global_samples)
                for name, x in stats.items()
            ]
        )
