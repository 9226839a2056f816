"""The engines that train a `Model`: Megatron, and DeepSpeed's ZeRO and pipeline."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from mpcl.extras import needs_extra
from mpcl.train.config import Config
from mpcl.train.engines.base import Engine


@contextmanager
def open_engine(config: Config, loss: Any, device: torch.device) -> Iterator[Engine]:
    # Each framework takes seconds to import, so a job imports only its own.
    if config.engine.name == "megatron":
        # Every rank would repeat, a dozen times, that apex and Transformer Engine are optional.
        warnings.filterwarnings("ignore", ".*(not installed|full scope)", module="megatron")
        from mpcl.integrations.megatron import cpu_mode

        with cpu_mode() if device.type == "cpu" else nullcontext():
            from mpcl.train.engines.megatron import MegatronEngine

            yield MegatronEngine(config, loss, device)
    else:
        with needs_extra("deepspeed"):
            from mpcl.train.engines.deepspeed import PipelineEngine, ZeroEngine

        kind = ZeroEngine if config.engine.name == "zero" else PipelineEngine
        yield kind(config, loss, device)
