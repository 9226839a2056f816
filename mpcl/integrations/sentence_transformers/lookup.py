"""Stands in for the model while a loss runs: its calls are answered from embeddings already made.

Each row of the loss's features carries its number, which survives copying and slicing. A call that
the answers do not cover ends the attempt. Either the next one can prepare it, or the loss needs
the model itself.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mpcl.integrations.sentence_transformers import private
from mpcl.integrations.sentence_transformers.features import Features
from mpcl.step import patched
from mpcl.step import private as torch_private

# Each row's column and place in the window, on the host.
_ROWS = "mpcl_rows"
# The embeddings that the earlier layers would give, as [rows, layers, width].
LAYERS = "layer embeddings"
_HIDDEN_STATES = "all_layer_embeddings"
_Constants = tuple[tuple[str, Any], ...]


class Call(NamedTuple):
    """One forward on a column. Model 0 is the one that learns, and the others are teachers."""

    model: int
    column: int
    keywords: _Constants = ()
    # What the loss has set in the features, such as a task.
    changes: _Constants = ()
    # Counts equal calls, each of which has its own dropout.
    view: int = 0


class Answer(NamedTuple):
    """The outputs of a call for the whole window."""

    tensors: dict[str, Tensor]
    # Every output's name, and whether it is a tensor with a row for each text. None if it is None.
    has_rows: Mapping[str, bool | None]


# These are no `Exception`, so that a loss's own handlers let them pass.
class NeedsModel(BaseException):
    """Its message completes "the loss ..."."""


class NeedsOutput(BaseException):
    """Its arguments are the model's number and the output's name."""


class NeedsCall(BaseException):
    """Its argument is the call."""


class Absent:
    """In place of a tensor that was not gathered. Any use of it raises."""

    def __init__(self, error: BaseException, call: Call | None = None) -> None:
        self._error, self.call = error, call

    def _raise(self, *_: Any, **__: Any) -> NoReturn:
        raise self._error

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._raise()

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        leaves = torch_private.pytree.tree_leaves((args, kwargs))
        next(x for x in leaves if isinstance(x, Absent))._raise()

    __getitem__ = __iter__ = __len__ = __bool__ = __neg__ = __abs__ = __pow__ = _raise
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __lt__ = __gt__ = _raise
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __le__ = __ge__ = _raise


class Lookup:
    """One run of a loss.

    Args:
        columns: the whole window's features.
        models: each with the wrappers that a loss may hold in its place.
        ask: runs a call on a teacher, given its `forward`.
    """

    def __init__(
        self,
        models: Sequence[Sequence[nn.Module]],
        columns: Sequence[Features],
        rows: int,
        answers: Mapping[Call, Answer],
        ask: Callable[[Call, Any], Answer],
    ) -> None:
        self._models, self._answers, self._rows, self._ask = models, dict(answers), rows, ask
        self._columns = [
            x | {_ROWS: torch.arange(at * rows, (at + 1) * rows, device="cpu")}
            for at, x in enumerate(columns)
        ]
        tensors = (y for x in self._columns for y in x.values() if isinstance(y, Tensor))
        self._versions = {x: torch_private.version(x) for x in tensors}
        self._given: set[Tensor] = set()
        self._uses: dict[Call, Tensor] = defaultdict(lambda: torch.zeros(rows, dtype=torch.int64))
        self._views: dict[tuple[int, Call], int] = {}
        self._settings = _settings(models[0][0])
        # Those that the loss has made of the model that learns.
        self.calls: set[Call] = set()

    def features(self) -> list[Features]:
        return list(map(dict, self._columns))

    def leaves(self) -> list[Tensor]:
        return [y for x in self._answers.values() for y in x.tensors.values() if y.requires_grad]

    @contextmanager
    def installed(self) -> Iterator[None]:
        inner = set(list(self._models[0][0].modules())[1:])
        teachers = {x for model, *_ in self._models[1:] for x in model.modules()}

        def refuse(module: nn.Module, _: Any) -> None:
            if module in inner and module not in teachers:
                raise NeedsModel(f"calls the model's {type(module).__name__}")
            if module in inner or (isinstance(module, PreTrainedModel) and _learns(module)):
                raise NeedsModel(f"trains a {type(module).__name__} of its own")

        with ExitStack() as stack:
            for number, holders in enumerate(self._models):
                forward = torch.compiler.disable(partial(self._forward, number, holders[0].forward))
                for holder in holders:
                    stack.enter_context(patched(holder, "forward", forward))
                    # The engine's hooks would gather and reduce, and a user's have run.
                    stack.enter_context(torch_private.calling_forward_alone(holder))
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(refuse))
            yield

    def _forward(self, number: int, original: Any, input: Features, **keywords: Any) -> Features:
        try:
            return self._answer(number, original, input, keywords)
        except NeedsModel:
            if not number or _learns(self._models[number][0]):
                raise
        return original(input, **keywords)  # a teacher, on inputs that the loss has made

    def _answer(self, number: int, original: Any, features: Features, keywords: Any) -> Features:
        model: Any = self._models[number][0]
        if number and _learns(model):
            raise NeedsModel("trains a second model")
        choice = model[0].forward if isinstance(model[0].forward, private.LayerChoice) else None
        if choice and choice.layer_idx is not None:
            return self._of_layer(features, choice.layer_idx)
        call, index = self._identify(number, features, keywords)
        if number and call not in self._answers:
            self._answers[call] = self._ask(call, original)
        elif not number and call not in self.calls:
            if _settings(model) != self._settings:
                raise NeedsModel("changes the model between its calls")
            if call not in self._answers:
                raise NeedsCall(call)  # at once, before the loss does what it would do with it
            self.calls.add(call)
        answer = self._answers[call]
        if choice:
            if LAYERS not in answer.tensors:
                raise NeedsOutput(number, LAYERS)
            choice.num_layers = answer.tensors[LAYERS].shape[1] + 1
        found: Features = {name: x[index] for name, x in answer.tensors.items() if name != LAYERS}
        self._given.update(found.values())
        for name in answer.has_rows.keys() - found.keys() - self._columns[call.column].keys():
            has_rows = answer.has_rows[name]
            error = NeedsOutput(number, name) if has_rows else NeedsModel(f"reads {name}")
            found[name] = None if has_rows is None else Absent(error, call)
        features.update(found)  # as the model does
        return features

    def _of_layer(self, features: Features, layer: int) -> Features:
        call = features[_HIDDEN_STATES].call
        embeddings = self._answers[call].tensors[LAYERS][features[_ROWS].cpu() % self._rows, layer]
        tokens = Absent(NeedsModel("reads the tokens of the model's layers"))
        return features | {"sentence_embedding": embeddings, "token_embeddings": tokens}

    def _identify(self, number: int, features: Features, keywords: Any) -> tuple[Call, Tensor]:
        rows = features.get(_ROWS) if isinstance(features, Mapping) else None
        if rows is None or len(columns := (rows // self._rows).unique()) != 1:
            raise NeedsModel("embeds other inputs than the data set's columns")
        at, index = int(columns), rows.cpu() % self._rows
        changes = self._changes(features, self._columns[at], index)
        call = Call(number, at, _constants(keywords), _constants(changes))
        # A cached loss repeats a call after it has put the generator back, to get the same dropout.
        draw = int(torch.randint(2**62, (), device="cpu")), call
        if draw not in self._views:
            self._views[draw] = int(self._uses[call][index].max())
            self._uses[call][index] = self._views[draw] + 1
        return call._replace(view=self._views[draw]), index

    def _changes(self, features: Features, column: Features, index: Tensor) -> Features:
        """The constants that differ from the column's. Raises if anything else does."""
        outputs = {name for x in self._answers.values() for name in x.has_rows} - column.keys()
        changes: Features = {}
        for name in (features.keys() | column.keys()) - outputs - {_ROWS}:
            x, own = features.get(name), column.get(name)
            if isinstance(x, Tensor) and x in self._given:
                continue
            if isinstance(own, Tensor):
                is_same = self._is_rows_of(x, name, column, index, features[_ROWS] is column[_ROWS])
            else:
                is_same = x is own or not (isinstance(x, Tensor) or isinstance(own, Absent))
                changes |= {name: x} if is_same and x is not own and x != own else {}
            if not is_same or name not in features:
                raise NeedsModel(f"changes the model's input {name}")
        return changes

    def _is_rows_of(
        self, x: Any, name: str, column: Features, index: Tensor, is_whole: bool
    ) -> bool:
        """Perhaps without the padding at their end."""
        own = column[name]
        if torch_private.version(own) != self._versions[own]:
            return False
        if x is own and is_whole:
            return True
        if not isinstance(x, Tensor) or x.ndim != own.ndim:
            return False
        if x.ndim == 1:
            return torch.equal(x.to(own.device), own[index])
        rows, width = own[index], x.shape[1]
        is_cut = name == "attention_mask" and rows[:, width:].any()
        return not is_cut and torch.equal(x.to(rows.device), rows[:, :width])


def _constants(given: Mapping[str, Any]) -> _Constants:
    if names := [n for n, x in given.items() if not isinstance(x, str | int | float | None)]:
        raise NeedsModel(f"passes the model {names[0]}")
    return tuple(sorted(given.items()))


def _learns(model: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())


def _settings(model: nn.Module) -> list[Any]:
    """Differs once a loss has switched a mode or an adapter, added a hook or written a weight."""
    found: list[Any] = [model.training, *map(torch_private.version, model.parameters())]
    for module in list(model.modules())[1:]:
        forward = module.forward
        found.append(
            forward.original_forward if isinstance(forward, private.LayerChoice) else forward
        )
        found += map(len, torch_private.registries(module))
        found += (
            x if isinstance(x, str | int | float) else id(x)
            for name, x in vars(module).items()
            if name != "forward"
        )
    return found
