"""Megatron's own GPTModel as an embedder."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.module import Float16Module

import mpcl
from mpcl.integrations.megatron import as_embedder, global_batch_schedule
from tests.harness.compare import assert_equal
from tests.megatron.job import Setup

VOCABULARY = 32


def embedder(setup, groups, positions="rope", **head_options):
    config = dataclasses.replace(setup.transformer_config(), hidden_dropout=0, attention_dropout=0)
    ends = {"pre_process": groups.pp.rank() == 0, "post_process": groups.pp.rank() == setup.pp - 1}
    torch.manual_seed(0)
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        VOCABULARY,
        16,
        **ends,
        position_embedding_type=positions,
        share_embeddings_and_output_weights=True,
    )
    return as_embedder(model, **head_options)


def pairs(features, scale):
    return features[::2], features[1::2], scale


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_packed_and_padded_batches_give_the_same_loss_and_gradients(pooling):
    def work(cluster):
        model = embedder(
            cluster.setup, cluster.groups, "learned_absolute", pooling=pooling
        ).double()
        lengths = torch.tensor([3, 7, 1, 4, 6, 2])
        tokens, positions = torch.randint(VOCABULARY, (6, 7)), torch.arange(7).expand(6, -1)
        real, text = positions < lengths[:, None], torch.repeat_interleave(lengths)
        # Only Transformer Engine takes packed_seq_params, so a mask keeps the texts apart.
        hidden = (text[:, None] != text) | torch.ones(len(text), len(text)).triu(1).bool()
        bounds = F.pad(lengths.cumsum(0), (1, 0))
        results = []
        for output in (
            model(tokens, positions, None, pooling_mask=real),
            model(tokens[real][None], positions[real][None], hidden[None, None], cu_seqlens=bounds),
        ):
            value = mpcl.RetrievalLoss()(*pairs(*output))
            results.append([value, *torch.autograd.grad(value, list(model.parameters()))])
        for packed, padded in zip(*results, strict=True):
            assert_equal(packed, padded, 1e-10)

        pack = tokens[real][None], positions[real][None]
        for mask in (None, torch.ones_like(hidden).triu(1)[None, None]):
            with pytest.raises(ValueError, match="would cross the packed sequences"):
                model(*pack, mask, cu_seqlens=bounds)

        # Each row is a sequence of the pack, with its padding.
        pack, bounds = (tokens.view(1, -1), positions.reshape(1, -1)), torch.arange(0, 43, 7)
        hidden = ~torch.block_diag(*torch.ones(6, 7, 7).tril()).bool()[None, None]
        found = model(*pack, hidden, cu_seqlens=bounds, padding_mask=~real.view(1, -1))[0]
        assert_equal(found, output[0], 1e-10)
        with pytest.raises(ValueError, match="would pool padding"):
            model(*pack, hidden, cu_seqlens=bounds, loss_mask=real.view(1, -1))
        real_bounds = F.pad(lengths.cumsum(0), (1, 0))
        both = PackedSeqParams("thd", cu_seqlens_q=real_bounds, cu_seqlens_q_padded=bounds)
        found = model(*pack, hidden, cu_seqlens=both, loss_mask=real.view(1, -1))[0]
        assert_equal(found, output[0], 1e-10)

        with pytest.raises(ValueError, match="takes a GPTModel, once"):
            as_embedder(model)

    Setup().run(work)


def test_a_bfloat16_model_saves_with_the_distributed_optimizer_and_resumes(tmp_path):
    def run(cluster, resumes):
        groups, setup = cluster.groups, cluster.setup
        inner = embedder(setup, groups, embed_dim=8, logit_bias=-1.01)
        config = inner.config
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True
        )
        model = DistributedDataParallel(config, ddp, Float16Module(config, inner))
        options = {"bf16": True, "params_dtype": torch.bfloat16, "use_distributed_optimizer": True}
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, **options), [model])
        texts = torch.randint(VOCABULARY, (4, 4, 6), generator=torch.Generator().manual_seed(0))

        def forward_step(data, model):
            return model(next(data), None, None), lambda x: (*pairs(*x[:2]), x[2])

        def step():
            model.zero_grad_buffer()
            optimizer.zero_grad()
            results = global_batch_schedule(mpcl.SigLipLoss())(
                forward_step_func=forward_step,
                data_iterator=iter(texts.chunk(setup.dp)[groups.dp.rank()]),
                model=model,
                num_microbatches=4 // setup.dp,
                seq_length=6,
                micro_batch_size=4,
            )
            assert optimizer.step()[0]
            return results and results[0]["loss"].item()

        def state():
            metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
            weights = inner.sharded_state_dict()
            of_optimizer = optimizer.sharded_state_dict(weights, resumes, metadata=metadata)
            return {"model": weights, "optimizer": of_optimizer}

        if resumes:
            loaded = dist_checkpointing.load(state(), str(tmp_path))
            inner.load_state_dict(loaded["model"])
            optimizer.load_state_dict(loaded["optimizer"])
        else:
            step()
            dist_checkpointing.save(state(), str(tmp_path))
        scalars = cluster.is_last and torch.cat(list(inner.head.logits.parameters())).detach()
        return scalars, [step(), step()]

    saving, resuming = (Setup(**x, dtype=torch.bfloat16) for x in ({"pp": 2, "dp": 2}, {"tp": 2}))
    saved, expected = saving.run(lambda cluster: run(cluster, False))[-1]
    loaded, found = resuming.run(lambda cluster: run(cluster, True))[-1]
    assert loaded.dtype == torch.float32 and torch.equal(loaded, saved)
    assert found == pytest.approx(expected, rel=torch.finfo(torch.bfloat16).eps)
