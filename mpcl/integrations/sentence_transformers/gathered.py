"""Runs any loss unchanged, on every rank, as one process would on the whole window.

The step embeds the columns in mini-batches. The loss's calls of the model are then looked up in
the gathered embeddings, and each rank takes the gradient of its own rows back into the step.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy
import torch
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn

from mpcl.comm import Peers, all_gather, gather_objects, gathered_over, handshake
from mpcl.integrations.sentence_transformers import private
from mpcl.integrations.sentence_transformers.columns import Column, MiniBatch
from mpcl.integrations.sentence_transformers.features import (
    Features,
    Padding,
    constants,
    count_rows,
    padded_tokens,
)
from mpcl.integrations.sentence_transformers.lookup import (
    LAYERS,
    Absent,
    Answer,
    Call,
    Lookup,
    NeedsCall,
    NeedsModel,
    NeedsOutput,
)
from mpcl.integrations.sentence_transformers.tiled import inner_rankings, ranking_loss
from mpcl.integrations.sentence_transformers.window import Cutter, Source, Work
from mpcl.losses.common.call import Gradient, with_gradients
from mpcl.step import RandomState, Restart, patched
from mpcl.step.graph import leaves_behind
from mpcl.step.private import collectives_so_far, uncompiled
from mpcl.step.state import Habits, State
from mpcl.step.whole_batch import WholeBatch

_TOKENS = {"token_embeddings", "attention_mask"}
# Beyond what another order of sums explains.
_RANKS_TOLERANCE = 2e-2


@dataclass
class Needs:
    """What a loss has shown that it asks of the models. It is the same on all ranks."""

    calls: set[Call] = field(default_factory=set)
    # By the model's number.
    outputs: dict[int, set[str]] = field(default_factory=dict)
    # Whether the calls are only a first guess.
    is_guess: bool = True
    # Why it cannot do with embeddings, if so.
    obstacle: str | None = None


@dataclass
class Setting:
    """What the trainer knows of this step."""

    # The loss, or what calls it.
    call: Callable[[list[Features], Tensor | None], Any]
    model: nn.Module
    peers: Peers
    seed: int
    masks_repeats: bool
    autocast: Callable[[], AbstractContextManager[Any]]


class Gathered(WholeBatch):
    """One attempt. It raises `Restart` on all ranks once it has added to `needs`."""

    def __init__(
        self, loss: nn.Module, needs: Needs, source: Source, cutter: Cutter, setting: Setting
    ) -> None:
        super().__init__(lambda **parts: self._value(parts), (), gather=False)
        model = uncompiled(setting.model)
        teachers = [x for x in loss.modules() if isinstance(x, BaseModel) and x is not model]
        self._models = [
            [x, *(y for y in (setting.model, *loss.modules()) if y is not x and uncompiled(y) is x)]
            for x in (model, *teachers)
        ]
        self._needs, self._source, self._setting = needs, source, setting
        # Not a child, or the step would take the model's state for the loss's.
        self._loss = [loss]
        of_models = {p for x, *_ in self._models for p in x.parameters()}
        self.own = nn.ParameterList(p for p in loss.parameters() if p not in of_models)
        self._padding, self._columns = cutter.padding, cutter.columns(source)
        self._device = cutter.device
        self._has_rows: dict[str, dict[str, bool | None]] = {}
        self.components: dict[str, Tensor] = {}
        if not needs.calls:
            self._guess(model)
        self._calls = {f"call {i}": x for i, x in enumerate(sorted(needs.calls, key=repr))}

    def work(self) -> Work:
        chunks, model = [], self._models[0][0]
        has_layers = LAYERS in self._needs.outputs[0]
        for name, call in self._calls.items():
            for x in () if call.model else self._columns[call.column].mini_batches:
                given = x.features | dict(call.changes), x.rows, name, dict(call.keywords)
                chunks.append(_WithLayers(*given, model=model) if has_layers else MiniBatch(*given))
        return Work(self, chunks, self._arguments)

    def _guess(self, model: Any) -> None:
        is_multi_vector = type(model).__name__ == "MultiVectorEncoder"
        self._needs.outputs[0] = set(_TOKENS) if is_multi_vector else set()
        for at in range(self._source.width):
            task = self._source.sample_of(at).get("task")
            self._needs.calls.add(Call(0, at, (("task", task),) if is_multi_vector else ()))

    # The step's side.

    def _arguments(self, output: Features, mini_batch: MiniBatch) -> dict[str, Any]:
        if isinstance(mini_batch, _WithLayers):
            with self._setting.autocast():
                output = {**output, LAYERS: _by_layer(mini_batch.model, output)}
        return self._taken(output, mini_batch, 0)

    def _taken(self, output: Features, mini_batch: MiniBatch, model: int) -> dict[str, Tensor]:
        rows, is_packed = count_rows(mini_batch.features), "cu_seq_lens_q" in output
        self._has_rows[mini_batch.name] = {
            name: None if x is None else _has_rows(x, rows, is_packed)
            for name, x in output.items()
            if name not in mini_batch.features or name == "sentence_embedding"
        }
        names = {"sentence_embedding", *self._needs.outputs.get(model, ())} & output.keys()
        return {f"{mini_batch.name}/{name}": mini_batch.take(output, name) for name in names}

    def _merge(self, name: str, parts: Sequence[Any]) -> Any:
        return list(parts)

    # The loss's side.

    def _value(self, parts: dict[str, list[Tensor]]) -> Tensor:
        parts = parts | self._of_teachers()
        features, wholes = self._gather(parts)
        leaves = {name: _as_leaf(x) for name, x in wholes.items()}
        answers = {}
        for name, call in self._calls.items():
            prefix = f"{name}/"
            own = {n.removeprefix(prefix): x for n, x in leaves.items() if n.startswith(prefix)}
            answers[call] = Answer(own, self._has_rows[name])
        lookup = Lookup(self._models, features, len(self._order), answers)
        value, gradients = self._attempt(lookup)
        self._check_ranks_agree(value)
        # Every rank has the whole gradient of its own rows, and the engine will average them.
        sources = {leaves[name]: x for name, x in wholes.items()}
        size = self._setting.peers.size
        return with_gradients(
            value,
            [
                Gradient(sources.get(x, x), g, value.new_full((), size if x in sources else 1))
                for x, g in gradients.items()
            ],
        )

    def _attempt(self, lookup: Lookup) -> tuple[Tensor, dict[Tensor, Tensor]]:
        needs, (loss,) = self._needs, self._loss
        state = State(loss, Habits(), stored={}, skip=self._models[0][0])
        start, known = state.snapshot(), set(needs.calls)
        state.before_forward()
        try:
            result = self._run(lookup)
            if lookup.calls == known or not (needs.is_guess or lookup.calls - known):
                needs.is_guess = False
                return result
            needs.calls, needs.is_guess = set() if needs.is_guess else known, False
        except NeedsModel as obstacle:
            needs.obstacle = str(obstacle)
        except NeedsOutput as missing:
            number, name = missing.args
            needs.outputs.setdefault(number, set()).update(_TOKENS if name in _TOKENS else [name])
        except NeedsCall:
            pass
        except Exception:
            if lookup.calls <= known:  # or it may come of another call's answer
                raise
        needs.calls |= lookup.calls
        if not any(call.model == 0 for call in needs.calls):
            needs.obstacle = needs.obstacle or "does not call the model"
        state.after_forward(can_keep=True)
        state.snapshot(by_forward=True)
        state.restore(start)
        raise Restart

    def _run(self, lookup: Lookup) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """The value, and the gradient of each leaf."""
        setting, (loss,) = self._setting, self._loss
        labels, ids = self._labels, self._ids
        stashed: dict[Tensor, None] = {}

        def stash(leaves: Sequence[Tensor]) -> None:
            for x in leaves:
                if x not in stashed:
                    stack.callback(setattr, x, "grad", x.grad)
                    stashed[x] = x.grad = None

        with ExitStack() as stack:
            stash([*self.own, *lookup.leaves()])
            for inner in inner_rankings(loss):
                tiled = partial(ranking_loss, inner, ids)
                stack.enter_context(patched(inner, "compute_loss_from_embeddings", tiled))
            stack.enter_context(_alone(setting.peers, setting.seed, self._device))
            stack.enter_context(lookup.installed())
            value = setting.call(lookup.features(), labels)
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

    def _check_ranks_agree(self, value: Tensor) -> None:
        peers = self._setting.peers
        numbers = {"value": value.nan_to_num(0, 0, 0)}
        values = handshake(peers, "the loss", numbers=numbers, device=value.device)["value"]
        if max(values) - min(values) > _RANKS_TOLERANCE * max(1e-3, *map(abs, values)):
            raise ValueError(
                f"{type(self._loss[0]).__name__} gave the ranks values from {min(values):.6g} to "
                f"{max(values):.6g} for the same rows. Each has the whole window, so let it depend "
                "on no rank's number, and draw only from the global generators."
            )

    @torch.no_grad()
    def _of_teachers(self) -> dict[str, list[Tensor]]:
        parts: dict[str, list[Tensor]] = {}
        for name, call in self._calls.items():
            if call.model:
                real = [MiniBatch(x, count_rows(x)) for x in self._columns[call.column].untrimmed()]
                for x in real or [MiniBatch(self._source.sample_of(call.column), 0)]:
                    features = x.features | dict(call.changes)
                    x = replace(x, features=features, name=name, keywords=dict(call.keywords))
                    output = x.run(self._models[call.model][0])
                    for key, rows in self._taken(output, x, call.model).items():
                        parts.setdefault(key, []).append(rows)
        return parts

    def _gather(self, parts: dict[str, list[Tensor]]) -> tuple[list[Features], dict[str, Tensor]]:
        """The features and the outputs of all ranks, in the order that one process would have."""
        source, peers, padding = self._source, self._setting.peers, self._padding
        self._order = _interleaved(source.counts)
        tokens = [_tokens(x, source.sample_of(at), padding) for at, x in enumerate(self._columns)]
        own = [{n: max(x.shape[1] for x in xs) for n, xs in y.items()} for y in tokens]
        own.append({n: max(x.shape[1] for x in xs) for n, xs in parts.items() if xs[0].ndim > 1})
        *of_columns, of_outputs = (
            {
                name: max(x[name] for x in ranks)
                for name in ranks[0]
                if all(name in x for x in ranks)
            }
            for ranks in zip(*gather_objects(peers, own, self._device), strict=True)
        )

        def whole(x: Tensor) -> Tensor:
            return all_gather(x, peers.group or "local", grad="local")[self._order]

        features = []
        for at, (column, widths) in enumerate(zip(tokens, of_columns, strict=True)):
            joined = {n: whole(padding.join(n, column[n], widths[n])) for n in sorted(widths)}
            features.append(_in_place_of(source.sample_of(at), joined))
        outputs = {}
        for name in sorted(parts):
            call, key = self._calls[name.split("/")[0]], name.split("/", 1)[1]
            width = of_outputs.get(name, 0)
            if key in _TOKENS:
                width = max(width, of_columns[call.column].get("attention_mask", 0))
            x = padding.join(key, parts[name], width)
            outputs[name] = whole(
                x if call.model else x[self._columns[call.column].order.argsort()]
            )
        labels = source.labels()
        self._labels = None if labels is None else whole(labels)
        self._ids = None
        if self._setting.masks_repeats and inner_rankings(self._loss[0]):
            self._ids = whole(torch.stack(source.ids(), 1))
        return features, outputs


@dataclass
class _WithLayers(MiniBatch):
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


def _has_rows(x: Any, rows: int, is_packed: bool) -> bool:
    return isinstance(x, Tensor) and x.shape[:1] == (rows,) and not (is_packed and x.ndim > 2)


def _tokens(column: Column, sample: Features, padding: Padding) -> dict[str, list[Tensor]]:
    parts = [padded_tokens(x, padding) for x in column.parts]
    parts = parts or [{name: x[:0] for name, x in padded_tokens(sample, padding).items()}]
    return {n: [x[n] for x in parts] for n in parts[0] if all(n in x for x in parts)}


def _in_place_of(sample: Features, tokens: dict[str, Tensor]) -> Features:
    """Media are too large to gather, and the numbers that lay them out mean nothing without."""
    media = (n for n, x in sample.items() if isinstance(x, Tensor) and x.is_floating_point())
    kept = {name: x for name, x in constants(sample).items() if not name.startswith("max_length_")}
    return kept | {name: Absent(NeedsModel(f"reads {name}")) for name in media} | tokens


def _interleaved(counts: Sequence[Sequence[int]]) -> Tensor:
    """Takes rows that lie rank by rank to the order in which their batches were dealt."""
    turns = [turn for rows in counts for turn, count in enumerate(rows) for _ in range(count)]
    return torch.tensor(turns, device="cpu").argsort(stable=True)


def _as_leaf(x: Tensor) -> Tensor:
    # The loss's backward has no loss scale, without which float16 would underflow.
    leaf = x.detach().float() if x.dtype == torch.float16 else x.detach()
    return leaf.requires_grad_(x.requires_grad)


@contextmanager
def _alone(peers: Peers, seed: int, device: torch.device) -> Iterator[None]:
    """All ranks draw the same numbers in the block, and none has reason to communicate."""
    generators, before = RandomState([device]), collectives_so_far(peers.group)
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    try:
        with gathered_over(peers), private.as_one_process():
            yield
    except Exception:
        if collectives_so_far(peers.group) == before:
            raise
    finally:
        generators.restore()
    if collectives_so_far(peers.group) != before:
        raise NeedsModel("communicates with other ranks by itself")
