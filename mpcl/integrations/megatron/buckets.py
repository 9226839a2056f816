"""Keeps DDP's overlapped gathers and reductions working over two runs of a schedule.

Megatron starts a bucket's reduction when that microbatch has reached all its parameters. With
towers apart or a skipped branch it never would, or would in another order on each rank.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from torch import Tensor, nn

from mpcl.step import patched
from mpcl.step.replicas import InOrder


@contextmanager
def reducing_in_order(
    parts: Sequence[nn.Module], config: Any, before_finalize: Callable[[], None]
) -> Iterator[None]:
    # Backward finishes the last virtual stage first.
    found = (m for part in reversed(parts) for m in part.modules())
    ddps = [m for m in found if isinstance(m, DistributedDataParallel)]
    ddps = [ddp for ddp in ddps if ddp.ddp_config.overlap_grad_reduce]
    finalize = config.finalize_model_grads_func
    with ExitStack() as stack:
        for kind in ("bucket_groups", "expert_parallel_bucket_groups"):
            stack.enter_context(_ordering({x: ddp for ddp in ddps for x in getattr(ddp, kind)}))

        def flush_and_finalize(*args: Any, **kwargs: Any) -> None:
            stack.close()
            before_finalize()
            finalize(*args, **kwargs)

        with patched(config, "finalize_model_grads_func", finalize and flush_and_finalize):
            yield


@contextmanager
def prefetching(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Under `align_param_gather` the schedule starts the gathers, but not when it is forward-only.
    Without it, DDP starts each bucket's as it finishes the one before.
    """
    with ExitStack() as stack:
        for ddp in (x for x in parts if isinstance(x, DistributedDataParallel)):
            stack.enter_context(patched(ddp.ddp_config, "align_param_gather", False))
        yield


def own_gradients(parts: Sequence[nn.Module]) -> list[Tensor]:
    """All that this rank's optimizer may read."""
    found = (getattr(p, "main_grad", p.grad) for part in parts for p in part.parameters())
    return [x for x in found if x is not None]


def replicated_gradients(parts: Sequence[nn.Module]) -> dict[str, Tensor | None]:
    """Those that the schedule has reduced whole. The distributed optimizer's are shards."""
    found = _replicated(parts, unless="use_distributed_optimizer")
    return {name: p.main_grad for name, p in found.items()}


def replicated_weights(parts: Sequence[nn.Module]) -> dict[str, Tensor]:
    """Those that are whole before forward, which otherwise gathers them."""
    return _replicated(parts, unless="overlap_param_gather")


def _replicated(parts: Sequence[nn.Module], unless: str) -> dict[str, Any]:
    ddps = [x for x in parts if isinstance(x, DistributedDataParallel)]
    return {
        f"part {index}." * (len(parts) > 1) + name: p
        for index, ddp in enumerate(ddps)
        if not getattr(ddp.ddp_config, unless)
        for name, p in ddp.module.named_parameters()
        if hasattr(p, "main_grad") and getattr(p, "allreduce", True)  # which experts lack
    }


@contextmanager
def _ordering(owners: dict[Any, Any]) -> Iterator[None]:
    """`owners` holds each group of buckets, and its DDP."""
    starts = {group: group.start_grad_sync for group in owners}
    requests: dict[Any, tuple[Any, Any]] = {}

    def start(group: Any) -> None:
        if group in requests:
            args, kwargs = requests[group]
            starts[group](*args, **kwargs)
        elif not group.is_first_batch:  # then `finish_grad_sync` starts it
            starts[group](force_all_reduce=owners[group].force_all_reduce)

    order = InOrder(list(owners), start)

    def request(group: Any) -> Callable[..., None]:
        def start_grad_sync(*args: Any, **kwargs: Any) -> None:
            requests[group] = args, kwargs
            order.mark_ready(group)

        return start_grad_sync

    with ExitStack() as stack:
        for group in owners:
            stack.enter_context(patched(group, "start_grad_sync", request(group)))
        yield
    order.flush()
    for group in owners:
        # The first step's counts say what later ones wait for, and must hold every parameter.
        counts = group.per_param_grad_ready_counts
        if group.is_first_batch and (counts or group not in requests):
            counts.update({parameter: 1 for parameter in group.params if parameter not in counts})
