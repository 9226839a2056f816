"""The model of the step's benchmark: two transformers, shaped like SigLIP B/16's."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_HEAD_WIDTH = 64


class Shape(NamedTuple):
    """An image has three times a text's tokens, and so three quarters of a pair's FLOPs."""

    width: int
    depth: int
    text_tokens: int


class Towers(nn.Module):
    """Returns SigLIP's arguments for the inputs that it is given. Their tokens are vectors."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype, self.recomputes = shape, dtype, False
        self.image, self.text = _tower(shape), _tower(shape)
        self.log_scale, self.bias = map(nn.Parameter, (torch.tensor(2.3), torch.tensor(-10.0)))

    def pairs(self, rows: int) -> dict[str, Tensor]:
        width, _, tokens = self.shape
        sizes = {"images": (rows, 3 * tokens, width), "texts": (rows, tokens, width)}
        return {name: torch.randn(size, device=self.bias.device) for name, size in sizes.items()}

    def forward(self, images: Tensor | None = None, texts: Tensor | None = None) -> dict[str, Any]:
        output = {}
        with torch.autocast(self.bias.device.type, self.dtype, self.dtype != torch.float32):
            if images is not None:
                output["image_features"] = F.normalize(self._run(self.image, images).mean(1))
            if texts is not None:
                output["text_features"] = F.normalize(self._run(self.text, texts).mean(1))
                output |= {"logit_scale": self.log_scale.exp(), "logit_bias": self.bias}
        return output

    def _run(self, tower: nn.Module, x: Tensor) -> Tensor:
        for layer in tower.children():
            recomputes = self.recomputes and isinstance(layer, nn.TransformerEncoderLayer)
            x = checkpoint(layer, x, use_reentrant=False) if recomputes else layer(x)
        return x


def _tower(shape: Shape) -> nn.Module:
    width = shape.width
    heads = width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1
    options: Any = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    layers = (
        nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(shape.depth)
    )
    return nn.Sequential(nn.Linear(width, width), *layers, nn.LayerNorm(width))
