"""DeepSpeed's private names."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from deepspeed import DeepSpeedEngine, PipelineEngine
from deepspeed.runtime.zero import partitioned_param_coordinator
from deepspeed.runtime.zero.stage_1_and_2 import INITIAL_MICRO_STEP_ID, DeepSpeedZeroOptimizer
from torch import Tensor

from mpcl.extras import require
from mpcl.step import patched

ENGINE_NAMES = "_backward_prologue _config _is_gradient_accumulation_boundary"
PIPELINE_NAMES = """
    _INSTRUCTION_MAP _exec_schedule _inference_schedule
    _reentrant_activation_checkpointing
"""
# Of the optimizer of stages 1 and 2.
OPTIMIZER_NAMES = "_fill_param_grad_accum_attribute _release_preflattened_grad_buffers"
OFFLOAD_NAMES = """
    _offload_accumulated_param_ids _offload_partition_only_param_ids _offload_unpublished_param_ids
"""
# Of stage 3's coordinator: its place in its trace, and the parameters that it has yet to fetch.
_PLACE, _QUEUE = (f"_PartitionedParameterCoordinator__{x}" for x in ("step_id", "param_queue"))
# What stage 3 keeps on each module about its parameters.
MODULE_ATTRIBUTES = ("_external_params", "ds_recompute_parameters")


def require_names(engine: DeepSpeedEngine) -> None:
    require("deepspeed", engine, ENGINE_NAMES)
    require("deepspeed", engine._config, "_param_dict")
    if isinstance(engine, PipelineEngine):
        require("deepspeed", engine, PIPELINE_NAMES)
    if isinstance(optimizer := engine.optimizer, DeepSpeedZeroOptimizer):
        require("deepspeed", optimizer, OPTIMIZER_NAMES + OFFLOAD_NAMES * optimizer.cpu_offload)
    if engine.zero_optimization_stage() == 3:
        require(
            "deepspeed", optimizer.parameter_offload.get_param_coordinator(), f"{_PLACE} {_QUEUE}"
        )


def users_config(engine: DeepSpeedEngine) -> Mapping[str, Any]:
    return engine._config._param_dict


def forced_boundary(engine: DeepSpeedEngine) -> bool | None:
    """What `set_gradient_accumulation_boundary` was last given."""
    return engine._is_gradient_accumulation_boundary


def begin_backward(engine: DeepSpeedEngine) -> None:
    engine._backward_prologue()


def accumulate_gradient(optimizer: Any, parameter: Tensor) -> None:
    optimizer._fill_param_grad_accum_attribute(parameter)


def drop_reduced_gradients(optimizer: Any) -> None:
    optimizer.micro_step_id = INITIAL_MICRO_STEP_ID
    optimizer._release_preflattened_grad_buffers()
    for sums in (optimizer.averaged_gradients, optimizer.all_grad_tensors):
        sums.update(dict.fromkeys(sums))
    if optimizer.cpu_offload:
        optimizer.reset_cpu_buffers()
        for name in OFFLOAD_NAMES.split():
            getattr(optimizer, name).clear()


def norm_method(engine: DeepSpeedEngine) -> str:
    """The optimizer's, which gives the scaled norm, or under stage 3 a list of its parts."""
    name = "_get_norm_groups" if engine.zero_optimization_stage() == 3 else "scaled_global_norm"
    require("deepspeed", engine.optimizer, name)
    return name


def comparing_traces_by(compare: Callable[[list[int]], None]) -> Any:
    """A context. Stage 3 compares the order of its modules with that on the world's rank 0."""
    name = "assert_ints_same_as_other_ranks"
    require("deepspeed", partitioned_param_coordinator, name)
    return patched(partitioned_param_coordinator, name, compare)


def repeat_forward_order(engine: DeepSpeedEngine, modules: Sequence[Any]) -> None:
    """Stage 3 prefetches by a trace of one forward and its backward. This walks it through the
    forward's part, and gathers nothing.
    """
    coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
    coordinator.reset_step()
    for place, module in enumerate(modules):
        coordinator.trace_prologue(module)
        if coordinator.is_record_trace():
            coordinator.record_module(module)
        setattr(coordinator, _PLACE, place + 1)
    queue = getattr(coordinator, _QUEUE)
    while queue and queue[0].step_id_last_used_at < len(modules):
        queue.popleft()


def megatrons_tracker() -> Any:
    """Or None. A DeepSpeed model may be made of Megatron's tensor-parallel layers."""
    if (module := sys.modules.get("megatron.core.tensor_parallel.random")) is None:
        return None
    require("megatron-core", module, "_CUDA_RNG_STATE_TRACKER")
    return module._CUDA_RNG_STATE_TRACKER


def run_forward_only(engine: PipelineEngine, microbatches: int) -> None:
    """Not `eval_batch`, which would turn dropout off and log a loss that is not known yet."""
    engine.reset_activation_shape()
    engine._compute_loss = True
    engine._exec_schedule(engine._inference_schedule(microbatches))


def checkpoints_reentrantly(engine: PipelineEngine) -> bool:
    return engine._reentrant_activation_checkpointing()


@contextmanager
def wrapping_instructions(
    engine: PipelineEngine, wrappers: Mapping[type, Callable[..., None]]
) -> Iterator[None]:
    """Each wrapper gets a function that runs the engine's own instruction, and its keywords."""
    own = engine._INSTRUCTION_MAP

    def wrapped(kind: type) -> Callable[..., None]:
        return lambda _, **kwargs: wrappers[kind](lambda: own[kind](engine, **kwargs), **kwargs)

    with patched(engine, "_INSTRUCTION_MAP", own | {kind: wrapped(kind) for kind in wrappers}):
        yield
