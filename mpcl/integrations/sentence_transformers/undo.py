"""Puts back what an unfinished call of a loss has changed, in it and in whatever it holds."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

# Their objects are an engine's or a table, and no loss keeps its state in them.
_LIBRARIES = {"accelerate", "datasets", "deepspeed", "logging", "mpcl", "sentence_transformers"}
_LIBRARIES |= {"builtins", "threading", "tokenizers", "torch", "transformers"}
_CONTAINERS = dict, list, set, deque, defaultdict, OrderedDict, Counter
_MOST_ITEMS, _DEPTH = 4096, 6


def undoing(roots: Iterable[Any], model: nn.Module, with_weights: bool) -> Callable[[], None]:
    """The model's tensors are not copied, nor without `with_weights` any parameter."""
    steps: list[Callable[[], object]] = []
    seen = {id(x) for x in model.buffers()}
    of_model = set(model.parameters())

    def note(x: Any, depth: int) -> None:
        if id(x) in seen or depth > _DEPTH:
            return
        seen.add(id(x))
        if isinstance(x, nn.Parameter):
            steps.append(partial(setattr, x, "requires_grad", x.requires_grad))
            if with_weights and x not in of_model:
                steps.append(partial(_write, x, x.detach().to("cpu", copy=True)))
        elif isinstance(x, Tensor):
            steps.append(partial(_write, x, x.detach().clone()))
        elif isinstance(x, dict | list | set | deque | tuple):
            items = list(x.values() if isinstance(x, dict) else x)
            if type(x) in _CONTAINERS:
                steps.append(partial(_refill, x, dict(x) if isinstance(x, dict) else items))
            for item in items if len(items) <= _MOST_ITEMS else ():
                note(item, depth + 1)
        elif isinstance(x, nn.Module):
            note(vars(x), 0)
        elif hasattr(x, "__dict__") and _is_users(x):
            note(vars(x), depth)

    for root in (*roots, model):
        note(vars(root), 0)

    def undo() -> None:
        for step in steps:
            step()

    return undo


def _is_users(x: Any) -> bool:
    is_code = isinstance(x, type | FunctionType | MethodType | ModuleType)
    return not is_code and type(x).__module__.partition(".")[0] not in _LIBRARIES


def _write(x: Tensor, old: Tensor) -> None:
    if x.shape != old.shape:
        x.data = old.to(x.device)
    elif 0 not in x.stride():
        x.data.copy_(old)


def _refill(container: Any, old: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(old)
