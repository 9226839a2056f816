"""What the training loop needs from Megatron or DeepSpeed."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from mpcl.extras import needs_extra
from mpcl.train.config import Config
from mpcl.train.data import Batch
from mpcl.train.model import Model


class Engine(Protocol):
    """Every rank calls each method together."""

    model: Model
    """This stage's part."""
    replica: int
    """This rank's place among the data-parallel ranks."""
    pipeline_group: Any
    """The ranks that together hold one copy of the model, or None if this rank does."""
    adam: Any
    """The innermost optimizer."""

    def learning_rate(self, step: int) -> float: ...

    def step(self, microbatches: list[Batch], learning_rate: float) -> Tensor | None:
        """Take one optimizer step. The last stage, at least, returns the loss."""

    def weights(self) -> dict[str, Tensor]:
        """This stage's weights, under their names in the whole model."""

    def set_weights(self, weights: dict[str, Tensor]) -> None: ...

    def start_optimizer(self, step: int) -> None:
        """Give the optimizer a state of zeros, as if after that many steps."""

    def gather(self, parameter: Tensor, kind: str) -> Tensor:
        """A learned parameter's whole float32 "weight", "exp_avg" or "exp_avg_sq"."""

    def scatter(self, parameter: Tensor, kind: str, whole: Tensor) -> None:
        """The reverse of `gather`."""

    def load_format_1(self, folder: Path) -> None:
        """The engine's own files, which suit only the layout that wrote them."""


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
