"""What a call costs a GPU's host: its launches, and the Python work that grows with the ranks."""

import sys
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mpcl
from mpcl.kernels import backends, triton_kernel
from tests.harness.fake_group import fake_group

ROWS, WIDTH = 1024, 768
ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided")


class Operations(TorchDispatchMode):
    """Notes each torch operation that is no view or bare allocation."""

    def __init__(self, noted):
        super().__init__()
        self.noted = noted

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if not (operation.is_view or name in ALLOCATIONS):
            self.noted.append(name)
        if name == "copy_" and args[0].is_cpu and args[1].is_meta:  # into the handshake's message
            return args[0]
        return operation(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setattr(backends, "_suits_triton", lambda *_: True)
    monkeypatch.setattr(backends, "_obstacle", lambda *_: None)
    monkeypatch.setattr(backends, "_failure", lambda *_: None)
    monkeypatch.setattr(triton_kernel, "_launch", lambda *_, **__: None)


def arguments_of(loss, rows=ROWS, passages=1):
    def leaf(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    features = [leaf(n, WIDTH, dtype=torch.bfloat16) for n in (rows, passages * rows)]
    return [*features, *(leaf() for _ in loss.positional[2:])]


def launches(loss, size, **shape):
    """Of forward and backward: Triton's programs, torch's operations, collectives and hops."""
    arguments = arguments_of(loss, **shape)
    with fake_group(size, rank=size // 2) as noted, Operations(noted):
        note = lambda program, *_, **__: noted.append(program.__name__)  # noqa: E731
        with mock.patch.object(triton_kernel, "_launch", note):
            loss(*arguments).backward()
    assert all(x.grad is not None for x in arguments) and "tile_program" in noted
    return noted


@pytest.mark.parametrize("size", [1, 8, 64])
@pytest.mark.parametrize(
    ("loss", "passages", "most", "per_rank"),
    [
        (mpcl.ClipLoss(), 1, 50, 0),
        (mpcl.RetrievalLoss(), 1, 50, 0),
        (mpcl.RetrievalLoss(), 2, 50, 0),
        (mpcl.SigLipLoss(), 1, 35, 0),
        (mpcl.SigLipLoss(exchange="bidir"), 1, 35, 10),
    ],
    ids=["clip", "retrieval", "hard negatives", "siglip", "siglip bidir"],
)
def test_a_call_makes_few_launches(loss, passages, most, per_rank, size):
    noted = launches(loss, size, passages=passages)
    print(f"{len(noted)} launches")
    assert len(noted) <= most + per_rank * size


def test_no_launch_adds_to_one_gradient_from_both_sides(monkeypatch):
    outputs = []

    def note(program, grid, *args, **_):
        if program.__name__ == "accumulate_program" and args[6] and args[15]:  # both have rows
            outputs.append((args[0], args[9]))

    monkeypatch.setattr(triton_kernel, "_launch", note)
    loss = mpcl.RetrievalLoss(all_pairs=True)
    with fake_group(1), Operations([]):
        loss(*arguments_of(loss))
    assert outputs and not any(torch._C._is_alias_of(*pair) for pair in outputs)


def test_features_are_converted_once_however_many_spans_use_them():
    noted = launches(mpcl.ClipLoss(), 1, rows=20_000)
    assert noted.count("accumulate_program") > 4 and noted.count("to_float16_program") == 2


@pytest.mark.parametrize("inner", [mpcl.ClipLoss(), mpcl.SigLipLoss(), mpcl.RetrievalLoss()])
def test_matryoshka_communicates_as_much_as_one_prefix(inner):
    def messages(loss):
        kinds = ("handshake", "all_gather", "reduce_scatter", "all_reduce")
        return [name for name in launches(loss, 8) if name in kinds]

    assert messages(mpcl.MatryoshkaLoss(inner, [64, 256, 768])) == messages(inner)


@pytest.mark.parametrize("exchange", ["gather", "sliced", "bidir"])
def test_no_python_work_grows_with_the_square_of_the_ranks(exchange):
    loss = mpcl.RetrievalLoss(all_pairs=True, exchange=exchange)

    def steps(size):
        """Lines run, plus the items that builtins such as `sum` walk over."""
        count, real_sum = 0, sum

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace if "mpcl" in frame.f_code.co_filename else None

        def counted_sum(items, start=0):
            return real_sum((x for x in items), start)

        arguments, outer = arguments_of(loss, rows=16), sys.gettrace()
        with fake_group(size), Operations([]), mock.patch("builtins.sum", counted_sum):
            sys.settrace(trace)
            try:
                loss(*arguments)
            finally:
                sys.settrace(outer)
        return count

    steps(2)  # imports and caches
    assert steps(256) <= 4.5 * steps(64)
