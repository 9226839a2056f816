"""Runs the losses where the CPU is the wrong device, and values cannot be read on the host.

Meta tensors stand in for a GPU's. They also have no values, so a host sync fails too.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mpcl
from tests.harness.batches import every_option, gradients
from tests.harness.fake_group import fake_group


class OneDevice(TorchDispatchMode):
    """Fails an operation on tensors of two devices, even where a 0-dim CPU tensor would do."""

    def __init__(self, only=None):
        super().__init__()
        self.only = {torch.device(only)} if only else set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        devices = {x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        assert len(devices | self.only) <= 1, f"{operation} mixes {devices}"
        return operation(*args, **(kwargs or {}))


@pytest.fixture(params=[1, 3], ids=["alone", "rank 1 of 3"])
def common(request):
    """Options that put a loss in a group whose messages are checked and go nowhere."""
    with fake_group(request.param, rank=request.param // 2):
        yield {"handshake": False}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("exchange", ["gather", "sliced", "bidir"])
def test_every_loss(common, exchange, dtype):
    for batch in every_option([6]):
        arguments = batch.local(0, dtype, device="meta")
        stats = {} if batch.loss == "swav_loss" else {"stats": True}
        with OneDevice():
            value = batch.call(arguments, exchange=exchange, **common, **stats)
            assert all(x.is_meta for x in (value, *gradients(value, arguments).values()))


def test_numbers_and_ids_on_the_host(common):
    x = torch.ones(4, 3, device="meta", requires_grad=True)
    with OneDevice():
        values = [
            mpcl.SigLipLoss(**common)(x, x, 10.0, -10, image_ids=torch.arange(4)),
            mpcl.RetrievalLoss(**common)(x[:2], x, torch.tensor(2.0), passage_counts=[1, 3]),
            mpcl.MatryoshkaLoss(mpcl.ClipLoss(**common), [2])(x, x, 1.0),
            mpcl.image_text_contrastive_loss(x, x, 0.07, **common),
        ]
        assert all(value.is_meta for value in values)


def test_a_call_on_the_device_alone_makes_no_tensor_on_the_host(common):
    """A CUDA graph cannot capture a copy from pageable memory."""
    for batch in every_option([6]):
        arguments = batch.local(0, torch.bfloat16, device="meta")
        with OneDevice(only="meta"):
            gradients(batch.call(arguments, **common), arguments)


def test_swav_moves_its_state_and_never_reads_it(common):
    x = torch.ones(8, 3, device="meta", requires_grad=True)
    loss = mpcl.SwAVLoss(num_crops=2, queue_length=6, hard_assignment_steps=1, stats=True, **common)
    with OneDevice():
        for _ in range(2):
            loss([x, x], embeddings=x, prototypes=[x[:3], x[:3]]).backward()
    assert all(state.is_meta for state in loss.state_dict().values())


def test_a_constant_made_on_the_cpu_fails():
    with OneDevice(), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, device="meta") + torch.zeros(())
