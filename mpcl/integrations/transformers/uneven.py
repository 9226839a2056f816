"""Weighs a function's value by each rank's rows, in a short batch where ranks hold unequally many.

The step takes the mean of the ranks' values. For a function that is a mean over its own rank's
rows, that is the whole batch's only if they are equally many, and a rank of filler has none.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from mpcl.comm import global_mean, handshake, resolve
from mpcl.losses.common.base import Loss, watching
from mpcl.step import LossLike, Objective, patched
from mpcl.step.output import tensors_of
from mpcl.step.replay import rounding
from mpcl.step.whole_batch import WholeBatch

_REFUSAL = (
    "in this short batch the ranks hold {rows} rows and the loss's value differs between them, "
    "and mpcl cannot tell what the whole batch's is. Use mpcl.whole_batch(fn, gather=True), or "
    "reduce over all ranks' rows with mpcl.global_mean, or set dataloader_drop_last=True."
)


@contextmanager
def weighed_by_rows(loss: LossLike, is_audited: bool) -> Iterator[LossLike]:
    """Yields the loss to use. All ranks enter it together.

    Args:
        is_audited: whether a step has seen the function, and so would have refused any whose
            value differs between ranks but is no plain mean.
    """
    objective = Objective(loss)
    spec, is_mean = objective.spec, is_audited or objective.is_trusted
    if objective.is_built_in or (isinstance(spec, WholeBatch) and spec.gather):
        yield loss
    elif isinstance(module := spec or loss, nn.Module):
        with patched(module, "forward", partial(_weighed, module.forward, spec, is_mean)):
            yield loss
    else:
        yield update_wrapper(partial(_weighed, loss, None, is_mean), loss)


def _weighed(function: Any, spec: Loss | None, is_mean: bool, /, *args: Any, **kwargs: Any) -> Any:
    used: list[object] = []
    averaged: list[object] = []

    def with_true_adjoint(module: nn.Module, _: Any, value: Any) -> Any:
        """An mpcl loss's backward takes its weight to be the same on all ranks."""
        if not isinstance(module, Loss) or isinstance(module, WholeBatch):
            return None
        averaged.extend(module.modules())
        return global_mean(value, module.options["group"])

    with register_module_forward_hook(with_true_adjoint), watching(used.append):
        value = function(*args, **kwargs)
    if not isinstance(value, Tensor) or value.numel() != 1:
        return value  # for the step to refuse

    rows = _rows(spec, args, kwargs)
    numbers: Any = {"rows": rows, "value": value.detach().reshape(())}
    table = handshake(resolve(None), "the loss", numbers=numbers, device=value.device)
    counts, values = table["rows"], table["value"]
    tolerance = rounding(value, ())
    if len(set(counts)) == 1 or all(math.isclose(x, values[0], rel_tol=tolerance) for x in values):
        return value
    has_overflowed = any(n and not math.isfinite(x) for n, x in zip(counts, values, strict=True))
    is_opaque = any(isinstance(x, Loss) and x not in averaged for x in used)
    if torch.is_grad_enabled() and not has_overflowed and (is_opaque or not is_mean):
        raise ValueError(_REFUSAL.format(rows=[int(n) for n in counts]))
    return global_mean(value.reshape(1).expand(rows))


def _rows(spec: Loss | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Those of the first argument that has any. A plain callable gets lists of microbatches."""
    if spec is None:
        return sum(len(x) for x in tensors_of([*args, *kwargs.values()][0]) if x.ndim)
    arguments = dict(zip(spec.positional, args, strict=False)) | kwargs
    tensors = tensors_of([x for name, x in arguments.items() if name not in spec.shared])
    return next((len(x) for x in tensors if x.ndim), 0)
