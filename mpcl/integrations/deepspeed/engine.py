"""What both adapters need to know of an engine, and the settings that they refuse."""

import sys
import warnings
from collections.abc import Mapping
from weakref import WeakSet

import torch
from deepspeed import DeepSpeedEngine, checkpointing
from torch import Tensor

from mpcl.step import Engine
from mpcl.step.state import Tracker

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


class EngineView(Engine):
    """What the step asks of either kind of DeepSpeed engine."""

    engine: DeepSpeedEngine

    def describe(self, engine: DeepSpeedEngine) -> None:
        self.engine, self.group = engine, engine.data_parallel_group
        self.model_axes = [engine.mpu.get_model_parallel_group()] if engine.mpu else []
        if engine.get_data_types()[1] == torch.bfloat16:
            self.float32_sums_remedy = 'Set "data_types": {"grad_accum_dtype": "fp32"}'

    def loss_scale(self) -> float:
        if self.engine.torch_autocast_z0_gradscaler:
            return self.engine.torch_autocast_z0_gradscaler.get_scale()
        return float(getattr(self.engine.optimizer, "loss_scale", 1.0))

    def trackers(self) -> list[Tracker]:
        megatron = sys.modules.get("megatron.core.tensor_parallel.random")
        found = [
            checkpointing.get_cuda_rng_tracker(),
            getattr(megatron, "_CUDA_RNG_STATE_TRACKER", None),
        ]
        return [tracker for tracker in found if tracker is not None and tracker.get_states()]

    def device(self) -> torch.device:
        return torch.device(self.engine.device)

    def dtypes(self) -> set[torch.dtype]:
        autocasts = self.engine.torch_autocast_enabled()
        return super().dtypes() | ({self.engine.torch_autocast_dtype()} if autocasts else set())


def log_stats(engine: DeepSpeedEngine, stats: Mapping[str, Tensor]) -> None:
    if engine.monitor.enabled and engine.global_rank == 0:
        engine.monitor.write_events(
            [
                (f"Train/Samples/{name}", x.item(), engine.global_samples)
                for name, x in stats.items()
            ]
        )
