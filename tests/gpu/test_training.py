"""Autocast, TF32, CUDA graphs, and the step's use of CUDA's generator and allocator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mpcl
from mpcl.losses import reference
from mpcl.step import RandomState, keep, patched
from tests.gpu import DEVICE, ON_GPU
from tests.harness.batches import DENSE, every_option, gradients, leaves
from tests.harness.compare import assert_equal, relative_error
from tests.kernels.contract import batch_of, every_loss, pairs, untrained_batch

ROWS, WIDTH, HIDDEN = 64, 32, 4096


@every_loss
def test_autocast_rounds_the_features_and_nothing_else(loss):
    batch = batch_of(loss, *pairs(300, 64), 20.0, -5.0)
    arguments = batch.local(0, torch.float32, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        value = batch.call(arguments)
    rounded = leaves(batch.arguments, torch.bfloat16 if ON_GPU else torch.float32)
    wide = leaves(rounded, torch.float64)
    expected = DENSE[loss](**wide)
    assert_equal(value, expected, 1e-5)
    exact = gradients(expected, wide)
    for name, found in gradients(value, arguments).items():
        assert found.dtype == torch.float32
        assert_equal(found, exact[name], 1e-3, name)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_global_flags_change_no_bit(backend, dtype):
    batch, matmul = untrained_batch(), torch.backends.cuda.matmul

    def results():
        arguments = batch.local(0, dtype, device=DEVICE)
        return gradients(64 * batch.call(arguments, backend=backend), arguments)

    expected = results()
    try:
        matmul.allow_tf32 = matmul.allow_fp16_accumulation = True
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    finally:
        matmul.allow_tf32 = matmul.allow_fp16_accumulation = False


def captured(work):
    """A function that replays `work` as a CUDA graph. The rehearsal calls it again instead."""
    if not ON_GPU:
        return work
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        work()  # compiles, and tries Triton
    side.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = work()
    return lambda: graph.replay() or results


@pytest.mark.parametrize("batch", every_option([40]), ids=repr)
def test_a_cuda_graph_replays_on_new_inputs(batch):
    arguments = batch.local(0, torch.bfloat16, device=DEVICE)
    fresh = leaves(
        {n: x.flip(0) if x.ndim else x / 2 for n, x in arguments.items()},
        torch.bfloat16,
        device=DEVICE,
    )

    def work(arguments=arguments):
        value = batch.call(arguments, handshake=False)
        return value.detach(), gradients(value, arguments)

    replay = captured(work)
    for name, x in arguments.items():
        x.data.copy_(fresh[name])
    torch.testing.assert_close(replay(), work(fresh), rtol=0, atol=0)


class Towers(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, HIDDEN), nn.Dropout(0.5), nn.Linear(HIDDEN, 2 * WIDTH))
        self.to(DEVICE, torch.float64)

    def forward(self, x):
        return *map(F.normalize, super().forward(x).chunk(2, 1)), 10.0


def step(model, run):
    """The gradient, a draw that follows the step, and the number of forwards."""
    torch.manual_seed(1)
    model.zero_grad()
    forwards = []
    with model.register_forward_pre_hook(lambda *_: forwards.append(None)):
        run(torch.randn(8, ROWS, WIDTH, dtype=torch.float64, device=DEVICE).unbind())
    grad = torch.cat([p.grad.flatten() for p in model.parameters()])
    return grad, torch.rand(4, device=DEVICE), len(forwards)


def one_graph(model, chunks):
    images, texts, _ = zip(*map(model, chunks), strict=True)
    reference.clip_loss(torch.cat(images), torch.cat(texts), 10.0).backward()


def cached(model, **options):
    return step(model, lambda x: mpcl.cached_backward(model, mpcl.ClipLoss(), x, **options))


def test_a_replay_draws_the_same_dropout_and_leaves_the_generator_as_one_pass_would():
    model = Towers()
    expected, next_draw, _ = step(model, lambda chunks: one_graph(model, chunks))
    for kept in (0, 3, "all"):
        grad, draw, _ = cached(model, keep=kept)
        assert_equal(grad, expected, 1e-10)
        assert torch.equal(draw, next_draw)
    with patched(RandomState, "restore", lambda _: None):
        assert relative_error(cached(model, keep=0, replay_tolerance=None)[0], expected) > 0.1


def test_keep_as_a_size_keeps_what_fits():
    model = Towers()
    expected, *_ = cached(model, keep="all")
    # Dropout's output and its mask, which is of bytes on a GPU and of the input's dtype on a CPU.
    graph = ROWS * HIDDEN * (8 + (1 if ON_GPU else 8))
    grad, _, forwards = cached(model, keep=f"{int(3.5 * graph)}B")
    assert forwards == 8 + 5
    assert_equal(grad, expected, 1e-10)


def test_auto_keeps_what_fits_up_to_the_devices_limit_and_past_it():
    model, graph = Towers(), ROWS * HIDDEN * (8 + (1 if ON_GPU else 8))
    expected, *_ = cached(model, keep="all")
    forwards = [cached(model)[2] for _ in range(keep.WARM_STEPS + 1)]
    assert forwards == [8 + 7] * keep.WARM_STEPS + [8]

    # Other tensors take all of the device but for the margin and about three graphs.
    ballast, room = [], 3 * graph
    if ON_GPU:
        model.zero_grad()
        spare = keep.headroom(keep.read_memory(DEVICE), keep.usage_of(model).needed, True)
        ballast.append(torch.empty(int(spare - room), dtype=torch.uint8, device=DEVICE))
    with patched(keep, "CPU_HEADROOM", room):
        grad, _, forwards = cached(model)
    assert 8 < forwards <= 8 + 7
    assert_equal(grad, expected, 1e-10)
    ballast.clear()

    # A forward asks for more than there is, while graphs are held.
    def too_much(*_):
        if len(calls) == 4:
            if not ON_GPU:
                raise torch.OutOfMemoryError
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=DEVICE)

    calls = []
    with (
        model.register_forward_pre_hook(lambda *_: calls.append(0)),
        model[2].register_forward_pre_hook(too_much),
    ):
        grad, _, forwards = cached(model)
    assert forwards == 8 + 1 + 8
    assert_equal(grad, expected, 1e-10)
