"""Recall over the whole validation set, under Megatron-LM's `pretrain()`."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpcl.integrations.megatron.inference import groups_of, rounds
from mpcl.losses.common.base import Loss, watching
from mpcl.losses.common.run_lengths import as_lengths, equal_length
from mpcl.losses.custom import global_index
from mpcl.losses.recall import recall_by_id
from mpcl.step import LossLike
from mpcl.step.objective import Objective
from mpcl.validation import describe, whole

_SINGULAR = {"queries": "query", "passages": "passage"}


class _Records(NamedTuple):
    """Each row of the first tower owns a run of the second's, which begins with its positive."""

    first: Tensor
    second: Tensor
    lengths: Tensor
    first_ids: Tensor | None
    second_ids: Tensor | None


class ValidationRecall:
    """A callback of `pretrain()` that logs the recall over the whole validation set.

    After each validation it embeds every record once, whatever `--eval-iters` and the batch sizes
    are. It logs both directions, under names such as `image_to_text_recall@1`. They go to the log,
    to TensorBoard and Weights & Biases with the suffix ` validation`, and to the `total_loss_dict`
    that later callbacks see on the last stage. They replace the recall within one batch that a loss
    with `stats="all"` computes.

    A query competes for all passages that `forward_step` embeds, and each positive for all queries.
    Rows with one id count once, and any of a repeated query's positives is right. `--eval-iters 0`
    turns validation off, and this callback with it.

    Args:
        loss: The loss of training, which names the two towers and their ids.
        forward_step: The `forward_step` of training.
        dataset: The whole map-style validation set, the same on every rank.
        ks: The values of k for which the recall is logged.
        **options: The options of [`embed_dataset`][mpcl.integrations.megatron.embed_dataset]. By
            default they follow the run's arguments.

    Examples:
        ```python
        recall = ValidationRecall(loss, forward_step, dataset=validation_set)
        with install(loss):
            pretrain(config, datasets_provider, model_type, forward_step, callbacks=[recall])
        ```
    """

    def __init__(
        self,
        loss: LossLike,
        forward_step: Callable[..., Any],
        dataset: Any,
        ks: Sequence[int] = (1, 5, 10),
        **options: Any,
    ) -> None:
        self._objective = Objective(loss)
        if (spec := self._objective.spec) is None or len(spec.positional) < 2:
            raise ValueError(
                "ValidationRecall needs a loss whose first two arguments are the towers' features, "
                "such as RetrievalLoss, SigLipLoss or a whole_batch function."
            )
        self._spec, self._in_step = spec, ExitStack()
        self._towers = [_SINGULAR.get(x, x.removesuffix("_features")) for x in spec.positional[:2]]
        self._forward_step, self._dataset, self._options = forward_step, dataset, options
        self._ks = [whole("each of ks", k, 1) for k in ks]

    def on_eval_step_start(self, context: Any) -> None:
        self._in_step.enter_context(watching(self._without_recall))

    def on_eval_step_end(self, context: Any) -> None:
        self._in_step.close()

    def on_eval_end(self, context: Any) -> None:
        training = importlib.import_module("megatron.training")  # which the wheel has from 0.21 on
        config, iteration = training.get_run_config(), context.train_state.iteration
        options = {
            "micro_batch_size": config.validation.eval_micro_batch_size,
            "seq_length": config.model.transformer.max_seq_length_per_sample,
            "num_workers": training.get_args().num_workers,
        }
        scores = self._scores(context.model, **options | self._options)
        context.total_loss_dict |= {name: torch.tensor(x) for name, x in scores.items()}
        line = "".join(f" | {name}: {x:.6f}" for name, x in scores.items())
        training.print_rank_last(
            f" whole validation set at iteration {iteration} | records: {len(self._dataset)}{line}"
        )
        named = {f"{name} validation": x for name, x in scores.items()}
        if writer := training.get_tensorboard_writer():
            for name, x in named.items():
                writer.add_scalar(name, x, iteration)
            writer.flush()
        if (wandb := training.get_wandb_writer()) and training.is_last_rank():
            wandb.log(named, iteration)

    def _without_recall(self, used: object) -> None:
        """Megatron would log one batch's under the name of the validation set's."""
        for loss in used.modules() if isinstance(used, nn.Module) else ():
            if isinstance(loss, Loss) and loss.options["stats"] == "all":
                self._in_step.callback(loss.options.update, {"stats": "all"})
                loss.options["stats"] = True

    def _scores(self, model: Any, micro_batch_size: int, **options: Any) -> dict[str, float]:
        """Empty before the last stage."""

        def take(arguments: Any, real: int) -> _Records:
            return _leading(self._records(arguments), real, micro_batch_size)

        each = rounds(self._forward_step, model, self._dataset, take, micro_batch_size, **options)
        if not (taken := [records for found in each for records in found]):
            return {}
        group = groups_of(model, options).dp
        first, second, lengths, first_ids, second_ids = (
            None if x[0] is None else torch.cat(x) for x in zip(*taken, strict=True)
        )
        assert first is not None and second is not None and lengths is not None
        first_ids = global_index(first, group) if first_ids is None else first_ids
        second_ids = global_index(second, group) if second_ids is None else second_ids
        starts = lengths.cumsum(0) - lengths
        queries, positives = (first, first_ids), (second[starts], second_ids[starts])
        a, b = self._towers
        directions = {
            f"{a}_to_{b}": (queries, (second, second_ids), positives[1]),
            f"{b}_to_{a}": (positives, queries, first_ids),
        }
        return {
            f"{way}_recall@{k}": share
            for way, sides in directions.items()
            for k, share in recall_by_id(*sides, self._ks, group=group).items()
        }

    def _records(self, output: Any) -> _Records:
        given = self._objective.read(output).arguments
        for name in self._spec.positional[:2]:
            if not (isinstance(x := given.get(name), Tensor) and x.ndim == 2):
                raise ValueError(f"recall needs {name} as [rows, width]; got {describe(x)}.")
        first, second = (given[name] for name in self._spec.positional[:2])
        if (negatives := given.get("negatives")) is not None:
            runs = [negatives] if isinstance(negatives, Tensor) else [x[:, None] for x in negatives]
            second = torch.cat([second[:, None], *runs], 1).flatten(0, 1)
        if (counts := given.get("passage_counts")) is None:
            counts = [equal_length(len(first), len(second))] * len(first)
        lengths = as_lengths(counts, len(first), len(second)).to(first.device)
        first_ids, second_ids = (
            None if (x := given.get(f"{name}_ids")) is None else x.flatten().to(first.device)
            for name in self._towers
        )
        return _Records(first, second, lengths, first_ids, second_ids)


def _leading(records: _Records, real: int, rows: int) -> _Records:
    """Copies of what the first `real` of a microbatch's `rows` gave, which may be two to a pair."""
    count = len(records.first) * real // rows
    passages = int(records.lengths[:count].sum())
    ends = count, passages, count, count, passages
    return _Records._make(
        None if x is None else x[:end].clone() for x, end in zip(records, ends, strict=True)
    )
