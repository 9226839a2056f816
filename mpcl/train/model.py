"""The one model that every task and engine uses: towers, and a head that feeds the loss."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mpcl.integrations.head import capped_scale, normalized
from mpcl.integrations.packing import TowerPacking
from mpcl.train import apex
from mpcl.train.config import Config
from mpcl.train.data import Batch
from mpcl.train.data.tasks import RECIPES
from mpcl.train.pretrained import PretrainedTower
from mpcl.train.towers import Tower, seeded

_TOWER_OF_PREFIX = {"image": "image", "text": "text", "query": "text", "passage": "text"}
_MAX_LOG_SCALE = math.log(100)
# A width of 1 packs any towers without padding.
_UNSPLIT = SimpleNamespace(hidden_size=1, context_parallel_size=1, sequence_parallel=False)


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
        self._shapes = hidden_shapes(config)
        self.to(device)

    def forward(self, inputs: Batch | Tensor, only: int | None = None) -> Tensor | dict[str, Any]:
        """With `only`, it runs just the loss's first argument (0) or just its second (1)."""
        chosen = slice(None) if only is None else slice(only, only + 1)
        if isinstance(inputs, Tensor):
            parts = zip(self._shapes[chosen], self.packing(chosen).unpack(inputs), strict=True)
            views = [
                View(name, x[..., :-1], x[..., -1] > 0) if name == "text" else View(name, x)
                for (name, _), x in parts
            ]
        else:
            views = [view for _, view in _views(inputs)][chosen]
        views = [View(name, self.towers[name](values, mask), mask) for name, values, mask in views]
        if self.head is not None:
            return self.head([view.values for view in views], chosen)
        return self.packing(chosen).pack(
            *(x if m is None else torch.cat([x, m[..., None].to(x)], -1) for _, x, m in views)
        )

    def packing(self, chosen: slice = slice(None)) -> TowerPacking:
        # A text's mask travels as one more channel.
        shapes = [(n, t, w + (name == "text")) for name, (n, t, w) in self._shapes[chosen]]
        return TowerPacking(_UNSPLIT, shapes)

    def embed(self, batch: Batch) -> dict[str, Tensor]:
        """Unit-length features for each of the prefixes image, text, query and passage."""
        return {
            prefix: F.normalize(self.towers[name](values, mask), dim=-1)
            for prefix, (name, values, mask) in _views(batch)
        }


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

    def forward(self, features: list[Tensor], chosen: slice = slice(None)) -> dict[str, Any]:
        names = self.names[chosen]
        arguments: dict[str, Any] = dict(zip(names, map(normalized, features), strict=True))
        if self.names[1] not in names:  # the scale and bias go with the second tower
            return arguments
        scale = self.fixed_scale or capped_scale(self.log_scale.float(), _MAX_LOG_SCALE)
        arguments["logit_scale"] = scale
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

    def forward(self, crops: list[Tensor], chosen: slice) -> dict[str, Any]:
        embeddings = F.normalize(self.mlp(torch.cat(crops)), dim=-1)
        prototypes = F.normalize(self.prototypes, dim=-1)
        return {
            "scores": embeddings @ prototypes.T,
            "embeddings": embeddings.detach(),
            "prototypes": prototypes.detach(),
        }


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Copies from pinned memory are only queued, so the host runs on."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def _views(batch: Batch) -> Iterator[tuple[str, View]]:
    for prefix, tower in _TOWER_OF_PREFIX.items():
        if f"{prefix}_tokens" in batch:  # each query's passages become consecutive rows
            tokens, mask = batch[f"{prefix}_tokens"], batch[f"{prefix}_mask"]
            yield prefix, View(tower, tokens.flatten(0, -2), mask.flatten(0, -2))
        if f"{prefix}_pixels" in batch:
            yield prefix, View(tower, batch[f"{prefix}_pixels"])
        for crops in batch.get(f"{prefix}_crops", {}).values():  # crop by crop, as SwAV takes them
            yield prefix, View(tower, crops.transpose(0, 1).flatten(0, 1))


def hidden_shapes(config: Config) -> list[tuple[str, tuple[int, int, int]]]:
    """The tower and the [sequences, tokens, width] of each view, in the order of `forward`."""
    shapes, patch = [], config.model.image.patch_size
    for _, (name, x, _) in _views(RECIPES[config.task](config.data, None).blank_row()):
        tokens = x.shape[-1] if name == "text" else (x.shape[-1] // patch) ** 2
        shapes.append((name, (len(x) * config.batch.microbatch, tokens, config.towers[name].width)))
    return shapes
