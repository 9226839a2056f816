"""Runs sentence-transformers' ranking, GIST and late-interaction losses as mpcl's tiled ones."""

from collections.abc import Sequence
from numbers import Real
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import util
from sentence_transformers.multi_vector_encoder import losses as multi_vector
from sentence_transformers.multi_vector_encoder import scoring
from sentence_transformers.sentence_transformer import losses as dense
from torch import Tensor, nn

from mpcl.integrations.sentence_transformers import losses, private
from mpcl.integrations.sentence_transformers.columns import Column, Microbatch
from mpcl.integrations.sentence_transformers.features import Features, Padding, padded_tokens
from mpcl.integrations.sentence_transformers.window import Cutter, Source, Work, dealt, named
from mpcl.kernels import compute_dtype
from mpcl.losses import gist, late_interaction, retrieval
from mpcl.losses.common.base import Arguments, Loss
from mpcl.losses.matryoshka import MatryoshkaLoss
from mpcl.step.private import own_forward_hooks, uncompiled

_RANKING = dense.MultipleNegativesRankingLoss, dense.CachedMultipleNegativesRankingLoss
_GIST = dense.GISTEmbedLoss, dense.CachedGISTEmbedLoss
_LATE_INTERACTION = (
    multi_vector.MultiVectorMultipleNegativesRankingLoss,
    multi_vector.CachedMultiVectorMultipleNegativesRankingLoss,
)
_HARMLESS_OVERRIDES = {"__init__", "get_config_dict", "citation"}
_PASSAGES = {"passages", "guide_passages", "passage_mask"}


def tiled_form(loss: nn.Module, model: nn.Module) -> Any:
    """The loss itself or the one in its MatryoshkaLoss, if a tiled loss computes the same."""
    inner: Any = loss
    if isinstance(loss, dense.MatryoshkaLoss) and _is_unchanged(loss):
        inner = loss.loss
    if uncompiled(getattr(inner, "model", None)) is not uncompiled(model):
        return None
    if not _is_unchanged(inner, has_prefixes=inner is not loss):
        return None
    if isinstance(inner, _GIST):
        is_known = type(inner.similarity_fct) is nn.CosineSimilarity
        is_known &= not inner.cross_entropy_loss.label_smoothing
        return inner if is_known and isinstance(inner.temperature, Real) else None
    if isinstance(inner, _LATE_INTERACTION):
        known = None, scoring.colbert_scores, scoring.mean_colbert_scores
        is_known = inner is loss and inner.similarity_fct in known
        return inner if is_known and isinstance(inner.scale, Real) else None
    return inner if _is_ranking(inner) and isinstance(inner.scale, Real) else None


def tiled_work(
    loss: Any,
    inner: Any,
    sources: Sequence[Source],
    cutter: Cutter,
    *,
    masks_repeats: bool,
    seed: int,
    **options: Any,
) -> Work:
    """The loss gets the queries in their microbatches' order, and the passages in those runs."""
    is_late = isinstance(inner, _LATE_INTERACTION)
    sides: dict[str, list[Microbatch]] = {"queries": [], "passages": []}
    order, counts, ids, taken = [], [], [], 0
    for source in sources:
        if source.width < 2:
            raise ValueError("the data set needs two columns or more: anchors and positives.")
        columns = cutter.columns(source)
        for at, column in enumerate(columns):
            side = "passages" if at else "queries"
            task = source.sample_of(at).get("task", "document" if at else "query")
            microbatches = named(column, side, **{"task": task} if is_late else {})
            if isinstance(inner, _GIST):
                guided = _guided(inner, column, source.sample_of(at))
                for microbatch, x in dealt(guided, microbatches):
                    microbatch.more[f"guide_{side}"] = x
            sides[side] += microbatches
        first, rows = columns[0].order, len(columns[0].order)
        places = [taken + rows * i + x.order.argsort()[first] for i, x in enumerate(columns[1:])]
        order.append(torch.stack(places, 1).flatten())
        counts += [len(places)] * rows
        taken += len(places) * rows
        if masks_repeats and not isinstance(inner, _GIST):  # whose guide takes them out
            ids.append(torch.stack(source.ids(), 1)[first])

    ours = _loss_like(inner, options)
    ours.order, ours.more = torch.cat(order), {"passage_counts": torch.tensor(counts).long()}
    if ids:
        ours.more["passage_ids"] = torch.cat([x[:, 1:].flatten() for x in ids])
        ours.more |= {} if is_late else {"query_ids": torch.cat([x[:, 0] for x in ids])}
    whole = ours if loss is inner else MatryoshkaLoss(ours, *_prefixes(loss, seed))
    scale = 1 / inner.temperature if isinstance(inner, _GIST) else inner.scale

    def arguments(output: Features, microbatch: Microbatch) -> dict[str, Any]:
        found = microbatch.more | ({"logit_scale": scale} if microbatch.name == "passages" else {})
        if is_late:
            mask = "query_mask" if microbatch.name == "queries" else "passage_mask"
            found[mask] = microbatch.take(output, "attention_mask").bool()
            return found | {microbatch.name: microbatch.take(output, "token_embeddings")}
        embeddings = microbatch.take(output, "sentence_embedding")
        return found | {microbatch.name: _compared(inner, embeddings)}

    if whole.rows_stand_alone():
        return Work(whole, sides["passages"], arguments, sides["queries"])
    return Work(whole, sides["passages"] + sides["queries"], arguments)


def inner_rankings(loss: nn.Module) -> list[Any]:
    """The parts of a loss whose `compute_loss_from_embeddings` can be `ranking_loss`."""
    return [
        x
        for x in loss.modules()
        if isinstance(x, dense.MultipleNegativesRankingLoss) and _is_ranking(x)
        if getattr(x.compute_loss_from_embeddings, "__func__", None)
        is dense.MultipleNegativesRankingLoss.compute_loss_from_embeddings
    ]


def ranking_loss(
    loss: Any, ids: Tensor | None, embeddings: Sequence[Tensor], labels: Any = None
) -> Tensor:
    """Within one process. `ids` are the window's, as [rows, columns]."""
    if len(embeddings) < 2:
        raise ValueError("the data set needs two columns or more: anchors and positives.")
    queries, positives, *negatives = (_compared(loss, x) for x in embeddings)
    more: dict[str, Any] = {"negatives": negatives} if negatives else {}
    if ids is not None and len(queries) == len(ids) and len(embeddings) <= ids.shape[1]:
        passage_ids = ids[:, 1 : len(embeddings)] if negatives else ids[:, 1]
        more |= {"query_ids": ids[:, 0], "passage_ids": passage_ids}
    ours = retrieval.RetrievalLoss(**_ranking_options(loss))
    return ours(queries, positives, loss.scale, **more)


def _is_ranking(loss: Any) -> bool:
    return isinstance(loss, _RANKING) and loss.similarity_fct in (util.cos_sim, util.dot_score)


def _is_unchanged(loss: nn.Module, has_prefixes: bool = False) -> bool:
    """No subclass, hook or assignment gives it code that a tiled loss would skip."""
    kinds = [x for x in type(loss).__mro__ if x.__module__ != losses.__name__]
    known = next((x for x in kinds if x in (*_RANKING, *_GIST, *_LATE_INTERACTION)), None)
    known = known or dense.MatryoshkaLoss
    if known not in kinds or own_forward_hooks(loss):
        return False
    own = dict(vars(loss))
    loop = own.get("calculate_loss")
    if has_prefixes and isinstance(loop, private.PrefixLoop) and hasattr(loop.fn, "__self__"):
        del own["calculate_loss"]
    members = (x for y in (own, *map(vars, kinds[: kinds.index(known)])) for x in y.items())
    return not any(
        callable(x) or isinstance(x, property | staticmethod | classmethod)
        for name, x in members
        if hasattr(known, name) and name not in _HARMLESS_OVERRIDES
        if name in ("__call__", "__getattr__") or not name.startswith("__")
    )


def _ranking_options(loss: Any) -> dict[str, Any]:
    return {
        "directions": loss.directions,
        "partition_mode": loss.partition_mode,
        "hardness_mode": loss.hardness_mode,
        "hardness_strength": loss.hardness_strength if loss.hardness_mode else 0.0,
    }


def _loss_like(loss: Any, options: Any) -> "_InRuns":
    if isinstance(loss, _GIST):
        names = "margin", "margin_strategy", "contrast_anchors", "contrast_positives"
        return GistLoss(**{name: getattr(loss, name) for name in names}, **options)
    if isinstance(loss, _LATE_INTERACTION):
        is_mean = loss.similarity_fct is scoring.mean_colbert_scores
        if loss.similarity_fct is None:
            is_mean = loss.model.similarity_fn_name == util.SimilarityFunction.MEAN_MAXSIM.value
        return LateInteractionLoss(normalize_scores=is_mean, **options)
    return RetrievalLoss(**_ranking_options(loss), **options)


def _prefixes(loss: Any, seed: int) -> tuple[list[int], list[float]]:
    chosen: Sequence[int] = range(len(loss.matryoshka_dims))
    if 0 < loss.n_dims_per_step < len(chosen):
        chosen = Random(seed).sample(chosen, loss.n_dims_per_step)
    return [loss.matryoshka_dims[i] for i in chosen], [loss.matryoshka_weights[i] for i in chosen]


@torch.no_grad()
def _guided(loss: Any, column: Column, sample: Features) -> Tensor:
    """The guide's embeddings, in the order of the column's microbatches."""
    found = []
    for features in list(column.untrimmed()) or [sample]:
        if loss.must_retokenize:
            tokens = padded_tokens(features, Padding.of(uncompiled(loss.model)))["input_ids"]
            texts = loss.tokenizer.batch_decode(tokens, skip_special_tokens=True)
            features = util.batch_to_device(loss.guide.preprocess(texts), loss.guide.device)
        found.append(loss.guide(dict(features))["sentence_embedding"])
    return _unit(torch.cat(found))[column.order]


def _compared(loss: Any, embeddings: Tensor) -> Tensor:
    return embeddings if loss.similarity_fct is util.dot_score else _unit(embeddings)


def _unit(x: Tensor) -> Tensor:
    return F.normalize(x.to(compute_dtype(x.dtype)))


class _InRuns(Loss):
    """Puts the passages, which come sorted by column and length, into their queries' runs."""

    order: Tensor
    more: dict[str, Tensor]

    def merge(self, microbatches: Sequence[Arguments]) -> dict[str, Any]:
        joined = super().merge(microbatches)
        order = self.order.to(joined["passages"].device, non_blocking=True)
        for name in joined.keys() & _PASSAGES:
            joined[name] = joined[name].index_select(0, order)
        return joined | self.more


class RetrievalLoss(_InRuns, retrieval.RetrievalLoss):
    pass


class GistLoss(_InRuns, gist.GistLoss):
    pass


class LateInteractionLoss(_InRuns, late_interaction.LateInteractionLoss):
    pass
