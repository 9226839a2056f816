"""Makes every rank reduce the same gradients in the same order, under ZeRO stages 1 and 2.

DeepSpeed packs gradients into buckets as they come and skips those that are missing. Ranks that
ran different branches would add up different parameters.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from mpcl.comm import resolve
from mpcl.integrations.deepspeed import private
from mpcl.step import Faults, patched
from mpcl.step.replicas import InOrder, highest

# Each engine's parameters, in the order in which its first step's backward reached them.
_orders: WeakKeyDictionary[DeepSpeedEngine, list[Tensor]] = WeakKeyDictionary()


def fill_missing_gradients(engine: DeepSpeedEngine) -> None:
    """For stage 1, which reduces in the parameters' order once backward has ended."""
    if hasattr(engine.optimizer, "get_gradient_for_reduction"):
        for parameter in _groups(engine.optimizer):
            _fill(engine.optimizer, parameter)


def drop_gradients(engine: DeepSpeedEngine) -> None:
    """As after an overflow: `zero_grad` leaves what stages 1 and 2 have already reduced."""
    optimizer = engine.optimizer
    engine.module.zero_grad()  # stage 3's fails on a gradient on the CPU
    optimizer.zero_grad()
    if hasattr(optimizer, "all_grad_tensors"):
        private.drop_reduced_gradients(optimizer)


class OrderedReduction:
    """For stage 2, which reduces during backward. A gradient waits only for those before it."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._engine, self._groups = engine, _groups(engine.optimizer)
        # Some may have been frozen or unfrozen since the first step.
        order = dict.fromkeys([*_orders.get(engine, ()), *reversed(self._groups)])
        self._order = [parameter for parameter in order if parameter in self._groups]
        self._reached: dict[Tensor, None] = {}

    @contextmanager
    def in_order(self, faults: Faults) -> Iterator[None]:
        """Surrounds one backward."""
        optimizer = self._engine.optimizer
        reduce = optimizer.reduce_ready_partitions_and_remove_grads
        epilogue = optimizer.overlapping_partition_gradients_reduce_epilogue

        def start(parameter: Tensor) -> None:
            _fill(optimizer, parameter)
            reduce(parameter, self._groups[parameter])

        order = InOrder(self._order, start)

        def ready(parameter: Tensor, _: int) -> None:
            if parameter in order.ready:
                faults.record(ValueError(_TWICE))
            elif getattr(parameter, "ds_grad_is_ready", True):  # false within a tiled layer
                order.mark_ready(parameter)

        def flush() -> None:
            optimizer.setup_buckets()
            order.flush()
            epilogue()

        with (
            patched(optimizer, "reduce_ready_partitions_and_remove_grads", ready),
            patched(optimizer, "overlapping_partition_gradients_reduce_epilogue", flush),
        ):
            yield
        self._reached |= order.ready

    def learn_order(self) -> None:
        """After the first step, as DDP does. Unused parameters go last, and hold nothing up."""
        if self._engine not in _orders:
            places = {parameter: place for place, parameter in enumerate(self._reached)}
            peers = resolve(self._engine.data_parallel_group)
            own = [places.get(parameter, -1) for parameter in self._order]
            latest = highest(peers, own, self._engine.device)
            ranked = sorted(range(len(own)), key=lambda i: (latest[i] < 0, latest[i]))
            _orders[self._engine] = [self._order[i] for i in ranked]


_TWICE = (
    "a parameter got its gradient in several pieces, as a shared layer does under reentrant "
    "checkpointing, and ZeRO stage 2 reduces only the first. Pass use_reentrant=False."
)


def _groups(optimizer: Any) -> dict[Tensor, int]:
    groups = enumerate(optimizer.bit16_groups)
    return {p: index for index, group in groups for p in group if p.requires_grad}


def _fill(optimizer: Any, parameter: Tensor) -> None:
    if optimizer.get_gradient_for_reduction(parameter) is None:
        parameter.grad = torch.zeros_like(parameter)
        if optimizer.use_grad_accum_attribute:
            private.accumulate_gradient(optimizer, parameter)
