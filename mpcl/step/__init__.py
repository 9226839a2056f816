"""The step that makes microbatches one batch. Read `step.py` first, then `engine.py`."""

from mpcl.step.batch import copy_batch
from mpcl.step.engine import Counts, Engine
from mpcl.step.faults import DataEnded, Faults
from mpcl.step.keep import Keep
from mpcl.step.objective import LossLike, Objective
from mpcl.step.patch import patched
from mpcl.step.replay_check import ReplayTolerance
from mpcl.step.state import Buffers, RandomState
from mpcl.step.step import Step, check_options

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
