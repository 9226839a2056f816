"""Tiny untrained CLIP, Qwen2-VL and open_clip models, in folders like those of a hub."""

import json

import open_clip
import torch
import transformers as hf
from safetensors.torch import save_file

from mpcl.train.data.emoji import read_names

WIDTH = 64
TOWER = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 1}
TOWER["num_attention_heads"] = 4
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
CHAT = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>"
)


def save_clip(folder):
    torch.manual_seed(0)
    # The start of CLIP's own vocabulary. Training one would give other ids in each run.
    whole, merges = open_clip.SimpleTokenizer(), 8000
    tokens = [*list(whole.encoder)[: 512 + merges], "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: n for n, token in enumerate(tokens)}
    tokenizer = hf.CLIPTokenizer(vocabulary, list(whole.bpe_ranks)[:merges])
    text = {f"{x}_token_id": getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad")}
    config = hf.CLIPConfig(
        text_config=TOWER | text | {"vocab_size": len(tokenizer)},
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        projection_dim=WIDTH,
    )
    hf.CLIPModel(config).save_pretrained(folder)
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    hf.CLIPProcessor(images, tokenizer).save_pretrained(folder)
    return folder


def save_qwen2_vl(folder):
    torch.manual_seed(0)
    special = [*QWEN_TOKENS.values(), "<|im_end|>"]
    names = [row["name"] for row in read_names() if row["split"] == "train"]
    tokenizer = hf.Qwen2Tokenizer().train_new_from_iterator(
        names, 1500, new_special_tokens=special, show_progress=False
    )
    text = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    config = hf.Qwen2VLConfig(
        text_config=TOWER | text | {"num_key_value_heads": 2},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": WIDTH, "num_heads": 2},
        **{name: tokenizer.convert_tokens_to_ids(x) for name, x in QWEN_TOKENS.items()},
    )
    hf.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    parts = hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
    hf.Qwen2VLProcessor(*parts, chat_template=CHAT).save_pretrained(folder)
    return folder


def save_open_clip(folder, kind="clip"):
    """Returns the model, which has open_clip's own tokenizer."""
    torch.manual_seed(0)
    vision = {"image_size": 32, "patch_size": 8, "layers": 1, "width": 32, "head_width": 16}
    text = {"context_length": 12, "layers": 1, "width": 32, "heads": 2}
    config = {"embed_dim": 32, "vision_cfg": vision, "text_cfg": text}
    if kind == "siglip":
        config["init_logit_bias"] = -10
    if kind == "coca":
        config |= {"multimodal_cfg": text | {"vocab_size": 49408}, "custom_text": True}
        vision |= {"attentional_pool": True, "attn_pooler_heads": 2, "output_tokens": True}
        vision["attn_pooler_queries"] = 4
        text |= {"embed_cls": True, "output_tokens": True}
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    model = open_clip.create_model(f"local-dir:{folder}", output_dict=True)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model
