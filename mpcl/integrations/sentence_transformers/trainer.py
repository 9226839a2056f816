"""sentence-transformers' trainers, which run each loss on the whole window in the way it allows.

In order of preference: as one of mpcl's tiled losses, unchanged on the gathered embeddings, or
batch by batch.
"""

import itertools
import warnings
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import sentence_transformers as theirs
import torch
from sentence_transformers.base.sampler import NoDuplicatesBatchSampler
from sentence_transformers.base.trainer import BaseTrainer
from torch import Tensor, nn

from mpcl.comm import Peers, all_sum, gather_objects, resolve
from mpcl.integrations.accelerate import autocast_dtype, run_step
from mpcl.integrations.sentence_transformers import private
from mpcl.integrations.sentence_transformers.columns import Limits, Microbatch
from mpcl.integrations.sentence_transformers.features import Features, Padding, count_rows
from mpcl.integrations.sentence_transformers.functions import function_work
from mpcl.integrations.sentence_transformers.gathered import Gathered, Needs, Setting
from mpcl.integrations.sentence_transformers.lookup import NeedsModel
from mpcl.integrations.sentence_transformers.losses import Choices
from mpcl.integrations.sentence_transformers.own_state import OwnState, own_parameters
from mpcl.integrations.sentence_transformers.probe import Probe
from mpcl.integrations.sentence_transformers.sources import SourceWindows
from mpcl.integrations.sentence_transformers.tiled import tiled_form, tiled_work
from mpcl.integrations.sentence_transformers.window import Cutter, Rows, Source, Work, describe
from mpcl.integrations.transformers.uneven import weighed_by_rows
from mpcl.integrations.transformers.window import Batch, with_stats
from mpcl.losses.common.base import Loss, checked
from mpcl.step import Keep, Objective, ReplayTolerance, Restart, patched
from mpcl.step import keep as keeping
from mpcl.step.private import uncompiled
from mpcl.step.replay import check_tolerance
from mpcl.step.whole_batch import WholeBatch

_MOST_ATTEMPTS = 64


@dataclass
class _Share:
    """The data sets of a window that go through one call of one loss."""

    loss: Any
    # Its `tiled_form`, if it has one.
    tiled: Any
    sources: dict[str, Source]
    # Its part of the window's batches.
    weight: float

    def rows(self, rank: int | None = None) -> int:
        counts = (x.counts if rank is None else [x.counts[rank]] for x in self.sources.values())
        return sum(sum(map(sum, x)) for x in counts)


class _Trainer(SourceWindows):
    """What the three trainers share. `SentenceTransformerTrainer` describes the arguments."""

    loss: Any

    def __init__(
        self,
        *args: Any,
        keep: Keep = "auto",
        replay_tolerance: ReplayTolerance = "auto",
        stats: bool | str = False,
        **kwargs: Any,
    ) -> None:
        keeping.limits(keep)
        check_tolerance(replay_tolerance)
        checked({"stats": stats})
        self._keep, self._replay_tolerance, self._stats = keep, replay_tolerance, stats
        self._probe, self._masks_repeats = Probe(), False
        self._own_state: OwnState | None = None
        # By data set, and whether in training.
        self._needs: dict[tuple[str, bool], Needs] = defaultdict(Needs)
        super().__init__(*args, **kwargs)
        for loss in self._losses().values():
            self._check(loss)

    def prepare_loss(self, loss: Any, model: nn.Module) -> Any:
        private.count_media(model)  # since every loss's columns are cut into microbatches
        return super().prepare_loss(loss, model)

    def train_on_window(self, model: nn.Module, batches: list[Batch]) -> Tensor:
        shares = self._shares(model, batches)
        values = []
        for share in shares:
            values.append(self._run(model, share, batches, is_last=share is shares[-1]))
            self._refuse_own_gradients(share.loss)
        return torch.stack([x.to(self.args.device, torch.float32) for x in values]).sum()

    def evaluate_batch(self, model: nn.Module, batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        with torch.no_grad():
            return self.train_on_window(model, [batch]), ()

    def _losses(self) -> dict[str, Any]:
        return self.loss if isinstance(self.loss, dict) else {"": self.loss}

    def _check(self, loss: nn.Module) -> None:
        if isinstance(loss, WholeBatch):
            self.refuse_own_loss(BaseTrainer)
        elif isinstance(loss, Loss):
            raise ValueError(
                f"{type(loss).__name__} takes normalised features and a scale, not a data set's "
                "columns. Call it in a function of their embeddings, and pass mpcl.whole_batch of "
                "that; or pass one of sentence-transformers' losses."
            )
        elif _stays_local(loss) and not self._tiled(loss):
            raise ValueError(
                "gather_across_devices=False keeps negatives on their rank only for mpcl's loss "
                "as it is, or in a MatryoshkaLoss. Leave that argument out."
            )

    def _tiled(self, loss: nn.Module) -> Any:
        return None if self._computes_loss_itself() else tiled_form(loss, self.model)

    def _computes_loss_itself(self) -> bool:
        return getattr(self.compute_loss, "__func__", None) is not BaseTrainer.compute_loss

    # What the window holds.

    def _shares(self, model: nn.Module, batches: Sequence[Batch]) -> list[_Share]:
        """The same on all ranks, in the same order."""
        peers, read = resolve(None), [self._read(batch) for batch in batches]
        own: dict[str, list[Rows]] = defaultdict(list)
        for batch, rows in zip(batches, read, strict=True):
            own[_name(batch)] += [] if batch.is_filler else [rows]
        described = {name: describe(rows) for name, rows in own.items() if rows}
        reports = gather_objects(peers, described, self.args.device)
        total = sum(len(x["rows"]) for report in reports for x in report.values())
        padding, shares = Padding.of(uncompiled(self.model)), dict[object, _Share]()
        for name in sorted({name for report in reports for name in report}):
            found = [report.get(name) or describe([]) for report in reports]
            alike = (x for x, batch in zip(read, batches, strict=True) if _name(batch) == name)
            source = Source(own.get(name, []), found, next(alike, read[0]), padding)
            loss = self.loss[name] if isinstance(self.loss, dict) else self.loss
            tiled = self._tiled(loss)
            # Under a tiled loss, mixed data sets share their negatives.
            share = shares.setdefault(loss if tiled else name, _Share(loss, tiled, {}, 0))
            share.sources[name] = source
            share.weight += sum(map(len, source.counts)) / total

        sources = [source for share in shares.values() for source in share.sources.values()]
        columns = [x for y in sources for rows in y.batches or [y.sample] for x in rows.columns]
        ratios = [ratio for source in sources for ratio in source.most_padding()]
        dtype, step = autocast_dtype(self.accelerator), self.state.global_step
        self._probe.update(model, columns, ratios, step, peers, dtype)
        return list(shares.values())

    def _read(self, batch: Batch) -> Rows:
        inputs = {name: x for name, x in batch.inputs.items() if name != "dataset_name"}
        columns, labels = self.collect_features(dict(inputs))
        if not columns:
            raise ValueError(f"the batch has no column for the model. It holds {list(inputs)}.")
        taken = [("label", labels), *(item for column in columns for item in column.items())]
        extras = {
            name: x
            for name, x in inputs.items()
            if not any(x is y and name.endswith(key) for key, y in taken)
        }
        return Rows(columns, labels, extras)

    def get_batch_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super().get_batch_sampler(*args, **kwargs)
        # That one keeps duplicates apart only within each of the batches that a window joins.
        self._masks_repeats |= isinstance(sampler, NoDuplicatesBatchSampler)
        return sampler

    # The ways to run a loss.

    def _run(
        self, model: nn.Module, share: _Share, batches: Sequence[Batch], is_last: bool
    ) -> Tensor:
        """Returns the loss times its weight."""
        loss, peers, weight = share.loss, resolve(None), share.weight
        lockstep = peers if self.is_sharded else resolve("local")
        cutter = Cutter(self._probe.trims, Limits.of(loss), lockstep, self.args.device)
        (name, source), *_ = share.sources.items()
        seed = zlib.crc32(f"{self.args.seed}/{self.state.global_step}".encode())
        run = partial(self._step, model, keep=_keep_of(loss, self._keep), is_last=is_last)

        if isinstance(loss, WholeBatch):
            work, is_audited = function_work(loss, source, cutter), self.state.global_step > 0
            is_even = len(set(map(sum, source.counts))) == 1
            with nullcontext() if is_even else weighed_by_rows(work.loss, is_audited):
                return run(work, weight)
        if share.tiled:
            options: Any = {"masks_repeats": self._masks_repeats, "seed": seed}
            if _stays_local(loss):
                options["group"] = "local"
                weight *= share.rows(peers.rank) * peers.size / share.rows()
            work = tiled_work(loss, share.tiled, list(share.sources.values()), cutter, **options)
            value = run(work, weight)
            return _mean(peers, value) if _stays_local(loss) else value

        own = [batch for batch in batches if _name(batch) == name]
        needs = self._needs[name, torch.is_grad_enabled()]
        through, holders = None, [loss]
        if self._computes_loss_itself():
            through = partial(self._through_compute_loss, (own or batches)[0].inputs, name)
            holders.append(self)
        more = self.model, peers, seed, self._masks_repeats, self.accelerator.autocast
        setting, attempts = Setting(loss, through, holders, *more), itertools.count(1)
        while needs.obstacle is None:
            gathered = Gathered(needs, source, cutter, setting)
            try:
                value = run(gathered.work(), weight)
            except Restart:
                if next(attempts) == _MOST_ATTEMPTS:
                    needs.obstacle = "calls the model in too many ways"
                if needs.obstacle and torch.is_grad_enabled():
                    _say_batch_by_batch(loss, needs.obstacle)
            else:
                if gathered.components:
                    self.track_loss_components(gathered.components)
                return value

        if self.is_sharded and share.weight != 1:
            raise ValueError(
                f"{type(loss).__name__} {needs.obstacle}, so it runs batch by batch, and under "
                "DeepSpeed and FSDP all ranks must do so together. Leave out mix_datasets."
            )
        value = self._batch_by_batch(model, own, weight * peers.size / share.rows())
        self._refuse_own_gradients(loss)
        if torch.is_grad_enabled():  # a step that adds nothing reduces what the batches have left
            microbatches = [Microbatch(source.sample_of(0), 0)]
            run(Work(_Zero(own_parameters(loss, self.model)), microbatches, _any_embedding), 1.0)
        return _mean(peers, value)

    def _step(self, model: nn.Module, work: Work, weight: float, **options: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return weight * _value_of(model, work)
        arguments = self.accelerator, model, work.loss, work.microbatches, work.once, work.outputs
        with with_stats(work.loss, self._stats):
            step = run_step(*arguments, weight, replay_tolerance=self._replay_tolerance, **options)
        self.note(step.stats)
        return weight * step.value

    def _batch_by_batch(self, model: Any, batches: Sequence[Batch], row_weight: float) -> Tensor:
        """On the bare model, since DDP would miss a loss's other ways into it."""
        total = torch.zeros((), device=self.args.device)
        for batch in batches:
            if batch.is_filler and not self.is_sharded:
                continue
            rows = 0 if batch.is_filler else count_rows(self._read(batch).columns[0])
            value = self.compute_loss(self.model, dict(batch.inputs)) * (rows * row_weight)
            total += value.detach()
            if not torch.is_grad_enabled():
                continue
            if self.is_deepspeed_enabled:
                model.set_gradient_accumulation_boundary(False)
                model.backward(value * model.gradient_accumulation_steps())
            else:
                self.accelerator.backward(value * self.accelerator.gradient_accumulation_steps)
        return total

    def _through_compute_loss(
        self,
        like: Mapping[str, Any],
        name: str,
        columns: Sequence[Features],
        labels: Any,
        extras: Any,
    ) -> Tensor:
        """A subclass's `compute_loss` gets the whole window, named as the batch `like` is."""
        inputs = extras | ({"dataset_name": name} if name else {})
        inputs |= {} if labels is None else {"label": labels}
        for column, own in zip(columns, self._read(Batch(like)).columns, strict=True):
            key, x = next((key, x) for key, x in own.items() if isinstance(x, Tensor))
            prefix = next((n.removesuffix(key) for n, y in like.items() if y is x), None)
            if prefix is None:
                raise NeedsModel("comes with a collect_features that changes the columns")
            inputs |= {prefix + key: x for key, x in column.items()}
        return self.compute_loss(self.model, inputs)

    # What a loss owns.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        # Version 6.0 clears only the model's gradients, so these would add up over the steps.
        for loss in self._losses().values():
            for parameter in own_parameters(loss, self.model):
                parameter.grad = None
        return super().get_batch_samples(*args, **kwargs)

    def _refuse_own_gradients(self, loss: nn.Module) -> None:
        if self.is_sharded and any(p.grad is not None for p in own_parameters(loss, self.model)):
            raise ValueError(
                f"{type(loss).__name__} learns parameters of its own, and under DeepSpeed and FSDP "
                "the Trainer updates only the model's. Make them part of the model, or use DDP."
            )

    def get_optimizer_cls_and_kwargs(self, *args: Any, **kwargs: Any) -> Any:
        """It takes the parameters from the loss. A function lacks the model's, and DeepSpeed
        and FSDP fail on any others, such as a guide's.
        """
        losses, first = self._losses().values(), next(self.model.parameters())
        holder = nn.ModuleDict({"model": self.model})
        if not self.is_sharded:
            if any(p is first for loss in losses for p in loss.parameters()):
                return super().get_optimizer_cls_and_kwargs(*args, **kwargs)
            holder["losses"] = nn.ModuleList(losses)
        with patched(self, "loss", holder):
            return super().get_optimizer_cls_and_kwargs(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._probe = Probe()
        self._needs.clear()
        self._own_state = None if self.model_init else self._own_state
        self._own().take_first_ranks(resolve(None))
        return super()._prepare_for_training(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self._own().save(output_dir, self.args.should_save)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if checkpoint:
            self._own().load(checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._own().load(self.state.best_model_checkpoint)

    def _own(self) -> OwnState:
        self._own_state = self._own_state or OwnState(self._losses(), self.model)
        return self._own_state


class SentenceTransformerTrainer(_Trainer, theirs.SentenceTransformerTrainer):
    """The trainer of this name, but a loss's batch is the accumulation window of all ranks.

    Each column of the window is embedded in microbatches. `keep`, which counts those, and
    `replay_tolerance` are as in [`mpcl.cached_backward`][].

    Args:
        *args: The positional arguments of sentence-transformers' trainer.
        stats: `True` or `"all"` logs the statistics that the
            [common option][mpcl.losses.common.base.Options] of that name gives, wherever one of
            mpcl's losses runs.
        **kwargs: The keyword arguments of sentence-transformers' trainer, and `mix_datasets`. With
            several data sets, each window comes from one of them by default. `mix_datasets=True`
            keeps the original's order, in which a window mixes them.

    These details hold for the loss:

    - The ranking and GIST losses become mpcl's tiled ones, also in a `MatryoshkaLoss`, and so do
      the multi-vector ranking losses. The originals' `gather_across_devices` has no effect.
    - Any other loss, or your `compute_loss`, gets the whole window's embeddings when it calls the
      model or a frozen teacher. It runs batch by batch, with a warning, if it changes the model or
      its inputs, uses the model's parameters or layers, or trains a second model. The trainer finds
      that out by trying, and undoes what an abandoned attempt has changed in the loss, the trainer
      and their objects.
    - An [`mpcl.whole_batch`][] function gets each column's embeddings by position, and the labels
      if it has a parameter named `labels`.
    - Checkpoints hold a loss's own state in `mpcl_loss.pt`, such as `SoftmaxLoss`'s classifier or a
      teacher that has moved. A loss that learns parameters of its own needs DDP or one process.
    - The `no_duplicates` sampler keeps equal rows apart only within one batch. Under it the ranking
      losses therefore mask repeats across the window, also inside `SpladeLoss` or a sum.

    These hold for the data:

    - A cached loss's `mini_batch_size` limits the microbatches, and otherwise none has more tokens
      than one of your batches. `SparseAutoEncoder` counts each of them as a forward.
    - The trainer tests whether padding changes the model's output. If it does not, the texts are
      sorted by length and trimmed. If it does, as in SigLIP's text tower, they are padded as one
      batch of the whole window would be.
    - Windows are drawn from several data sets in the proportions of `multi_dataset_batch_sampler`,
      and a resumed run gets the same batches. A set's last window may be short.
    - Under `mix_datasets=True`, each loss weighs by its share of the window's batches, and data
      sets share negatives only if they share a tiled loss.

    Short batches, the evaluation loss and sharding are as in
    [`ContrastiveTrainer`][mpcl.integrations.transformers.ContrastiveTrainer].

    Examples:
        ```python
        args = SentenceTransformerTrainingArguments("out", gradient_accumulation_steps=4)
        loss = MultipleNegativesRankingLoss(model)
        SentenceTransformerTrainer(model, args, data, loss=loss).train()
        ```
    """


class SparseEncoderTrainer(_Trainer, theirs.SparseEncoderTrainer):
    """The trainer of this name, with the arguments of [`SentenceTransformerTrainer`][].

    Examples:
        ```python
        ranking = SparseMultipleNegativesRankingLoss(model)
        loss = SpladeLoss(model, ranking, document_regularizer_weight=3e-5)
        SparseEncoderTrainer(model, args, data, loss=loss).train()
        ```
    """


class MultiVectorEncoderTrainer(_Trainer, theirs.MultiVectorEncoderTrainer):
    """The trainer of this name, with the arguments of [`SentenceTransformerTrainer`][].

    Examples:
        ```python
        loss = MultiVectorMultipleNegativesRankingLoss(model)
        MultiVectorEncoderTrainer(model, args, data, loss=loss).train()
        ```
    """


class _Zero(WholeBatch):
    """It holds the loss's parameters, whose gradients the step then averages."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__(lambda x: x.sum(), (), gather=False)
        self.own = nn.ParameterList(parameters)


def _any_embedding(output: Features, microbatch: Microbatch) -> dict[str, Tensor]:
    name = "sentence_embedding" if "sentence_embedding" in output else "token_embeddings"
    return {"x": microbatch.take(output, name)}


def _value_of(model: nn.Module, work: Work) -> Tensor:
    objective = Objective(work.loss)
    microbatches = (*work.microbatches, *work.once)
    outputs = [objective.read(work.outputs(x.run(model), x)) for x in microbatches]
    shared = {n: x for y in outputs for n, x in y.arguments.items() if n in objective.shared_names}
    with objective.evaluating():
        value = objective.call(objective.joined(outputs, shared))
    return value if objective.is_built_in else _mean(resolve(None), value)


def _mean(peers: Peers, value: Tensor) -> Tensor:
    return all_sum(peers, value.to(torch.float32, copy=True)) / peers.size


def _name(batch: Batch) -> str:
    return batch.inputs.get("dataset_name") or ""


def _stays_local(loss: nn.Module) -> bool:
    return any(isinstance(x, Choices) and x.stays_local for x in loss.modules())


def _keep_of(loss: nn.Module, default: Keep) -> Keep:
    given = (x.keep for x in loss.modules() if isinstance(x, Choices))
    return next((keep for keep in given if keep != "auto"), default)


def _say_batch_by_batch(loss: nn.Module, obstacle: str) -> None:
    warnings.warn(
        f"{type(loss).__name__} {obstacle}, which is more than embeddings can give. So it runs "
        "batch by batch, and sees no rows of the window's other batches or of other ranks.",
        RuntimeWarning,
        stacklevel=2,
    )
