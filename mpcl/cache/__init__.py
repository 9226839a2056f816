"""The two-pass step: collect the loss's inputs, solve the loss once, replay. Knows no framework."""

from mpcl.cache.batch import copy_batch
from mpcl.cache.state import Buffers, RandomState
from mpcl.cache.step import LossLike, ReplayTolerance, TwoPassStep

__all__ = ["Buffers", "LossLike", "RandomState", "ReplayTolerance", "TwoPassStep", "copy_batch"]
