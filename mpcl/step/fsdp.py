"""Keeps FSDP2's ranks reducing the same parameters, and all of their gradients."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpcl.comm import GroupLike
from mpcl.step.chunks import copying_outputs
from mpcl.step.patch import patched


class Shards:
    """The FSDP2 modules of one step. Each of `units` is a group of parameters gathered together."""

    def __init__(self, model: nn.Module) -> None:
        self.roots = list(_outermost(model))
        self._modules: list[Any] = [m for x in self.roots for m in x.modules() if _is_sharded(m)]
        # Older torch has at most one for each module.
        units = (
            unit
            for state in (module._get_fsdp_state() for module in self._modules)
            for unit in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        )
        self.units: list[Any] = [unit for unit in dict.fromkeys(units) if unit is not None]
        self._parameters = [p for unit in self.units for p in unit.fsdp_params]
        # Parameters that had no gradient, and those of them that were reduced as zeros.
        self._without = {p for p in self._parameters if p.sharded_param.grad is None}
        self._zeroed: set[Any] = set()

    def group(self) -> GroupLike:
        # Experts may be sharded over fewer ranks than hold the batch.
        mesh = max((unit.mesh_info.mesh for unit in self.units), key=lambda mesh: mesh.size())
        if mesh.ndim == 1:
            return mesh.get_group()
        is_world = mesh.size() == dist.get_world_size()
        return dist.group.WORLD if is_world else mesh._flatten().get_group()

    def unused(self) -> list[Tensor]:
        """Parameters that this rank gave no gradient, and FSDP2 zeros or another rank's."""
        return [p.sharded_param for p in self._zeroed & self._without]

    @contextmanager
    def watching(self, note: Callable[[object], None], skip: nn.Module | None) -> Iterator[None]:
        """`note` hears of each unit's forward and backward. `skip` copies its outputs already."""

        def pre_forward(index: int, run: Callable[..., Any], *args: Any) -> Any:
            note(index)
            return run(*args)

        def post_backward(index: int, run: Callable[..., Any], *args: Any) -> Any:
            if self._fill(self.units[index]):
                note(-1 - index)
            return run(*args)

        with ExitStack() as stack:
            for index, unit in enumerate(self.units):
                for name, wrapper in (
                    ("pre_forward", pre_forward),
                    ("post_backward", post_backward),
                ):
                    method = functools.partial(wrapper, index, getattr(unit, name))
                    stack.enter_context(patched(unit, name, method))
            for module in self._modules:
                if module is not skip:
                    stack.enter_context(copying_outputs(module))
            yield

    def reduce_leftovers(self) -> None:
        """A unit that reentrant checkpointing ran twice has reduced only its first gradient."""
        if any(unit.reduce_grads and any(map(_has_grad, unit.fsdp_params)) for unit in self.units):
            for root in self.roots:
                root._get_fsdp_state()._root_post_backward_final_callback()  # type: ignore[operator]

    def abandon(self) -> None:
        # Left whole, a module would hide its sharded gradients from `zero_grad`.
        for unit in self.units:
            unit.reshard()

    def _fill(self, unit: Any) -> bool:
        """FSDP2 reduces only what has a gradient, which a skipped branch makes differ by rank."""
        used = {p for p in unit.fsdp_params if _has_grad(p)}
        if not (used or unit._training_state.name == "PRE_BACKWARD"):
            return False
        self._without -= used
        for p in unit.fsdp_params:
            if p not in used and p.sharded_param.requires_grad:
                p.unsharded_param.grad = torch.zeros_like(p.unsharded_param)
                self._zeroed.add(p)
        return True


def _has_grad(parameter: Any) -> bool:
    whole = getattr(parameter, "_unsharded_param", None)
    return whole is not None and not (
        whole.grad is None and parameter.unsharded_accumulated_grad is None
    )


def _is_sharded(module: nn.Module) -> bool:
    # A program that uses FSDP has imported it, and the others need not wait for that.
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return False
    if isinstance(module, fsdp.FullyShardedDataParallel):
        raise ValueError(
            "cached_backward does not support FullyShardedDataParallel. "
            "Shard the model with torch.distributed.fsdp.fully_shard."
        )
    return isinstance(module, fsdp.FSDPModule)


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    if _is_sharded(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)
