import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin

import mpcl
from mpcl.integrations.accelerate import cached_backward
from mpcl.integrations.transformers.sharding import shardable
from tests.harness.compare import assert_equal
from tests.trainers.layouts import DDP, each_layout
from tests.trainers.models import (
    LOSSES,
    LR,
    OneProcess,
    arguments,
    dense_loss,
    pairs,
    rows_of,
    two_towers,
)

DATA = pairs(40)


@each_layout
def test_two_steps_of_two_accumulated_batches_equal_one_process(layout):
    kind = "siglip" if layout.name in ("DDP", "ZeRO 3") else "clip"
    bare = layout.two_towers(kind)

    def work(rank):
        plugin = layout.stage and DeepSpeedPlugin(
            hf_ds_config=layout.deepspeed(train_micro_batch_size_per_gpu=5, gradient_clipping=0),
            zero3_init_flag=False,
        )
        accelerator = Accelerator(
            cpu=not plugin, deepspeed_plugin=plugin, gradient_accumulation_steps=2
        )
        layout.shard(accelerator)
        one = OneProcess(bare)
        with shardable(bare):
            model, optimizer = accelerator.prepare(bare, torch.optim.SGD(bare.parameters(), LR))
        batches = torch.arange(40).split(10)
        for step in range(2):
            expected = [dense_loss(one.model, DATA, rows) for rows in batches[2 * step :][:2]]
            for rows, value in zip(batches[2 * step :], expected, strict=False):
                own = rows.tensor_split([4][: layout.ranks - 1])[rank]
                with accelerator.accumulate(model):
                    found = cached_backward(
                        accelerator,
                        model,
                        LOSSES[kind](),
                        [rows_of(DATA, chunk) for chunk in own.split(2)],
                        keep=1,
                        outputs=lambda output, _: arguments(bare, output),
                    )
                    optimizer.step()
                    optimizer.zero_grad()
                assert_equal(found, value, 1e-5)
            one.step(sum(expected) / 2)
        one.check(layout.weights(bare), 1e-5)

    layout.run(work)


def test_fp8_with_delayed_scaling_is_refused(monkeypatch):
    def work(_):
        # Without a GPU, Accelerate would not start in FP8.
        accelerator = Accelerator(cpu=True)
        monkeypatch.setattr(Accelerator, "mixed_precision", "fp8")
        monkeypatch.setenv("ACCELERATE_FP8_BACKEND", "TE")
        with pytest.raises(ValueError, match=r"delayed FP8 scaling.*use_mxfp8_block_scaling"):
            cached_backward(accelerator, two_towers("clip"), LOSSES["clip"](), [{}])

    DDP.run(work)


def test_a_model_that_was_not_prepared_is_refused():
    def work(_):
        with pytest.raises(ValueError, match=r"model that accelerator.prepare returned"):
            cached_backward(Accelerator(cpu=True), two_towers("clip"), LOSSES["clip"](), [{}])

    DDP.run(work)


def test_accumulation_averages_the_gradient_of_the_losses_own_parameter():
    def work(_):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, scale = (
            accelerator.prepare(torch.nn.Linear(2, 2)),
            torch.nn.Parameter(torch.ones(())),
        )
        loss = mpcl.whole_batch(lambda x: scale + x.sum(), gather=True)
        for _ in range(2):
            with accelerator.accumulate(model):
                cached_backward(accelerator, model, loss, [torch.ones(3, 2)])
        assert scale.grad == 1 and (model.module.bias.grad == 6).all()

    DDP.run(work)
