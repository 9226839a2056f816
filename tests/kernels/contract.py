"""The tests that every back end passes: torch on each route, and Triton interpreted or on a GPU."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mpcl.kernels import choose_kernel, trial
from tests.harness.batches import Batch, every_option, gradients, make_batch
from tests.harness.compare import assert_equal
from tests.kernels.dense_kernel import DenseKernel

CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Half-precision gradients are rounded to their dtype at the end, which alone may cost 2⁻⁸ or 2⁻¹¹.
GRADIENT_TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}
LOSSES = ("ClipLoss", "SigLipLoss", "RetrievalLoss")

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_loss = pytest.mark.parametrize("loss", LOSSES)


def batch_of(loss, a, b, scale, bias=0.0, **options):
    names = (
        ("queries", "passages") if loss == "RetrievalLoss" else ("image_features", "text_features")
    )
    arguments = dict(zip(names, (a, b), strict=True)) | {"logit_scale": torch.tensor(scale)}
    if loss == "SigLipLoss":
        arguments["logit_bias"] = torch.tensor(bias)
    return Batch(loss, arguments, [len(a)], options)


def pairs(rows, width, common=0.0, alike=0.3):
    """Unit rows. Any two have a cosine near `common`, and a pair shares `alike` of the rest."""
    generator = torch.Generator().manual_seed(0)
    centre, first, noise = (
        F.normalize(torch.randn(count, width, generator=generator)) for count in (1, rows, rows)
    )
    second = alike * first + (1 - alike**2) ** 0.5 * noise
    return [F.normalize(common**0.5 * centre + (1 - common) ** 0.5 * x) for x in (first, second)]


def untrained_batch(twins=False):
    """Every positive's entry of the gradient is near -2 + 2/N, so all round the same way."""
    batch = batch_of("ClipLoss", *pairs(150, 64, common=0.99, alike=0.0), 14.25)
    if twins:
        batch.arguments["image_ids"] = torch.arange(150) // 2
    return batch


class Contract:
    backend = "torch"
    device = CPU

    def run(self, batch, dtype, frozen=(), factor=1.0):
        arguments = batch.local(0, dtype, frozen, self.device)
        for name in {"logit_scale", "logit_bias"} & set(arguments):
            scalar = arguments[name]
            arguments[name] = scalar.detach().float().requires_grad_(scalar.requires_grad)
        value = batch.call(arguments, backend=self.backend)
        return {"value": value.detach()} | gradients(value * factor, arguments)

    def check(self, batch, dtype, frozen=(), factor=1.0, tolerance=None):
        value, expected = batch.dense(dtype)
        found, tolerance = (
            self.run(batch, dtype, frozen, factor),
            tolerance or GRADIENT_TOLERANCE[dtype],
        )
        assert_equal(found.pop("value"), value, min(tolerance, 1e-4), f"value of {batch}")
        for name, gradient in found.items():
            assert_equal(
                gradient.double() / factor, expected[name], tolerance, f"{name} of {batch}"
            )

    @every_dtype
    @pytest.mark.parametrize("roles", ["labels", "matches", "dropped matches"])
    def test_each_method_does_what_the_interface_says(self, dtype, roles):
        def results(kernel, dtype, device):
            block = trial.sample_block(roles != "labels", dtype, device)
            block = replace(block, drop_matches=roles == "dropped matches")
            return trial.results(kernel, block, roles != "labels")

        found = results(choose_kernel(self.backend, self.device, dtype), dtype, self.device)
        for name, expected in results(DenseKernel, torch.float64, CPU).items():
            is_narrow = "gradients" in name and dtype != torch.float32
            assert_equal(found[name], expected, 5e-4 if is_narrow else 1e-5, name)

    @every_dtype
    def test_every_option_of_every_loss(self, dtype):
        for batch in every_option([37]):
            if batch.loss in LOSSES:
                self.check(batch, dtype)

    @every_loss
    @pytest.mark.parametrize(("rows", "width"), [(0, 3), (2, 1), (3, 200), (128, 64), (129, 65)])
    def test_any_shape(self, loss, rows, width):
        self.check(make_batch(loss, [rows], width=width), torch.float32)

    @every_loss
    def test_frozen_inputs(self, loss):
        batch = make_batch(loss, [9])
        first, second, *scalars = batch.arguments
        for frozen in (
            [first],
            [second],
            [first, second, "logit_scale"],
            [first, second, *scalars],
        ):
            self.check(batch, torch.bfloat16, frozen)

    @every_loss
    def test_strides_do_not_change_the_result(self, loss):
        batch = batch_of(loss, *pairs(20, 64), 10.0)
        arguments = batch.local(0, torch.float32, device=self.device)
        first, second = list(arguments)[:2]
        transposed = arguments[first].T.contiguous().T
        misaligned = F.pad(arguments[second], (1, 15))[:, 1:65]
        value = batch.call(
            arguments | {first: transposed, second: misaligned}, backend=self.backend
        )
        for name, gradient in gradients(value, arguments).items():
            assert_equal(gradient, batch.dense(torch.float32)[1][name], 1e-5, name)

    def test_offsets_past_two_to_the_31(self):
        batch = batch_of("ClipLoss", *pairs(10, 64), 10.0)
        arguments = batch.local(0, torch.float16, device=self.device)
        expected = batch.call(arguments, backend=self.backend)
        # On the CPU only the pages that are touched take memory.
        storage = torch.empty(9 * 2**28 + 128, dtype=torch.float16, device=self.device)
        for name, start in (("image_features", 0), ("text_features", 64)):
            far_apart = storage.as_strided((10, 64), (2**28, 1), start)
            arguments[name] = far_apart.copy_(arguments[name].detach())
        assert_equal(batch.call(arguments, backend=self.backend), expected, 1e-6)

    @every_loss
    @pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
    def test_half_precision_with_a_large_common_component(self, loss, dtype):
        batch = batch_of(loss, *pairs(256, 64, common=0.9), 100.0, -97.0)
        found, (_, expected) = self.run(batch, dtype), batch.dense(dtype)
        for name in expected:
            assert_equal(found[name], expected[name], 3e-3, name)

    @pytest.mark.parametrize("twins", [False, True])
    @pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
    def test_equal_entries_of_the_gradient_do_not_round_into_a_bias(self, dtype, twins):
        batch = untrained_batch(twins)
        found, (_, expected) = self.run(batch, dtype, factor=64.0), batch.dense(dtype)
        for name, gradient in expected.items():
            # The scale's gradient is a sum near 0, so it magnifies rounding.
            tolerance = 5e-3 if name == "logit_scale" else GRADIENT_TOLERANCE[dtype]
            assert_equal(found[name], 64 * gradient, tolerance, name)

    @every_loss
    @every_dtype
    def test_a_tiny_loss_keeps_its_gradient(self, loss, dtype):
        """Every probability is below 10⁻¹², which float16 cannot hold, even times 2¹⁵."""
        rows, scale = 16, 32.0 if loss != "SigLipLoss" else 64.0
        # The reference loses such a loss to rounding, so the expectation is in closed form.
        found = self.run(
            batch_of(loss, torch.eye(rows), torch.eye(rows), scale, -32.0), dtype, factor=2.0**40
        )
        term = torch.tensor(-32.0, dtype=torch.float64).exp()
        own, terms = (1, rows) if loss == "SigLipLoss" else (rows - 1, rows - 1)
        expected = (1 - (1 + own) * torch.eye(rows)) * term * scale / rows * 2.0**40
        assert_equal(found.pop("value"), terms * term, 1e-5)
        for gradient in list(found.values())[:2]:
            assert_equal(gradient, expected, GRADIENT_TOLERANCE[dtype])

    @pytest.mark.parametrize("size", [2.0**-40, 2.0**30])
    def test_bfloat16_features_beyond_the_range_of_float16(self, size):
        a, b = pairs(24, 16)
        self.check(batch_of("ClipLoss", a * size, b / size, 8.0), torch.bfloat16)

    def test_a_gradient_entry_above_the_guessed_range(self):
        """With 12 duplicates, a row's own entry is about 11."""
        a, _ = pairs(12, 16)
        batch = batch_of("ClipLoss", a, a, 16.0)
        batch.arguments["image_ids"] = torch.zeros(12, dtype=torch.int64)
        self.check(batch, torch.float16)

    @pytest.mark.parametrize("loss", ["ClipLoss", "RetrievalLoss"])
    @pytest.mark.parametrize("scale", [3.3, 1e4 / 3, 1e9 / 3, -1e9 / 3])
    def test_exact_ties_at_any_scale(self, loss, scale):
        rows = torch.full((70, 3), 0.75)
        found = self.run(batch_of(loss, rows, rows, scale), torch.float32)
        assert_equal(found.pop("value"), torch.tensor(70.0).log(), 1e-6)
        for gradient in list(found.values())[:2]:  # 0, but for the rounding of 70 equal terms
            assert gradient.abs().max() <= 1e-5 * abs(scale) / 70

    @every_loss
    @pytest.mark.parametrize("scale", [0.0, -30.0, 100.0, 1000.0])
    def test_extreme_scales(self, loss, scale):
        a, b = ((x * 16).round() / 16 for x in pairs(48, 16))  # whose logits are exact
        self.check(batch_of(loss, a, b, scale, -5.0), torch.float32)

    @every_loss
    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_a_non_finite_input_reaches_every_result(self, loss, bad):
        a, b = pairs(12, 8)
        a[3, 2] = bad
        for name, x in self.run(batch_of(loss, a, b, 10.0), torch.bfloat16).items():
            assert not x.isfinite().any(), name

    @every_loss
    def test_results_repeat_bit_for_bit(self, loss):
        batch = batch_of(loss, *pairs(150, 24), 30.0, -5.0)
        first, second = (self.run(batch, torch.bfloat16) for _ in range(2))
        assert all(torch.equal(first[name], second[name]) for name in first)
