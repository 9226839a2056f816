"""Megatron-Bridge's own `pretrain` on a GPT embedder, against float64 on one process."""

from tests.nemo import bridge_job as job  # isort: skip

import sys

import pytest
import torch
import torch.nn.functional as F
from megatron.bridge import AutoBridge
from megatron.bridge.models.gpt.gpt_builder import GPTModelConfig
from megatron.bridge.models.transformer_config import TransformerConfig
from megatron.bridge.training.callbacks import CallbackManager
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.utils.flop_utils import accumulate_flops_metadata
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import schedules
from transformers import LlamaConfig, LlamaForCausalLM

from mpcl.integrations.megatron import install
from tests.harness.compare import TOLERANCE, assert_equal
from tests.manual import own_blocks


def embed(model, tokens):
    return model(tokens, job.POSITIONS, None)


def forward_step(state, data_iterator, model):
    accumulate_flops_metadata(state, tokens := next(data_iterator))
    return embed(model, tokens), job.arguments


def assert_tokens_counted_once(context):
    share = job.BATCH // context.state.cfg.data_parallel_size
    assert context.state._flops_seqlen_sum == share * job.LENGTH


def model_config(stages, **more):
    return GPTModelConfig(
        transformer=TransformerConfig(**job.MODEL, pipeline_model_parallel_size=stages),
        transformer_layer_spec=get_gpt_layer_local_spec(),
        vocab_size=job.VOCABULARY,
        seq_length=job.LENGTH,
        **more,
    )


def train(ranks, stages, **checkpoint):
    config = job.configuration(model_config(stages, pre_wrap_hooks=[job.embedder]), **checkpoint)
    (callbacks := CallbackManager()).register("on_train_step_end", assert_tokens_counted_once)
    return job.record(ranks, lambda: pretrain(config, forward_step, callbacks))


def test_pretrain_trains_and_validates_on_the_whole_batch_and_resumes_the_queue(tmp_path):
    def build(config):
        spec = get_gpt_layer_local_spec()
        return job.embedder(GPTModel(config, spec, job.VOCABULARY, job.LENGTH))

    whole = train(4, 2, save=str(tmp_path), save_interval=2)
    assert len(whole.steps) == 4
    job.assert_exact(whole, build, embed, replicas=2)

    resumed = train(4, 2, load=str(tmp_path), ckpt_step=2)
    assert resumed.calls == 3 and resumed.losses == whole.losses[2:]
    assert train(1, 1, pretrained_checkpoint=str(tmp_path)).calls == 3  # from an empty queue


def test_a_loss_with_state_is_refused_if_bridge_is_imported_too_late(monkeypatch):
    monkeypatch.delitem(sys.modules, "megatron.bridge")
    with pytest.raises(RuntimeError, match="before the block"), install(job.CASE.loss()):
        schedules.forward_backward_no_pipelining()


def test_the_manuals_script_trains_an_embedder_from_a_llama_of_hugging_face(tmp_path):
    (block,) = own_blocks(__file__)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes["vocab_size"] = job.VOCABULARY
    llama = LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.3)
    (llama := LlamaForCausalLM(llama)).save_pretrained(tmp_path)
    lengths = 2 + torch.arange(len(job.TOKENS)) % (job.LENGTH - 1)
    masks = torch.arange(job.LENGTH) < lengths[:, None]

    provider = AutoBridge.from_hf_pretrained(str(tmp_path)).to_megatron_provider()
    provider.transformer_layer_spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    provider.seq_length, provider.persist_layer_norm = job.LENGTH, False
    for name in [x for x in vars(provider) if x.endswith("_fusion")]:
        setattr(provider, name, False)
    config = job.configuration(provider)
    config.dataset.rows = [{"tokens": x, "mask": y} for x, y in zip(job.TOKENS, masks, strict=True)]
    first = job.record(2, lambda: exec(block.code, {"config": config}), installs=False).steps[0]

    rows, model = torch.arange(job.BATCH), llama.model.double()
    features = F.normalize(model(job.TOKENS[rows]).last_hidden_state[rows, lengths[rows] - 1])
    loss = F.cross_entropy(20 * features[::2] @ features[1::2].T, rows[: job.BATCH // 2])
    loss.backward()
    gradient = first.gradients["embedding.word_embeddings.weight"]
    assert_equal(first.loss.reshape(()), loss, TOLERANCE[torch.float32], "loss")
    assert_equal(gradient, model.embed_tokens.weight.grad, TOLERANCE[torch.float32], "gradient")
