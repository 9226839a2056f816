"""The two-pass step, as two runs of Megatron's own schedule."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config
from torch import Tensor

from mpcl.cache import Buffers, LossLike, ReplayTolerance, TwoPassStep
from mpcl.cache.step import CALLER
from mpcl.comm import handshake, raise_together, resolve
from mpcl.errors import RankTimeoutError, ReplayError
from mpcl.integrations.megatron import settings
from mpcl.integrations.megatron.groups import Groups, refuse_model_parallel_peers
from mpcl.integrations.megatron.patch import patched
from mpcl.integrations.megatron.stage import Chunk, blank_message
from mpcl.integrations.megatron.tape import Tape, random_state

Results = list[dict[str, Tensor]]


def global_batch_schedule(
    loss: LossLike, *, replay_tolerance: ReplayTolerance = "auto"
) -> Callable[..., Results]:
    """What `get_forward_backward_func()` returns, but with the whole batch as negatives.

    It takes the same keywords. `forward_step_func` returns the model's output, and a function
    that maps the last stage's output to the loss's arguments: a tuple, or a dict by name.
    The last stage gets one `{"loss": global loss, **loss.stats}` for each microbatch, of
    one-element tensors, and the other stages get `[]`. An error on any rank is raised on all.

    Args:
        loss: an mpcl loss, or a callable that takes a list of microbatches for each argument.
        replay_tolerance: how far the second pass's outputs may be from the first's, relative to
            their norm. "auto" goes by dtype, and None turns the check off.
    """
    TwoPassStep(loss, replay_tolerance=replay_tolerance)  # refuses bad arguments now

    def forward_backward(*, model: Any, forward_only: bool = False, **keywords: Any) -> Results:
        run = _Run(loss, replay_tolerance, model, not forward_only, keywords)
        if keywords.get("collect_non_loss_data"):
            return run.schedule(forward_only=forward_only)
        return run.both_passes()

    return forward_backward


def logged(step: TwoPassStep) -> dict[str, Tensor]:
    """Fresh tensors, since training loops reduce them in place."""
    assert step.value is not None
    figures = {"loss": step.value} | step.stats
    return {name: figure.detach().reshape(1).clone() for name, figure in figures.items()}


class _Run:
    """One call of the schedule."""

    def __init__(
        self,
        loss: LossLike,
        replay_tolerance: ReplayTolerance,
        model: Any,
        training: bool,
        keywords: dict[str, Any],
    ) -> None:
        self.models = model if isinstance(model, list) else [model]
        self.keywords, self.training = keywords | {"model": model}, training
        self.config = get_model_config(self.models[0])
        self.groups = Groups.of(keywords.get("pg_collection"), self.models[0])
        self.step = TwoPassStep(
            loss,
            group=self.groups.dp,
            token_groups=[self.groups.cp],
            replay_tolerance=replay_tolerance,
            model_dtypes=settings.compute_dtypes(self.config),
        )
        sent = functools.partial(blank_message, self.config, self.groups, keywords)
        self.chunks = {id(model): Chunk(model, self.step, sent) for model in self.models}
        self.microbatches = keywords["num_microbatches"]
        self.tapes: dict[int, Tape] = {}
        self.weighs_by_tokens = training and settings.weighs_by_tokens(self.config)
        self.tokens, self.factor, self.replayed = 1, 1.0, 0

    def both_passes(self) -> Results:
        step = self.step
        with step.recording_errors():
            self._prepare()
        self._start_together()

        buffers = Buffers(*self.models) if self.training else Buffers()
        with self._first_pass_settings():
            self._pass(replaying=False)
        buffers.restore()
        torch.clear_autocast_cache()  # it holds weights that were cast without a graph
        # Before the loss, whose state must not advance on a failed stage's stand-ins.
        step.raise_errors(self.groups)

        if self.groups.is_last_stage():
            with step.recording_errors():
                self.factor = self._surrogate_factor()
            step.solve(training=self.training)
        step.raise_errors(self.groups)

        if self.training:
            generators = random_state()
            for tape in self.tapes.values():
                tape.rewind_tape()
            self._pass(replaying=True)
            generators.restore()
            # A stage that fails makes the later ones differ. Its own error says more.
            if mismatch := self._raise_errors(except_for=lambda e: isinstance(e, ReplayError)):
                raise mismatch
        return [logged(step) for _ in range(self.microbatches * self.groups.is_last_stage())]

    def schedule(self, **changes: Any) -> Any:
        virtual_stages = self.config.virtual_pipeline_model_parallel_size
        if len(self.models) > 1:
            virtual_stages = len(self.models)
        schedule = get_forward_backward_func(self.groups.pp.size(), virtual_stages)
        with ExitStack() as stack:
            communicator = self.keywords.get("p2p_communicator")
            config = getattr(communicator, "config", self.config)
            if settings.swaps_messages(config):
                stack.enter_context(patched(config, "batch_p2p_comm", False))
            return schedule(**self.keywords | changes)

    def _prepare(self) -> None:
        settings.refuse_unsupported(self.config, not self.training)
        if self.groups.is_last_stage():
            refuse_model_parallel_peers(self.step.peers(), self.groups.dp)
        if self.weighs_by_tokens:
            rows = self.keywords["seq_length"] * self.keywords["micro_batch_size"]
            self.tokens = rows // self.groups.cp.size()

    def _start_together(self) -> None:
        refused, given = self.step.error is not None, self.keywords["data_iterator"]
        taped = list(map(self._taped, given)) if isinstance(given, list) else self._taped(given)
        self.keywords["data_iterator"] = taped
        # If the data ended on every rank at once, the epoch is over, as without mpcl.
        is_over = not refused and all(tape.ended for tape in self.tapes.values())
        if self._raise_errors(except_for=lambda _: is_over):
            raise StopIteration("the data iterator has ended on every rank")

    def _raise_errors(self, except_for: Callable[[Exception], bool]) -> Exception | None:
        """Raise any rank's error on all. If `except_for` holds on every rank, return it instead."""
        try:
            self.step.raise_errors(self.groups)
        except RankTimeoutError:
            raise
        except Exception as error:
            found = error
        else:
            return None
        axes = [resolve(group, self.step.timeout) for group in self.groups]
        raise_together(None if except_for(found) else found, axes, CALLER)
        return found

    def _taped(self, source: Any) -> Any:
        if self.step.error is not None or not hasattr(source, "__next__"):
            return source
        if id(source) not in self.tapes:
            self.tapes[id(source)] = Tape(source, self.step, keeps=self.training)
        return self.tapes[id(source)]

    @contextmanager
    def _first_pass_settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            # A forward-only schedule enters no_sync and leaves its exit to the garbage collector.
            stack.enter_context(patched(self.config, "no_sync_func", None))
            if self.weighs_by_tokens:
                stack.enter_context(settings.routers_must_see(self.tokens, self.models, self.step))
            yield

    def _pass(self, replaying: bool) -> None:
        def forward_step(data_iterator: Any, model: Any, *more: Any) -> tuple[Any, Any]:
            chunk, users = self.chunks[id(model)], self.keywords["forward_step_func"]
            output, to_arguments = chunk.forward(
                lambda: users(data_iterator, model, *more), replaying
            )
            return output, functools.partial(self._loss_func, chunk, to_arguments, replaying)

        with ExitStack() as stack:
            for chunk in self.chunks.values():
                stack.enter_context(chunk.watching_input())
            self.schedule(forward_step_func=forward_step, forward_only=not replaying)

    def _loss_func(
        self, chunk: Chunk, to_arguments: Any, replaying: bool, output: Any
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        with self.step.recording_errors():
            output = output if to_arguments is None else to_arguments(output)
        if replaying:
            value = self.step.surrogate(self.replayed, output, self.factor)
            self.replayed += 1
            if self.step.error is not None:
                value = value + chunk.zero()
        else:
            self.step.collect(output)
            value = torch.zeros((), device=torch.cuda.current_device())
        return value, torch.tensor(self.tokens, dtype=torch.int), {}

    def _surrogate_factor(self) -> float:
        """Undoes Megatron's division by microbatches or tokens, and leaves a mean over dp × cp."""
        if not self.config.calculate_per_token_loss:
            return self.microbatches
        peers, own = resolve(self.groups.dp, self.step.timeout), self.tokens * self.microbatches
        counts = handshake(peers, CALLER, figures={"tokens": own})["tokens"]
        total = sum(counts) * self.groups.cp.size()
        rounded_reciprocal = float(1.0 / torch.tensor(int(total), device="cpu"))  # as Megatron's
        return 1 / (rounded_reciprocal * peers.size * self.groups.cp.size())
