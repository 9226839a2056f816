"""Megatron's settings under which a gradient would be wrong in silence."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.moe.router import Router
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from mpcl.integrations.megatron import private
from mpcl.integrations.megatron.head import ScaleAndBias
from mpcl.step import Counts, Faults

# The setting, and the value that mpcl needs.
_NEEDED = {
    # This bypasses the model's forward.
    "overlap_moe_expert_parallel_comm": False,
    # Under these, the ranks that share a row change between microbatches.
    "hybrid_context_parallel": False,
    "dynamic_context_parallel": False,
    # These add an axis of ranks that mpcl does not know.
    "gtp_weight_remat_size": 1,
    "expert_gtp_weight_remat_size": 1,
}
# Megatron derives these settings from others, and would overwrite a value that the user gave.
_REMEDIES = {
    "gtp_weight_remat_size": "Leave tensor_parallel_num_weight_shards out",
    "expert_gtp_weight_remat_size": "Leave expert_tensor_parallel_num_weight_shards out",
}
_NO_KEPT_GRAPHS = (
    # These overwrite the gradient in what they take for a run's first microbatch.
    "fp8",
    "fp4",
    "use_kitchen",
    "quant_recipe",
    # These hold activations in buffers that a run resets, or that only a backward frees.
    "cuda_graph_impl",
    "cpu_offloading",
    "fine_grained_activation_offloading",
    "defer_embedding_wgrad_compute",
    "moe_paged_stash",
    # This runs a backward inside a forward that has grad mode on.
    "mtp_loss_early_backward",
)


def refuse_unsupported(config: Any, forward_only: bool) -> None:
    refuse_in_any_module(config, forward_only)
    finalizes = forward_only or config.finalize_model_grads_func is not None
    if config.calculate_per_token_loss and not finalizes:
        raise ValueError(
            "under calculate_per_token_loss only the schedule can normalise the gradients. "
            "Set config.finalize_model_grads_func=finalize_model_grads."
        )


def refuse_unfinished_gradients(config: Any, parts: Sequence[nn.Module], replicas: int) -> None:
    """`replicas` counts the ranks that a wrapper has to reduce over."""
    is_tied = config.pipeline_model_parallel_size > 1 and any(
        getattr(x, "share_embeddings_and_output_weights", False) for x in unwrap_model(list(parts))
    )
    if config.finalize_model_grads_func is None and (
        replicas > 1 or config.sequence_parallel or is_tied
    ):
        raise ValueError(
            "the schedule would leave each rank with only its own share of the gradient. Set "
            "config.finalize_model_grads_func=finalize_model_grads, from "
            "megatron.core.distributed, and do not call that function yourself."
        )


def refuse_in_any_module(config: Any, forward_only: bool) -> None:
    """An encoder has a config of its own, which the schedule does not read."""
    private.require_fields(config)
    if config.cuda_graph_impl in ("local", "full_iteration"):
        raise ValueError(
            f"cuda_graph_impl={config.cuda_graph_impl!r} captures a full iteration, or the order "
            "of one, and mpcl's step has two passes and decides on the host between them. "
            'Set cuda_graph_impl="none".'
        )
    for name, needed in _NEEDED.items():
        if (found := private.setting(config, name)) != needed:
            remedy = _REMEDIES.get(name, f"Set {name}={needed}")
            raise ValueError(f"mpcl does not support {name}={found}. {remedy}.")
    if config.fp8 and config.fp8_recipe == "delayed" and not forward_only:
        raise ValueError(
            'under fp8_recipe="delayed" each microbatch moves the scales, so the second pass would '
            'be quantised otherwise than the first. Set fp8_recipe="tensorwise", "blockwise" or '
            '"mxfp8", which keep no history.'
        )


def refuse_unsaveable_optimizer(parts: Sequence[nn.Module]) -> None:
    """Or the run would fail only at its first checkpoint. Only a stage with a head raises."""
    if not private.BEFORE_0_21:
        return
    heads = (m for part in parts for m in part.modules() if isinstance(m, ScaleAndBias))
    if not any(x.requires_grad for head in heads for x in head.parameters()):
        return
    if any(private.may_be_misindexed(x) for part in parts for x in part.parameters()):
        raise ValueError(
            "before megatron-core 0.21, the distributed optimizer cannot save ContrastiveHead's "
            "float32 scale and bias among half-precision parameters. Build the optimizer inside "
            "`with mpcl.integrations.megatron.mixed_dtype_optimizer():`."
        )


def refuse_short_first_pass(config: Any, counts: Counts, virtual_stages: int) -> None:
    """And whatever else `once` cannot do."""
    if counts.first < 1:
        raise ValueError(
            f"once={counts.once} leaves none of the {sum(counts)} microbatches for the other "
            "tower. Count both towers' microbatches in num_microbatches."
        )
    stages, group = config.pipeline_model_parallel_size, config.microbatch_group_size_per_vp_stage
    if stages > 1 and config.cuda_graph_impl == "transformer_engine":
        raise ValueError(
            'with pipeline stages, cuda_graph_impl="transformer_engine" shares its buffers in the '
            "order of a plain step's microbatches, which `once` changes. Leave `once` out, or set "
            'cuda_graph_impl="none".'
        )
    if virtual_stages > 1 and (counts.first < group or 0 < counts.first % group < stages):
        raise ValueError(
            f"once={counts.once} leaves {counts.first} microbatches for the first pass, which the "
            f"interleaved schedule cannot run. Leave a multiple of {group}."
        )


def obstacle_to_keeping(config: Any, parts: Sequence[nn.Module]) -> str | None:
    """A setting under which a graph can be neither kept for a later run nor built and dropped."""
    for name in _NO_KEPT_GRAPHS:
        if (found := private.setting(config, name)) and found != "none":
            return f"{name}={found}"
    ddp_configs = (getattr(part, "ddp_config", None) for part in parts)
    is_sharded = any(x is not None and x.use_megatron_fsdp for x in ddp_configs)
    return "use_megatron_fsdp=True" if is_sharded else None


def shards_parameters(wrappers: Sequence[nn.Module]) -> bool:
    """Whether any is one of Megatron's FSDPs, which swap a module's parameters for others."""
    return not all(isinstance(x, DistributedDataParallel) for x in wrappers)


def replicas_communicate(config: Any, wrappers: Sequence[nn.Module]) -> bool:
    """Whether data-parallel ranks wait for each other inside a forward."""
    if shards_parameters(wrappers):
        return True
    if not config.num_moe_experts:
        return False
    expert_ranks = config.expert_model_parallel_size * config.expert_tensor_parallel_size
    balancing = config.moe_router_load_balancing_type  # one name, or a list of them
    is_wider = expert_ranks > config.tensor_model_parallel_size
    return config.expert_model_parallel_size > 1 or is_wider or "global_aux_loss" in balancing


def never_overwrite_gradients(parts: Sequence[nn.Module]) -> None:
    """In 0.16 a new Transformer Engine layer takes its first forward for a first microbatch.

    That graph's backward overwrites `main_grad`, and if it is kept it may not be the first to run.
    """
    for module in (module for part in parts for module in part.modules()):
        if vars(module).get("is_first_microbatch") is True:
            vars(module)["is_first_microbatch"] = False


def float32_sums_remedy(parts: Sequence[nn.Module]) -> str | None:
    sums = (getattr(p, "main_grad", None) for part in parts for p in part.parameters())
    is_narrow = any(x is not None and x.dtype == torch.bfloat16 for x in sums)
    return "Set grad_reduce_in_fp32=True" if is_narrow else None


def outside_autocast(config: Any) -> AbstractContextManager[object]:
    return torch.autocast("cuda", enabled=False) if config.enable_autocast else nullcontext()


def compute_dtypes(config: Any) -> set[torch.dtype]:
    """What the model computes in, though `Float16Module` returns float32."""
    used = (
        (config.params_dtype, True),
        (config.autocast_dtype, config.enable_autocast),
        (torch.bfloat16, config.bf16),
        (torch.float16, config.fp16),
    )
    return {dtype for dtype, is_used in used if is_used}


def swaps_messages(config: Any) -> bool:
    """Both neighbours are one rank, and its activations and gradients are taken for each other."""
    return (
        private.BEFORE_0_21
        and config.batch_p2p_comm
        and config.pipeline_model_parallel_size == 2
        and config.virtual_pipeline_model_parallel_size is not None
    )


def weighs_by_tokens(config: Any) -> bool:
    """Whether MoE routers multiply a loss of their own by their token count.

    The gradients are then divided by the count that loss_func reports, so the two must be equal.
    """
    if not (config.calculate_per_token_loss and config.num_moe_experts):
        return False
    weights = config.moe_aux_loss_coeff
    return any([*(weights if isinstance(weights, list) else [weights]), config.moe_z_loss_coeff])


@contextmanager
def routers_must_see(tokens: int, parts: Sequence[nn.Module], faults: Faults) -> Iterator[None]:
    """Record an error if a router sees another number of tokens in a microbatch."""
    check = functools.partial(_check_router, tokens, faults)
    with ExitStack() as stack:
        for router in (m for part in parts for m in part.modules() if isinstance(m, Router)):
            stack.enter_context(router.register_forward_pre_hook(check, with_kwargs=True))
        yield


def _check_router(tokens: int, faults: Faults, router: Any, args: Any, kwargs: Any) -> None:
    hidden: Tensor = args[0] if args else kwargs["input"]
    mask = args[1] if len(args) > 1 else kwargs.get("padding_mask")
    shards = router.config.tensor_model_parallel_size if router.config.sequence_parallel else 1
    seen = hidden.shape[:-1].numel() * shards
    if seen != tokens or mask is not None:
        with faults.recording():
            raise ValueError(
                "under calculate_per_token_loss, MoE's auxiliary loss is right only if every "
                f"router sees seq_length × micro_batch_size / context_parallel_size = {tokens} "
                f"tokens, and one saw {seen if mask is None else 'a padding mask'}. "
                "Set calculate_per_token_loss=False."
            )
