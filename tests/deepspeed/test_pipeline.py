"""`PipelineLoss`: evaluation, DeepSpeed's silent cases, and faults on any stage."""

import math
from functools import partial

import pytest
import torch
from deepspeed.pipe import TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn

import mpcl
from mpcl.integrations.deepspeed import PipelineLoss, cached_backward
from tests.deepspeed.steps import check_step, even_batch_split, pairs, pipeline
from tests.harness.compare import assert_equal
from tests.harness.engines.deepspeed import LEARNING_RATE, allow_fp16, is_unchanged, weights
from tests.harness.ranks import run_ranks
from tests.harness.simulation import duration, most_graphs, recording_work
from tests.layouts.table import CASES
from tests.layouts.towers import CLIP, Batch, Block, OneProcess, Towers, failing, own_generator


def new_batch(engine, dtype=torch.float32, rows=2):
    return Batch(even_batch_split(engine, rows), engine.global_steps, dtype)


def train(engine, loss):
    return loss.train_batch(engine, pairs(engine, new_batch(engine)))


def check_train(engine, loss, dtype=torch.float32, rows=2, **options):
    batch = new_batch(engine, dtype, rows)
    check_step(engine, batch, partial(loss.train_batch, engine, pairs(engine, batch)), **options)


def layers(case=CLIP):
    return list(Towers(case, torch.float32))


def test_evaluation_between_steps_with_other_shapes_and_a_monitor(tmp_path):
    def work(rank):
        inner = CLIP.loss(stats=True)
        monitor = {"enabled": True, "output_path": str(tmp_path)}
        engine, loss = pipeline(2, loss=PipelineLoss(inner), csv_monitor=monitor)
        check_train(engine, loss)
        before, batch = weights(engine), Batch([[5, 5], [4, 4]], dtype=torch.float32)
        value, features = loss.eval_batch(
            engine, pairs(engine, batch), num_micro_batches=2, return_features=True
        )
        assert len(features) == 2 * engine.is_last_stage()
        (model := Towers().eval()).load_state_dict(before)
        chunks = batch.chunks(engine.grid.get_data_parallel_rank())
        for found, (a, b, rows) in zip(features, chunks, strict=False):
            for name, x in model(a.double(), b.double(), rows).items():
                assert_equal(found[name], x, 1e-5, name)
        assert_equal(value, OneProcess().solve(batch, before)[0], 1e-5)
        assert is_unchanged(engine, before)
        check_train(engine, loss, rows=3)
        with pytest.raises(ValueError, match="group=None means all 4 ranks, but DeepSpeed's"):
            CLIP.loss()(torch.ones(1, 2), torch.ones(1, 2), 1.0)
        return {name: x.item() for name, x in inner.stats.items()}

    stats = run_ranks(4, work)
    assert stats[0] and stats == [stats[0]] * 4
    assert {file.stem for file in tmp_path.rglob("*.csv")} >= {
        f"Train_Samples_{name}" for name in ("train_loss", *stats[0])
    }


def test_clipping_counts_every_stage_and_half_precision_is_scaled():
    def work(rank):
        for stage in (0, 1):
            check_train(*pipeline(2, stage=stage, gradient_clipping=0.5), clip=0.5)
        # The model itself runs in half precision: the bounds are 16 roundings of each type.
        bf16 = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
        check_train(*pipeline(2, stage=1, **bf16), torch.bfloat16, tolerance=16 * 2**-8)
        allow_fp16()
        engine, loss = pipeline(2, stage=1, fp16={"enabled": True, "initial_scale_power": 8})
        before, batch = weights(engine), new_batch(engine, torch.float16)
        batch.whole[0][0] = math.inf
        assert not loss.train_batch(engine, pairs(engine, batch)).isfinite()
        assert engine.skipped_steps == 1 and is_unchanged(engine, before)
        check_train(engine, loss, torch.float16, tolerance=16 * 2**-11)
        with pytest.raises(ValueError, match="fp16 at ZeRO stage 0"):
            train(*pipeline(2, fp16={"enabled": True}))

    run_ranks(2, work)


def test_the_default_keeps_what_the_schedule_holds_and_recovers_memory():
    def work(rank):
        (engine, loss), orders = pipeline(4, microbatches=8), []
        for _ in range(3):
            with recording_work() as order:
                check_train(engine, loss)
            orders.append(order)
        with failing(engine.module.forward_funcs[0], 5, rank == 2, torch.OutOfMemoryError):
            check_train(engine, loss)
        return orders

    first, _, warm = zip(*run_ranks(4, work), strict=True)
    assert list(map(most_graphs, first)) == [4, 3, 2, 1]
    assert (duration(first), duration(warm)) == (33 + 7, 33)


def test_a_tied_layer_counts_once_in_the_clipped_norm():
    def work(rank):
        names = [name for name, _ in Block(0).named_parameters()]
        tied = TiedLayerSpec("tied", Block, 0, tied_weight_attr=names)
        model = [tied, *layers()[1:3], tied, layers()[-1]]
        engine, loss = pipeline(2, layers=model, gradient_clipping=0.5)
        before = weights(engine)
        train(engine, loss)
        updates = [(x - before[name]).flatten() for name, x in weights(engine).items()]
        assert_equal(torch.cat(updates).norm(), LEARNING_RATE * 0.5, 1e-5)

    run_ranks(2, work)


def test_labels_batch_fn_seeded_layers_checkpointing_and_dynamic_shapes():
    def work(rank):
        def arguments(outputs, labels):
            return outputs | {"image_ids": labels % 7}

        def batch_fn(chunk):
            calls.append(chunk)
            return chunk, chunk[2]

        calls = []
        engine, loss = pipeline(
            2,
            loss=PipelineLoss(CLIP.loss(), arguments=arguments),
            module={"seed_layers": True, "dynamic_shape": True, "checkpointable_layers": ["Block"]},
            pipeline={"activation_checkpoint_interval": 1, "use_reentrant": False},
        )
        engine.set_batch_fn(batch_fn)
        batch = Batch([[4, 1, 3]], dtype=torch.float32)
        engine.set_dataiterator(iter(batch.chunks(0)))
        check_step(engine, batch, partial(loss.train_batch, engine))
        assert len(calls) == 3 and engine.module.micro_offset == 3

    run_ranks(2, work)


def test_a_float_mask_without_a_gradient_travels_and_buffers_advance_once():
    class AddsMask(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.a, self.b, self.run = block.a, block.b, block.forward
            self.norm = nn.BatchNorm1d(6, affine=False)

        def forward(self, inputs):
            self.norm(inputs[0])
            return torch.ones(2), *self.run(inputs)

    class DropsMask(Block):
        def forward(self, inputs):
            return super().forward(inputs[1:])

    def work(rank):
        model = layers()
        model[2], model[3] = AddsMask(model[2]), DropsMask(3)
        engine, loss = pipeline(2, layers=model)
        assert engine.module.parts == [0, 3, 5]
        check_train(engine, loss)
        assert rank == 1 or model[2].norm.num_batches_tracked == 3

    run_ranks(2, work)


def test_activations_partitioned_over_tensor_parallel_ranks():
    class Packed(Block):
        """DeepSpeed partitions one floating-point tensor."""

        def forward(self, inputs):
            *towers, rows = inputs
            a, b, rows = super().forward((*(towers[0] if self.index == 3 else towers), rows))
            return (torch.stack([a, b]), rows) if self.index == 2 else (a, b, rows)

    def work(rank):
        model = layers()
        model[2:4] = Packed(2), Packed(3)
        for index in (2, 3):
            model[index].load_state_dict(layers()[index].state_dict())
        topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
        module = {"num_stages": None, "topology": topology}
        engine, loss = pipeline(2, layers=model, module=module, gradient_clipping=0.5)
        assert engine.is_pipe_partitioned
        batch = Batch([[2, 2, 2]], dtype=torch.float32)
        for culprit, call in ((0, 0), (0, 4), (1, 0), (1, 4)):
            fault = failing(engine.module.forward_funcs[0], call, engine.stage_id == culprit)
            with fault, pytest.raises(OSError, match="planted"):
                loss.train_batch(engine, pairs(engine, batch))
        batch = Batch([[2, 2, 2]], dtype=torch.float32)
        torch.manual_seed(engine.stage_id)
        check_step(engine, batch, partial(loss.train_batch, engine, pairs(engine, batch)), clip=0.5)

    run_ranks(4, work, timeout=60)


@pytest.mark.parametrize(("stages", "ranks", "zero"), [(2, 4, 1), (3, 3, 0)])
def test_a_fault_on_any_one_rank_is_raised_on_all_before_the_step(stages, ranks, zero):
    def work(rank):
        engine, loss = pipeline(stages, loss=PipelineLoss(CLIP.loss(), keep=0), stage=zero)
        layer, before = engine.module.forward_funcs[0], weights(engine)
        for culprit in range(ranks):
            for call in (0, 1, 3, 5):  # three microbatches, twice
                with failing(layer, call, rank == culprit), pytest.raises(OSError, match="planted"):
                    train(engine, loss)
        with own_generator(layer, rank == 0), pytest.raises(mpcl.ReplayError, match="differs"):
            train(engine, loss)
        for culprit in (0, ranks - 1):
            data = pairs(engine, new_batch(engine))
            if rank == culprit:
                next(data)
            with pytest.raises(ValueError, match="data_iter ended after 2 of this batch's 3"):
                loss.train_batch(engine, data)
        with pytest.raises(ValueError, match="data_iter ended after 0"):
            loss.train_batch(engine, pairs(engine, new_batch(engine)) if rank else iter([]))
        with pytest.raises(StopIteration, match="on every rank"):
            loss.train_batch(engine, iter([]))
        with failing(layer, 1, rank == ranks - 1), pytest.raises(OSError, match="planted"):
            loss.eval_batch(engine, pairs(engine, new_batch(engine)))
        assert engine.global_steps == 0 and is_unchanged(engine, before)
        check_train(engine, loss)

    run_ranks(ranks, work)


def test_what_deepspeed_would_get_wrong_is_refused_on_every_stage():
    def work(rank):
        def refused(message, data=None, **options):
            engine, loss = pipeline(3, **options)
            with pytest.raises(ValueError, match=message):
                loss.train_batch(engine, pairs(engine, data or new_batch(engine)))

        first, *_, head = layers()
        flipped = [first, lambda x: x[::-1], lambda x: x[::-1], Block(1), Block(2), head]
        refused("Put the floats first", layers=flipped)
        refused("dynamic_shape=True", Batch([[2, 2, 1]], dtype=torch.float32))
        refused('"use_reentrant": false', pipeline={"activation_checkpoint_interval": 1})
        refused("PipelineModule's loss_fn", module={"loss_fn": None})
        owner = nn.Linear(1, 1)
        loss = PipelineLoss(lambda logit_scale, **_: owner(logit_scale[0]))
        refused("Make it part of the model", loss=loss)
        with pytest.raises(ValueError, match="Use PipelineLoss"):
            cached_backward(pipeline(3)[0], CLIP.loss(), [])

    run_ranks(3, work)
    with pytest.raises(RuntimeError, match="not the engine's"):
        PipelineLoss(CLIP.loss())(None, None)


def test_swavs_queue_resumes_with_the_optimizer_and_its_loss_is_refused(tmp_path):
    case = CASES[3]

    def work(rank):
        def build():
            swav = case.loss()
            return *pipeline(2, case, loss=PipelineLoss(swav)), swav

        (engine, loss, swav), reference = build(), OneProcess(case)
        check_train(engine, loss, reference=reference)
        loss.eval_batch(engine, pairs(engine, new_batch(engine)))
        engine.save_checkpoint(tmp_path, client_state={"loss": swav.state_dict()})

        engine, loss, swav = build()
        engine.load_checkpoint(tmp_path)
        check_train(engine, loss, reference=reference)

        engine, loss, swav = build()
        _, client_state = engine.load_checkpoint(tmp_path, load_optimizer_states=False)
        with pytest.raises(ValueError, match="comes with the optimizer's"):
            train(engine, loss)
        swav.load_state_dict(client_state["loss"])
        train(engine, loss)

    run_ranks(2, work)
