"""sentence-transformers' trainer, which hands mpcl's losses to mpcl's step."""

from random import Random
from typing import Any

import sentence_transformers
import torch
from sentence_transformers.sentence_transformer import losses as originals
from torch import Tensor, nn

from mpcl.comm import gather_objects, resolve
from mpcl.integrations.accelerate import run_step
from mpcl.integrations.sentence_transformers.columns import Columns
from mpcl.integrations.sentence_transformers.losses import (
    CachedMultipleNegativesRankingLoss,
    StepLoss,
)
from mpcl.integrations.transformers.window import WindowTrainer
from mpcl.losses.common.base import Loss
from mpcl.losses.matryoshka import MatryoshkaLoss

_Original = sentence_transformers.SentenceTransformerTrainer


class SentenceTransformerTrainer(WindowTrainer, _Original):  # type: ignore[misc, valid-type]
    """It takes the original's arguments. A loss's batch is all its rows in an accumulation window.

    With a loss for each data set, each weighs by its share of the window's batches. Losses that are
    not mpcl's run batch by batch, as they always do.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = self.loss.values() if isinstance(self.loss, dict) else [self.loss]
        if any(isinstance(loss, Loss) for loss in given):
            raise ValueError(
                "mpcl's own losses take features, and passages in another order than "
                "sentence-transformers' columns. Use mpcl.integrations.sentence_transformers."
                "CachedMultipleNegativesRankingLoss or CachedGISTEmbedLoss."
            )
        for loss in given:
            _refuse_changes(loss)
        # Data sets that share a loss object share their negatives.
        self._ours = list(dict.fromkeys(loss for loss in given if _step_loss(loss)))
        if self._ours:
            self.refuse_own_loss(_Original)
            is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
            if is_sharded and not all(map(_step_loss, given)):
                raise ValueError(
                    "under DeepSpeed and FSDP all ranks must run the same loss together, which "
                    "mpcl can arrange only for its own. Use those for every data set, or DDP."
                )

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        return (WindowTrainer if self._ours else _Original).training_step(self, *args, **kwargs)

    def train_on_window(self, model: nn.Module, batches: list[Any]) -> Tensor:
        batches = [batch.inputs for batch in batches]
        losses = [self._loss_of(batch) for batch in batches]
        total = torch.zeros((), device=self.args.device)
        for batch, loss in zip(batches, losses, strict=True):
            if loss not in self._ours:
                # On the bare model. The step below reduces this gradient with its own.
                value = self.compute_loss(self.model, dict(batch)) / len(batches)
                self.accelerator.backward(value * self.accelerator.gradient_accumulation_steps)
                total += value.detach()

        weights = self._weights(losses)
        for loss, weight in weights.items():
            own = [batch for batch, its in zip(batches, losses, strict=True) if its is loss]
            is_last = loss is next(reversed(weights))
            total += weight * self._run(model, loss, own, batches[0], weight, is_last)
        return total

    def _run(
        self,
        model: nn.Module,
        loss: Any,
        batches: list[Any],
        any_batch: Any,
        weight: float,
        is_last: bool,
    ) -> Tensor:
        recipe = _step_loss(loss)
        assert recipe is not None
        features = [self.collect_features(batch)[0] for batch in batches]
        columns = Columns(features, recipe.mini_batch_size, recipe.mini_batch_num_tokens)
        if not batches:
            columns.stand_in(self.collect_features(any_batch)[0][0])
        # That sampler keeps duplicates apart only within each of the batches that are joined here.
        sampler = getattr(self.args.batch_sampler, "value", "")
        if "no_duplicates" in sampler and isinstance(recipe, CachedMultipleNegativesRankingLoss):
            columns.mark_duplicates()
        ours = recipe.for_step(columns)
        if loss is not recipe:
            ours = MatryoshkaLoss(ours, *self._prefixes(loss))
        once = columns.queries if ours.rows_stand_alone() else []
        chunks = columns.passages if once else columns.passages + columns.queries
        arguments = self.accelerator, model, ours, chunks, once, recipe.arguments, weight
        return run_step(*arguments, is_last=is_last, keep=recipe.keep).value

    def _loss_of(self, batch: Any) -> nn.Module:
        return self.loss[batch["dataset_name"]] if isinstance(self.loss, dict) else self.loss

    def _weights(self, losses: list[nn.Module]) -> dict[Any, float]:
        """The losses that all ranks now run: those that any has a batch for, and at least one."""
        if not isinstance(self.loss, dict):
            return {self.loss: 1.0}
        own = [losses.count(loss) for loss in self._ours]
        ranks = gather_objects(resolve(None), own, self.args.device)
        weights = {}
        for loss, mine, *counts in zip(self._ours, own, *ranks, strict=True):
            if any(counts):
                is_global = _step_loss(loss).gather_across_devices  # type: ignore[union-attr]
                weights[loss] = (sum(counts) / len(counts) if is_global else mine) / len(losses)
        return weights or {self._ours[0]: 0.0}

    def _prefixes(self, loss: Any) -> tuple[list[int], list[float]]:
        chosen = range(len(loss.matryoshka_dims))
        if 0 < loss.n_dims_per_step < len(chosen):  # alike on every rank, and after a resume
            random = Random(f"{self.args.seed}/{self.state.global_step}")
            chosen = random.sample(chosen, loss.n_dims_per_step)  # type: ignore[assignment]
        return [loss.matryoshka_dims[i] for i in chosen], [
            loss.matryoshka_weights[i] for i in chosen
        ]


def _step_loss(loss: Any) -> StepLoss | None:
    inner = loss.loss if type(loss) is originals.MatryoshkaLoss else loss
    return inner if isinstance(inner, StepLoss) else None


def _refuse_changes(loss: Any) -> None:
    """A subclass's or a wrapper's code would be skipped, or would see only one batch."""
    if recipe := _step_loss(loss):
        recipe.refuse_overrides()
    elif isinstance(loss, nn.Module) and any(isinstance(x, StepLoss) for x in loss.modules()):
        raise ValueError(
            f"{type(loss).__name__} would call mpcl's loss batch by batch, without the other "
            "batches' negatives. Only MatryoshkaLoss itself may wrap it: in any other wrapper, "
            "use sentence-transformers' own loss."
        )
