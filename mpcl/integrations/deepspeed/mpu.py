"""Megatron's process groups in the form that `deepspeed.initialize(mpu=...)` expects."""

from typing import Any

from mpcl.extras import needs_extra


class MegatronMpu:
    """Tells DeepSpeed of Megatron's groups, for a model with Megatron's tensor-parallel layers.

    It is `megatron.core.parallel_state`, plus the two functions that DeepSpeed misses in it. Make
    it after `initialize_model_parallel`. The adapters then use Megatron's data-parallel group. A
    loss that you call yourself needs `group=engine.mpu.get_data_parallel_group`.

    Examples:
        ```python
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
        engine, *_ = deepspeed.initialize(model=model, config=config, mpu=MegatronMpu())
        ```
    """

    def __init__(self) -> None:
        with needs_extra("megatron"):
            from megatron.core import parallel_state

        if not parallel_state.is_initialized():
            raise ValueError(
                "Megatron has no groups yet. Call parallel_state.initialize_model_parallel first."
            )
        for name in ("pipeline_model_parallel", "context_parallel"):
            if getattr(parallel_state, f"get_{name}_world_size")() > 1:
                raise ValueError(
                    f"DeepSpeed's engine does not run Megatron's {name.replace('_', ' ')}ism. "
                    f"Set {name}_size=1, or use mpcl.integrations.megatron."
                )
        self._state = parallel_state

    def get_model_parallel_world_size(self) -> int:
        return self._state.get_model_parallel_group().size()

    def get_model_parallel_rank(self) -> int:
        return self._state.get_model_parallel_group().rank()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._state, name)
