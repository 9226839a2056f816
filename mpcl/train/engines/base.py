"""What the training loop needs from Megatron or DeepSpeed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpcl.train.config import Config
from mpcl.train.data import Batch
from mpcl.train.model import Model

MOMENTS = ("exp_avg", "exp_avg_sq")


class Engine(ABC):
    """Every rank calls each method together."""

    model: Model  # this stage's part
    replica: int  # this rank's place among the data-parallel ranks
    pipeline_group: Any  # the ranks that hold one copy of the model, or None if this rank does
    adam: Any  # the innermost optimizer, which is torch's or apex's

    def __init__(self, config: Config, loss: Any, device: torch.device) -> None:
        self.config, self.loss, self.device = config, loss, device

    @abstractmethod
    def step(self, microbatches: list[Batch], learning_rate: float) -> Tensor | None:
        """Take one optimizer step. The last stage, at least, returns the loss."""

    @abstractmethod
    def gather(self, parameter: Tensor, kind: str) -> Tensor:
        """A learned parameter's whole float32 "weight", "exp_avg" or "exp_avg_sq"."""

    @abstractmethod
    def scatter(self, parameter: Tensor, kind: str, whole: Tensor) -> None:
        """The reverse of `gather`."""

    @abstractmethod
    def load_format_1(self, folder: Path) -> None:
        """The engine's own files, which suit only the layout that wrote them."""

    def learning_rate(self, step: int) -> float:
        return self.config.learning_rate(step)

    def weights(self) -> dict[str, Tensor]:
        """This stage's weights, under their names in the whole model."""
        return self.model.state_dict()

    def set_weights(self, weights: dict[str, Tensor]) -> None:
        self.model.load_state_dict(weights)

    def start_optimizer(self, step: int, masters: Iterable[Tensor] | None = None) -> None:
        """Give the optimizer a state of zeros, as if after that many steps."""
        adam = self.adam
        for master in masters or (x for group in adam.param_groups for x in group["params"]):
            adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
            if isinstance(adam, torch.optim.Adam | torch.optim.AdamW):
                place = master.device if adam.defaults["fused"] else "cpu"
                adam.state[master]["step"] = torch.tensor(float(step), device=place)
        for group in adam.param_groups:
            group["step"] = step  # apex counts by group

    def adam_steps(self) -> int:
        """Not always the job's: DeepSpeed skips some, and at stage 0 in bf16 begins with one."""
        counts = [state["step"] for state in self.adam.state.values() if "step" in state]
        return int(max(counts or [group.get("step", 0) for group in self.adam.param_groups]))

    def state_of(self, master: Tensor, kind: str) -> Tensor:
        """A weight that never had a gradient has moments of zero."""
        if kind == "weight":
            return master.detach()
        state = self.adam.state.get(master)
        return state[kind] if state else torch.zeros_like(master)
