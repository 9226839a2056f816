from abc import ABC, abstractmethod

import torch
from torch.distributed.tensor import DTensor

from tests.harness.ranks import from_every_rank


class Engine(ABC):
    """Trains `module` in `dtype` by SGD at `learning_rate`. `model` is the wrapper to call."""

    @abstractmethod
    def weights(self):
        """Copies of the whole parameters, by name."""

    @abstractmethod
    def gradients(self):
        """The same for their gradients, between a backward and its update."""

    @abstractmethod
    def backward(self, loss, chunks, **options):
        """mpcl's step over microbatches. Returns the loss."""

    @abstractmethod
    def plain_backward(self, value):
        """The engine's own backward, without mpcl's step."""

    @abstractmethod
    def update(self):
        """The optimizer's step, which leaves no gradient."""

    def step(self, loss, chunks, **options):
        """The loss, and the gradients that the optimizer took."""
        found = self.backward(loss, chunks, **options), self.gradients()
        self.update()
        return found


def whole(tensors):
    """Copies of a dict's tensors, with FSDP2's shards joined in one exchange."""
    shards = {name: x.detach().to_local() for name, x in tensors.items() if isinstance(x, DTensor)}
    if shards:
        (mesh,) = {tensors[name].device_mesh for name in shards}
        shards = joined(shards, mesh.get_group(mesh.ndim - 1))
    return {
        name: shards[name] if name in shards else x if x is None else x.detach().clone()
        for name, x in tensors.items()
    }


def joined(shards, group):
    parts = from_every_rank(shards, group)
    return {name: torch.cat([part[name] for part in parts]) for name in shards}
