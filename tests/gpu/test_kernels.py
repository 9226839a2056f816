"""Both back ends on a real GPU."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from mpcl.kernels import choose_kernel
from tests.harness.batches import DENSE, every_option, gradients, leaves
from tests.harness.compare import assert_equal
from tests.kernels.contract import (
    GRADIENT_TOLERANCE,
    LOSSES,
    Contract,
    batch_of,
    every_dtype,
    every_loss,
    pairs,
)

GPU = torch.device("cuda", 0)


@contextmanager
def host_syncs():
    """Yields a list that then holds a warning for each."""
    with warnings.catch_warnings(record=True) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        caught.clear()
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("backend", ["torch", "triton"])
class TestOnGpu(Contract):
    device = GPU

    @pytest.fixture(autouse=True)
    def choose(self, backend):
        self.backend = backend

    @every_loss
    @every_dtype
    def test_a_batch_of_several_spans(self, loss, dtype):
        batch = batch_of(loss, *pairs(8500, 512, alike=0.15), 64.0, -10.0)
        found = self.run(batch, dtype, factor=2.0**10)
        wide = leaves(leaves(batch.arguments, dtype), torch.float64, device=GPU)
        value = DENSE[loss](**wide)
        assert_equal(found.pop("value"), value, 1e-5)
        for name, expected in gradients(value * 2.0**10, wide).items():
            # Tensor cores truncate their float32 sums, which the scale magnifies.
            assert_equal(found[name], expected, max(GRADIENT_TOLERANCE[dtype], 1e-4), name)

    @every_loss
    def test_memory_beyond_the_gradients_is_bounded(self, loss):
        batch = batch_of(loss, *pairs(65536, 128), 30.0, -10.0)  # 16 GiB of logits
        arguments = batch.local(0, torch.bfloat16, device=GPU)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients(batch.call(arguments, backend=self.backend), arguments)
        assert torch.cuda.max_memory_allocated() - before < 2**29

    @pytest.mark.parametrize(("handshake", "allowed"), [(True, 1), (False, 0)])
    def test_host_syncs(self, handshake, allowed):
        choose_kernel(self.backend, GPU, torch.bfloat16)  # the trial syncs, once
        for batch in every_option([40]):
            common = {"backend": self.backend} if batch.loss in LOSSES else {}
            arguments = batch.local(0, torch.bfloat16, device=GPU)
            with host_syncs() as syncs:
                gradients(batch.call(arguments, handshake=handshake, **common), arguments)
            assert len(syncs) <= allowed, batch


def test_on_gpu_a_host_sync_would_be_seen():
    x = torch.ones((), device=GPU)
    with host_syncs() as syncs:
        x.item()
    assert len(syncs) == 1


@every_dtype
def test_on_gpu_auto_is_triton(dtype):
    assert choose_kernel("auto", GPU, dtype) is choose_kernel("triton", GPU, dtype)
