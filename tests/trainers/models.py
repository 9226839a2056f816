"""Small Hugging Face models, their data, and the one float64 process that adapters must equal."""

import copy

import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoTokenizer,
    BertConfig,
    CLIPConfig,
    CLIPModel,
    Siglip2Config,
    Siglip2Model,
    SiglipConfig,
    SiglipModel,
    VisionTextDualEncoderConfig,
    VisionTextDualEncoderModel,
    ViTConfig,
)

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
    if kind == "siglip2":
        vision = tower | {"num_patches": 4, "patch_size": 2, "intermediate_size": 10}
        return Siglip2Model(Siglip2Config(**towers | {"vision_config": vision}))
    if kind == "dual":
        drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        drops |= {"initializer_range": 0.3}
        both = (
            ViTConfig(**towers["vision_config"], **drops),
            BertConfig(**towers["text_config"], **drops),
        )
        config = VisionTextDualEncoderConfig.from_vision_text_configs(*both, projection_dim=6)
        return VisionTextDualEncoderModel(config)
    return SiglipModel(SiglipConfig(**towers))


def save_narrow(name, folder):
    """An encoder with the hub model's kind and tokenizer, but small and untrained."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 2}
    config = AutoConfig.from_pretrained(name, initializer_range=0.3, **sizes)
    AutoModel.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def pairs(count, kind="clip"):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(1, VOCABULARY, (count, 5), generator=generator)
    tokens[:, -1] = 0
    pixels = torch.randn(count, 3, 4, 4, generator=generator)
    data = {"input_ids": tokens, "pixel_values": pixels, "text_ids": torch.arange(count) % 11}
    if kind == "siglip2":  # NaFlex: patches, of images of two shapes
        shapes = torch.tensor([[2, 2], [1, 3]])[torch.arange(count) % 2]
        data |= {"pixel_values": pixels.view(count, 4, 12), "spatial_shapes": shapes}
        data["pixel_attention_mask"] = (torch.arange(4) < shapes.prod(1, keepdim=True)).int()
    if kind == "dual":
        data |= {"token_type_ids": tokens % 2, "attention_mask": (tokens > 0).int()}
    return data


def rows_of(data, span, dtype=torch.float32):
    """The model's inputs."""
    inputs = {name: x[span] for name, x in data.items() if name != "text_ids"}
    return inputs | {"pixel_values": inputs["pixel_values"].to(dtype)}


def arguments(model, output):
    bias = [model.logit_bias.clone()] if hasattr(model, "logit_bias") else []
    return output.image_embeds, output.text_embeds, model.logit_scale.exp(), *bias


def dense_loss(model, data, span, ids=False):
    given = arguments(model, model(**rows_of(data, span, torch.float64)))
    loss = reference.clip_loss if len(given) == 3 else reference.siglip_loss
    return loss(*given, text_ids=data["text_ids"][span] if ids else None)


class OneProcess:
    """A float64 copy of the model as it is now, trained by SGD."""

    def __init__(self, model, lr=LR, momentum=0.0):
        self.model, self.losses = copy.deepcopy(model).double(), []
        self.start = {n: p.detach().clone() for n, p in self.model.named_parameters()}
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr, momentum)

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
