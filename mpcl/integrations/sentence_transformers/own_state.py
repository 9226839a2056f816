"""What the losses hold beside the model: a classifier, a learned scale, a queue, a teacher."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn

from mpcl.comm import Peers, gather_objects, resolve
from mpcl.integrations.transformers.window import LOSS_STATE
from mpcl.step.loss_state import load_saved_state, state_of_rank, state_to_save
from mpcl.step.private import uncompiled
from mpcl.step.state import fingerprint, to_host


def own_parameters(loss: nn.Module, model: nn.Module) -> list[nn.Parameter]:
    of_model = set(model.parameters())
    return [p for p in loss.parameters() if p not in of_model]


class OwnState(nn.Module):
    """Their trainer neither makes it equal on the ranks nor puts it into checkpoints.

    Of another model, such as a guide, it holds only the weights that have changed since.
    """

    def __init__(self, losses: Mapping[str, nn.Module], model: nn.Module) -> None:
        super().__init__()
        # In the order of the data sets' names, which may hold what a module's name may not.
        self.losses = nn.ModuleList(losses[name] for name in sorted(losses))
        self._model = [uncompiled(model)]
        modules = self.named_modules(remove_duplicate=False)
        others = tuple(f"{name}." for name, x in modules if isinstance(x, BaseModel))
        self._at_first = _prints({n: x for n, x in self._all().items() if n.startswith(others)})

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self._all()
        now = _prints({name: state[name] for name in self._at_first if name in state})
        return {n: x for n, x in state.items() if n not in now or now[n] != self._at_first[n]}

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
        state = self._all()
        first, *others = gather_objects(peers, _prints(state))
        if names := [name for name, x in first.items() if any(y.get(name) != x for y in others)]:
            self.load_state_dict(state_of_rank(peers, 0, {name: state.get(name) for name in names}))

    def save(self, folder: str, writes: bool) -> None:
        if (state := state_to_save(self, resolve(None))) and writes:
            torch.save(state, Path(folder, LOSS_STATE))

    def load(self, folder: str) -> None:
        if (path := Path(folder, LOSS_STATE)).exists():
            load_saved_state(self, torch.load(path, "cpu"), resolve(None))

    def _all(self) -> dict[str, Any]:
        modules = self.named_modules(remove_duplicate=False)
        of_model = tuple(f"{name}." for name, x in modules if x is self._model[0])
        return {n: x for n, x in super().state_dict().items() if not n.startswith(of_model)}


def _prints(state: Mapping[str, Any]) -> dict[str, int]:
    tensors = {name: x for name, x in state.items() if isinstance(x, Tensor)}
    return dict(zip(tensors, to_host(list(map(fingerprint, tensors.values()))), strict=True))
