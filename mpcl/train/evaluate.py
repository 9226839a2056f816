"""Held-out scores: recall for pairs, and nearest-neighbour accuracy for SwAV.

Equal images or texts count once, and an image with several captions is found by any of them.
"""

from collections.abc import Iterable
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

import mpcl
from mpcl.losses.recall import recall_by_id
from mpcl.train.config import Config
from mpcl.train.data import Batch, Dataset
from mpcl.train.data.tasks import LABELS
from mpcl.train.model import Model, to_device
from mpcl.train.ranks import together

_QUERIES_AT_ONCE = 1024


def evaluate(model: Model, data: Dataset, config: Config, device: torch.device) -> dict[str, float]:
    """Every rank holds the whole model, and embeds its share of the records."""

    world = dist.group.WORLD

    def embed(split: Literal["train", "eval"]) -> dict[str, Tensor]:
        share = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        with together():
            batches = data.evaluation_batches(rows=config.batch.microbatch, split=split, **share)
            return embed_batches(model, batches, device)

    held = embed("eval")
    if config.task == "swav":
        held, bank = (
            {key: mpcl.all_gather(value, world) for key, value in mine.items()}
            for mine in (held, embed("train"))
        )
        return _neighbour_accuracy(held, bank)
    if config.task == "retrieval":
        queries = held["query"][:, 0], held["query_ids"]
        passages = held["passage"].flatten(0, 1), held["passage_ids"].flatten()
        searches = {"": (queries, passages, held["passage_ids"][:, 0])}
    else:
        images, texts = ((held[name][:, 0], held[f"{name}_ids"]) for name in ("image", "text"))
        searches = {
            "text_to_image_": (texts, images, held["image_ids"]),
            "image_to_text_": (images, texts, held["text_ids"]),
        }
    found = {way: recall_by_id(*search, group=world) for way, search in searches.items()}
    return {f"{way}recall@{k}": x for way, shares in found.items() for k, x in shares.items()}


@torch.no_grad()
def embed_batches(
    model: Model, batches: Iterable[Batch], device: torch.device
) -> dict[str, Tensor]:
    """The valid records' ids, labels and features, which are [records, per record, width]."""
    columns: dict[str, list[Tensor]] = {}
    for host_batch in batches:
        batch = to_device(host_batch, device)
        valid = batch["valid"]
        found = {name: x.unflatten(0, (len(valid), -1)) for name, x in model.embed(batch).items()}
        found |= {key: batch[key] for key in batch if key.endswith(LABELS)}
        for key, value in found.items():
            columns.setdefault(key, []).append(value[valid])
    return {key: torch.cat(values) for key, values in columns.items()}


def nearest_keys(queries: Tensor, keys: Tensor, count: int) -> Tensor:
    count, blocks = min(count, len(keys)), queries.split(_QUERIES_AT_ONCE)
    return torch.cat([(block @ keys.T).topk(count).indices for block in blocks])


def _neighbour_accuracy(held: dict[str, Tensor], bank: dict[str, Tensor]) -> dict[str, float]:
    labelled = held["labels"] != -1
    if not labelled.any():
        return {}
    neighbours = nearest_keys(held["image"][labelled, 0], bank["image"][:, 0], 1)[:, 0]
    hits = bank["labels"][neighbours] == held["labels"][labelled]
    return {"neighbour_accuracy": hits.double().mean().item()}
