"""What both adapters need to know of an engine, and the settings that they refuse."""

import sys
import warnings
from collections.abc import Mapping
from weakref import WeakSet

from deepspeed import DeepSpeedEngine, checkpointing
from torch import Tensor

from mpcl.cache import LossLike, ReplayTolerance, TwoPassStep
from mpcl.cache.state import Tracker
from mpcl.comm import GroupLike

_warned: WeakSet[DeepSpeedEngine] = WeakSet()


def check_engine(engine: DeepSpeedEngine) -> None:
    """Refuse the settings under which DeepSpeed gives a wrong gradient without an error.

    `cached_backward` and `PipelineLoss` call this. Call it yourself to use a loss directly.
    """
    if not isinstance(engine, DeepSpeedEngine):
        raise ValueError(
            f"engine must be what deepspeed.initialize returned; got {type(engine).__name__}."
        )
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
    if "gradient_clipping" not in engine._config._param_dict and engine not in _warned:
        _warned.add(engine)
        warnings.warn(
            'the DeepSpeed config has no "gradient_clipping", so gradients are clipped to a norm '
            f"of {engine.gradient_clipping():g}. Set it, to 0 for no clipping, to silence this.",
            stacklevel=3,
        )
    if clips_unwrapped_gradients(engine):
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


def new_step(engine: DeepSpeedEngine, loss: LossLike, tolerance: ReplayTolerance) -> TwoPassStep:
    dtypes = {parameter.dtype for parameter in engine.module.parameters()}
    if engine.torch_autocast_enabled():
        dtypes.add(engine.torch_autocast_dtype())
    group = engine.data_parallel_group
    return TwoPassStep(loss, group=group, replay_tolerance=tolerance, model_dtypes=dtypes)


def axes(engine: DeepSpeedEngine) -> list[GroupLike]:
    """The data-parallel group, and the group of the ranks that share one copy of the model."""
    model_parallel = engine.mpu.get_model_parallel_group() if engine.mpu else None
    return [engine.data_parallel_group, model_parallel or "local"]


def loss_scale(engine: DeepSpeedEngine) -> float:
    if engine.torch_autocast_z0_gradscaler:
        return engine.torch_autocast_z0_gradscaler.get_scale()
    return float(getattr(engine.optimizer, "loss_scale", 1.0))


def trackers() -> list[Tracker]:
    megatron = sys.modules.get("megatron.core.tensor_parallel.random")
    found = [
        checkpointing.get_cuda_rng_tracker(),
        getattr(megatron, "_CUDA_RNG_STATE_TRACKER", None),
    ]
    return [tracker for tracker in found if tracker is not None and tracker.get_states()]


def log_stats(engine: DeepSpeedEngine, stats: Mapping[str, Tensor]) -> None:
    if engine.monitor.enabled and engine.global_rank == 0:
        engine.monitor.write_events(
            [
                (f"Train/Samples/{name}", x.item(), engine.global_samples)
                for name, x in stats.items()
            ]
        )
