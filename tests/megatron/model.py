"""A tiny two-tower model of Megatron's layers, with the same weights however it is split."""

import re
import zlib

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import nn

from mpcl.integrations.megatron import ContrastiveHead, TowerPacking
from tests.harness.engines.megatron import shard
from tests.layouts.table import WIDTH

HIDDEN, ROWS, FEATURES, DROPOUT = 8, 2, 3, 0.2


def make_batch(number, lengths, dtype=torch.float64):
    """Microbatch `number` of the whole run. Some ids repeat, and some tokens are padding."""
    generator = torch.Generator().manual_seed(number)
    a, b = (torch.randn(n, ROWS, FEATURES, generator=generator).to(dtype) for n in lengths)
    real = torch.arange(lengths[1]) < torch.randint(
        1, 1 + lengths[1], (ROWS, 1), generator=generator
    )
    ids = torch.randint(12, (ROWS,), generator=generator)
    return {"number": number, "a": a, "b": b, "mask": real, "ids": ids}


class Perceptron(nn.Module):
    """A residual layer, with dropout from the tensor-parallel generator and the default one."""

    def __init__(self, config, groups, width):
        super().__init__()
        common = {"config": config, "init_method": nn.init.zeros_, "tp_group": groups.tp}
        self.up = tensor_parallel.ColumnParallelLinear(width, 2 * width, **common)
        self.down = tensor_parallel.RowParallelLinear(
            2 * width, width, bias=True, input_is_parallel=True, skip_bias_add=False, **common
        )
        self.recomputes = config.recompute_granularity == "full"

    def forward(self, x):
        if self.recomputes and self.training:
            return tensor_parallel.checkpoint(self._residual, False, x)
        return self._residual(x)

    def _residual(self, x):
        inner = self.up(x)[0].tanh()
        with tensor_parallel.get_cuda_rng_tracker().fork():
            inner = F.dropout(inner, DROPOUT, self.training)
        return x + F.dropout(self.down(inner)[0], DROPOUT, self.training)


class Tower(nn.Module):
    def __init__(self, config, groups, width, blocks, stage, stages, vp_stage):
        super().__init__()
        depth = config.num_layers // stages
        self.first_layer = stage * depth
        self.embed = nn.Linear(FEATURES, width) if stage == 0 else None
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        self.block, self.layers = None, nn.ModuleList()
        if blocks:
            spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
            spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.padding
            ends = {"pre_process": True, "post_process": stage == stages - 1}
            self.block = TransformerBlock(
                config, spec, **ends, pg_collection=groups, vp_stage=vp_stage
            )
        else:
            self.layers.extend(Perceptron(config, groups, width) for _ in range(depth))

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return x if self.block is None else self.block(x, attention_mask=None)


class Stage(nn.Module):
    """One model chunk. The last returns `(a, b, scale, bias)`, and the others a packed tensor."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config, groups, masks, lengths, blocks=False, vp_stage=None):
        super().__init__()
        self.config, self.pg_collection, self.vp_stage, self.masks = config, groups, vp_stage, masks
        stages = groups.pp.size() * (config.virtual_pipeline_model_parallel_size or 1)
        self.stage = groups.pp.size() * (vp_stage or 0) + groups.pp.rank()
        self.pre_process, self.post_process = self.stage == 0, self.stage == stages - 1
        self.widths = widths = (HIDDEN, HIDDEN if blocks else 6)
        self.packing = TowerPacking(config, list(zip(lengths, (ROWS, ROWS), widths, strict=True)))
        self.towers = nn.ModuleList(
            Tower(config, groups, width, blocks, self.stage, stages, vp_stage) for width in widths
        )
        if self.post_process:
            self.head = ContrastiveHead(config, widths, WIDTH, logit_bias=0.0, pg_collection=groups)
        self.to(config.params_dtype)
        with torch.no_grad():
            for name, parameter in self.whole_names().items():
                parameter.copy_(shard(parameter, self._initial(name, parameter), groups.tp))

    def set_input_tensor(self, tensors):
        self.received = tensors

    def forward(self, batch):
        cp, tp = self.pg_collection.cp, self.pg_collection.tp
        if self.pre_process:
            inputs = [batch[name].chunk(cp.size())[cp.rank()] for name in "ab"]
            if self.config.sequence_parallel:
                inputs = [x.chunk(tp.size())[tp.rank()] for x in inputs]
        else:
            inputs = self.packing.unpack(self.received)
        hidden = []
        for index, (tower, x) in enumerate(zip(self.towers, inputs, strict=True)):
            with self.masks.of(batch["number"], index, self.stage):
                skips = batch.get("skips") == index
                hidden.append(x.new_zeros(*x.shape[:2], self.widths[index]) if skips else tower(x))
        if not self.post_process:
            return self.packing.pack(*hidden)
        return self.head(*hidden, masks=[None, batch["mask"].chunk(cp.size(), 1)[cp.rank()]])

    def whole_names(self):
        """The parameters, under their names in the unsplit model."""
        experts = self.pg_collection.ep.rank() * (self.config.num_moe_experts or 0)
        offsets = {
            "layers": self.towers[0].first_layer,
            "local_experts": experts // self.pg_collection.ep.size(),
        }

        def renumber(match):
            return f"{match[1]}.{int(match[2]) + offsets[match[1]]}"

        pattern = r"(layers|local_experts)\.(\d+)"
        return {re.sub(pattern, renumber, name): x for name, x in self.named_parameters()}

    def _initial(self, name, parameter):
        shape = list(parameter.shape)
        if getattr(parameter, "tensor_model_parallel", False):
            shape[parameter.partition_dim] *= self.pg_collection.tp.size()
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        is_gain = name.endswith(("norm.weight", "log_scale"))
        # Rounded, so that every dtype starts from the same weights.
        return (is_gain + 0.3 * torch.randn(shape, generator=generator)).bfloat16()
