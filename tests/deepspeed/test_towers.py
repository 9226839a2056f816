"""`SeparateTowers` under ZeRO."""

import deepspeed
import pytest
import torch

import mpcl
from mpcl.integrations.deepspeed import (
    TowerMpu,
    cached_backward,
    clipping_together,
    load_tower,
    save_tower,
)
from tests.harness.engines.deepspeed import allow_fp16, initialize, is_unchanged, weights
from tests.harness.ranks import run_ranks
from tests.layouts.towers import failing
from tests.step.separate import CLIP_NORM, Job

SPLITS = [[[2, 1, 1], [3]], [[2], [1, 4]]]


def test_towers_train_as_one_model_and_share_faults_and_overflows(tmp_path):
    def work(rank):
        deepspeed.init_distributed("gloo")
        allow_fp16()
        mpu, towers = TowerMpu(2, 2), mpcl.SeparateTowers(mpcl.ClipLoss())

        def take_step(chunks, **options):
            value = cached_backward(engine, towers, chunks, **options)
            with clipping_together(engine, towers):
                engine.step()
            return value, {}

        offload = {"offload_optimizer": {"device": "cpu"}}
        for stages, zero in (((1, 2), {}), ((3, 3), {}), ((2, 1), offload)):
            settings = {"gradient_clipping": CLIP_NORM, "zero_force_ds_cpu_optimizer": False}
            job = Job(SPLITS)
            assert job.index == mpu.tower
            engine = initialize(job.tower.float(), stages[job.index], zero, mpu, **settings)
            job.check(take_step, lambda engine=engine: weights(engine), 1e-4)
            folder, name, saved = tmp_path / str(stages), f"tower {job.index}", weights(engine)
            assert load_tower(engine, folder, name) == (None, None)
            with pytest.raises(ValueError, match="Use save_tower"):
                engine.save_checkpoint(folder)
            save_tower(engine, folder, name)
            engine = initialize(Job(SPLITS).tower.float(), stages[job.index], zero, mpu, **settings)
            load_tower(engine, folder, name)
            assert is_unchanged(engine, saved) and engine.global_steps == 2
            if stages[0] < 3:
                with failing(engine.module.layers, 3, rank == 3), pytest.raises(OSError):
                    take_step(job.chunks(), keep=0)

            job, half = Job(SPLITS), {"fp16": {"enabled": True, "initial_scale_power": 4}}
            engine = initialize(job.tower.float(), stages[job.index], zero, mpu, **settings | half)
            for culprit in (0, 3, None):
                before = weights(engine)

                def spoil(_, __, output, factor=torch.inf if rank == culprit else 1):
                    output.register_hook(lambda x: x * factor)

                with job.tower.layers[0].register_forward_hook(spoil):
                    take_step(job.chunks())
                assert is_unchanged(engine, before) == (culprit is not None), (stages, zero)
            assert engine.skipped_steps == 2

    run_ranks(4, work)
