"""The job's loss, and the arguments that it takes from the data."""

import inspect
from typing import Any

from torch import Tensor

import mpcl
from mpcl.losses.common.base import DEFAULTS
from mpcl.step import check_options
from mpcl.train.config import Config
from mpcl.train.config_file import suggestion
from mpcl.train.data import Batch
from mpcl.train.data.tasks import LABELS
from mpcl.train.errors import JobError


def build_loss(config: Config) -> Any:
    """The loss is left without a group: each engine's adapter gives it the data-parallel one."""
    kinds: dict[str, Any] = {
        "clip": mpcl.ClipLoss,
        "siglip": mpcl.SigLipLoss,
        "retrieval": mpcl.RetrievalLoss,
        "swav": mpcl.SwAVLoss,
    }
    kind = kinds[config.loss.name]
    # Any other group or reduction would change the gradient.
    known = {*inspect.signature(kind).parameters, *DEFAULTS} - {"options", "num_crops", *kind.lacks}
    known -= {"group", "grad_reduction"}
    for name in config.loss.options.keys() - known:
        raise JobError(
            f"loss.options: {kind.__name__} has no option {name!r} to set here"
            + suggestion(name, known)
        )
    options = {"stats": True} | config.loss.options
    if config.task == "swav":
        options["num_crops"] = sum(crop.count for crop in config.data.crops)
    try:
        loss = kind(**options)
        check_options(loss, config.batch.keep, "auto", config.batch.once)
        return loss
    except (TypeError, ValueError) as error:
        raise JobError(f"loss.options: {error}") from None


def labels(config: Config, batch: Batch) -> dict[str, Tensor]:
    keys = [] if config.task == "swav" else [key for key in batch if key.endswith(LABELS)]
    return {key: batch[key].flatten() for key in keys}
