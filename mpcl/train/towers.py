"""A transformer encoder for images or text, of which each pipeline stage builds its own part.

Shapes: n sequences, t tokens, w width.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcl.train.config import Config, TowerConfig


@contextmanager
def seeded(seed: int, part: str) -> Iterator[None]:
    """Give each part its own seed, so that initial weights do not depend on the layout."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(f"{seed} {part}".encode()))
        yield


def masked_mean(x_ntw: Tensor, mask_nt: Tensor | None) -> Tensor:
    if mask_nt is None:
        return x_ntw.mean(1)
    return (x_ntw * mask_nt[..., None]).sum(1) / mask_nt.sum(1, keepdim=True).clamp(min=1)


class PatchStem(nn.Module):
    """uint8 RGB images of any size to tokens."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.patch, width = config.model.image.patch_size, config.model.image.width
        side = config.data.image_size // self.patch
        self.project = nn.Linear(3 * self.patch**2, width)
        self.positions = nn.Parameter(0.02 * torch.randn(1, width, side, side))

    def forward(self, pixels: Tensor) -> Tensor:
        positions: Tensor = self.positions
        side = pixels.shape[-1] // self.patch
        if side != positions.shape[-1]:
            positions = F.interpolate(positions, size=side, mode="bilinear")
        patches = F.pixel_unshuffle(pixels.to(positions.dtype), self.patch).flatten(2).mT
        return self.project(patches.contiguous() / 127.5 - 1) + positions.flatten(2).mT


class TokenStem(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        text, length = config.model.text, config.data.text_length
        if config.task == "retrieval":
            length = max(length, config.data.passage_length)
        self.words = nn.Embedding(text.vocab_size, text.width)
        nn.init.normal_(self.words.weight, std=0.02)
        self.positions = nn.Parameter(0.01 * torch.randn(length, text.width))

    def forward(self, tokens_nt: Tensor) -> Tensor:
        return self.words(tokens_nt) + self.positions[: tokens_nt.shape[1]]


class Block(nn.Module):
    def __init__(self, size: TowerConfig, dropout: float, norm: type[nn.LayerNorm]) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.attention_norm = norm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            norm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x_ntw: Tensor, mask_nt: Tensor | None) -> Tensor:
        qkv = self.qkv(self.attention_norm(x_ntw)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        visible = None if mask_nt is None else mask_nt[:, None, None]
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=visible)
        x_ntw = x_ntw + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return x_ntw + self.dropout(self.mlp(x_ntw))


class Tower(nn.Module):
    """The first stage has the stem, the last pools, and the blocks are spread over all."""

    def __init__(
        self, config: Config, name: str, stage: int, stages: int, norm: type[nn.LayerNorm]
    ) -> None:
        super().__init__()
        size = config.towers[name]
        self.stem: nn.Module = nn.Identity()
        if stage == 0:
            with seeded(config.seed, f"{name} stem"):
                self.stem = PatchStem(config) if name == "image" else TokenStem(config)
        # Keyed by their place in the whole tower, so that a weight has one name in any layout.
        self.blocks = nn.ModuleDict()
        for index in range(size.depth):
            if index * stages // size.depth == stage:
                with seeded(config.seed, f"{name} block {index}"):
                    self.blocks[str(index)] = Block(size, config.model.dropout, norm)
        self.pools = stage == stages - 1
        if self.pools:
            self.norm = norm(size.width)
            with seeded(config.seed, f"{name} projection"):
                self.projection = (
                    nn.Identity()  # SwAV's features are those before its head
                    if config.task == "swav"
                    else nn.Linear(size.width, config.model.embed_dim, bias=False)
                )

    def forward(self, inputs: Tensor, mask_nt: Tensor | None) -> Tensor:
        x_ntw = self.stem(inputs)
        for block in self.blocks.values():
            x_ntw = block(x_ntw, mask_nt)
        return self.projection(self.norm(masked_mean(x_ntw, mask_nt))) if self.pools else x_ntw
