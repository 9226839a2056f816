"""A bare model, DDP and FSDP2, in float64."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mpcl
from tests.harness.engines.base import Engine, whole


def sharded(model, units=None, mesh=None, **options):
    """FSDP2 around each of `units`, by default the model's children, and around the model."""
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in model.children() if units is None else units:
        fully_shard(unit, mesh=mesh)
    return fully_shard(model, mesh=mesh, **options)


class PyTorch(Engine):
    dtype = torch.float64

    def __init__(self, wrap, model, learning_rate=0.1):
        self.module, self.learning_rate = model.to(self.dtype), learning_rate
        self.model = wrap(model)
        self._parameters = list(self.module.parameters())

    def weights(self):
        return whole(dict(self.module.named_parameters()))

    def gradients(self):
        return whole({name: p.grad for name, p in self.module.named_parameters()})

    def backward(self, loss, chunks, **options):
        self.model.zero_grad()  # of a step that failed
        return mpcl.cached_backward(self.model, loss, chunks, **options)

    def plain_backward(self, value):
        value.backward()

    def update(self):
        optimizer = torch.optim.SGD(self._parameters, self.learning_rate)
        optimizer.step()
        optimizer.zero_grad()
