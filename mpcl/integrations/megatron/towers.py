"""A Megatron model as one of several towers, each on ranks of its own."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace, merge
from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedObject
from megatron.core.dist_checkpointing.utils import extract_nonpersistent, extract_sharded_base
from megatron.core.process_groups_config import ProcessGroupCollection

from mpcl.integrations.megatron import private
from mpcl.step.towers import SeparateTowers
from mpcl.validation import one_of, whole

# From the slowest to the fastest, as in Megatron's default order.
_AXES = ("pp", "dp", "cp", "tp")
# The axes that each group spans. There is no expert parallelism.
_SPANS = {
    "tp": "tp expt_tp tp_ep",
    "cp": "cp",
    "pp": "pp",
    "dp": "dp",
    "": "ep",
    "cp tp": "tp_cp",
    "pp tp": "mp tp_ep_pp",
    "dp cp": "dp_cp expt_dp intra_dp_cp intra_expt_dp",
    "dp cp tp": "tp_dp_cp",
    "pp dp cp tp": "intra_dist_opt",
}


def tower_groups(**towers: Mapping[str, int]) -> tuple[str, ProcessGroupCollection]:
    """Deal the world's ranks to the towers, in order.

    It takes the place of `initialize_model_parallel`, and every rank calls it.

    Args:
        **towers: For each tower's name, a dict of its sizes along the axes `"tp"`, `"cp"`, `"dp"`
            and `"pp"`. An axis that you leave out has the size 1. Together the towers must take all
            ranks.

    Returns:
        The name of this rank's tower, and its process groups.

    Examples:
        ```python
        name, groups = tower_groups(image={"tp": 2, "pp": 2}, text={"dp": 2})  # on six ranks
        ```
    """
    shapes = {}
    for name, sizes in towers.items():
        for axis, size in sizes.items():
            whole(f"{name}'s {one_of('an axis', axis, _AXES)}", size, 1)
        shapes[name] = [sizes.get(axis, 1) for axis in _AXES]
    if (total := sum(map(math.prod, shapes.values()))) != dist.get_world_size():
        raise ValueError(f"the towers take {total} ranks, but the job has {dist.get_world_size()}.")
    counts = list(map(math.prod, shapes.values()))
    ranks = torch.arange(total, device="cpu").split(counts)
    grids = {name: x.view(shapes[name]) for name, x in zip(shapes, ranks, strict=True)}
    members = {
        names: [x for grid in grids.values() for x in _along(grid, span.split())]
        for span, names in _SPANS.items()
    }
    # A tied output layer, as a captioner's, is kept equal to the first stage's embedding.
    members["embd"] = [sorted({stages[0], stages[-1]}) for stages in members["pp"]]
    members["pos_embd"] = [stages[:1] for stages in members["pp"]]
    groups: dict[str, Any] = {}
    made: dict[str, Any] = {}
    for names, lists in members.items():
        if repr(lists) not in made:
            made[repr(lists)], _ = dist.new_subgroups_by_enumeration(lists)
        groups |= dict.fromkeys(names.split(), made[repr(lists)])
    private.make_memory_buffer()
    own = next(name for name, grid in grids.items() if dist.get_rank() in grid)
    return own, ProcessGroupCollection(**groups)


def clipping_together(optimizer: Any, towers: SeparateTowers) -> AbstractContextManager[None]:
    """A context in which `optimizer.step()` clips by the norm of all towers, and returns that norm.

    Args:
        optimizer: What `get_megatron_optimizer` returned for this rank's tower.
        towers: The loss that joins the towers.

    Examples:
        ```python
        with clipping_together(optimizer, towers):
            optimizer.step()
        ```
    """
    if not hasattr(optimizer, "chained_optimizers"):
        towers.refuse_norm(
            f"optimizer must come from get_megatron_optimizer; got {type(optimizer).__name__}."
        )
    return towers.replacing_norm(optimizer, "get_grad_norm")


def save_tower(
    state: dict[str, Any], folder: str | Path, name: str, groups: ProcessGroupCollection
) -> None:
    """Save all towers into one checkpoint, in place of `dist_checkpointing.save`.

    Every rank calls it. Megatron's own function would mix the towers' keys, and give all of them
    the optimizer settings of rank 0.

    Args:
        state: The sharded state dict of this rank's tower.
        folder: The checkpoint's folder, the same for all towers.
        name: The tower's name, from [`tower_groups`][].
        groups: The tower's groups, from the same call.

    Examples:
        ```python
        save_tower({"model": model.sharded_state_dict()}, "runs/towers", name, groups)
        ```
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(_apart(state, name, groups), str(folder))


def load_tower(
    state: dict[str, Any], folder: str | Path, name: str, groups: ProcessGroupCollection
) -> dict[str, Any]:
    """Load this rank's tower in any layout, in place of `dist_checkpointing.load`.

    It takes the arguments of [`save_tower`][], and returns the loaded state. Every rank calls it.

    Examples:
        ```python
        state = load_tower({"model": model.sharded_state_dict()}, "runs/towers", name, groups)
        model.load_state_dict(state["model"])
        ```
    """
    loaded = dist_checkpointing.load(_apart(state, name, groups), str(folder))
    return merge(merge(loaded["common"], loaded.get("local", {})), loaded.get("sharded", {}))


def _apart(state: dict[str, Any], name: str, groups: ProcessGroupCollection) -> dict[str, Any]:
    """Megatron would take what is not sharded, such as the learning rates, from rank 0 alone."""
    local, rest = extract_nonpersistent(state)
    sharded, common = extract_sharded_base(rest)
    one = ShardedObject("common", common, (1,), (0,), replica_id=groups.intra_dist_opt.rank())
    parts = {"local": local, "sharded": sharded, "common": one}
    dict_list_map_inplace(
        lambda x: replace(x, key=f"{name}.{x.key}") if isinstance(x, ShardedBase) else x, parts
    )
    return parts


def _along(grid: torch.Tensor, axes: list[str]) -> list[list[int]]:
    dims = [_AXES.index(axis) for axis in axes]
    order = [dim for dim in range(grid.ndim) if dim not in dims] + dims
    return grid.permute(order).reshape(-1, math.prod(grid.shape[dim] for dim in dims)).tolist()
