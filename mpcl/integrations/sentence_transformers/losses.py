"""Subclasses of sentence-transformers' cached losses, which say how mpcl's step computes them.

Called directly, as in an evaluation or under another trainer, they are the originals.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import util
from sentence_transformers.sentence_transformer import losses as originals
from torch import Tensor

from mpcl.integrations.sentence_transformers.columns import Columns, Features, MiniBatch
from mpcl.kernels import compute_dtype
from mpcl.losses import gist, retrieval
from mpcl.losses.common.base import Arguments, Loss
from mpcl.step import Keep
from mpcl.step import keep as keeping


class StepLoss:
    """What the trainer asks of both losses."""

    keep: Keep
    temperature: float
    mini_batch_size: int
    mini_batch_num_tokens: int | None
    gather_across_devices: bool

    def for_step(self, columns: Columns) -> Loss:
        """The mpcl loss on these mini-batches."""
        raise NotImplementedError

    def arguments(self, output: Features, mini_batch: MiniBatch) -> dict[str, Any]:
        """The step's `outputs`."""
        embeddings = output["sentence_embedding"][: mini_batch.rows]
        features = _unit(embeddings) if self._uses_cosine() else embeddings
        scale = {"logit_scale": 1 / self.temperature} if mini_batch.side == "passages" else {}
        return {mini_batch.side: features, **scale, **mini_batch.more}

    def refuse_overrides(self) -> None:
        for name in ("forward", "calculate_loss"):
            owner = next(kind for kind in type(self).__mro__ if name in vars(kind))
            if not owner.__module__.startswith("sentence_transformers."):
                raise ValueError(
                    f"mpcl's step would not call {owner.__name__}.{name}. Subclass "
                    "sentence-transformers' own loss, or write yours with mpcl.reduce_pairs."
                )

    def _uses_cosine(self) -> bool:
        return True

    def _group(self) -> Any:
        return None if self.gather_across_devices else "local"


class CachedMultipleNegativesRankingLoss(StepLoss, originals.CachedMultipleNegativesRankingLoss):
    """It takes the original's arguments, but `gather_across_devices` is true by default.

    Args:
        keep: how many mini-batches of passages keep their graph, as in `mpcl.cached_backward`.
    """

    def __init__(self, model: Any, *args: Any, keep: Keep = "auto", **kwargs: Any) -> None:
        if len(args) < 5:
            kwargs.setdefault("gather_across_devices", True)
        super().__init__(model, *args, **kwargs)
        keeping.limits(keep)
        self.keep = keep
        self._uses_cosine()

    def for_step(self, columns: Columns) -> Loss:
        loss = RetrievalLoss(
            directions=self.directions,
            partition_mode=self.partition_mode,
            hardness_mode=self.hardness_mode,
            hardness_strength=self.hardness_strength if self.hardness_mode else 0.0,
            group=self._group(),
        )
        loss.columns = columns
        return loss

    def _uses_cosine(self) -> bool:
        if self.similarity_fct not in (util.cos_sim, util.dot_score):
            raise ValueError(
                "similarity_fct must be util.cos_sim or util.dot_score. For another, write the "
                "loss with mpcl.reduce_pairs, or use sentence-transformers' own."
            )
        return self.similarity_fct is util.cos_sim


class CachedGISTEmbedLoss(StepLoss, originals.CachedGISTEmbedLoss):
    """It takes the original's arguments, but `gather_across_devices` is true by default.

    Args:
        keep: how many mini-batches keep their graph, as in `mpcl.cached_backward`.
    """

    def __init__(
        self, model: Any, guide: Any, *args: Any, keep: Keep = "auto", **kwargs: Any
    ) -> None:
        if len(args) < 9:
            kwargs.setdefault("gather_across_devices", True)
        super().__init__(model, guide, *args, **kwargs)
        keeping.limits(keep)
        self.keep = keep

    def for_step(self, columns: Columns) -> Loss:
        for mini_batch in (*columns.queries, *columns.passages):
            guided = self._guide_embeddings(mini_batch.features)[: mini_batch.rows]
            mini_batch.more[f"guide_{mini_batch.side}"] = _unit(guided)
        loss = GistLoss(
            margin=self.margin,
            margin_strategy=self.margin_strategy,
            contrast_anchors=self.contrast_anchors,
            contrast_positives=self.contrast_positives,
            group=self._group(),
        )
        loss.columns = columns
        return loss

    @torch.no_grad()
    def _guide_embeddings(self, features: Features) -> Tensor:
        if self.must_retokenize:
            tokens = features["input_ids"]
            if "cu_seq_lens_q" in features:
                tokens = tokens[0].tensor_split(features["cu_seq_lens_q"][1:-1].tolist())
            texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
            features = util.batch_to_device(self.guide.preprocess(texts), self.guide.device)
        return self.guide(dict(features))["sentence_embedding"]


class _InRuns(Loss):
    """Puts the passages, which come sorted by column and length, into their queries' runs."""

    columns: Columns

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        joined = Loss.merge(self, microbatches)
        order = self.columns.order.to(joined["passages"].device, non_blocking=True)
        for name in joined.keys() & {"passages", "guide_passages"}:
            joined[name] = joined[name].index_select(0, order)
        counts = torch.tensor(self.columns.passage_counts, dtype=torch.int64)
        return joined | {"passage_counts": counts} | self.columns.ids


class RetrievalLoss(_InRuns, retrieval.RetrievalLoss):
    pass


class GistLoss(_InRuns, gist.GistLoss):
    pass


def _unit(x: Tensor) -> Tensor:
    return F.normalize(x.to(compute_dtype(x.dtype)))
