"""The step that makes microbatches one batch. Read `step.py` first, then `sequential.py`."""

from mpcl.step.faults import DataEnded, Faults, Restart
from mpcl.step.keep import Keep
from mpcl.step.layout import Counts, Key, Layout
from mpcl.step.objective import LossLike, Objective
from mpcl.step.output import Outputs, check_outputs, copy_batch
from mpcl.step.patch import patched
from mpcl.step.replay import RandomState, ReplayTolerance
from mpcl.step.stage import Message, Stage
from mpcl.step.step import Step, check_options
from mpcl.step.terms import UnknownCounts

__all__ = [
    "Counts",
    "DataEnded",
    "Faults",
    "Keep",
    "Key",
    "Layout",
    "LossLike",
    "Message",
    "Objective",
    "Outputs",
    "RandomState",
    "ReplayTolerance",
    "Restart",
    "Stage",
    "Step",
    "UnknownCounts",
    "check_options",
    "check_outputs",
    "copy_batch",
    "patched",
]
