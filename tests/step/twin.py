"""Trains a model in an engine, beside a twin that starts each step from its weights."""

import copy

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import mpcl
from mpcl.losses import reference
from tests.harness.compare import TOLERANCE, assert_equal
from tests.harness.engines.pytorch import PyTorch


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
