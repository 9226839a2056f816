"""The one model that every task and engine uses: towers, and a head that feeds the loss."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcl.train import apex
from mpcl.train.batches import with_prefix
from mpcl.train.config import Config
from mpcl.train.data import Batch
from mpcl.train.pretrained import PretrainedTower
from mpcl.train.towers import Tower, seeded

_TOWER_OF_PREFIX = {"image": "image", "text": "text", "query": "text", "passage": "text"}
_MAX_LOG_SCALE = math.log(100)


class View(NamedTuple):
    """The sequences of one microbatch that go through a tower together."""

    tower: str
    values: Tensor
    mask: Tensor | None = None


class Model(nn.Module):
    """One of `stages` pipeline stages; by default, the whole model.

    The first stage takes a microbatch, and the last returns the loss's learned arguments by name.
    Between stages all towers travel in one tensor, which is all that Megatron will carry.
    """

    def __init__(
        self, config: Config, stage: int = 0, stages: int = 1, device: torch.device | None = None
    ) -> None:
        super().__init__()
        norm = apex.layer_norm_class(device or torch.device("cpu"))
        self.towers = nn.ModuleDict()
        for name in config.towers:
            self.towers[name] = (
                Tower(config, name, stage, stages, norm)
                if config.model.pretrained is None
                else PretrainedTower(config)
            )
        self.head: nn.Module | None = None
        if stage == stages - 1:
            with seeded(config.seed, "head"):
                self.head = PrototypeHead(config) if config.task == "swav" else ScaleHead(config)
        self.rows = config.batch.microbatch
        self.shapes = _hidden_shapes(config)
        self.to(device)

    def forward(self, inputs: Batch | Tensor) -> Tensor | dict[str, Any]:
        views = self._unpack(inputs) if isinstance(inputs, Tensor) else _split(inputs)
        views = [View(name, self.towers[name](values, mask), mask) for name, values, mask in views]
        if self.head is None:
            return self._pack(views)
        return self.head([view.values for view in views])

    def embed(self, batch: Batch) -> dict[str, Tensor]:
        """Unit-length features for each of the prefixes image, text, query and passage."""
        features = {}
        for prefix, name in _TOWER_OF_PREFIX.items():
            for _, values, mask in _views_of(name, with_prefix(batch, prefix)):
                features[prefix] = F.normalize(self.towers[name](values, mask), dim=-1)
        return features

    @property
    def packed_shape(self) -> tuple[int, int, int]:
        return 1, self.rows, sum(self._packed_sizes()) // self.rows

    def _packed_sizes(self) -> list[int]:
        # A text's mask travels as one more channel.
        return [n * t * (width + (name == "text")) for name, (n, t, width) in self.shapes]

    def _pack(self, views: list[View]) -> Tensor:
        parts = [x if m is None else torch.cat([x, m[..., None].to(x)], -1) for _, x, m in views]
        return torch.cat([part.reshape(1, self.rows, -1) for part in parts], dim=-1)

    def _unpack(self, packed: Tensor) -> list[View]:
        parts = packed.split([size // self.rows for size in self._packed_sizes()], dim=-1)
        views = []
        for part, (name, (n, t, width)) in zip(parts, self.shapes, strict=True):
            x = part.reshape(n, t, -1)
            views.append(View(name, x[..., :width], x[..., width] > 0 if name == "text" else None))
        return views


class ScaleHead(nn.Module):
    """Normalises two sets of features, and adds the scale and SigLIP's bias."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        loss, is_retrieval = config.loss, config.task == "retrieval"
        self.names = (
            ["queries", "passages"] if is_retrieval else ["image_features", "text_features"]
        )
        self.fixed_scale = None if loss.learn_scale else loss.scale
        self.has_bias = loss.name == "siglip"
        # Of shape (1,), since DeepSpeed cannot clip a parameter without dimensions.
        if loss.learn_scale:
            self.log_scale = nn.Parameter(torch.tensor([math.log(loss.scale)]))
        if self.has_bias:
            self.logit_bias = nn.Parameter(torch.tensor([loss.bias]))

    def forward(self, features: list[Tensor]) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            name: F.normalize(x, dim=-1) for name, x in zip(self.names, features, strict=True)
        }
        arguments["logit_scale"] = self.fixed_scale or _capped(self.log_scale.float()).exp()
        if self.has_bias:
            # A copy: ZeRO-3 empties the parameter itself once this module returns.
            arguments["logit_bias"] = self.logit_bias.to(torch.float32, copy=True)
        return arguments


class PrototypeHead(nn.Module):
    """SwAV's projection, and its cosines with the prototypes."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, model = config.model.image.width, config.model
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, model.embed_dim)
        )
        self.prototypes = nn.Parameter(torch.randn(model.prototypes, model.embed_dim) * 0.1)

    def forward(self, crops: list[Tensor]) -> dict[str, Any]:
        embeddings = F.normalize(self.mlp(torch.cat(crops)), dim=-1)
        prototypes = F.normalize(self.prototypes, dim=-1)
        return {
            "scores": embeddings @ prototypes.T,
            "embeddings": embeddings.detach(),
            "prototypes": prototypes.detach(),
        }


def _capped(log_scale: Tensor) -> Tensor:
    """Above the limit, a plain clamp would also drop the gradient that leads back under it."""
    excess = (log_scale.detach() - _MAX_LOG_SCALE).clamp(min=0)
    capped = log_scale - excess
    if capped.requires_grad:
        capped.register_hook(lambda gradient: gradient.where(excess == 0, gradient.clamp(min=0)))
    return capped


def _split(batch: Batch) -> list[View]:
    return [
        view
        for prefix, name in _TOWER_OF_PREFIX.items()
        for view in _views_of(name, with_prefix(batch, prefix))
    ]


def _views_of(tower: str, inputs: Batch) -> list[View]:
    if "tokens" in inputs:  # each query's passages become consecutive rows
        return [View(tower, inputs["tokens"].flatten(0, -2), inputs["mask"].flatten(0, -2))]
    if "crops" in inputs:  # crop by crop, as SwAV takes them
        return [View(tower, x.transpose(0, 1).flatten(0, 1)) for x in inputs["crops"].values()]
    return [View(tower, inputs["pixels"])] if "pixels" in inputs else []


def _hidden_shapes(config: Config) -> list[tuple[str, tuple[int, int, int]]]:
    """The tower and the [sequences, tokens, width] of each view, in the order of `_split`."""
    data, patch = config.data, config.model.image.patch_size
    views = {
        "image_text": [
            ("image", 1, (data.image_size // patch) ** 2),
            ("text", 1, data.text_length),
        ],
        "retrieval": [
            ("text", 1, data.text_length),
            ("text", 1 + data.hard_negatives, data.passage_length),
        ],
        "swav": [("image", crop.count, (crop.size // patch) ** 2) for crop in data.crops],
    }
    return [
        (name, (per_row * config.batch.microbatch, tokens, config.towers[name].width))
        for name, per_row, tokens in views[config.task]
    ]
