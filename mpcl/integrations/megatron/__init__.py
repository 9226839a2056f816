"""mpcl under Megatron-Core. Read `schedule.py` first."""

from mpcl.extras import needs_extra

with needs_extra("megatron"):
    from mpcl.integrations.megatron.cpu import cpu_mode
    from mpcl.integrations.megatron.embedder import as_embedder
    from mpcl.integrations.megatron.head import ContrastiveHead
    from mpcl.integrations.megatron.inference import embed_dataset
    from mpcl.integrations.megatron.one_pass import microbatch_loss_func
    from mpcl.integrations.megatron.private import mixed_dtype_optimizer
    from mpcl.integrations.megatron.rebind import install
    from mpcl.integrations.megatron.schedule import global_batch_schedule
    from mpcl.integrations.megatron.tape import runs_tower
    from mpcl.integrations.megatron.towers import (
        clipping_together,
        load_tower,
        save_tower,
        tower_groups,
    )
    from mpcl.integrations.megatron.validation import ValidationRecall
    from mpcl.integrations.packing import TowerPacking

__all__ = [
    "ContrastiveHead",
    "TowerPacking",
    "ValidationRecall",
    "as_embedder",
    "clipping_together",
    "cpu_mode",
    "embed_dataset",
    "global_batch_schedule",
    "install",
    "load_tower",
    "microbatch_loss_func",
    "mixed_dtype_optimizer",
    "runs_tower",
    "save_tower",
    "tower_groups",
]
