"""`cached_backward` under ZeRO: accumulation, clipping, half precision, Megatron's groups."""

import math
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

import mpcl
from mpcl.integrations.deepspeed import MegatronMpu, cached_backward, check_engine, private
from mpcl.integrations.megatron import cpu_mode
from tests.deepspeed.steps import check_step
from tests.harness.compare import assert_equal, relative_error
from tests.harness.engines.deepspeed import (
    LEARNING_RATE,
    allow_fp16,
    initialize,
    is_unchanged,
    weights,
)
from tests.harness.ranks import run_ranks
from tests.harness.stateful import OwnRows, closing_over_a_queue
from tests.layouts.towers import CLIP, Batch, Block, OneProcess, Towers, failing, own_generator

UNEVEN = [[2, 3, 1], [4]]
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def towers():
    return Towers(dtype=torch.float32)


def two_passes(engine, loss, chunks, **options):
    value = cached_backward(engine, loss, chunks, **options)
    engine.step()
    return value


def check_two_passes(engine, replica, dtype=torch.float32, loss=None, **options):
    batch = Batch(UNEVEN, engine.global_steps, dtype)
    step = partial(two_passes, engine, loss or CLIP.loss(), batch.chunks(replica))
    check_step(engine, batch, step, **options)


@pytest.mark.parametrize("stage", range(4))
def test_accumulation_clipping_and_half_precision(stage):
    def accumulate(rank, **settings):
        engine = initialize(towers(), stage, gradient_accumulation_steps=2, **settings)
        for _ in range(2):
            before, gradients = weights(engine), []
            for call in range(2):
                assert is_unchanged(engine, before)
                batch = Batch(UNEVEN, call, torch.float32)
                cached_backward(engine, CLIP.loss(), batch.chunks(rank))
                if call or engine.managed_gradient_accumulation():
                    engine.step()
                gradients.append(OneProcess().solve(batch, before)[1])
            for name, after in weights(engine).items():
                mean = (gradients[0][name] + gradients[1][name]) / 2
                assert_equal(after - before[name], -LEARNING_RATE * mean, 1e-5, name)

    def work(rank):
        accumulate(rank)
        accumulate(rank, managed_gradient_accumulation=False)
        check_two_passes(initialize(towers(), stage, gradient_clipping=0.5), rank, clip=0.5)
        # The model itself runs in half precision: the bounds are 16 roundings of each type.
        engine = initialize(towers(), stage, bf16={"enabled": True})
        check_two_passes(engine, rank, torch.bfloat16, tolerance=16 * 2**-8)
        if stage:
            engine = initialize(towers(), stage, OFFLOAD, zero_force_ds_cpu_optimizer=False)
            for _ in range(2):
                check_two_passes(engine, rank)
            wide = {"grad_accum_dtype": "fp32"}
            engine = initialize(towers(), stage, bf16={"enabled": True}, data_types=wide)
            check_two_passes(engine, rank, torch.bfloat16, tolerance=16 * 2**-8)
            allow_fp16()
            engine = initialize(towers(), stage, fp16={"enabled": True, "initial_scale_power": 8})
            before, batch = weights(engine), Batch(UNEVEN, dtype=torch.float16)
            batch.whole[0][0] = math.inf
            assert not two_passes(engine, CLIP.loss(), batch.chunks(rank)).isfinite()
            assert engine.skipped_steps == 1 and is_unchanged(engine, before)
            check_two_passes(engine, rank, torch.float16, tolerance=16 * 2**-11)

    run_ranks(2, work)


@pytest.mark.parametrize("stage", range(4))
def test_faults_on_one_rank_are_raised_on_all_and_leave_no_gradient(stage):
    def check(rank, engine):
        block, before = engine.module[1], weights(engine)

        def raises(kind, message, chunks=None):
            own = Batch(UNEVEN, dtype=torch.float32).chunks(rank)
            with pytest.raises(kind, match=message):
                two_passes(engine, CLIP.loss(), own if chunks is None else chunks, keep=0)

        raises(ValueError, "chunks is empty", iter([]) if rank else None)
        # At stage 3 the forward communicates, and a rank that fails in it can only exit.
        for call in [0, 2, 3, 5] * (stage < 3):
            with failing(block, call, rank == 0):
                raises(OSError, "planted")
        assert engine.global_steps == 0 and is_unchanged(engine, before)
        check_two_passes(engine, rank)
        before = weights(engine)
        with own_generator(block, rank == 0):
            raises(mpcl.ReplayError, "differs between the two passes")
        assert engine.global_steps == 1 and is_unchanged(engine, before)
        check_two_passes(engine, rank)

    def work(rank):
        check(rank, initialize(towers(), stage))
        if stage:
            check(rank, initialize(towers(), stage, OFFLOAD, zero_force_ds_cpu_optimizer=False))

    run_ranks(2, work)


def test_settings_that_give_a_wrong_gradient_are_refused():
    def work(rank):
        allow_fp16()
        scalar = towers()
        scalar[-1].bias = torch.nn.Parameter(torch.tensor(0.0))
        for engine, message in (
            (initialize(towers(), 0, fp16={"enabled": True}), '"stage": 1'),
            (initialize(towers(), 1, {"overlap_comm": True}), '"overlap_comm": false'),
            (initialize(scalar, 0, gradient_clipping=1.0), r"4.bias.*shape \(1,\)"),
            (towers(), "what deepspeed.initialize returned"),
        ):
            with pytest.raises(ValueError, match=message):
                cached_backward(engine, CLIP.loss(), Batch([[2]]).chunks(0))

        engine, outside = initialize(towers(), 1), torch.ones((), requires_grad=True)
        chunks = Batch([[2]], dtype=torch.float32).chunks(0)
        with pytest.raises(ValueError, match="Make it part of the model"):
            cached_backward(engine, lambda logit_scale, **_: logit_scale[0] * outside, chunks)
        with pytest.raises(ValueError, match='grad_reduction="mean"'):
            cached_backward(engine, CLIP.loss(grad_reduction="sum"), chunks)
        with pytest.raises(ValueError, match=r"mpcl\.integrations\.deepspeed\.cached_backward"):
            mpcl.cached_backward(engine, CLIP.loss(), chunks)

    run_ranks(1, work)


def test_control_deepspeed_still_forgets_the_loss_scale_at_stage_0():
    def work(rank):
        allow_fp16()
        engine = initialize(towers(), 0, fp16={"enabled": True, "loss_scale": 4})
        before, batch = weights(engine), Batch([[8]], dtype=torch.float16)
        engine.backward(CLIP.loss()(**engine(*batch.whole)))
        engine.step()
        update = weights(engine)["0.a.weight"] - before["0.a.weight"]
        gradient = OneProcess().solve(batch, before)[1]["0.a.weight"]
        assert relative_error(update, -LEARNING_RATE * gradient) == pytest.approx(0.75, abs=0.02)

    run_ranks(1, work)


def test_too_many_terms_for_bfloat16_sums_are_refused():
    def work(rank):
        def step(microbatches, **settings):
            engine = initialize(towers(), 2, bf16={"enabled": True}, **settings)
            chunks = Batch([[1] * microbatches], dtype=torch.bfloat16).chunks(0)
            return cached_backward(engine, CLIP.loss(), chunks)

        assert step(32).isfinite()
        assert step(33, data_types={"grad_accum_dtype": "fp32"}).isfinite()
        with pytest.raises(ValueError, match=r"33 microbatches in bfloat16.*grad_accum_dtype"):
            step(33)

    run_ranks(1, work)


def test_the_default_clipping_is_warned_of_once():
    def work(rank):
        engine = initialize(towers(), gradient_clipping=None)
        with pytest.warns(UserWarning, match="clipped to a norm of 1"):
            check_engine(engine)
        chosen = initialize(towers(), gradient_clipping=1.0)
        with warnings.catch_warnings(action="error"):
            check_engine(engine)
            check_engine(chosen)

    run_ranks(1, work)


def test_the_loss_and_its_figures_reach_the_monitor(tmp_path):
    def work(rank):
        monitor = {"enabled": True, "output_path": str(tmp_path)}
        engine, loss = initialize(towers(), csv_monitor=monitor), CLIP.loss(stats=True)
        value = two_passes(engine, loss, Batch([[2, 3]], dtype=torch.float32).chunks(0))
        return {name: x.item() for name, x in (loss.stats | {"train_loss": value}).items()}

    (expected,) = run_ranks(1, work)
    assert len(expected) > 1
    for name, value in expected.items():
        (file,) = tmp_path.rglob(f"*{name}.csv")
        assert float(file.read_text().split(",")[-1]) == pytest.approx(value)


def test_dropout_from_megatrons_tracker_is_replayed(monkeypatch):
    draw = Block.mask

    def tracked(*args):
        with tensor_parallel.get_cuda_rng_tracker().fork():
            return draw(*args)

    def work(rank):
        parallel_state.initialize_model_parallel()
        engine = initialize(towers(), mpu=MegatronMpu())
        with cpu_mode():
            tensor_parallel.model_parallel_cuda_manual_seed(rank)
            check_two_passes(engine, rank)
            monkeypatch.setattr(private, "megatrons_tracker", lambda: None)  # the control
            with pytest.raises(mpcl.ReplayError):
                check_two_passes(engine, rank)

    monkeypatch.setattr(Block, "mask", tracked)
    run_ranks(2, work)


def test_megatrons_groups_at_tp2_dp2():
    def work(rank):
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
        group = parallel_state.get_data_parallel_group()
        for stage in (0, 2):
            engine = initialize(towers(), stage, mpu=MegatronMpu(), gradient_clipping=0.5)
            batch = Batch(UNEVEN, dtype=torch.float32)
            torch.manual_seed(group.rank())
            step = partial(two_passes, engine, CLIP.loss(), batch.chunks(group.rank()))
            check_step(engine, batch, step, clip=0.5)
        with own_generator(engine.module[0], dist.get_rank() == 1), pytest.raises(mpcl.ReplayError):
            step()
        with pytest.raises(ValueError, match="group=None means all 4 ranks"):
            CLIP.loss()(**engine.module(*batch.whole))

        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(context_parallel_size=2)
        with pytest.raises(ValueError, match="context_parallel_size=1"):
            MegatronMpu()

    run_ranks(4, work)


def test_a_bare_loss_refuses_the_world_under_sequence_parallelism():
    def work(rank):
        initialize(torch.nn.Linear(2, 2), sequence_parallel_size=2, data_parallel_size=1)
        with pytest.raises(ValueError, match="DeepSpeed's data-parallel group has 1"):
            mpcl.ClipLoss()(torch.eye(2), torch.eye(2), 1.0)

    run_ranks(2, work)


def test_a_version_that_lacks_a_private_name_is_refused(monkeypatch):
    def work(rank):
        for stage in (2, 3):
            check_engine(engine := initialize(towers(), stage))
        monkeypatch.setattr(private, "ENGINE_NAMES", "_renamed")
        with pytest.raises(ImportError, match=r"deepspeed \d.* has no _renamed"):
            check_engine(engine)

    run_ranks(1, work)


def test_a_layer_may_be_frozen_and_unfrozen_in_the_middle_of_training():
    def work(rank):
        engine = initialize(towers(), 2)
        check_two_passes(engine, rank)
        frozen = next(engine.module[1].parameters()).requires_grad_(False)
        before = frozen.clone()
        two_passes(engine, CLIP.loss(), Batch(UNEVEN, dtype=torch.float32).chunks(rank))
        assert torch.equal(frozen.requires_grad_(), before)
        check_two_passes(engine, rank)

    run_ranks(2, work)


def test_the_state_of_a_loss_goes_with_the_engines_checkpoint(tmp_path):
    class Pair(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 8)

        def forward(self, x):
            return *super().forward(x).chunk(2, 1), 2.0

    def work(rank):
        def step(engine, loss):
            torch.manual_seed(10 * engine.global_steps + rank)
            chunks = torch.randn(5 + rank, 3).to(engine.get_data_types()[0]).split(3)
            value = cached_backward(engine, loss, chunks)
            engine.step()
            return value

        makers = [lambda: mpcl.whole_batch(OwnRows(4)), closing_over_a_queue]
        for stage, make in enumerate(makers * 2):
            settings = {"stage": stage} | ({"bf16": {"enabled": True}} if stage == 1 else {})
            engine, loss = initialize(Pair(), **settings), make()
            step(engine, loss)
            engine.save_checkpoint(tmp_path / str(stage))
            resumed = initialize(Pair(), **settings)
            resumed.load_checkpoint(tmp_path / str(stage))
            between = mpcl.whole_batch(lambda a, b, s: mpcl.ClipLoss()(a, b, s), shared=["s"])
            assert step(resumed, between) == step(engine, between), stage
            assert step(resumed, make()) == step(engine, loss), stage
        with pytest.raises(ValueError, match="holds the state of another loss"):
            step(engine, make())

    run_ranks(2, work)
