"""Small Hugging Face models, their data, and the one float64 process that adapters must equal."""

import copy

import torch
from transformers import CLIPConfig, CLIPModel, SiglipConfig, SiglipModel

import mpcl
from mpcl.losses import reference
from tests.harness.compare import assert_equal

LR, VOCABULARY = 0.1, 20
LOSSES = {"clip": mpcl.ClipLoss, "siglip": mpcl.SigLipLoss}


def two_towers(kind, dropout=0.0):
    torch.manual_seed(0)
    tower = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "attention_dropout": dropout}
    text = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    towers = {
        "text_config": tower | text,
        "vision_config": tower | {"image_size": 4, "patch_size": 2},
    }
    if kind == "clip":
        return CLIPModel(CLIPConfig(**towers, projection_dim=6, logit_scale_init_value=1.0))
    return SiglipModel(SiglipConfig(**towers))


def pairs(count):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(1, VOCABULARY, (count, 5), generator=generator)
    tokens[:, -1] = 0
    pixels = torch.randn(count, 3, 4, 4, generator=generator)
    return {"input_ids": tokens, "pixel_values": pixels, "text_ids": torch.arange(count) % 11}


def rows_of(data, span, dtype=torch.float32):
    """The model's inputs."""
    return {
        "input_ids": data["input_ids"][span],
        "pixel_values": data["pixel_values"][span].to(dtype),
    }


def arguments(model, output):
    bias = [model.logit_bias.clone()] if hasattr(model, "logit_bias") else []
    return output.image_embeds, output.text_embeds, model.logit_scale.exp(), *bias


def dense_loss(model, data, span, ids=False):
    given = arguments(model, model(**rows_of(data, span, torch.float64)))
    loss = reference.clip_loss if len(given) == 3 else reference.siglip_loss
    return loss(*given, text_ids=data["text_ids"][span] if ids else None)


class OneProcess:
    """A float64 copy of the model as it is now, trained by SGD."""

    def __init__(self, model, lr=LR):
        self.model, self.losses = copy.deepcopy(model).double(), []
        self.start = {n: p.detach().clone() for n, p in self.model.named_parameters()}
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr)

    def step(self, value):
        self.optimizer.zero_grad()
        value.backward()
        self.optimizer.step()
        self.losses.append(value.item())

    def check(self, weights, tolerance):
        """Compares the whole update. Some of its parts are zero but for rounding."""
        ours = dict(self.model.named_parameters())
        found, expected = (
            torch.cat([(x[name].double() - start).flatten() for name, start in self.start.items()])
            for x in (weights, ours)
        )
        assert expected.any()
        assert_equal(found, expected, tolerance, "the update")
