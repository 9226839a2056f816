"""The gradient of the whole batch under DeepSpeed's ZeRO and in its pipeline."""

from mpcl.extras import needs_extra

with needs_extra("deepspeed"):
    from mpcl.integrations.deepspeed.engine import check_engine
    from mpcl.integrations.deepspeed.mpu import MegatronMpu
    from mpcl.integrations.deepspeed.pipeline import PipelineLoss
    from mpcl.integrations.deepspeed.towers import (
        TowerMpu,
        as_tower,
        clipping_together,
        load_tower,
        save_tower,
    )
    from mpcl.integrations.deepspeed.zero import cached_backward

__all__ = [
    "MegatronMpu",
    "PipelineLoss",
    "TowerMpu",
    "as_tower",
    "cached_backward",
    "check_engine",
    "clipping_together",
    "load_tower",
    "save_tower",
]
