"""Stock Hugging Face models that change their own state in forward."""

from functools import partial

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaModel, Qwen2VLConfig, Qwen2VLModel

from tests.harness.compare import TOLERANCE
from tests.harness.engines import ALONE, ENGINES
from tests.harness.models import Function
from tests.harness.ranks import run_ranks
from tests.step.habits import check

TINY = {
    "vocab_size": 16,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
    "use_cache": False,
}
IMAGE_TOKEN = 15
# Their norms and rotations run in float32, whatever the model's dtype.
check = partial(check, tolerance=TOLERANCE[torch.float32])


def embed(self, tower, **inputs):
    pooled = self.trunk(**inputs).last_hidden_state.mean(1)
    output = {f"{tower}_features": torch.nn.functional.normalize(pooled)}
    return output | ({"logit_scale": 2.0, "logit_bias": -1.0} if tower == "text" else {})


def tokens(*ranks):
    """Each rank's chunks are given as `(tower, length)`."""

    def data(step, dtype=None):
        draw = partial(torch.randint, IMAGE_TOKEN, generator=torch.Generator().manual_seed(step))
        return [[{"tower": x, "input_ids": draw((2, n))} for x, n in own] for own in ranks]

    return data


def two_loras(freezes):
    def forward(self, tower, input_ids):
        self.trunk.set_adapter(f"for_{tower}")
        if not freezes:
            for name, parameter in self.named_parameters():
                parameter.requires_grad_("lora" in name)
        return embed(self, tower, input_ids=input_ids)

    torch.manual_seed(0)
    lora = partial(peft.LoraConfig, r=2, target_modules=["v_proj"], init_lora_weights=False)
    trunk = peft.get_peft_model(LlamaModel(LlamaConfig(**TINY)), lora(), "for_image")
    trunk.add_adapter("for_text", lora())
    return Function(forward, trunk=trunk)


def an_adapter_for_each_tower(engine, ranks, keep):
    data = tokens(*[[("image", 3), ("image", 4), ("text", 5), ("text", 3)]] * ranks)
    check(engine, partial(two_loras, True), data, plain=partial(two_loras, False), keep=keep)


@pytest.mark.parametrize("keep", [0, 1, "all"])
def test_set_adapter_in_forward_on_one_process(keep):
    an_adapter_for_each_tower(ALONE, 1, keep)


def test_set_adapter_in_forward_under_ddp():
    def work(rank):
        for keep in (0, 1, "all"):
            an_adapter_for_each_tower(ENGINES["DDP"], 2, keep)

    run_ranks(2, work, timeout=60)


def dynamic_rope(keep):
    def make():
        torch.manual_seed(0)
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        config = LlamaConfig(**TINY, max_position_embeddings=8, rope_parameters=rope)
        return Function(embed, trunk=LlamaModel(config))

    def data(step, dtype=None):
        # A length under the limit resets the frequencies.
        lengths = [(12, 20, 12, 20), (12, 6, 12, 16), (24, 12, 28, 6)][step]
        return tokens(list(zip(["image", "text"] * 2, lengths, strict=True)))(step)

    check(ALONE, make, data, state=["trunk.rotary_emb.max_seq_len_cached"], keep=keep)


@pytest.mark.parametrize("keep", [0, 1, "all"])
def test_a_llama_with_dynamic_rope_past_its_limit(keep):
    dynamic_rope(keep)


def rope_deltas(keep):
    def forward(self, tower, input_ids, pixels=None):
        if pixels is None:
            return embed(self, tower, inputs_embeds=self.trunk.get_input_embeddings()(input_ids))
        input_ids = input_ids.index_fill(1, torch.arange(1, 5), IMAGE_TOKEN)
        images = {
            "pixel_values": pixels,
            "image_grid_thw": torch.tensor([[1, 4, 4]] * len(input_ids)),
            "mm_token_type_ids": (input_ids == IMAGE_TOKEN).int(),
        }
        return embed(self, tower, input_ids=input_ids, **images)

    def make():
        torch.manual_seed(0)
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        sizes = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 1}
        config = Qwen2VLConfig(
            text_config=TINY | {"rope_parameters": rope},
            vision_config=sizes | {"initializer_range": 0.3},
            image_token_id=IMAGE_TOKEN,
        )
        return Function(forward, trunk=Qwen2VLModel(config))

    def data(step, dtype=torch.float64):
        # The model can embed only a multiple of its last images' number of texts.
        generator, rows = torch.Generator().manual_seed(step), 2**step
        draw = partial(torch.randint, IMAGE_TOKEN, generator=generator)
        texts = [{"tower": "text", "input_ids": draw((rows, 5))} for _ in range(2)]
        pixels = torch.randn(2 * rows * 16, 6, generator=generator).to(dtype)
        return [[*texts, {"tower": "image", "input_ids": draw((2 * rows, 7)), "pixels": pixels}]]

    check(ALONE, make, data, state=["trunk.rope_deltas"], keep=keep)


@pytest.mark.parametrize("keep", [0, 1, "all"])
def test_a_qwen2_vl_on_embedded_texts_and_then_images(keep):
    rope_deltas(keep)
