"""Bridge's two loops for modules on separate ranks, which call a schedule directly."""

from tests.nemo import bridge_job as job  # isort: skip

from dataclasses import dataclass, field

import torch
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.models.megatron_mimo.megatron_mimo_config import (
    MegatronMIMOParallelismConfig,
    ModuleParallelismConfig,
)
from megatron.bridge.models.megatron_mimo.megatron_mimo_provider import MegatronMIMOProvider
from megatron.bridge.models.qwen_vl.qwen3_vl_provider import DistTrainConfig
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.pretrain_megatron_mimo import pretrain_megatron_mimo
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mimo import MimoModel, MimoModelConfig
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.module import MegatronModule
from torch import nn

IMAGE = job.VOCABULARY
MODEL = job.MODEL | {"moe_token_dispatcher_type": "alltoall", "variable_seq_lengths": True}
GPT = {"vocab_size": job.VOCABULARY, "max_sequence_length": job.LENGTH}
GPT["transformer_layer_spec"] = get_gpt_layer_local_spec()


class Encoder(nn.Embedding):
    """A row's first token stands for its image."""

    def __init__(self, pg_collection=None, transformer_config=None):
        super().__init__(job.VOCABULARY, MODEL["hidden_size"])
        self.config = transformer_config


def assert_exact_and_resumes(train, build, embed, folder):
    whole = train(save=str(folder), save_interval=2)
    job.assert_exact(whole, build, embed)
    resumed = train(load=str(folder), ckpt_step=2)
    assert resumed.calls == 3 and resumed.losses[0] == whole.losses[2]
    return whole


def test_the_mimo_loop_trains_and_validates_on_the_whole_batch(tmp_path):
    def specs(config):
        encoder = ModuleSpec(Encoder, {"transformer_config": config})
        images = ModuleSpec(VisionModalitySubmodules, {}, {"encoders": {"only": encoder}})
        return {
            "language_model_spec": ModuleSpec(GPTModel, GPT | {"config": config}),
            "modality_submodules_spec": {"images": images},
            "special_token_ids": {"images": IMAGE},
        }

    def build(config):
        return job.embedder(MimoModel(MimoModelConfig(**specs(config))))

    def embed(model, tokens):
        inputs = {"images": {"only": {"input": tokens[:, :1]}}}
        tokens = tokens.index_fill(1, torch.tensor(0), IMAGE)
        return model(tokens, job.POSITIONS.expand_as(tokens), modality_inputs=inputs)

    def forward_step(state, data_iterator, model):
        return embed(model, next(data_iterator)), job.arguments

    def iterators(config, infra, train_state=None):
        start = train_state.consumed_train_samples if train_state else 0
        return iter(job.TOKENS[start:].split(job.ROWS)), iter(job.TOKENS.split(job.ROWS))

    def train(**checkpoint):
        layouts = {
            name: ModuleParallelismConfig(data_parallel_size=1, rank_offset=rank)
            for rank, name in enumerate(("images", "language"))
        }
        provider = MegatronMIMOProvider(
            **specs(TransformerConfig(**MODEL)),
            megatron_mimo_parallelism_config=MegatronMIMOParallelismConfig(layouts),
            bf16=False,
        )
        provider.register_pre_wrap_hook(job.embedder)
        # Megatron's MimoOptimizer cannot load what it saved from a float32 model.
        config = job.configuration(provider, **checkpoint, load_optim=False)
        config.validation.eval_interval = 3
        return job.record(2, lambda: pretrain_megatron_mimo(config, forward_step, iterators))

    assert len(assert_exact_and_resumes(train, build, embed, tmp_path).steps) == 4


class TwoModules(MegatronModule):
    """It passes tensors as Bridge's Qwen3-VL does, whose layers need Transformer Engine."""

    share_embeddings_and_output_weights, pre_process, post_process = False, True, True

    def __init__(self, config, groups=None, has_encoder=True, has_language=True):
        super().__init__(config)
        self.pg_collection, self.language = groups, None
        self.tp_group = groups and groups.tp
        self.encoder = Encoder() if has_encoder else None
        if has_language:
            self.language = job.embedder(GPTModel(config, **GPT, pg_collection=groups))

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self, tokens):
        if self.encoder:
            self.received = {"vision_module": self.encoder(tokens[None, :, 0])}
        if self.language is None:
            return self.received
        hidden = self.language.embedding(tokens, job.POSITIONS) + self.received["vision_module"]
        return self.language(tokens, None, None, decoder_input=hidden, pooling_mask=None)


@dataclass
class TwoModulesProvider(GPTModelProvider):
    # Every size is 1.
    dist_train: DistTrainConfig = field(default_factory=lambda: DistTrainConfig(True, *[1] * 8))

    def provide(self, *_, **__):
        return TwoModules(self, self._pg_collection, self.add_encoder, self.add_decoder)


def test_use_dist_train_trains_on_the_whole_batch(tmp_path):
    def forward_step(state, data_iterator, model):
        return model(next(data_iterator)), job.arguments

    def train(**checkpoint):
        provider = TwoModulesProvider(**MODEL, vocab_size=job.VOCABULARY, seq_length=job.LENGTH)
        # Bridge would save both modules' generators under one name.
        config = job.configuration(provider, **checkpoint, save_rng=False)
        config.dist.use_decentralized_pg, config.dist.use_gloo_process_groups = True, False
        config.validation.eval_iters = 0  # Bridge gives it no communicator
        return job.record(2, lambda: pretrain(config, forward_step))

    assert_exact_and_resumes(train, TwoModules, TwoModules.__call__, tmp_path)
