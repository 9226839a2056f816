"""Hugging Face encoders and tokenizers, by name or folder."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mpcl.train.config import Config, ModelConfig
from mpcl.train.data import HashedWords, Tokenizer
from mpcl.train.errors import JobError
from mpcl.train.towers import masked_mean

# Ours, and sentence-transformers' name and older flag for each.
POOLINGS = {
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "first": ("cls", "pooling_mode_cls_token"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}


class PretrainedTower(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.pooling = config.model.pooling
        name = config.model.pretrained
        # For T5 and its kin, AutoModel would give a decoder too.
        is_t5 = hasattr(encoder_config(name), "num_decoder_layers")
        kind = "AutoModelForTextEncoding" if is_t5 else "AutoModel"
        self.encoder = _load(kind, name, dtype="float32").train()
        positions = _positions(self.encoder)
        for key in ("text_length", "passage_length"):
            if positions and (length := getattr(config.data, key)) > positions:
                raise JobError(
                    f"data.{key} is {length}, but {config.model.pretrained} takes at most "
                    f"{positions} tokens: set data.{key}={positions}"
                )
        # It would never get a gradient, and ZeRO waits for one.
        if getattr(self.encoder, "pooler", None) is not None:
            self.encoder.pooler.requires_grad_(False)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        hidden = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        if self.pooling == "last":
            return hidden[torch.arange(len(hidden), device=hidden.device), mask.sum(1) - 1]
        return hidden[:, 0] if self.pooling == "first" else masked_mean(hidden, mask)


class PretrainedTokenizer:
    def __init__(self, name: str) -> None:
        self.inner = _load("AutoTokenizer", name, padding_side="right")
        if self.inner.pad_token is None:
            self.inner.pad_token = self.inner.eos_token

    def __call__(self, texts: list[str], length: int) -> tuple[Tensor, Tensor]:
        encoded = self.inner(
            texts, max_length=length, padding="max_length", truncation=True, return_tensors="pt"
        )
        return encoded["input_ids"], encoded["attention_mask"].bool()


def build_tokenizer(config: ModelConfig) -> Tokenizer:
    if config.pretrained is not None:
        return PretrainedTokenizer(config.pretrained)
    if config.text.tokenizer is None:
        return HashedWords(config.text.vocab_size)
    tokenizer = PretrainedTokenizer(config.text.tokenizer)
    if (size := len(tokenizer.inner)) > config.text.vocab_size:
        raise JobError(
            f"{config.text.tokenizer} has {size} tokens: set model.text.vocab_size={size}"
        )
    return tokenizer


def encoder_config(name: str | None) -> Any:
    return _load("AutoConfig", name)


def own_pooling(name: str) -> Any:
    """What a sentence-transformers model pools by. For any other encoder, the mean."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name, "1_Pooling/config.json")
    except OSError:  # a model that is missing altogether is reported when it is loaded
        path = None
    try:
        stored = json.loads(Path(path).read_bytes()) if path else {"pooling_mode": "mean"}
    except ValueError as error:
        raise JobError(f"{path}: not valid JSON ({error}). Set model.pooling") from None
    modes = stored.get("pooling_mode") or [
        key for key, is_on in stored.items() if key.startswith("pooling_mode_") and is_on
    ]
    for ours, names in POOLINGS.items():
        if any(modes in (theirs, [theirs]) for theirs in names):
            return ours
    raise JobError(f"{name} pools by {modes}. Set model.pooling to one of {', '.join(POOLINGS)}")


def _positions(encoder: Any) -> int | None:
    """The longest sequence that the encoder takes, if it has a limit."""
    count = getattr(encoder.config, "max_position_embeddings", None)
    if count is None or count < 0:
        return None
    # RoBERTa and its kin count positions from after their padding's.
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return count if padding is None else count - padding - 1


def _load(class_name: str, name: str | None, **options: Any) -> Any:
    import transformers  # slow to import, and most jobs do not need it

    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, class_name).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise JobError(f"cannot load {name!r} as a Hugging Face model or folder: {error}") from None
