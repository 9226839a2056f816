"""What both Trainers share: they hold an accumulation window's batches until its last one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import transformers.trainer
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import has_length

from mpcl.comm import all_gather
from mpcl.extras import require
from mpcl.integrations.transformers.loader import Loader
from mpcl.integrations.transformers.sharding import ShardingTrainer
from mpcl.losses.common.base import Loss, checked, watching
from mpcl.step import LossLike, patched

# What the Trainers call or override. An override of a name that is gone would never run.
PRIVATE_NAMES = """
    _get_eval_sampler _load_rng_state _prepare_inputs _save_rng_state
    _set_signature_columns_if_needed _track_num_input_tokens
"""
# The file of a checkpoint that holds the loss's state.
LOSS_STATE = "mpcl_loss.pt"


class Batch(NamedTuple):
    """One device's batch. Filler only keeps a rank in step with the others: no row of it counts."""

    inputs: Any
    is_filler: bool = False


class _Evaluation:
    """Gathers each rank's real rows. Accelerate would cut them by the number of samples."""

    def __init__(self, loader: Loader) -> None:
        self.loader, self.samples, self.loss_is_next = loader, 0, False

    @property
    def is_filler(self) -> bool:
        return self.loader.samples == 0

    def gather(self, data: Any) -> Any:
        if not self.loss_is_next:
            return recursively_apply(self._rows, data, error_on_other_type=True)
        # The Trainer repeats a batch's loss for a full batch's samples, and takes the mean of all.
        losses = self._rows(data[:1].repeat(self.loader.samples))
        self.samples, self.loss_is_next = self.samples + len(losses), False
        return losses

    def _rows(self, x: Tensor) -> Tensor:
        return all_gather(_no_rows(x) if self.is_filler else x, self.loader.group, grad="none")


def _no_rows(x: Tensor) -> Tensor:
    return torch.atleast_1d(x)[:0]


class WindowTrainer(ShardingTrainer):
    """A subclass writes `train_on_window` and `evaluate_batch`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require("transformers", Trainer, PRIVATE_NAMES)
        require("transformers", transformers.trainer, "skip_first_batches")
        self._window: list[Batch] = []
        self._loader: Loader | None = None
        # Evaluation loaders whose workers live on, by the id of the loader that each stands for.
        self._persistent: dict[int, Loader] = {}
        # Which of the window's batches are filler, and whether the latest was.
        self._fillers: list[bool] = []
        self._ran_filler = False
        # So many batches at the window's end only make the Trainer step, and never run.
        self._spare = 0
        self._evaluation: _Evaluation | None = None
        # Each stat's values since the last log.
        self._unlogged: dict[str, list[Tensor]] = defaultdict(list)
        super().__init__(*args, **kwargs)

    def train_on_window(self, model: nn.Module, batches: list[Batch]) -> Tensor:
        """Add the gradient of the loss of all ranks' `batches`, and return that loss."""
        raise NotImplementedError

    def evaluate_batch(self, model: nn.Module, batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The loss of one batch from each rank, and this rank's features for `compute_metrics`."""
        raise NotImplementedError

    def refuse_own_loss(self, owner: type) -> None:
        """Training calls none of these. `owner` has the `compute_loss` that is no user's."""
        for name, is_set in (
            ("compute_loss_func", self.compute_loss_func is not None),
            ("a compute_loss of its own", type(self).compute_loss is not owner.compute_loss),  # type: ignore[attr-defined]
            ("label_smoothing_factor", self.args.label_smoothing_factor),
        ):
            if is_set:
                raise ValueError(
                    f"{type(self).__name__} has {name}, which would see one microbatch at a time "
                    "and is never used. Put it into `loss`."
                )

    def own_loader(self, given: Any, is_training: bool) -> Loader:
        """What the Trainer runs on in place of `given`."""
        if isinstance(given, Loader):
            return given
        if is_training or not getattr(given, "persistent_workers", False):
            return Loader(given, self.accelerator)
        if id(given) not in self._persistent:
            self._persistent[id(given)] = Loader(given, self.accelerator)
        return self._persistent[id(given)]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        theirs, skip_theirs = self.get_train_dataloader, transformers.trainer.skip_first_batches

        def get_loader() -> Loader:
            self._loader = self.own_loader(theirs(), is_training=True)
            return self._loader

        def skip(loader: Any, batches: int) -> Any:
            if isinstance(loader, Loader):
                return loader.skip(batches, self.args.gradient_accumulation_steps)
            return skip_theirs(loader, batches)

        # On the instance, so that it also comes after a subclass's `get_train_dataloader`.
        with (
            patched(self, "get_train_dataloader", get_loader),
            patched(transformers.trainer, "skip_first_batches", skip),
            patched(self, "_loader", None),
        ):
            return super().train(*args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any
    ) -> Any:
        # A callback may have stopped the last window halfway.
        self._window, self._fillers, self._spare = [], [], 0
        noted = map(self._noted, epoch_iterator)
        batches, items = super().get_batch_samples(noted, num_batches, *args, **kwargs)
        if self._fillers and not has_length(self._loader):
            # transformers 5.18 would take no step on a stream's short last window.
            self._spare = num_batches - len(batches)
            self._fillers += [True] * self._spare
        return batches + batches[-1:] * self._spare, items

    def _noted(self, inputs: Any) -> Any:
        if self._loader is not None:
            samples, self._loader.samples = self._loader.samples, None
            if samples is None:
                raise ValueError(
                    "a batch did not come from the training data loader, so mpcl cannot tell "
                    "whether its rows are filler. A get_resumed_dataloader of your own must return "
                    "the loader that it gets, or what the Trainer's makes of it."
                )
            self._fillers.append(not samples)
        return inputs

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        self._ran_filler = self._next_is_filler()
        self._window.append(Batch(self._prepare_inputs(inputs), self._ran_filler))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free one
            self.optimizer.train()
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0 and self.args.device.type != "cpu":
            torch.get_device_module(self.args.device).empty_cache()
        batches, self._window = self._window[: len(self._window) - self._spare], []
        self._spare = 0
        return self.train_on_window(model, batches).to(self.args.device, torch.float32)

    def _next_is_filler(self) -> bool:
        """A window of one batch may run any number of times, as in adversarial training."""
        taken, count = len(self._window), len(self._fillers)
        if count > 1 and (
            taken >= count or (self.accelerator.sync_gradients and taken < count - 1)
        ):
            raise ValueError(
                f"{type(self).__name__} calls training_step more or less than once for each batch. "
                "The gradient exists only after a window's last batch, so set "
                "gradient_accumulation_steps=1, and raise the batch size instead."
            )
        return count > 0 and self._fillers[min(taken, count - 1)]

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self._ran_filler:
            inputs = recursively_apply(_no_rows, inputs)
        super()._track_num_input_tokens(inputs)

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> None:
        """In order. Under `group_by_length` the Trainer would shuffle its predictions."""

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        evaluation = _Evaluation(self.own_loader(dataloader, is_training=False))
        with (
            patched(self, "_evaluation", evaluation),
            patched(self, "gather_function", evaluation.gather),
        ):
            output = super().evaluation_loop(evaluation.loader, *args, **kwargs)
        return output._replace(num_samples=evaluation.samples or output.num_samples)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Tensor, Any, Any]:
        evaluation = self._evaluation
        batch = Batch(self._prepare_inputs(inputs), bool(evaluation and evaluation.is_filler))
        with torch.no_grad():
            value, features = self.evaluate_batch(model, batch)
        if evaluation:
            evaluation.loss_is_next = True
        if prediction_loss_only or not features:
            return value, None, None
        if (labels := batch.inputs.get("labels")) is None:
            labels = features[0].new_zeros(len(features[0]))  # or `compute_metrics` is not called
        return value, features, recursively_apply(_no_rows, labels) if batch.is_filler else labels

    def note(self, stats: Mapping[str, Tensor]) -> None:
        """Their means go into the next log of the training loss."""
        for name, x in stats.items():
            self._unlogged[name].append(x)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs = logs | {name: torch.stack(x).mean().item() for name, x in self._unlogged.items()}
            self._unlogged.clear()
        super().log(logs, *args, **kwargs)


@contextmanager
def with_stats(loss: LossLike, stats: bool | str) -> Iterator[None]:
    """For the block, the loss and those that it calls have at least these `stats`."""

    def switch_on(used: object) -> None:
        if stats and isinstance(used, Loss) and used.options["stats"] not in (stats, "all"):
            stack.enter_context(patched(used, "options", checked(used.options | {"stats": stats})))

    with ExitStack() as stack, watching(switch_on):
        for module in loss.modules() if isinstance(loss, nn.Module) else ():
            switch_on(module)
        yield
