"""The torch back end on each route, in one tile and in many, with and without its shortcuts."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mpcl.kernels import (
    ROUTES,
    Block,
    Operand,
    choose_route,
    forced_route,
    matmul,
    shortcuts,
    torch_kernel,
    trial,
)
from tests.harness.batches import make_batch
from tests.harness.compare import relative_error
from tests.kernels.contract import CPU, Contract, untrained_batch


@pytest.mark.parametrize("route", ROUTES)
class TestEachRoute(Contract):
    @pytest.fixture(autouse=True)
    def take(self, route):
        with forced_route(route):
            assert choose_route(CPU, torch.bfloat16).name == route
            yield


@pytest.mark.parametrize("cached_bytes", [0, 2**30])
class TestSmallTilesWithShortcuts(Contract):
    @pytest.fixture(autouse=True)
    def shrink(self, monkeypatch, cached_bytes):
        monkeypatch.setattr(torch_kernel, "_CPU_TILE_SIDE", 28)
        monkeypatch.setattr(torch_kernel, "_SMALLEST_SHORTCUT", 0)
        monkeypatch.setattr(shortcuts, "_STRIP_BYTES", 1000)
        monkeypatch.setattr(torch_kernel, "_CACHED_TILES_BYTES", cached_bytes)


def test_dropping_the_residual_of_rounding_would_bias_the_scale(monkeypatch):
    exact = matmul._add_half_product

    def careless(grad, narrow, scale, residual, *rest):
        exact(grad, narrow, scale, 0 * residual, *rest)

    monkeypatch.setattr(matmul, "_add_half_product", careless)
    batch = untrained_batch()
    with forced_route("half"):
        found = Contract().run(batch, torch.bfloat16)["logit_scale"]
    assert relative_error(found, batch.dense(torch.bfloat16)[1]["logit_scale"]) > 0.1


def test_a_device_without_half_precision_products_is_noticed(monkeypatch):
    assert matmul._half_works.__wrapped__(CPU, torch.bfloat16)
    monkeypatch.setattr(matmul, "half_product", lambda x, _: torch.mm(x, x.float()))
    assert not matmul._half_works.__wrapped__(CPU, torch.bfloat16)
    monkeypatch.setattr(matmul, "_half_works", lambda *_: False)
    assert choose_route(torch.device("cuda"), torch.bfloat16).name == "mm"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_half_route_never_reads_a_value(dtype):
    block = trial.sample_block(True, dtype, torch.device("meta"))  # where a read would raise
    with forced_route("half"):
        assert all(x.is_meta for x in trial.results(torch_kernel.TorchKernel, block, True).values())


@pytest.mark.parametrize(
    ("vendor", "capability", "device", "dtype", "route"),
    [
        ("AuthenticAMD", "AVX512", "cpu", torch.float32, "onednn"),
        ("AuthenticAMD", "AVX512", "cpu", torch.bfloat16, "onednn"),
        ("AuthenticAMD", "AVX512", "cpu", torch.float64, "mm"),
        ("AuthenticAMD", "AVX2", "cpu", torch.float32, "mm"),
        ("GenuineIntel", "AVX512", "cpu", torch.float32, "mm"),
        ("AuthenticAMD", "AVX512", "cuda", torch.float32, "mm"),
        ("AuthenticAMD", "AVX512", "cuda", torch.bfloat16, "half"),
    ],
)
def test_the_route_follows_a_fixed_rule(monkeypatch, vendor, capability, device, dtype, route):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(matmul, "processor", lambda: f"vendor_id\t: {vendor}")
    monkeypatch.setattr(matmul, "_half_works", lambda *_: device == "cuda")
    assert choose_route(torch.device(device), dtype).name == route


def test_a_torch_without_the_private_operator_falls_back(monkeypatch):
    monkeypatch.setattr(matmul, "_linear", lambda *_: torch.ops.mkldnn.no_such_operator)
    monkeypatch.setattr(matmul, "_onednn_works", matmul._onednn_works.__wrapped__)
    with forced_route("onednn"):
        assert choose_route(CPU, torch.float32).name == "mm"


@pytest.mark.parametrize(("cached_bytes", "products"), [(4 * 40 * 40, 1), (4 * 40 * 40 - 1, 2)])
def test_tiles_that_fit_the_budget_are_not_computed_again(monkeypatch, cached_bytes, products):
    monkeypatch.setattr(torch_kernel, "_CACHED_TILES_BYTES", cached_bytes)
    batch = make_batch("ClipLoss", [40], width=8)
    with forced_route("mm"), FlopCounterMode(display=False) as counter:
        batch.call(batch.local(0, torch.float32))
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == products * 2 * 40 * 40 * 8


@pytest.mark.parametrize("m", [0, 1, 5, 16, 17, 100])
@pytest.mark.parametrize("n", [0, 1, 5, 16, 17, 100])
def test_tiles_cover_a_block_once_within_their_area(m, n):
    block = Block(Operand(torch.empty(m, 1)), Operand(torch.empty(n, 1)), torch.ones(()), None)
    visits = torch.zeros(m, n)
    for rows, columns in block.tiles(16, 4):
        assert 0 < visits[rows, columns].add_(1).numel() <= 16 * 16
    assert (visits == 1).all()
