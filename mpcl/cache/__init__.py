"""The step that makes microbatches one batch. Read `step.py` first, then `engine.py`."""

from mpcl.cache.batch import copy_batch
from mpcl.cache.engine import Counts, Engine
from mpcl.cache.faults import DataEnded, Faults
from mpcl.cache.keep import Keep
from mpcl.cache.objective import LossLike, Objective
from mpcl.cache.patch import patched
from mpcl.cache.replay_check import ReplayTolerance
from mpcl.cache.state import Buffers, RandomState
from mpcl.cache.step import Step, check_options

__all__ = [
    "Buffers",
    "Counts",
    "DataEnded",
    "Engine",
    "Faults",
    "Keep",
    "LossLike",
    "Objective",
    "RandomState",
    "ReplayTolerance",
    "Step",
    "check_options",
    "copy_batch",
    "patched",
]
