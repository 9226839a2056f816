"""Autocast chooses the dtype of a loss's products. torch's other global flags change nothing."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import mpcl
from mpcl.kernels import choose_route, forced_route, matmul
from mpcl.losses.common.logits import Logits
from tests.harness.batches import every_option
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks


class FlagsAtProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.noted = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in ("mm", "bmm", "addmm_"):
            self.noted.add(flags())
        return operation(*args, **(kwargs or {}))


@contextmanager
def cuda_autocast(dtype):
    """`torch.autocast` turns itself off where there is no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize(
    ("given", "autocast", "route"),
    [
        (torch.bfloat16, torch.bfloat16, "half"),
        (torch.float16, torch.float16, "half"),
        (torch.float32, torch.bfloat16, "half"),
        (torch.float64, torch.bfloat16, "mm"),
    ],
)
def test_under_cuda_autocast_a_loss_multiplies_as_a_dense_one_would(
    given, autocast, route, monkeypatch
):
    # A torch without CUDA cannot index a fake CUDA tensor, so the call ends before the first tile.
    def stop(logits):
        raise StopIteration(logits.product.a.rows, logits.product.b.rows)

    monkeypatch.setattr(Logits, "__post_init__", stop)
    monkeypatch.setattr(matmul, "_half_works", lambda *_: True)
    with FakeTensorMode(), cuda_autocast(autocast):
        x = F.normalize(torch.empty(8, 4, dtype=given, device="cuda"))
        assert x.dtype == torch.promote_types(given, torch.float32)
        for kind in (mpcl.ClipLoss, mpcl.SigLipLoss, mpcl.RetrievalLoss):
            with pytest.raises(StopIteration) as stopped:
                kind(backend="torch")(x, x, *[1.0] * len(kind.positional[2:]))
            for side in stopped.value.args:
                assert side.dtype == (x @ x.T).dtype
                assert choose_route(side.device, side.dtype).name == route


def test_under_cpu_autocast_float32_features_stay_exact():
    with torch.autocast("cpu"):
        for batch in every_option([9]):
            batch.check(dtype=torch.float32)


def flags():
    cuda = torch.backends.cuda.matmul
    tf32 = cuda.fp32_precision == "tf32" if HAS_NEW_FLAGS else cuda.allow_tf32
    return tf32, cuda.allow_fp16_accumulation


HAS_NEW_FLAGS = hasattr(torch.backends.mkldnn, "matmul")
WAYS_TO_ALLOW_TF32 = [
    lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    lambda: torch.set_float32_matmul_precision("medium"),
    *[lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")] * HAS_NEW_FLAGS,
    *[lambda: setattr(torch.backends, "fp32_precision", "tf32")] * HAS_NEW_FLAGS,
]


@pytest.mark.parametrize("allow_tf32", WAYS_TO_ALLOW_TF32)
def test_tf32_and_float16_accumulation_are_off_within_a_loss_and_restored(allow_tf32):
    def work(rank):
        if HAS_NEW_FLAGS:  # an earlier test may have left it set, and it would overrule the rest
            torch.backends.cuda.matmul.fp32_precision = "none"
        allow_tf32()
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        assert flags() == (True, True)
        with forced_route("mm"), FlagsAtProducts() as products:
            values = [batch.call(batch.local(0, torch.float32)) for batch in every_option([9])]
        assert products.noted == {(False, False)} and flags() == (True, True)
        for batch, value in zip(every_option([9]), values, strict=True):
            assert_equal(value, batch.dense(torch.float32)[0], 1e-5)
        if HAS_NEW_FLAGS and torch.backends.fp32_precision == "tf32":
            torch.backends.fp32_precision = "ieee"
            assert not flags()[0], "the back end no longer follows the global setting"

    run_ranks(1, work)  # in a process of its own, since not every flag can be reset
