"""torch's private names, and those that differ between its versions.

The rest of the step uses only what torch documents.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._C import _autograd
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mpcl.extras import require
from mpcl.step.patch import patched

__all__ = ["pytree"]

outside_compilation = torch._disable_dynamo
assert_on_device = torch._assert_async
# Its number, or -1 outside any.
current_backward = torch._C._current_graph_task_id
# torch 2.8 shows a saved tensor only by unpacking it, which would rerun a checkpoint.
SHOWS_SAVED_TENSORS = hasattr(_autograd.SavedTensor, "data")
# What nn.Module itself keeps in an instance's dict.
MODULE_FIELDS = frozenset(vars(nn.Module()))


# Tensors and modules


def version(x: Tensor) -> int:
    return x._version


def set_versions(tensors: Sequence[Tensor], versions: Sequence[int]) -> None:
    _autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


class Collectives(TorchDispatchMode):
    """Notes whether its block communicates, through mpcl or not."""

    ran = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ran |= "c10d" in func.namespace
        return func(*args, **kwargs or {})


def base(x: Tensor) -> Tensor:
    """What `x` is a view of, or itself."""
    return x if x._base is None else x._base


def local(x: Tensor) -> Tensor:
    """This rank's part of a DTensor, or `x` itself."""
    return getattr(x, "_local_tensor", x)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(tuple(targets), tuple(sources))


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def calling_forward_alone(module: nn.Module) -> Any:
    """A context in which a call of the module skips its hooks and its compiled code."""
    return patched(module, "_compiled_call_impl", lambda *x, **y: module.forward(*x, **y))


def collectives_so_far(group: Any) -> int:
    """Those that anyone has started in a process group."""
    return 0 if group is None else group._get_sequence_number_for_group()


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Those that are set. A copy, as ZeRO 3 gathers whatever is looked up in the original."""
    return {name: x for name, x in module._parameters.items() if x is not None}


def members(module: nn.Module, parameters: bool) -> tuple[Any, ...]:
    """Where it keeps the attributes that are not in its own dict."""
    return module._buffers, module._modules, *[module._parameters] * parameters


def registries(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    """What grows when a forward sets the module up."""
    return module._modules, module._parameters, module._forward_hooks, module._forward_pre_hooks


def own_forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def forward_hooks(module: nn.Module) -> list[Any]:
    """All that run before or after its forward, the global ones too."""
    everyones = nn.modules.module
    tables = everyones._global_forward_hooks, everyones._global_forward_pre_hooks
    return [*own_forward_hooks(module), *(hook for table in tables for hook in table.values())]


def forget_parametrized_weights() -> None:
    parametrize._cache.clear()


@contextmanager
def without_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Those of `Tensor.register_hook`."""
    saved = [(hooks, dict(hooks)) for x in tensors if (hooks := x._backward_hooks)]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in saved:
            hooks.update(entries)


# Autograd's nodes


def next_node_number() -> int:
    return _autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def result_dtypes(node: Any) -> list[torch.dtype]:
    return [result.dtype for result in node._input_metadata]


def saved_by(node: Any) -> Iterator[Any]:
    """The node's `SavedTensor`s."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        saved = getattr(node, name)
        yield from saved if isinstance(saved, tuple | list) else [saved]


@functools.lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The innermost pair that is in force."""
    return _autograd._top_saved_tensors_default_hooks(False)


def mesh_group(mesh: Any) -> Any:
    """One group of all the mesh's ranks."""
    return mesh._flatten().get_group()


# DDP

DDP_NAMES = "_comm_hooks _module_parameters _post_forward _pre_forward"
REDUCER_NAMES = "_check_reducer_finalized _get_zeros_like_grad_buckets _reset_state"
_in_buckets: WeakKeyDictionary[DistributedDataParallel, list[Tensor]] = WeakKeyDictionary()


def is_composable_ddp(module: nn.Module) -> bool:
    composable = sys.modules.get("torch.distributed._composable.replicate")
    return composable is not None and isinstance(module, composable.DDP)


def ddp_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """What its reducer waits for: those that learned when it was made, whatever they do now."""
    if ddp not in _in_buckets:
        require("torch", ddp, DDP_NAMES)
        require("torch", ddp.reducer, REDUCER_NAMES)
        tables = (x for x in ddp.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
        if any(x.sparse for x in tables):  # whose buckets it cannot show
            held = {p for p in ddp._module_parameters if p.requires_grad}
        else:
            held = {p for x in ddp.reducer._get_zeros_like_grad_buckets() for p in x.parameters()}
        _in_buckets[ddp] = [p for p in ddp.parameters() if p in held]
    return _in_buckets[ddp]


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._comm_hooks)


def has_recorded_graph(ddp: DistributedDataParallel) -> bool:
    require("torch", ddp, "_static_graph_delay_allreduce_enqueued")
    return ddp._static_graph_delay_allreduce_enqueued


def ddp_before_forward(ddp: DistributedDataParallel) -> None:
    ddp._pre_forward(torch.empty(0))


def ddp_after_forward(ddp: DistributedDataParallel, output: Tensor) -> Tensor:
    return ddp._post_forward(output)


def check_reduced(ddp: DistributedDataParallel) -> None:
    ddp.reducer._check_reducer_finalized()


def reset_reducer(ddp: DistributedDataParallel) -> None:
    ddp.reducer._reset_state()


# FSDP2. A unit is an `FSDPParamGroup`, and its `fsdp_params` each pair a shard with a whole.

STATE_NAMES = "_pre_backward _root_post_backward_final_callback"
UNIT_NAMES = """
    _post_forward_indices _record_post_forward _training_state comm_ctx device fsdp_params
    gradient_divide_factor is_sharded mesh_info mp_policy post_backward pre_forward reduce_grads
    reshard reshard_after_backward
"""


def fsdp_units(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    require("torch", state, STATE_NAMES)
    # torch 2.8 has at most one for each module.
    found = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else None
    units = [x for x in ([state._fsdp_param_group] if found is None else found) if x is not None]
    for unit in units:
        require("torch", unit, UNIT_NAMES)
    return units


def whole_parameter(parameter: Any) -> Tensor | None:
    """None before its first forward."""
    return getattr(parameter, "_unsharded_param", None)


def has_begun_backward(unit: Any) -> bool:
    return unit._training_state.name == "PRE_BACKWARD"


def fsdp_backward_hook(root: Any) -> Callable[[Tensor], Tensor]:
    """What FSDP2 puts on a module's outputs."""
    return root._get_fsdp_state()._pre_backward


def take_forward_order(unit: Any) -> list[Any]:
    """The units that have run forward, by which backward prefetches. FSDP2 forgets them."""
    order = list(getattr(unit.comm_ctx, "post_forward_order", ()))  # unset before the first forward
    for each in order:
        each.comm_ctx.post_forward_order.clear()
        each._post_forward_indices.clear()
    return order


def repeat_forward_order(order: Sequence[Any]) -> None:
    for unit in order:
        unit._record_post_forward()


def finish_fsdp_backward(root: Any) -> None:
    root._get_fsdp_state()._root_post_backward_final_callback()
