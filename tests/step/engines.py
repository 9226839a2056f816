"""Every engine without a pipeline behind one interface, so that one test can run in all."""

import copy
from functools import partial
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import mpcl
from mpcl.losses import reference
from tests.harness.compare import TOLERANCE, assert_equal
from tests.layouts.towers import whole


class Function(nn.Module):
    """A model whose forward is `function(self, *chunk)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def sharded(model, blocks=True, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for child in model.children() if blocks else ():
        fully_shard(child, mesh=mesh)
    return fully_shard(model, mesh=mesh, **options)


class PyTorch:
    dtype = torch.float64

    def __init__(self, wrap, model):
        self.module = model.to(self.dtype)
        self.model = wrap(model)

    def weights(self):
        return {name: whole(p) for name, p in self.module.named_parameters()}

    def step(self, loss, chunks, **options):
        """The loss, and the gradient that the optimizer took."""
        self.model.zero_grad()
        value = mpcl.cached_backward(self.model, loss, chunks, **options)
        torch.optim.SGD(self.module.parameters(), lr=0.1).step()
        parameters = self.module.named_parameters()
        return value, {name: None if p.grad is None else whole(p.grad) for name, p in parameters}


ENGINES = {"DDP": partial(PyTorch, DistributedDataParallel), "FSDP2": partial(PyTorch, sharded)}
if find_spec("deepspeed"):
    from tests.deepspeed.engines import Zero

    ENGINES |= {f"ZeRO {stage}": partial(Zero, stage) for stage in range(4)}


def joined_clip(outputs):
    a, b, scales = zip(*outputs, strict=True)
    return reference.clip_loss(torch.cat(a), torch.cat(b), scales[0])


def check(engine, model, chunks, loss=None, dense=joined_clip, tolerance=None, **options):
    """Two steps on `chunks[rank]` equal plain autograd's on `dense(every chunk's output)`."""
    twin, engine = copy.deepcopy(model).double(), engine(model)
    tolerance = tolerance or TOLERANCE[engine.dtype]
    for _ in range(2):
        twin.load_state_dict(engine.weights(), strict=False)
        twin.zero_grad()
        own = _cast(chunks[dist.get_rank()], engine.dtype)
        value, gradients = engine.step(loss or mpcl.ClipLoss(), own, **options)
        every = _cast(_cast([x for own in chunks for x in own], engine.dtype), torch.float64)
        expected = dense([twin(*chunk) for chunk in every])
        expected.backward()
        assert_equal(value, expected, tolerance, "value")
        for name, p in twin.named_parameters():
            if p.grad is None:
                # ZeRO's flat buffers have zeros in its place.
                found = gradients.get(name)
                assert found is None or not (isinstance(engine, PyTorch) or found.any()), name
            else:
                assert_equal(gradients[name], p.grad, tolerance, name)
    return engine


def _cast(chunks, dtype):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype), chunks)
