"""Megatron's rows of the layout test: four microbatches of a four-layer, two-tower model."""

import torch

from tests.harness.compare import TOLERANCE
from tests.layouts.table import Layout
from tests.megatron.job import Setup

RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
MOE = {
    "num_moe_experts": 2,
    "moe_ffn_hidden_size": 4,
    "moe_router_topk": 1,
    "moe_router_pre_softmax": True,
    "moe_aux_loss_coeff": 0.5,
    "moe_z_loss_coeff": 0.1,
    "moe_token_dispatcher_type": "alltoall",
}
PER_TOKEN = {"calculate_per_token_loss": True}
OVERLAP = {"overlap_grad_reduce": True, "bucket_size": 200}
SHARDED = {"use_distributed_optimizer": True, "overlap_param_gather": True}

SETUPS = {
    "DP2, overlapped reduction, loss scale": Setup(dp=2, ddp=OVERLAP, loss_scale=1024.0),
    "PP2×DP2": Setup(pp=2, dp=2),
    "PP2×DP2, interleaved": Setup(pp=2, dp=2, virtual=2),
    "PP2×DP2, groups passed in": Setup(pp=2, dp=2, own_groups=True),
    "PP4, recomputation": Setup(pp=4, config=RECOMPUTE | {"deallocate_pipeline_outputs": True}),
    "TP2×PP2×DP2": Setup(tp=2, pp=2, dp=2),
    "CP2×PP2": Setup(cp=2, pp=2),
    "TP2×CP2×DP2, sequence parallel, per-token loss": Setup(
        tp=2, cp=2, dp=2, microbatches=3, config=PER_TOKEN | {"sequence_parallel": True}
    ),
    "TP2×PP2, `TransformerBlock`": Setup(tp=2, pp=2, blocks=True, microbatches=2),
    "EP2×PP2, MoE with its auxiliary loss": Setup(
        pp=2, dp=2, ep=2, blocks=True, microbatches=2, config=MOE
    ),
    "PP2×DP2, interleaved, distributed optimizer, overlapped": Setup(
        pp=2,
        dp=2,
        virtual=2,
        dtype=torch.float32,
        config={"overlap_p2p_comm": True, "batch_p2p_comm": False},
        ddp=OVERLAP | SHARDED | {"align_param_gather": True},
        optimizer=SHARDED,
    ),
}

LAYOUTS = [
    Layout(name, setup.ranks, TOLERANCE[setup.dtype], setup.compare)
    for name, setup in SETUPS.items()
]
