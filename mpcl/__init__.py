"""Contrastive losses that give the gradient of the whole batch in any parallel layout."""

from mpcl import integrations as integrations
from mpcl.comm import all_gather, global_mean, neighbour_exchange, neighbour_exchange_bidir
from mpcl.errors import NonFiniteError, RankMismatchError, RankTimeoutError, ReplayError
from mpcl.losses.clip import ClipLoss, image_text_contrastive_loss
from mpcl.losses.custom import cross_entropy, global_index, reduce_pairs
from mpcl.losses.distill_clip import DistillClipLoss
from mpcl.losses.gist import GistLoss
from mpcl.losses.late_interaction import LateInteractionLoss
from mpcl.losses.matryoshka import MatryoshkaLoss
from mpcl.losses.ntxent import NTXentLoss
from mpcl.losses.queue import Queue
from mpcl.losses.recall import recall_at_k
from mpcl.losses.retrieval import RetrievalLoss
from mpcl.losses.siglip import SigLipLoss
from mpcl.losses.sinkhorn import sinkhorn
from mpcl.losses.swav import SwAVLoss, swav_loss
from mpcl.step.pytorch import cached_backward
from mpcl.step.replay import is_replay
from mpcl.step.towers import SeparateTowers
from mpcl.step.whole_batch import whole_batch

__version__ = "0.1.0"

__all__ = [
    "ClipLoss",
    "DistillClipLoss",
    "GistLoss",
    "LateInteractionLoss",
    "MatryoshkaLoss",
    "NTXentLoss",
    "NonFiniteError",
    "Queue",
    "RankMismatchError",
    "RankTimeoutError",
    "ReplayError",
    "RetrievalLoss",
    "SeparateTowers",
    "SigLipLoss",
    "SwAVLoss",
    "all_gather",
    "cached_backward",
    "cross_entropy",
    "global_index",
    "global_mean",
    "image_text_contrastive_loss",
    "is_replay",
    "neighbour_exchange",
    "neighbour_exchange_bidir",
    "recall_at_k",
    "reduce_pairs",
    "sinkhorn",
    "swav_loss",
    "whole_batch",
]
