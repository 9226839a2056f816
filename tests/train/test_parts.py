"""The trainer's smaller parts: scores, metrics, devices, apex, and faults on one rank."""

import math
import sys
import types

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mpcl.losses.recall import recall_by_id
from mpcl.train import apex
from mpcl.train.config import EngineConfig
from mpcl.train.config_file import load_config
from mpcl.train.data import DataError, Dataset, TrainingBatches
from mpcl.train.errors import JobError
from mpcl.train.export import load_model
from mpcl.train.loop import Job
from mpcl.train.metrics import read_metrics
from mpcl.train.model import ScaleHead, to_device
from mpcl.train.ranks import choose_device
from tests.harness.ranks import run_ranks
from tests.train.jobs import ENGINES, TINY, losses, refusals, run_command, train


def test_recall_counts_repeated_rows_once_and_accepts_any_answer():
    keys = torch.eye(3)[[0, 0, 1, 2]], torch.tensor([7, 7, -3, 5])
    # Query 1 has two answers and finds the second. Query 2 finds its one, and query 3 does not.
    queries = torch.eye(3)[[1, 0, 1, 0]], torch.tensor([1, 2, 1, 3])
    scores = recall_by_id(queries, keys, torch.tensor([7, 7, -3, 5]), group="local")
    assert scores == {1: 2 / 3, 5: 1, 10: 1}


def test_the_logged_recall_is_that_of_the_exported_model(tmp_path):
    overrides = [*ENGINES["pipeline"], "data.train=emoji", "data.eval_records=37"]
    assert "step 3, held out:  text to image recall@1" in train(tmp_path, *overrides)
    model, tokenizer = load_model(tmp_path / "model.safetensors")
    data = Dataset(load_config(TINY, overrides).data, "image_text", tokenizer)
    (batch,) = data.evaluation_batches(rows=37, rank=0, world_size=1)
    features = model.embed(batch)
    cosines = features["text"] @ features["image"].T
    places = (cosines > cosines.diagonal()[:, None]).sum(1)
    logged = read_metrics(tmp_path, "eval")[-1]
    for k in (1, 5, 10):
        assert logged[f"text_to_image_recall@{k}"] == (places < k).double().mean()

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(losses(tmp_path))


def test_bad_data_on_one_rank_stops_all(tmp_path):
    def spoil(rank):
        def fail(self):
            raise DataError("pairs.tsv:7: too many unreadable images")

        if rank > 0:  # of these, only the first stage's reads any
            TrainingBatches.__next__ = fail

    messages = refusals(tmp_path, *ENGINES["megatron"], prepare=spoil)
    assert messages == ["on rank 1: pairs.tsv:7: too many unreadable images\n"] * 4


def test_a_diverged_job_stops_before_it_saves(tmp_path):
    overrides = ["engine.ranks=2", "engine.stages=2", "save_every=1", "optimizer.lr=1e30"]
    for message in refusals(tmp_path, *overrides):
        assert message.startswith("the loss is nan at step 2")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]


@pytest.mark.parametrize("save_every", [0, 1])
def test_weights_spoilt_by_the_last_update_are_not_kept(tmp_path, save_every):
    def spoil(rank):
        def step(job, number, step=Job.step):
            assert not step(job, number)
            if rank == 1:
                job.engine.model.head.logit_bias.data.fill_(math.nan)

        Job.step = step

    overrides = ["engine.ranks=2", "engine.stages=2", "steps=1", f"save_every={save_every}"]
    for message in refusals(tmp_path, *overrides, prepare=spoil):
        assert "head.logit_bias is not finite after step 1" in message
    assert not (tmp_path / "checkpoints").exists() and not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("stored", "sign", "scale", "gradient"),
    [(50, 1, 50, 50), (50, -1, 50, -50), (200, 1, 100, 100), (200, -1, 100, 0)],
)
def test_a_scale_over_the_limit_can_only_fall(stored, sign, scale, gradient):
    head = ScaleHead(load_config(TINY))
    head.log_scale.data.fill_(math.log(stored))
    value = head([torch.ones(1, 2)] * 2)["logit_scale"]
    (sign * value).backward()
    assert (value.item(), head.log_scale.grad.item()) == pytest.approx((scale, gradient))


def test_what_deepspeed_refuses_is_explained(tmp_path):
    settings = "engine.deepspeed={fp16: {enabled: auto}, zero_optimization: {stgae: 2}}"
    (message,) = refusals(tmp_path, "engine.name=zero", settings)
    assert "stgae" in message and "remove that setting in engine.deepspeed" in message


def test_an_unwritable_output_is_found_before_training(tmp_path):
    (tmp_path / "file").touch()
    for message in refusals(tmp_path / "file/output", "engine.ranks=2"):
        assert "Not a directory" in message


def test_the_launcher_must_start_the_configs_ranks():
    for status, printed in run_ranks(2, run_command, [TINY, "engine.ranks=4"]):
        assert status == 1 and "engine.ranks is 4, but the launcher started 2" in printed


def test_nested_batches_move():
    batch = {"image_crops": {"0": torch.ones(1)}, "text_tokens": torch.ones(1), "captions": ["a"]}
    moved = to_device(batch, torch.device("meta"))
    assert moved["image_crops"]["0"].is_meta and moved["captions"] == ["a"]


def test_gpus_are_used_only_if_every_rank_gets_one(monkeypatch):
    environment = {"LOCAL_SIZE": "4", "LOCAL_RANK": "3", "OMP_NUM_THREADS": "1"}
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert choose_device(EngineConfig()) == torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(JobError, match="2 GPUs for 4 ranks"):
        choose_device(EngineConfig(device="cuda"))
    assert choose_device(EngineConfig()) == torch.device("cpu")
    assert environment["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize("found", apex.Apex)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_apex_is_used_only_when_its_cuda_build_meets_a_gpu(monkeypatch, found, device):
    stand_in = types.SimpleNamespace(FusedAdam="fused", FusedLayerNorm="fused")
    monkeypatch.setitem(sys.modules, "apex.optimizers", stand_in)
    monkeypatch.setitem(sys.modules, "apex.normalization", stand_in)
    monkeypatch.setattr(apex, "find_apex", lambda: found)
    chosen = apex.adamw_class(torch.device(device)), apex.layer_norm_class(torch.device(device))
    is_fused = (found, device) == (apex.Apex.CUDA, "cuda")
    assert chosen == (("fused", "fused") if is_fused else (torch.optim.AdamW, torch.nn.LayerNorm))
