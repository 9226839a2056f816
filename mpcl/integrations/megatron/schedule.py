"""The step, as two runs of Megatron's own schedule."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config
from torch import Tensor

from mpcl.comm import all_sum, resolve
from mpcl.integrations.megatron import settings, tape, towers
from mpcl.integrations.megatron.buckets import reducing_in_order
from mpcl.integrations.megatron.groups import Groups, refuse_model_parallel_peers
from mpcl.integrations.megatron.message import Message
from mpcl.integrations.megatron.rerun import undo_if_rerun
from mpcl.integrations.megatron.stage import Part
from mpcl.integrations.megatron.training_loop import TrainingLoop
from mpcl.losses.common.base import Loss
from mpcl.losses.common.options import whole
from mpcl.step import (
    Counts,
    Engine,
    Keep,
    LossLike,
    ReplayTolerance,
    Step,
    check_options,
    patched,
)
from mpcl.step.output import map_tensors
from mpcl.step.state import Tracker

Results = list[dict[str, Tensor]]
Once = int | Literal["split"]


def global_batch_schedule(
    loss: LossLike, *, keep: Keep = 0, once: Once = 0, replay_tolerance: ReplayTolerance = "auto"
) -> Callable[..., Results]:
    """What `get_forward_backward_func()` returns, but with the whole batch as negatives.

    It takes the same keywords. `forward_step_func` returns the model's output, and a function
    that maps the last stage's output to the loss's arguments: a tuple, or a dict by name.
    The last stage gets one `{"loss": global loss, **loss.stats}` for each microbatch, of
    one-element tensors, and the other stages get `[]`. An error on any rank is raised on all.

    Args:
        loss: an mpcl loss, a `whole_batch` function, or a callable that takes a list of
            microbatches for each argument.
        keep: how many microbatches keep their graph on this stage, and so run forward only once:
            a count, "all", or a size such as "12GiB" for their activations.
        once: this many microbatches, the last of each step, give only the loss's first argument:
            SigLIP's images or a retrieval loss's queries. They run once, and keep nothing. With
            "split", `forward_step` gets each batch for either tower in turn: see `runs_tower`.
        replay_tolerance: how far the second pass's outputs may be from the first's, relative to
            their norm. "auto" goes by dtype, and None turns the check off.
    """
    if once != "split":
        whole('once, unless it is "split",', once, 0)
    check_options(loss, keep, replay_tolerance, bool(once))

    def forward_backward(*, model: Any, forward_only: bool = False, **keywords: Any) -> Results:
        engine = _MegatronEngine(model, 0 if forward_only else once, forward_only, keywords)
        if keywords.get("collect_non_loss_data"):
            return engine.schedule(forward_only=forward_only)
        if not forward_only:
            undo_if_rerun(loss)
        options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
        step = Step(engine, loss, training=not forward_only, **options)
        step.run()
        results = keywords["num_microbatches"] * engine.runs_loss
        return [logged(step.value, step.stats) for _ in range(results)]

    return forward_backward


def logged(value: Tensor, stats: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fresh tensors, since training loops reduce them in place."""
    return {name: x.detach().reshape(1).clone() for name, x in {"loss": value, **stats}.items()}


class _MegatronEngine(Engine):
    def __init__(
        self, model: Any, once: Once, forward_only: bool, keywords: dict[str, Any]
    ) -> None:
        self.parts = model if isinstance(model, list) else [model]
        self._keywords, self._training = keywords | {"model": model}, not forward_only
        given, self._splits = keywords["num_microbatches"], once == "split"
        self._counts = Counts(given, given) if once == "split" else Counts(given - once, once)
        self._loop = TrainingLoop(keywords["forward_step_func"])
        self._config = config = get_model_config(self.parts[0])
        self._groups = groups = Groups.of(keywords.get("pg_collection"), self.parts[0])
        self.group, self.model_axes = groups.dp, [groups.tp, groups.cp, groups.pp]
        self.token_axes, self.runs_loss = [groups.cp], groups.is_last_stage()
        # Experts exchange tokens between data-parallel ranks.
        has_experts = config.expert_model_parallel_size > 1
        self.lockstep_axes = [groups.tp, groups.cp, *[groups.dp] * has_experts]
        self.cannot_keep = settings.obstacle_to_keeping(config, self.parts)
        self.float32_sums_remedy = settings.float32_sums_remedy(self.parts)
        self._weighs_by_tokens = self._training and settings.weighs_by_tokens(config)
        self._tokens = 1
        self._sources: dict[int, tape.Source] = {}
        # The batches that each part read for each microbatch, if it may have to again.
        self._tapes: dict[tuple[int, int], tape.Tape] = {}
        message = Message(config, groups, keywords)
        stages, stage = groups.pp.size(), groups.pp.rank()
        self._parts = {
            id(x): Part(x, index, message, (len(self.parts) - index) * stages - stage - 1)
            for index, x in enumerate(self.parts)
        }

    def prepare(self, step: Step) -> Counts:
        keywords, groups, counts = self._keywords, self._groups, self._counts
        settings.refuse_unsupported(self._config, not self._training)
        if counts.once:
            settings.refuse_short_first_pass(self._config, counts, len(self.parts))
        if self._training and not self.cannot_keep:
            settings.never_overwrite_gradients(self.parts)
        if self.runs_loss:
            refuse_model_parallel_peers(step.objective.peers(), groups.dp)
        if self._weighs_by_tokens:
            self._tokens = keywords["seq_length"] * keywords["micro_batch_size"] // groups.cp.size()
        given = keywords["data_iterator"]
        for source in given if isinstance(given, list) else [given]:
            if hasattr(source, "__next__") and id(source) not in self._sources:
                self._sources[id(source)] = tape.Source(source, step.faults)
        self.has_data = not all(source.ended for source in self._sources.values())
        return counts

    def first_pass(self, step: Step) -> None:
        def run(part: Part, index: int, forward: Callable[..., Any]) -> Any:
            batches = tape.Tape() if self._splits or step.may_replay(index) else None
            output = step.run_first(lambda: forward(batches), part.index)
            if batches is not None:
                self._tapes[part.index, index] = batches
            if step.training and step.is_kept(index, part.index):
                part.remember_input(index)
            # The schedule may free the tensor that it has sent.
            return part.zero() if output is None else map_tensors(Tensor.detach, output)

        # A forward-only schedule enters no_sync and leaves its exit to the garbage collector.
        with torch.no_grad(), patched(self._config, "no_sync_func", None):
            self._run_schedule(step, run, step.counts.first, forward_only=True)

    def second_pass(self, step: Step) -> None:
        factor = self._surrogate_factor() if self.runs_loss else 1.0

        def run(part: Part, turn: int, forward: Callable[..., Any]) -> Any:
            if (index := turn - step.counts.once) < 0:
                other = self._tapes[part.index, turn].for_other_tower() if self._splits else None
                output = step.run_once(lambda: forward(other, tower=0), part.index)
            else:
                if index == 0 and part.feeds_loss:
                    step.finish_once()
                    with step.faults.recording():
                        self._loop.validate(step.value)
                batches = self._tapes.pop((part.index, index), tape.Tape()).rewound()
                part.reuse_input(index, step.is_kept(index, part.index))
                with self._loop.not_counting():
                    output = step.run_again(index, lambda: forward(batches), part.index)
            if not part.feeds_loss:
                return part.with_input_gradient(output)
            is_whole = step.faults.error is None and output.requires_grad
            return output * factor if is_whole else output + part.zero()

        with (
            # The first pass has gathered the parameters, and a kept graph would not wait for more.
            patched(self._config, "param_sync_func", None),
            reducing_in_order(self.parts, self._config, before_finalize=step.restore_buffers),
        ):
            self._run_schedule(step, run, sum(step.counts), forward_only=False)

    def schedule(self, **changes: Any) -> Any:
        virtual_stages = self._config.virtual_pipeline_model_parallel_size
        if len(self.parts) > 1:
            virtual_stages = len(self.parts)
        schedule = get_forward_backward_func(self._groups.pp.size(), virtual_stages)
        with ExitStack() as stack:
            communicator = self._keywords.get("p2p_communicator")
            config = getattr(communicator, "config", self._config)
            if settings.swaps_messages(config):
                stack.enter_context(patched(config, "batch_p2p_comm", False))
            return schedule(**self._keywords | changes)

    def loss_scale(self) -> Tensor | float:
        scale = self._config.grad_scale_func
        return scale(torch.ones(1, device=torch.cuda.current_device())) if scale else 1.0

    def trackers(self) -> Sequence[Tracker]:
        return tape.trackers()

    def dtypes(self) -> set[torch.dtype]:
        return settings.compute_dtypes(self._config)

    def _run_schedule(self, step: Step, run: Any, microbatches: int, forward_only: bool) -> None:
        """`run(part, turn, forward)` gives what the part sends on, or its loss."""
        turns = {key: itertools.count() for key in self._parts}

        def loss_func(value: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            return value, torch.tensor(self._tokens, dtype=torch.int), {}

        def forward_step(iterator: Any, model: Any, *more: Any) -> tuple[Any, Any]:
            part = self._parts[id(model)]
            forward = functools.partial(self._forward, step, part, iterator, more)
            return run(part, next(turns[id(model)]), forward), loss_func

        with ExitStack() as stack:
            for part in self._parts.values():
                stack.enter_context(part.watching_input())
            if self._weighs_by_tokens:
                stack.enter_context(
                    settings.routers_must_see(self._tokens, self.parts, step.faults)
                )
            self.schedule(
                forward_step_func=forward_step,
                num_microbatches=microbatches,
                forward_only=forward_only,
            )

    def _forward(
        self,
        step: Step,
        part: Part,
        iterator: Any,
        more: Any,
        batches: tape.Tape | None,
        tower: int = 1,
    ) -> Any:
        """The user's forward_step and, on the last stage, the loss's arguments."""
        if source := self._sources.get(id(iterator)):
            iterator = tape.Reader(source, batches)
        users, faults, loss = self._keywords["forward_step_func"], step.faults, step.objective.spec
        with towers.running(tower if self._splits else None):
            output, to_arguments = part.forward(lambda: users(iterator, part.model, *more), faults)
            if part.feeds_loss:
                # Megatron calls a loss_func outside its autocast.
                with faults.recording(), settings.outside_autocast(self._config):
                    arguments = output if to_arguments is None else to_arguments(output)
                    _refuse_a_loss_func(arguments, loss)
                    return towers.of_running_tower(arguments, loss)
        return output

    def _surrogate_factor(self) -> Tensor | float:
        """Undoes Megatron's division by microbatches or tokens, and leaves a mean over dp × cp."""
        microbatches, groups = sum(self._counts), self._groups
        if not self._config.calculate_per_token_loss:
            return microbatches
        own = self._tokens * microbatches * groups.cp.size()
        total = torch.full((1,), own, device=torch.cuda.current_device())
        rounded_reciprocal = 1.0 / all_sum(resolve(groups.dp), total)[0]  # as Megatron's
        return 1 / (rounded_reciprocal.double() * groups.dp.size() * groups.cp.size())


def _refuse_a_loss_func(arguments: Any, loss: Loss | None) -> None:
    """Megatron's returns `(loss, report)` or `(loss, tokens, report)`."""
    if loss is None or not isinstance(arguments, tuple) or len(arguments) not in (2, 3):
        return
    first, report = arguments[0], arguments[-1]
    is_scalar = isinstance(first, Tensor) and first.ndim < 2 and first.numel() == 1
    if is_scalar and isinstance(report, Mapping) and not set(loss.positional[:1]) & {*loss.shared}:
        raise ValueError(
            "forward_step still returns a loss_func, which gave a loss and a report. Under mpcl's "
            "schedule its second result maps the last stage's output to the loss's arguments, "
            f"({', '.join(loss.positional)}), as in `lambda output: output`."
        )
