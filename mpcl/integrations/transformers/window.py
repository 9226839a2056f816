"""What both Trainers share: they hold an accumulation window's batches until its last one."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Trainer

from mpcl.extras import require
from mpcl.integrations.transformers.sharding import shardable

# What the Trainers call or override. An override of a name that is gone would never run.
PRIVATE_NAMES = """
    _load_rng_state _prepare_for_training _prepare_inputs _save_rng_state
    _set_signature_columns_if_needed
"""


class Batch(NamedTuple):
    """One device's batch. Filler only keeps a rank in step with the others: no row of it counts."""

    inputs: Any
    is_filler: bool = False


class WindowTrainer(Trainer):
    """A subclass writes `train_on_window` and `evaluate_batch`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require("transformers", Trainer, PRIVATE_NAMES)
        self._window: list[Batch] = []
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

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        with shardable(self.model) if self.is_fsdp_enabled else nullcontext():
            return super()._prepare_for_training(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._window = []  # a callback may have stopped the last one halfway
        return super().get_batch_samples(*args, **kwargs)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        self._window.append(Batch(self._prepare_inputs(inputs)))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free one
            self.optimizer.train()
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0 and self.args.device.type != "cpu":
            torch.get_device_module(self.args.device).empty_cache()
        batches, self._window = self._window, []
        return self.train_on_window(model, batches).to(self.args.device, torch.float32)

    def note(self, stats: Mapping[str, Tensor]) -> None:
        """Their means go into the next log of the training loss."""
        for name, x in stats.items():
            self._unlogged[name].append(x)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs = logs | {name: torch.stack(x).mean().item() for name, x in self._unlogged.items()}
            self._unlogged.clear()
        super().log(logs, *args, **kwargs)
