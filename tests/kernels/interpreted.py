"""The Triton back end's tests. test_triton_interpreter.py runs them, under TRITON_INTERPRET=1."""

import itertools

import pytest
import torch

import mpcl
from mpcl.kernels import choose_kernel, triton_configs, triton_kernel
from tests.harness.batches import every_formula, every_option, gradients, make_batch
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks
from tests.kernels.contract import CPU, LOSSES, Contract, batch_of, pairs
from tests.losses.test_matryoshka import DIMS, WEIGHTS
from tests.losses.test_matryoshka import dense as dense_prefixes

# numpy does the interpreter's arithmetic, and warns of infinities that the masks then remove.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class TestInterpreted(Contract):
    backend = "triton"

    def test_it_is_the_triton_kernel(self):
        assert choose_kernel(self.backend, CPU, torch.float32) is triton_kernel.TritonKernel

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_several_spans(self, monkeypatch, dtype):
        monkeypatch.setattr(triton_kernel, "_SLAB_SIDE", 100)
        monkeypatch.setattr(triton_kernel, "_LSE_SIDE", 140)
        self.test_each_method_does_what_the_interface_says(dtype, "labels")
        self.test_each_method_does_what_the_interface_says(dtype, "dropped matches")

    @pytest.mark.parametrize("candidate", range(1, triton_configs.MOST_CANDIDATES))
    def test_the_other_tile_shapes(self, candidate):
        with triton_configs.forced_candidate(candidate):
            self.test_each_method_does_what_the_interface_says(torch.bfloat16, "labels")

    def test_more_rows_of_tiles_than_one_group(self):
        self.check(batch_of("ClipLoss", *pairs(9 * 128 + 5, 8), 10.0), torch.bfloat16)

    def test_more_tiles_than_one_step_of_the_small_programs(self):
        batch = make_batch("RetrievalLoss", [2], run=65 * 32 + 1, given=["query_ids"])
        self.check(batch, torch.bfloat16)

    def test_prefixes(self):
        for batch in every_option([7], width=8):
            if batch.loss in LOSSES:
                loss = getattr(mpcl, batch.loss)(**batch.options, backend="triton")
                arguments, (expected, grads) = batch.local(0, torch.float32), dense_prefixes(batch)
                value = mpcl.MatryoshkaLoss(loss, DIMS, WEIGHTS)(**arguments)
                assert_equal(value, expected, 1e-5)
                for name, grad in gradients(value, arguments).items():
                    assert_equal(grad, grads[name], 1e-5, name)

    def test_retrieval_with_directions_and_ntxent(self):
        for batch in every_formula([7]):
            if batch.loss in ("RetrievalLoss", "NTXentLoss"):
                batch.check(dtype=torch.float32, backend="triton", stats="all")

    def test_blocks_of_other_ranks(self):
        def work(rank):
            exchanges = itertools.cycle(["ring", "sliced"])
            for batch, exchange in zip(every_option([4, 0, 3]), exchanges, strict=False):
                if batch.loss in LOSSES:
                    batch.check(
                        rank, torch.float32, exchange=exchange, backend="triton", stats=True
                    )

        choose_kernel(self.backend, CPU, torch.float32)  # the ranks inherit the trial's result
        run_ranks(3, work)
