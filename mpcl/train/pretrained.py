"""Hugging Face encoders and tokenizers, by name or folder."""

from typing import Any

from torch import Tensor, nn

from mpcl.train.config import Config, ModelConfig
from mpcl.train.data import HashedWords, Tokenizer
from mpcl.train.errors import JobError
from mpcl.train.towers import masked_mean


class PretrainedTower(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.pooling = config.model.pooling
        self.encoder = _load("AutoModel", config.model.pretrained, dtype="float32").train()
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
