"""A `Trainer` for any model whose output gives a contrastive loss its arguments."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from mpcl.comm import resolve
from mpcl.integrations.accelerate import run_step
from mpcl.integrations.transformers.microbatch import Microbatch, without_rows
from mpcl.integrations.transformers.towers import Towers
from mpcl.integrations.transformers.uneven import weighed_by_rows
from mpcl.integrations.transformers.window import LOSS_STATE, Batch, WindowTrainer, with_stats
from mpcl.kernels import compute_dtype
from mpcl.losses.common.base import checked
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
from mpcl.step.private import own_forward_hooks, own_parameters
from mpcl.step.replicas import highest


class ContrastiveTrainer(WindowTrainer):
    """A `Trainer` whose negatives are all the batches of an accumulation window, on all ranks.

    A microbatch is one device's batch. An evaluation's loss is that of one batch from each rank,
    and its predictions are the two sides' features, each `[rows, width]`. `keep` and
    `replay_tolerance` are those of [`mpcl.cached_backward`][].

    Args:
        *args: The positional arguments of `Trainer`.
        loss: An mpcl loss, or a function inside [`mpcl.whole_batch`][]. A batch's keys that are
            named like its keyword-only arguments, such as `text_ids`, go to it and not to the
            model.
        outputs: A function `outputs(output, batch)` that returns the loss's arguments. Without one,
            the trainer knows CLIP, SigLIP, SigLIP 2 and `VisionTextDualEncoderModel`, whose towers
            it can run apart. Of any other model it reads `image_embeds` and `text_embeds`, or else
            takes the output as the loss's arguments.
        stats: `True` or `"all"` logs the statistics that the
            [common option][mpcl.losses.common.base.Options] of that name gives, without changing
            the loss's own options. `False` logs only what the loss itself was asked for.
        **kwargs: The keyword arguments of `Trainer`.

    These details hold too:

    - Where the towers run apart, as they also do under PEFT, a frozen backbone runs only once, and
      so do SigLIP's images. They run together if you pass `outputs`, or have a `forward`, hook or
      batch key of your own.
    - A short last batch counts only its real rows, and not those that Accelerate would repeat to
      fill it. The evaluation loss weighs each batch by its samples.
    - `compute_metrics` and `predict` get the features in the data set's order. A stream that is
      read in shards comes in the order of reading.
    - The trainer runs on one process, DDP, FSDP2 and ZeRO. Under FSDP2, keep the default
      `FULL_STATE_DICT` to save what `from_pretrained` opens.

    Examples:
        ```python
        args = TrainingArguments("out", gradient_accumulation_steps=4)
        trainer = ContrastiveTrainer(model, args, train_dataset=pairs, loss=mpcl.ClipLoss())
        trainer.train()
        ```
    """

    _signature_columns: Any

    def __init__(
        self,
        *args: Any,
        loss: LossLike,
        outputs: Outputs = None,
        keep: Keep = "auto",
        replay_tolerance: ReplayTolerance = "auto",
        stats: bool | str = False,
        **kwargs: Any,
    ) -> None:
        check_options(loss, keep, replay_tolerance)
        self.loss, self._outputs, self._spec = loss, check_outputs(outputs), Objective(loss).spec
        self._options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
        self._stats = checked({"stats": stats})["stats"]
        if stats and self._spec is None:
            raise ValueError(
                "stats needs an mpcl loss, or a function in mpcl.whole_batch that calls some; got "
                "a plain callable. Wrap it, or leave stats out."
            )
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
        # A rank that has only filler still joins every collective.
        window = [self._split(x) for x in [x for x in batches if not x.is_filler] or batches[:1]]
        full = self.args.per_device_train_batch_size
        is_short = any(x.is_filler or (find_batch_size(x.inputs) or full) < full for x in batches)
        with ExitStack() as stack:
            loss = self.loss
            if not Objective(loss).is_built_in and self._highest(is_short) == [1]:
                loss = stack.enter_context(weighed_by_rows(loss, self.state.global_step > 0))
            stack.enter_context(with_stats(self.loss, self._stats))
            first, once = self._apart(model, window)
            step = run_step(
                self.accelerator, model, loss, first, once, self._arguments, 1.0, **self._options
            )
        self.note(step.stats)
        return step.value

    def evaluate_batch(self, model: nn.Module, batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        microbatch = self._split(batch)
        # Inside the model's forward, where a sharded parameter is whole.
        mapping = copying_outputs(self.model, lambda output: self._arguments(output, microbatch))
        with torch.no_grad(), mapping, weighed_by_rows(self.loss, True) as loss:
            value, arguments = Objective(loss).evaluate(microbatch.run(model))
        return value, tuple(x for x in arguments if isinstance(x, Tensor))[:2]

    def _apart(
        self, model: nn.Module, window: list[Microbatch]
    ) -> tuple[list[Microbatch], list[Microbatch]]:
        """The step's `chunks` and `once`. The ranks agree first, as one alone may have a hook."""
        if self._outputs:  # which may read anything of either tower
            return window, []
        towers = Towers.of(model, self.accelerator)
        if towers and all(towers.takes(x.for_model) for x in window):
            has_pairs = all(towers.has_pairs(x.for_model) for x in window)
            own = [False, not (has_pairs and _takes_once(self.loss))]
            own += map(towers.learns, (towers.images, towers.texts))
        else:
            own = [True] * 4
        most, is_joint, lacks_once, images_learn, texts_learn = self._highest(len(window), *own)
        if is_joint or towers is None:
            return window, []
        images, texts = {towers.images: bool(images_learn)}, {towers.texts: bool(texts_learn)}
        if not (images_learn and texts_learn):
            # The step's own padding counts as a replay, and would skip a sharded frozen backbone.
            window = window + [replace(window[0], is_filler=True)] * (most - len(window))
        # A rank's only microbatch keeps its graph anyway.
        if images_learn and most > 1 and not lacks_once:
            first, once = ([towers.part(x, side) for x in window] for side in (texts, images))
            return first, once
        if images_learn and texts_learn:
            return window, []
        return [towers.part(x, images | texts) for x in window], []

    def _highest(self, *numbers: int) -> list[int]:
        return highest(resolve(None), numbers, self.args.device)

    def _split(self, batch: Batch) -> Microbatch:
        for_loss = {name: batch.inputs[name] for name in self._loss_keys if name in batch.inputs}
        for_model = {name: x for name, x in batch.inputs.items() if name not in for_loss}
        return Microbatch(for_model, for_loss, batch.is_filler)

    def _arguments(self, output: Any, microbatch: Microbatch) -> Any:
        if self._outputs:
            output = self._outputs(output, microbatch.for_model | microbatch.for_loss)
        elif hasattr(output, "image_embeds") and hasattr(output, "text_embeds"):
            output = self._of_two_towers(output)
        if self._spec:
            output = {**microbatch.for_loss, **Output.of(output, self._spec).arguments}
        return without_rows(output, self._spec) if microbatch.is_filler else output

    def _of_two_towers(self, output: Any) -> tuple[Tensor | None, ...]:
        if output.text_embeds is None and self._spec:  # a microbatch of `once`
            return output.image_embeds, *[None] * (len(self._spec.positional) - 1)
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
            torch.save(state, Path(output_dir, LOSS_STATE))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        has_state = isinstance(self.loss, nn.Module) and self.loss.state_dict()
        if checkpoint and (has_state or Path(checkpoint, LOSS_STATE).exists()):
            state = torch.load(Path(checkpoint, LOSS_STATE), "cpu")
            load_saved_state(self.loss, state, resolve(None))


def _wide(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def _takes_once(loss: LossLike) -> bool:
    """`once` does not call the loss, so its hooks would not run."""
    try:
        Objective(loss).check_once()
    except ValueError:
        return False
    return isinstance(loss, nn.Module) and not any(map(own_forward_hooks, loss.modules()))
