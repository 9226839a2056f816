"""What the losses hold beside the model: a classifier, a learned scale, a queue."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from sentence_transformers.base.model import BaseModel
from torch import nn

from mpcl.comm import Peers, resolve
from mpcl.integrations.transformers.window import LOSS_STATE
from mpcl.step.loss_state import load_saved_state, state_of_rank, state_to_save
from mpcl.step.private import uncompiled


def own_parameters(loss: nn.Module, model: nn.Module) -> list[nn.Parameter]:
    of_model = set(model.parameters())
    return [p for p in loss.parameters() if p not in of_model]


class OwnState(nn.Module):
    """Their trainer neither makes it equal on the ranks nor puts it into checkpoints."""

    def __init__(self, losses: Mapping[str, nn.Module], model: nn.Module) -> None:
        super().__init__()
        # In the order of the data sets' names, which may hold what a module's name may not.
        self.losses = nn.ModuleList(losses[name] for name in sorted(losses))
        self._models = tuple(
            f"{name}."
            for name, x in self.named_modules(remove_duplicate=False)
            if x is uncompiled(model) or (isinstance(x, BaseModel) and _is_teacher(name, x))
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        return {name: x for name, x in state.items() if not name.startswith(self._models)}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(state_dict, strict=False)
        if result.unexpected_keys:
            raise ValueError(
                f"the checkpoint holds {result.unexpected_keys[0]}, which no loss has. "
                "Resume with the losses that wrote it."
            )
        return result

    def take_first_ranks(self, peers: Peers) -> None:
        """As DDP does for a model. A loss is often built before the Trainer sets the seed."""
        if peers.size > 1 and (state := self.state_dict()):
            self.load_state_dict(state_of_rank(peers, 0, state))

    def save(self, folder: str, writes: bool) -> None:
        if (state := state_to_save(self, resolve(None))) and writes:
            torch.save(state, Path(folder, LOSS_STATE))

    def load(self, folder: str) -> None:
        if (path := Path(folder, LOSS_STATE)).exists():
            load_saved_state(self, torch.load(path, "cpu"), resolve(None))


def _is_teacher(name: str, model: nn.Module) -> bool:
    """One that may learn is stored, but for GIST's guide, which nobody freezes."""
    return name.endswith(".guide") or not any(p.requires_grad for p in model.parameters())
