"""The Triton back end's tests. test_triton_interpreter.py runs them, under TRITON_INTERPRET=1."""

import pytest
import torch

from mpcl.kernels import choose_kernel, triton_kernel
from tests.harness.batches import every_option
from tests.harness.ranks import run_ranks
from tests.kernels.contract import CPU, LOSSES, Contract, batch_of, pairs

# numpy does the interpreter's arithmetic, and warns of infinities that the masks then remove.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class TestInterpreted(Contract):
    backend = "triton"

    def test_it_is_the_triton_kernel(self):
        assert choose_kernel(self.backend, CPU, torch.float32) is triton_kernel.TritonKernel

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_several_spans(self, monkeypatch, dtype):
        monkeypatch.setattr(triton_kernel, "_SLAB_SIDE", 100)
        monkeypatch.setattr(triton_kernel, "_SUMS_SIDE", 140)
        self.test_each_method_does_what_the_interface_says(dtype, "owners")
        self.test_each_method_does_what_the_interface_says(dtype, "dropped matches")

    def test_more_rows_of_tiles_than_one_group(self):
        self.check(batch_of("ClipLoss", *pairs(9 * 64 + 5, 8), 10.0), torch.bfloat16)

    def test_blocks_of_other_ranks(self):
        def work(rank):
            for batch in every_option([4, 0, 3]):
                if batch.loss in LOSSES:
                    batch.check(rank, torch.float32, exchange="ring", backend="triton", stats=True)

        choose_kernel(self.backend, CPU, torch.float32)  # the ranks inherit the trial's result
        run_ranks(3, work)
