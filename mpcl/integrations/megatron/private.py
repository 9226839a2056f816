"""Megatron's private names, and those that differ between its versions.

mpcl knows 0.16.1 and 0.21.0. A newer version must have all that 0.21.0 has. One in between must
have what both have, and is asked for the rest.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core import parallel_state, rerun_state_machine
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.package_info import MAJOR, MINOR
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexerLossLoggingHelper
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from torch import Tensor, nn

from mpcl.extras import require
from mpcl.step import patched

PACKAGE = "megatron-core"
BEFORE_0_21 = (MAJOR, MINOR) < (0, 21)

# The fields of TransformerConfig that mpcl reads.
FIELDS = """
    autocast_dtype batch_p2p_comm bf16 calculate_per_token_loss context_parallel_size
    cpu_offloading cuda_graph_impl defer_embedding_wgrad_compute distribute_saved_activations
    enable_autocast expert_tensor_parallel_size moe_router_load_balancing_type
    expert_model_parallel_size finalize_model_grads_func fine_grained_activation_offloading fp16 fp4
    fp8 fp8_recipe grad_scale_func hidden_size microbatch_group_size_per_vp_stage moe_aux_loss_coeff
    moe_z_loss_coeff mtp_num_layers mtp_standalone no_sync_func num_moe_experts
    overlap_moe_expert_parallel_comm param_sync_func params_dtype pipeline_dtype
    pipeline_model_parallel_size quant_recipe sequence_parallel tensor_model_parallel_size
    use_kitchen variable_seq_lengths virtual_pipeline_model_parallel_size
"""
# Those of one version, each with the value that says how the other behaves.
ONLY_IN_0_16 = {"hybrid_context_parallel": False}
ONLY_IN_0_21 = {
    "attention_cp_layout": "zigzag",
    "dynamic_context_parallel": False,
    "enable_mhc_connections": False,
    "expert_gtp_weight_remat_size": 1,
    "gtp_weight_remat_size": 1,
    "linear_cp_layout": "zigzag",
    "mhc_num_residual_streams": 1,
    "moe_paged_stash": False,
    "mtp_loss_early_backward": False,
}
_NEUTRAL: dict[str, Any] = ONLY_IN_0_16 | ONLY_IN_0_21
_OWN = ONLY_IN_0_16 if (MAJOR, MINOR) <= (0, 16) else {} if BEFORE_0_21 else ONLY_IN_0_21

# By module, the globals in which Megatron-LM counts an iteration's packed tokens.
_COUNTERS = {
    "megatron.training.training": (
        "_seqlen_stats_in_iteration _seqlen_stats_active _seqlen_stats_are_global"
    ),
    "megatron.training.logging.packed_sequence_stats": (
        "_packed_sequence_lengths_in_iteration _packed_sequence_trained_tokens_in_iteration "
        "_packed_sequence_stats_active"
    ),
}
_SPLIT_SIZES = "_mimo_bridge_split_sizes"
_HAS_TRUE_INDEX = "_mpcl_has_true_index"
_HAS_MOE_LOGGING = not BEFORE_0_21 or find_spec("megatron.core.transformer.moe.moe_logging")


def require_fields(config: Any) -> None:
    require(PACKAGE, config, " ".join([FIELDS, *_OWN]))


def setting(config: Any, name: str) -> Any:
    """A field's value, or its neutral value in a version that is known to lack it."""
    if name in _NEUTRAL and name not in _OWN:
        return _NEUTRAL[name] if _OWN else getattr(config, name, _NEUTRAL[name])
    return _read(config, name)


def rng_tracker() -> Any:
    """Or None. Megatron's getter would create one, of a kind that the user may not want."""
    return _read(megatron_random, "_CUDA_RNG_STATE_TRACKER")


def make_memory_buffer() -> None:
    """As `initialize_model_parallel` does. Local attention and sequence parallelism use it."""
    if _read(parallel_state, "_GLOBAL_MEMORY_BUFFER") is None:
        _read(parallel_state, "_set_global_memory_buffer")()


def rerun_machine() -> Any:
    """Or None. Megatron's getter would create one."""
    return _read(rerun_state_machine, "_GLOBAL_RERUN_STATE_MACHINE")


def run_config() -> Any:
    """Megatron-LM's configuration of the run, or None under any other loop."""
    found = _of_megatron_lm("megatron.training.global_vars", "_GLOBAL_RUN_CONFIG")
    return getattr(*found[0]) if found else None


def counters(bridge_state: Any) -> list[tuple[Any, str]]:
    """The owner and name of each count of tokens or FLOPs that a `forward_step` adds to.

    Args:
        bridge_state: megatron-bridge's `GlobalState`, or None.
    """
    found = [x for module, names in _COUNTERS.items() for x in _of_megatron_lm(module, names)]
    names = () if bridge_state is None else vars(bridge_state)
    return found + [(bridge_state, name) for name in names if name.startswith("_flops_")]


def belongs_to_mimo(model: Any) -> bool:
    """Whether it is a `MimoModel`'s language model, which only 0.21 marks."""
    return hasattr(model, "mimo_input_projections")


def splitting_bridge_message(x: Tensor, sizes: Sequence[int] | None) -> Tensor:
    """`x`, marked with the rows that a bridge is to send to each peer, or of each sample."""
    setattr(x, _SPLIT_SIZES, sizes)
    return x


def bridge_message_split(x: Tensor) -> Sequence[int] | None:
    return getattr(x, _SPLIT_SIZES, None)


@contextmanager
def receiving_shapes(bridge: Any, change: Callable[[list[Any]], list[Any]]) -> Iterator[None]:
    """`change` maps the shapes that a bridge is about to receive from its senders."""
    exchange = _read(bridge, "_communicate_shapes")

    def communicate_shapes(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        forward, backward = exchange(*args, **kwargs)
        return change(forward) if forward else forward, backward

    with patched(bridge, "_communicate_shapes", communicate_shapes):
        yield


def exchanging_colocated(mimo: Any, exchange: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """`exchange` maps the encoders' embeddings, by name, to those of the language model's rows."""
    return replaced(mimo, "_apply_colocated_comms", exchange)


def without_bridge_splits(mimo: Any) -> AbstractContextManager[None]:
    """Under fan-in they are not used, and MimoModel refuses samples that differ in them."""
    return replaced(mimo, "_attach_modality_split_sizes", lambda *_: None)


def is_data_parallel(module: nn.Module) -> bool:
    """Whether it is Megatron's DDP or one of its FSDPs."""
    return isinstance(module, _BaseDataParallel)


@contextmanager
def not_logging_moe() -> Iterator[None]:
    """The block adds nothing to the logs of the auxiliary losses: MoE's, and DSA's and MTP's."""
    with ExitStack() as stack:
        if _HAS_MOE_LOGGING:
            from megatron.core.transformer.moe import moe_logging

            spare = moe_logging.MoEMetricsTracker()
            stack.enter_context(replaced(moe_logging, "_MOE_METRICS_TRACKER", spare))
        else:
            stack.enter_context(replaced(moe_utils, "_MOE_LAYER_WISE_LOGGING_TRACKER", {}))
        for helper in (DSAIndexerLossLoggingHelper, MTPLossLoggingHelper):
            stack.enter_context(replaced(helper, "tracker", {}))
        yield


@contextmanager
def mixed_dtype_optimizer() -> Iterator[None]:
    """A context in which to build the distributed optimizer of a model with a `ContrastiveHead`.

    Before megatron-core 0.21, that optimizer cannot otherwise save or load float32 parameters, such
    as the head's scale, in a half-precision model. One that was built outside the block is refused
    at the first step, so that you do not find out at the first checkpoint. From 0.21 on the block
    does nothing. `install`, `cpu_mode` and NeMo's `GlobalBatchCallback` enter it by themselves.

    Examples:
        ```python
        with mixed_dtype_optimizer():
            optimizer = get_megatron_optimizer(optimizer_config, [model])
        ```
    """
    if not BEFORE_0_21:
        yield
        return
    name = "_build_optimizer_group_ranges"
    build = _read(DistributedOptimizer, name)

    def with_true_indices(param_groups: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        # It will move float32 parameters to the front of a group, but not their indices.
        indices, groups = build(param_groups, *args, **kwargs)
        for number, group in enumerate(groups):
            in_order = sorted(group["params"], key=lambda x: x.dtype != torch.float32)
            indices |= {parameter: (number, place) for place, parameter in enumerate(in_order)}
        # Also those of which this rank holds no shard, so that all ranks judge alike.
        for parameter in (x for group in param_groups for x in group["params"]):
            setattr(parameter, _HAS_TRUE_INDEX, True)
        return indices, groups

    with patched(DistributedOptimizer, name, staticmethod(with_true_indices)):
        yield


def may_be_misindexed(parameter: Tensor) -> bool:
    """Whether it is in half precision, under an optimizer that lacked `mixed_dtype_optimizer`."""
    is_sharded = hasattr(parameter, "main_param_sharded")
    return BEFORE_0_21 and is_sharded and not hasattr(parameter, _HAS_TRUE_INDEX)


def checkpoint_functions(module: Any) -> list[Any]:
    """Of `megatron.training.checkpointing`."""
    names = "save_checkpoint", "generate_state_dict", "_load_base_checkpoint"
    return [_read(module, name) for name in names]


def helper_builders() -> list[tuple[Any, str]]:
    """The module and name of each imported loop's function that runs `make`."""
    names = {
        "megatron.training.initialize": "_compile_dependencies",
        "megatron.bridge.training.initialize": "compile_helpers",
    }
    return [(sys.modules[module], name) for module, name in names.items() if module in sys.modules]


@contextmanager
def before_schedules(check: Callable[[], None]) -> Iterator[None]:
    """Each of Megatron's schedules calls `check` as it starts, whoever holds it.

    Each reads the model's config once, on every stage, before it waits for another.
    """
    get_model_config = _read(schedules, "get_model_config")

    def checking(model: Any) -> Any:
        check()
        return get_model_config(model)

    with patched(schedules, "get_model_config", checking):
        yield


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """`patched`, for a name that Megatron must have: nothing would read one that we added."""
    require(PACKAGE, owner, name)
    with patched(owner, name, value):
        yield


def _read(owner: Any, name: str) -> Any:
    require(PACKAGE, owner, name)
    return getattr(owner, name)


def _of_megatron_lm(module_name: str, names: str) -> list[tuple[Any, str]]:
    """Before 0.21 the loop is not in the wheel, and a checkout of it may lack any name."""
    if (module := sys.modules.get(module_name)) is None:
        return []
    if not BEFORE_0_21:
        require(PACKAGE, module, names)
    return [(module, name) for name in names.split() if hasattr(module, name)]
