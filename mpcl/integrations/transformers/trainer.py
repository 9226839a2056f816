"""A `Trainer` for any model whose output gives a contrastive loss its arguments."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from mpcl.comm import resolve
from mpcl.integrations.accelerate import run_step
from mpcl.integrations.transformers.microbatch import Microbatch, without_rows
from mpcl.integrations.transformers.window import Batch, WindowTrainer
from mpcl.kernels import compute_dtype
from mpcl.step import (
    Keep,
    LossLike,
    Objective,
    Outputs,
    ReplayTolerance,
    check_options,
    check_outputs,
)
from mpcl.step.loss_state import load_saved_state, state_to_save
from mpcl.step.output import Output, copying_outputs
from mpcl.step.private import own_parameters

_LOSS_STATE = "mpcl_loss.pt"


class ContrastiveTrainer(WindowTrainer):
    """A `Trainer` whose negatives are all the batches of an accumulation window, on all ranks.

    An evaluation's loss is that of one batch from each rank, and its predictions are the features.

    Args:
        loss: an mpcl loss or a `whole_batch` function. A batch's keys that are named like its
            keyword-only arguments, such as `text_ids`, go to it and not to the model.
        outputs: maps `(what the model returned, the batch)` to the loss's arguments. None knows
            `CLIPModel` and `SiglipModel`, and takes any other model's output as it is.
        keep, replay_tolerance: as in `mpcl.cached_backward`. A microbatch is one device's batch.
    """

    _signature_columns: Any

    def __init__(
        self,
        *args: Any,
        loss: LossLike,
        outputs: Outputs = None,
        keep: Keep = "auto",
        replay_tolerance: ReplayTolerance = "auto",
        **kwargs: Any,
    ) -> None:
        check_options(loss, keep, replay_tolerance)
        self.loss, self._outputs, self._spec = loss, check_outputs(outputs), Objective(loss).spec
        self._options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
        parameters = self._spec.signature().parameters.values() if self._spec else ()
        features = self._spec.more_features if self._spec else ()
        keywords = (p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
        self._loss_keys = [name for name in keywords if name not in features]
        super().__init__(*args, **kwargs)
        self.refuse_own_loss(Trainer)
        if isinstance(loss, nn.Module):
            of_model = set(self.model.parameters())
            if any(p.requires_grad and p not in of_model for p in loss.parameters()):
                raise ValueError(
                    "the loss has parameters, which the Trainer would neither reduce nor update. "
                    "Make them part of the model, and return them from `outputs`."
                )
            loss.to(self.args.device)

    def train_on_window(self, model: nn.Module, batches: list[Batch]) -> Tensor:
        chunks = [self._split(x) for x in [x for x in batches if not x.is_filler] or batches[:1]]
        step = run_step(
            self.accelerator, model, self.loss, chunks, (), self._arguments, 1.0, **self._options
        )
        self.note(step.stats)
        return step.value

    def evaluate_batch(self, model: nn.Module, batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        chunk = self._split(batch)
        # Inside the model's forward, where a sharded parameter is whole.
        mapping = copying_outputs(self.model, lambda output: self._arguments(output, chunk))
        with torch.no_grad(), mapping:
            value, arguments = Objective(self.loss).evaluate(chunk.run(model))
        return value, tuple(x for x in arguments if isinstance(x, Tensor))[:2]

    def _split(self, batch: Batch) -> Microbatch:
        for_loss = {name: batch.inputs[name] for name in self._loss_keys if name in batch.inputs}
        for_model = {name: x for name, x in batch.inputs.items() if name not in for_loss}
        return Microbatch(for_model, for_loss, batch.is_filler)

    def _arguments(self, output: Any, chunk: Microbatch) -> Any:
        if self._outputs:
            output = self._outputs(output, chunk.for_model | chunk.for_loss)
        elif hasattr(output, "image_embeds") and hasattr(output, "text_embeds"):
            output = self._of_two_towers(output)
        if self._spec:
            output = {**chunk.for_loss, **Output.of(output, self._spec).arguments}
        return without_rows(output, self._spec) if chunk.is_filler else output

    def _of_two_towers(self, output: Any) -> tuple[Tensor, ...]:
        # Under PEFT and the engines' wrappers too.
        owners = (m for m in self.model.modules() if "logit_scale" in own_parameters(m))
        if (owner := next(owners, None)) is None:
            raise ValueError("the model has no logit_scale. Give the loss one with `outputs`.")
        arguments = output.image_embeds, output.text_embeds, _wide(owner.logit_scale).exp()
        takes_bias = self._spec is None or len(self._spec.positional + self._spec.optional) > 3
        bias = getattr(owner, "logit_bias", None)
        return (*arguments, _wide(bias)) if takes_bias and bias is not None else arguments

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            super()._set_signature_columns_if_needed()
            self._signature_columns = [*(self._signature_columns or ()), *self._loss_keys]

    def _save_rng_state(self, output_dir: str) -> None:
        """Every checkpoint that can resume calls this, and every resume `_load_rng_state`."""
        super()._save_rng_state(output_dir)
        if (state := state_to_save(self.loss, resolve(None))) and self.args.should_save:
            torch.save(state, Path(output_dir, _LOSS_STATE))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        has_state = isinstance(self.loss, nn.Module) and self.loss.state_dict()
        if checkpoint and (has_state or Path(checkpoint, _LOSS_STATE).exists()):
            state = torch.load(Path(checkpoint, _LOSS_STATE), "cpu")
            load_saved_state(self.loss, state, resolve(None))


def _wide(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))
