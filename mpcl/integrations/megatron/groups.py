"""The process groups of a Megatron model, whether passed in or taken from `parallel_state`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megatron.core import parallel_state
from megatron.core.utils import get_model_config
from torch.distributed import ProcessGroup, get_process_group_ranks

from mpcl.comm import Peers


class Groups(NamedTuple):
    """The axes of the layout. News that crosses each in turn reaches every rank of the model."""

    tp: ProcessGroup
    cp: ProcessGroup
    dp: ProcessGroup
    pp: ProcessGroup

    @classmethod
    def of(cls, pg_collection: Any, model: Any) -> "Groups":
        if pg_collection is None:
            return cls(
                parallel_state.get_tensor_model_parallel_group(),
                parallel_state.get_context_parallel_group(),
                parallel_state.get_data_parallel_group(),
                parallel_state.get_pipeline_model_parallel_group(),
            )
        groups = {name: getattr(pg_collection, name, None) for name in cls._fields}
        if groups["cp"] is not None:
            groups["dp"] = data_parallel_group(pg_collection, model)
        if missing := [name for name, group in groups.items() if group is None]:
            raise ValueError(f"pg_collection has no {' or '.join(missing)}. Set tp, cp, dp and pp.")
        return cls._make(groups.values())

    def is_last_stage(self) -> bool:
        return self.pp.rank() == self.pp.size() - 1


def data_parallel_group(pg_collection: Any, model: Any) -> ProcessGroup | None:
    """The ranks that hold different rows. Megatron's schedules ask only for the wider dp_cp."""
    if (group := getattr(pg_collection, "dp", None)) is not None:
        return group
    if pg_collection is not None and pg_collection.cp.size() == 1:
        return pg_collection.dp_cp
    if (group := getattr(model, "dp_group", None)) is not None:
        return group
    return parallel_state.get_data_parallel_group() if parallel_state.is_initialized() else None


def of_model(parts: Sequence[Any]) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """The data- and context-parallel groups of a model's chunks, or with none `parallel_state`'s.

    The first is None if it is unknown, and the second if no context is split.
    """
    layers = list(_layers(parts[-1])) if parts else []
    collections = [getattr(x, "pg_collection", None) for x in layers]
    # A collection has only the fields that its maker set.
    dps = [getattr(x, "dp_group", None) for x in layers]
    dps += [getattr(x, "dp", None) for x in collections]
    cps = [getattr(x, "cp", None) for x in collections]
    if parallel_state.is_initialized():
        dps.append(parallel_state.get_data_parallel_group())
        cps.append(parallel_state.get_context_parallel_group())
    dp, cp = (next((x for x in found if x is not None), None) for found in (dps, cps))
    if not parts:
        return dp, cp
    size = get_model_config(parts[-1]).context_parallel_size
    if size > 1 and (cp is None or cp.size() != size):
        raise ValueError(
            f"the model's config has context_parallel_size={size}, but its context-parallel group "
            "is unknown. Give the model a `pg_collection` attribute, as Megatron's models have."
        )
    return dp, cp if size > 1 else None


def _layers(model: Any) -> Iterator[Any]:
    """The model, and what each of its wrappers wraps."""
    while model is not None:
        yield model
        model = getattr(model, "module", None)


def refuse_model_parallel_peers(peers: Peers, data_parallel: ProcessGroup) -> None:
    """`peers` are the loss's, and each must hold rows of its own."""
    allowed = set(get_process_group_ranks(data_parallel))
    if others := [rank for rank in range(peers.size) if peers.global_rank(rank) not in allowed]:
        raise ValueError(
            f"the loss's group holds {peers.name(others)}, outside the data-parallel group of "
            f"{peers.name([peers.rank])}. Tensor- and context-parallel peers hold the same rows, "
            "and other pipeline stages never reach the loss. Leave the loss's `group` at None."
        )
