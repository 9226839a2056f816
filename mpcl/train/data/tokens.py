"""The tokenizer interface, and one that needs no vocabulary file."""

import re
import unicodedata
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# (texts, length) -> int64 tokens and a mask that is True on real ones, both [texts, length].
Tokenizer = Callable[[list[str], int], tuple[Tensor, Tensor]]

# Kana and Han characters are written without spaces, so each counts as a word. So does a symbol.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_LETTERS = rf"[^\W{_UNSPACED}]+"
_WORD = re.compile(rf"""{_LETTERS}(?:-{_LETTERS})*|[^\s.,:;!?'"‘’“”()-]""")


@dataclass(frozen=True)
class HashedWords:
    """Hashes each word, whatever its case, to one of the tokens 1 to `vocab_size - 1`; 0 pads."""

    vocab_size: int

    def __post_init__(self) -> None:
        if self.vocab_size < 2:
            raise ValueError(f"vocab_size must be at least 2, but is {self.vocab_size}")

    def __call__(self, texts: list[str], length: int) -> tuple[Tensor, Tensor]:
        tokens = np.zeros((len(texts), length), dtype=np.int64)
        for row, text in zip(tokens, texts, strict=True):
            # An empty text gets a token too: attention and pooling over nothing give NaN.
            words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())[:length] or [""]
            row[: len(words)] = [1 + zlib.crc32(w.encode()) % (self.vocab_size - 1) for w in words]
        return torch.from_numpy(tokens), torch.from_numpy(tokens != 0)
