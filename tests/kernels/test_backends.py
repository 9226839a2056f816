"""What is chosen where Triton cannot run."""

import pytest
import torch

import mpcl
from mpcl.kernels import backends, choose_kernel, trial
from mpcl.kernels.torch_kernel import TorchKernel
from tests.kernels.contract import CPU

pytestmark = pytest.mark.filterwarnings("error")


class SlightlyWrongKernel(TorchKernel):
    def sigmoid_loss(self, block, bias, sums, grads):
        return super().sigmoid_loss(block, bias + 0.02, sums, grads)


class UncompilableKernel(TorchKernel):
    def logsumexp(self, *_):
        raise RuntimeError("at 3:4\nout of resource: shared memory")


@pytest.fixture
def offer(monkeypatch):
    """Puts a kernel in Triton's place, on a device that suits it."""

    def forget():
        backends._failure.cache_clear()
        backends._warn_once.cache_clear()

    monkeypatch.setattr(backends, "_suits_triton", lambda *_: True)
    monkeypatch.setattr(backends, "_obstacle", lambda *_: None)
    forget()
    yield lambda kernel: monkeypatch.setattr(backends, "_triton_kernel", lambda: kernel)
    forget()


def test_auto_is_torch_on_the_cpu():
    assert choose_kernel("auto", CPU, torch.bfloat16) is TorchKernel


@pytest.mark.parametrize(
    ("dtype", "cause"),
    [(torch.float32, "NVIDIA GPU|not installed"), (torch.float64, "take float16")],
)
def test_triton_that_was_asked_for_and_cannot_run_raises(dtype, cause):
    features = torch.eye(2, dtype=dtype)
    with pytest.raises(ValueError, match=f'({cause}).*Use backend="torch"'):
        mpcl.ClipLoss(backend="triton")(features, features, 1.0)


def test_a_kernel_that_agrees_is_tried_once_for_each_dtype(offer):
    tried = []

    class RightKernel(TorchKernel):
        def __init__(self, features):
            super().__init__(features)
            tried.append(features.dtype)

    offer(RightKernel)
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        for dtype in (torch.float32, torch.bfloat16) * 3:
            assert choose_kernel("auto", CPU, dtype) is RightKernel
    assert tried == [torch.float32] * 2 + [torch.bfloat16] * 2  # plain, then general
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(SlightlyWrongKernel, "logits differ"), (UncompilableKernel, "out of resource")],
)
def test_auto_warns_once_and_falls_back_where_triton_raises(offer, kernel, cause):
    offer(kernel)
    with pytest.warns(RuntimeWarning, match=cause):
        assert choose_kernel("auto", CPU, torch.float32) is TorchKernel
    assert choose_kernel("auto", CPU, torch.float32) is TorchKernel
    with pytest.raises(ValueError, match=cause):
        choose_kernel("triton", CPU, torch.float32)


def test_a_nan_fails_the_trial():
    class NanKernel(TorchKernel):
        def sigmoid_loss(self, *arguments):
            return super().sigmoid_loss(*arguments) * torch.nan

    assert "sigmoid sums" in trial.disagreement(NanKernel, CPU, torch.float32)


def test_running_out_of_memory_is_not_held_against_triton(offer):
    class StarvedKernel(TorchKernel):
        def sigmoid_loss(self, *_):
            raise torch.OutOfMemoryError

    offer(StarvedKernel)
    with pytest.raises(torch.OutOfMemoryError):
        choose_kernel("auto", CPU, torch.float32)
    offer(TorchKernel)
    assert choose_kernel("triton", CPU, torch.float32) is TorchKernel
