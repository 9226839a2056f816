"""The process groups of a Megatron model, whether passed in or taken from `parallel_state`."""

from typing import Any, NamedTuple

from megatron.core import parallel_state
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
        if type(pg_collection).__name__ == "MultiModuleProcessGroupCollection":
            raise ValueError(
                "mpcl does not support towers on separate ranks. Give each stage a part of every "
                "tower (see TowerPacking), and pass one ProcessGroupCollection."
            )
        groups = {name: getattr(pg_collection, name, None) for name in cls._fields}
        # Megatron's schedules ask only for dp_cp.
        if groups["dp"] is None and groups["cp"] is not None and groups["cp"].size() == 1:
            groups["dp"] = getattr(pg_collection, "dp_cp", None)
        groups["dp"] = groups["dp"] or getattr(model, "dp_group", None)
        if missing := [name for name, group in groups.items() if group is None]:
            raise ValueError(
                f"pg_collection has no {' or '.join(missing)}. Set its tp, cp, dp and pp groups."
            )
        return cls(**groups)  # type: ignore[arg-type]

    def is_last_stage(self) -> bool:
        return self.pp.rank() == self.pp.size() - 1


def refuse_model_parallel_peers(peers: Peers, data_parallel: ProcessGroup) -> None:
    """`peers` are the loss's, and each must hold rows of its own."""
    allowed = set(get_process_group_ranks(data_parallel))
    if others := [rank for rank in range(peers.size) if peers.global_rank(rank) not in allowed]:
        raise ValueError(
            f"the loss's group holds {peers.name(others)}, outside the data-parallel group of "
            f"{peers.name([peers.rank])}. Tensor- and context-parallel peers hold the same rows, "
            "and other pipeline stages never reach the loss. Leave the loss's `group` at None."
        )
