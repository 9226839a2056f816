"""Runs any loss unchanged, on every rank, as one process would on the whole window.

The step embeds the columns in microbatches. The loss's calls of the model are then looked up in
the gathered embeddings, and each rank takes the gradient of its own rows back into the step.
"""

import contextvars
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn

from mpcl.comm import Peers, gathered_over, handshake
from mpcl.integrations.sentence_transformers import private
from mpcl.integrations.sentence_transformers.columns import Microbatch
from mpcl.integrations.sentence_transformers.features import Features, count_rows
from mpcl.integrations.sentence_transformers.lookup import (
    LAYERS,
    Answer,
    Call,
    Lookup,
    NeedsCall,
    NeedsModel,
    NeedsOutput,
)
from mpcl.integrations.sentence_transformers.tiled import inner_rankings, ranking_loss
from mpcl.integrations.sentence_transformers.undo import undoing
from mpcl.integrations.sentence_transformers.whole_window import TOKENS, WholeWindow
from mpcl.integrations.sentence_transformers.window import Cutter, Source, Work
from mpcl.losses.common.call import Gradient, with_gradients
from mpcl.step import Restart, patched
from mpcl.step.graph import leaves_behind
from mpcl.step.private import collectives_so_far, uncompiled
from mpcl.step.replay import seeded
from mpcl.step.whole_batch import WholeBatch

# Beyond what another order of sums explains.
_RANKS_TOLERANCE = 2e-2


@dataclass
class Needs:
    """What a loss has shown that it asks of the models. It is the same on all ranks."""

    # Those of the model that learns.
    calls: set[Call] = field(default_factory=set)
    # Beside the sentence embedding, by the model's number.
    outputs: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    # Why it cannot do with embeddings, if so.
    obstacle: str | None = None
    has_run: bool = False


@dataclass
class Setting:
    """What the trainer knows of this step."""

    loss: nn.Module
    # A trainer's own `compute_loss`, given the columns, the labels and a batch's other entries.
    through: Callable[..., Any] | None
    # What may hold the loss's state.
    holders: Sequence[object]
    model: nn.Module
    peers: Peers
    seed: int
    masks_repeats: bool
    autocast: Callable[[], AbstractContextManager[Any]]


class Gathered(WholeBatch):
    """One attempt. It raises `Restart` on all ranks once it has changed `needs`."""

    def __init__(self, needs: Needs, source: Source, cutter: Cutter, setting: Setting) -> None:
        super().__init__(lambda **parts: self._value(parts), (), gather=False)
        loss, model = setting.loss, uncompiled(setting.model)
        teachers = [x for x in loss.modules() if isinstance(x, BaseModel) and x is not model]
        self._models = [
            [x, *(y for y in (setting.model, *loss.modules()) if y is not x and uncompiled(y) is x)]
            for x in (model, *teachers)
        ]
        self._needs, self._source, self._cutter, self._setting = needs, source, cutter, setting
        # Not the loss itself, or the step would take the model's state for the loss's.
        of_models = {p for x, *_ in self._models for p in x.parameters()}
        self.own = nn.ParameterList(p for p in loss.parameters() if p not in of_models)
        self._has_rows: dict[str, dict[str, bool | None]] = {}
        # Those that a teacher's answers have taken while the loss ran.
        self._own_collectives = 0
        self.components: dict[str, Tensor] = {}
        if not needs.calls:
            self._guess(isinstance(model, MultiVectorEncoder))
        # Padding's own outputs would be lost, and only their losses are known to mask them.
        is_theirs = all(
            type(x).__module__.startswith(("sentence_transformers.", "torch.", "transformers."))
            for x in loss.modules()
        )
        trims = needs.outputs[0] <= {LAYERS} or (is_theirs and setting.through is None)
        self._columns = cutter.columns(source, trims=trims)
        self._calls = {f"call {i}": x for i, x in enumerate(sorted(needs.calls, key=repr))}

    def work(self) -> Work:
        microbatches, model = [], self._models[0][0]
        has_layers = LAYERS in self._needs.outputs[0]
        for name, call in self._calls.items():
            for x in self._columns[call.column].microbatches:
                given = x.features | dict(call.changes), x.rows, name, dict(call.keywords)
                microbatches.append(
                    _WithLayers(*given, model=model) if has_layers else Microbatch(*given)
                )
        return Work(self, microbatches, self._arguments)

    def _guess(self, is_multi_vector: bool) -> None:
        self._needs.outputs[0] |= TOKENS if is_multi_vector else set()
        for at in range(self._source.width):
            task = self._source.sample_of(at).get("task")
            self._needs.calls.add(Call(0, at, (("task", task),) if is_multi_vector else ()))

    # The step's side.

    def _arguments(self, output: Features, microbatch: Microbatch) -> dict[str, Any]:
        if isinstance(microbatch, _WithLayers):
            with self._setting.autocast():
                output = {**output, LAYERS: _by_layer(microbatch.model, output)}
        self._has_rows[microbatch.name] = _which_have_rows(output, microbatch.features)
        taken = self._taken(output, microbatch, 0)
        return {f"{microbatch.name}/{name}": x for name, x in taken.items()}

    def _taken(self, output: Features, microbatch: Microbatch, model: int) -> dict[str, Tensor]:
        names = {"sentence_embedding", *self._needs.outputs[model]} & output.keys()
        return {name: microbatch.take(output, name) for name in names}

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        return list(parts)

    # The loss's side.

    def _value(self, parts: dict[str, list[Tensor]]) -> Tensor:
        setting, cutter = self._setting, self._cutter
        window = WholeWindow(self._source, setting.peers, cutter.device)
        of_calls: dict[str, dict[str, list[Tensor]]] = defaultdict(dict)
        for path, xs in parts.items():
            name, _, output = path.partition("/")
            of_calls[name][output] = xs
        wholes = window.outputs(
            [(of_calls[n], x.column, self._columns[x.column].order) for n, x in self._calls.items()]
        )
        answers, sources = {}, dict[Tensor, Tensor]()
        for (name, call), outputs in zip(self._calls.items(), wholes, strict=True):
            answers[call] = Answer(
                {n: _as_leaf(x) for n, x in outputs.items()}, self._has_rows[name]
            )
            sources |= {answers[call].tensors[n]: x for n, x in outputs.items()}
        ids = None
        if setting.masks_repeats and inner_rankings(setting.loss):
            ids = window.gather(torch.stack(self._source.ids(), 1))
        run: Any = setting.loss
        if setting.through:
            run = partial(setting.through, extras=window.extras())
        # In the context from before the loss, where the group still stands for all its ranks.
        ask: Any = partial(contextvars.copy_context().run, partial(self._ask_teacher, window))
        lookup = Lookup(self._models, window.features, len(window), answers, ask)
        value, gradients = self._attempt(lookup, run, window.labels, ids)
        self._check_ranks_agree(value)
        # Every rank has the whole gradient of its own rows, and the engine will average them.
        factors = {
            x: value.new_full((), setting.peers.size if x in sources else 1) for x in gradients
        }
        return with_gradients(
            value, [Gradient(sources.get(x, x), g, factors[x]) for x, g in gradients.items()]
        )

    @torch.no_grad()
    def _ask_teacher(self, window: WholeWindow, call: Call, forward: Any) -> Answer:
        """Only when the loss calls it, which may just have moved its weights."""
        parts: dict[str, list[Tensor]] = defaultdict(list)
        real = [(x, count_rows(x)) for x in self._columns[call.column].untrimmed()]
        # Any dropout differs between the ranks, and leaves the loss's draws alike on them.
        seed = zlib.crc32(f"{self._setting.seed}/{self._setting.peers.rank}/{call}".encode())
        with seeded(seed, self._cutter.device):
            for features, rows in real or [(self._source.sample_of(call.column), 0)]:
                microbatch = Microbatch(
                    features | dict(call.changes), rows, "", dict(call.keywords)
                )
                output = microbatch.run(forward)
                for name, x in self._taken(output, microbatch, call.model).items():
                    parts[name].append(x)
        before = collectives_so_far(self._setting.peers.group)
        (tensors,) = window.outputs([(parts, call.column, None)])
        self._own_collectives += collectives_so_far(self._setting.peers.group) - before
        return Answer(tensors, _which_have_rows(output, microbatch.features))

    def _attempt(self, lookup: Lookup, *arguments: Any) -> tuple[Tensor, dict[Tensor, Tensor]]:
        needs, setting = self._needs, self._setting
        undo = undoing(setting.holders, self._models[0][0], with_weights=not needs.has_run)
        try:
            result = self._run(lookup, *arguments)
            if lookup.calls:
                needs.has_run = True
                return result
            needs.obstacle = "does not call the model"
        except NeedsModel as obstacle:
            needs.obstacle = str(obstacle)
        except NeedsCall as missing:
            (call,) = missing.args
            # It stands for any that was expected of that column, and has not come.
            others = (x for x in needs.calls if call.view or x.column != call.column)
            needs.calls = {call, *lookup.calls, *others}
        except NeedsOutput as missing:
            number, name = missing.args
            if name in needs.outputs[number]:
                needs.obstacle = f"reads {name}"
            needs.outputs[number] |= TOKENS if name in TOKENS else {name}
        undo()
        raise Restart

    def _run(
        self, lookup: Lookup, call: Any, labels: Tensor | None, ids: Tensor | None
    ) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """The value, and the gradient of each leaf. A cached loss's backward calls the model."""
        setting, stashed = self._setting, dict[Tensor, None]()

        def stash(leaves: Sequence[Tensor]) -> None:
            for x in leaves:
                if x not in stashed:
                    stack.callback(setattr, x, "grad", x.grad)
                    stashed[x] = x.grad = None

        with ExitStack() as stack:
            stash([*self.own, *lookup.leaves()])
            for inner in inner_rankings(setting.loss):
                tiled = partial(ranking_loss, inner, ids)
                stack.enter_context(patched(inner, "compute_loss_from_embeddings", tiled))
            stack.enter_context(self._alone())
            stack.enter_context(lookup.installed())
            stack.enter_context(private.shrinking_only_tensors())
            value = call(lookup.features(), labels)
            if isinstance(value, Mapping):
                self.components = {name: x.detach() for name, x in value.items()}
                value = torch.stack(list(value.values())).sum()
            if value.requires_grad:
                reached = leaves_behind([value])
                if not set(setting.model.parameters()).isdisjoint(reached):
                    raise NeedsModel("uses the model's parameters")
                stash([x for x in reached if isinstance(x, nn.Parameter)])
                value.backward()
            gradients = {x: x.grad for x in stashed if x.grad is not None}
        wide = torch.promote_types(value.dtype, torch.float32)
        return value.detach().reshape(()).to(wide, copy=True), gradients

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """All ranks draw the same numbers in the block, and none has reason to communicate."""

        def has_communicated() -> bool:
            return collectives_so_far(peers.group) - self._own_collectives != before

        peers, seed = self._setting.peers, self._setting.seed
        before = collectives_so_far(peers.group) - self._own_collectives
        try:
            with seeded(seed, self._cutter.device), gathered_over(peers), private.as_one_process():
                yield
        except Exception:
            if not has_communicated():
                raise
        if has_communicated():
            raise NeedsModel("communicates with other ranks by itself")

    def _check_ranks_agree(self, value: Tensor) -> None:
        peers, numbers = self._setting.peers, {"value": value.nan_to_num(0, 0, 0)}
        values = handshake(peers, "the loss", numbers=numbers, device=value.device)["value"]
        if max(values) - min(values) > _RANKS_TOLERANCE * max(1e-3, *map(abs, values)):
            raise ValueError(
                f"{type(self._setting.loss).__name__} gave the ranks values from {min(values):.6g} "
                f"to {max(values):.6g} for the same rows. Each has the whole window, so let it "
                "depend on no rank's number, and draw only from the global generators."
            )


@dataclass
class _WithLayers(Microbatch):
    # Without its wrappers.
    model: Any = None

    def run(self, model: nn.Module) -> Any:
        config = self.model[0].auto_model.config
        before, config.output_hidden_states = config.output_hidden_states, True
        try:
            return super().run(model)
        finally:
            config.output_hidden_states = before


def _by_layer(model: Any, output: Features) -> Tensor:
    """What the modules after the transformer make of each of its hidden states but the last."""
    found = []
    for tokens in output["all_layer_embeddings"][:-1]:
        features = {**output, "token_embeddings": tokens}
        for module in list(model)[1:]:
            features = module(features)
        found.append(features["sentence_embedding"])
    return torch.stack(found, 1)


def _which_have_rows(output: Features, features: Features) -> dict[str, bool | None]:
    def has_rows(x: Any) -> bool:
        return isinstance(x, Tensor) and x.shape[:1] == (rows,) and not (is_packed and x.ndim > 2)

    rows, is_packed = count_rows(features), "cu_seq_lens_q" in output
    return {n: None if x is None else has_rows(x) for n, x in output.items() if n not in features}


def _as_leaf(x: Tensor) -> Tensor:
    # The loss's backward has no loss scale, without which float16 would underflow.
    leaf = x.detach().float() if x.dtype == torch.float16 else x.detach()
    return leaf.requires_grad_(x.requires_grad)
