"""The private names of `torch.distributed.pipelining`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.pipelining import schedules

from mpcl.extras import require
from mpcl.step import patched

SCHEDULE_NAMES = "_has_backward _loss_fn _n_microbatches _split_inputs"
STAGE_NAMES = """
    _compute_outputs _stage_meta backward_maybe_with_nosync forward_maybe_with_nosync
    perform_reduce_grad
"""


def stages_of(schedule: Any) -> list[Any]:
    """This rank's, in the model's order. It refuses what is no schedule that mpcl knows."""
    if schedules._PipelineSchedule not in type(schedule).__mro__:
        raise ValueError(
            f"schedule must be one of torch's schedules; got {type(schedule).__name__}."
        )
    if not hasattr(schedule, "_initialize_pp_stages"):
        raise ValueError(f"this adapter needs torch 2.13 or later; this is {torch.__version__}.")
    require("torch", schedule, f"{SCHEDULE_NAMES} {_initializer(schedule)}")
    stages = [schedule._stage] if _is_single(schedule) else schedule._stages
    for stage in stages:
        require("torch", stage, STAGE_NAMES)
    return sorted(stages, key=lambda stage: stage.stage_index)


def microbatch_count(schedule: Any) -> int:
    return schedule._n_microbatches


def split(schedule: Any, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    return schedule._split_inputs(inputs, kwargs)


def metas(stage: Any) -> Any:
    """The shapes of its `inputs` and `outputs`, and whether each learns."""
    return stage._stage_meta


def initialize(
    schedule: Any, last: Any, args: Any, kwargs: Any, as_loss: Callable[..., Any]
) -> None:
    """The schedule's own first call, which learns the shapes. `as_loss` runs the last stage."""
    with patched(last, "_compute_outputs", as_loss) if last.is_last else ExitStack():
        getattr(schedule, _initializer(schedule))(args, kwargs, torch.zeros(1))


def without_initializing(schedule: Any) -> Any:
    """It would do so again at each change between the passes."""
    return patched(schedule, _initializer(schedule), lambda *_: None)


@contextmanager
def in_mode(schedule: Any, has_backward: bool) -> Iterator[None]:
    # The last stage's output is its surrogate.
    loss_fn = (lambda output, _: output) if has_backward else None
    with (
        patched(schedule, "_loss_fn", loss_fn),
        patched(schedule, "_has_backward", has_backward),
        patched(schedule, "scale_grads", False),
    ):
        yield


def _is_single(schedule: Any) -> bool:
    return isinstance(schedule, schedules.PipelineScheduleSingle)


def _initializer(schedule: Any) -> str:
    return "_initialize_stage" if _is_single(schedule) else "_initialize_stages"
