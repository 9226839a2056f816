"""DeepSpeed files of the kinds that are published for Hugging Face's Trainer."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from mpcl.tools.train import main
from mpcl.train.config import Config
from mpcl.train.config_file import load_config
from mpcl.train.deepspeed_file import fit_to_job
from mpcl.train.metrics import read_metrics
from tests.harness.compare import assert_equal
from tests.train.jobs import TINY, losses, train, weights
from tests.train.test_engines import STEP_TOLERANCE, step_errors


def auto(names):
    return dict.fromkeys(names.split(), "auto")


SCALING = {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 2}
COMMON = {
    "fp16": SCALING,
    "bf16": SCALING,
    "optimizer": {"type": "AdamW", "params": auto("lr betas eps weight_decay")},
    **auto("train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **auto("gradient_clipping"),
}
DECAY = {
    "type": "WarmupDecayLR",
    "params": auto("warmup_min_lr warmup_max_lr warmup_num_steps total_num_steps"),
}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
STAGE_3 = {"stage": 3, "offload_param": {"device": "cpu"}, "sub_group_size": 1e9, **OFFLOAD}
STAGE_3 |= auto("reduce_bucket_size stage3_prefetch_bucket_size stage3_param_persistence_threshold")


def job(tmp_path, file, engine="zero"):
    (tmp_path / "ds.json").write_text(json.dumps(COMMON | file, indent=4))
    return [f"engine.name={engine}", "engine.ranks=2", f"engine.deepspeed={tmp_path}/ds.json"]


def test_a_file_of_autos_trains_to_the_plain_jobs_weights(tmp_path):
    zero = {"stage": 2, "reduce_bucket_size": "auto", "round_robin_gradients": True, **OFFLOAD}
    overrides = job(tmp_path, {"zero_optimization": zero, "gradient_accumulation_steps": 1})
    train(tmp_path, *overrides, "save_every=2", "steps=2")
    assert "resuming from" in train(tmp_path, *overrides)
    values, errors = step_errors(tmp_path, [])
    assert_equal(losses(tmp_path), values, 1e-5, "losses")
    assert max(errors.values()) < STEP_TOLERANCE, errors


@pytest.mark.parametrize(("engine", "zero"), [("zero", STAGE_3), ("pipeline", {"stage": 0})])
def test_a_files_scheduler_is_followed_and_resumed(tmp_path, monkeypatch, engine, zero):
    overrides = job(tmp_path, {"zero_optimization": zero, "scheduler": DECAY}, engine)
    overrides += ["steps=6", "save_every=4", "optimizer.warmup_steps=3", "batch.microbatch=4"]
    overrides += ["model.image.depth=1", "model.text.depth=0"]
    assert "the rate follows the file's WarmupDecayLR" in train(tmp_path, *overrides)
    whole = weights(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-00000006")
    train(tmp_path, *overrides)
    assert all(x.equal(whole[name]) for name, x in weights(tmp_path).items())

    # DeepSpeed's rise is logarithmic and begins late, and its fall is linear.
    rates = [0.01 * x for x in (0, 0, math.log(2, 3), 1, 1, 2 / 3)]
    assert [line["lr"] for line in read_metrics(tmp_path, "train")] == pytest.approx(rates)
    monkeypatch.setattr(Config, "learning_rate", lambda _, step: rates[step - 1])
    _, errors = step_errors(tmp_path, overrides)
    assert max(errors.values()) < STEP_TOLERANCE, errors


def test_auto_is_filled_as_by_hugging_face(tmp_path):
    file = {"zero_optimization": STAGE_3, "scheduler": DECAY, "bf16": {"enabled": "auto"}}
    overrides = [*job(tmp_path, file), "engine.ranks=1", "optimizer.clip=0.5"]
    ours = fit_to_job(load_config(TINY, overrides), width=12)
    same = {"learning_rate": 0.01, "warmup_steps": 2, "max_grad_norm": 0.5, "use_cpu": True}
    arguments = TrainingArguments(tmp_path, per_device_train_batch_size=16, **same)
    theirs = HfTrainerDeepSpeedConfig(str(tmp_path / "ds.json"))
    theirs.trainer_config_process(arguments)
    model = SimpleNamespace(config=SimpleNamespace(hidden_size=12))
    theirs.trainer_config_finalize(arguments, model, 3)
    del ours["zero_force_ds_cpu_optimizer"]
    assert len(ours) == 6 and ours == {key: theirs.config[key] for key in ours}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("gradient_clipping=1.0", None),
        ("optimizer={type: Adam, params: {betas: [0.9, 0.95], torch_adam: true}}", None),
        ("train_micro_batch_size_per_gpu=2", None),
        ("gradient_accumulation_steps=4", None),
        ("gradient_accumulation_steps=2", "is 2, but the job has 4. Change batch.size and"),
        ("train_batch_size=32", "train_batch_size is 32, but the job has 16. Change batch.size"),
        ("gradient_clipping=2", "is 2, but the job has 1.0. Change optimizer.clip"),
        ("bf16.enabled=true", "is True, but the job has False. Change engine.precision"),
        ("fp16.enabled=true", "fp16.enabled is True, but the trainer has only False"),
        ("optimizer.params.lr=3e-5", "is 3e-05, but the job has 0.01. Change optimizer.lr"),
        ("optimizer.type=Lamb", "optimizer.type is 'Lamb', but the trainer has only 'adamw'"),
        ("scheduler.params.total_num_steps=9", "is 9, but the job has 3. Change steps"),
        ("bf16=true", "bf16 must be a section"),
        ("zero_optimisation={}", "did you mean 'zero_optimization'"),
    ],
)
def test_only_a_real_conflict_is_refused(tmp_path, capsys, override, message):
    overrides = [*job(tmp_path, {"scheduler": DECAY}), f"engine.deepspeed.{override}"]
    assert main([TINY, *overrides, "--dry-run"]) == bool(message)
    assert (message or "") in capsys.readouterr().err


def test_a_scheduler_and_min_lr_conflict(tmp_path, capsys):
    assert main([TINY, *job(tmp_path, {"scheduler": DECAY}), "optimizer.min_lr=1e-5"]) == 1
    assert "takes the place of optimizer.min_lr" in capsys.readouterr().err
