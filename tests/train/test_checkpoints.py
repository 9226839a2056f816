"""A killed job resumes to the weights of one that was never interrupted."""

import builtins
import hashlib
import io
import json
import math
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from mpcl.train import checkpoint
from mpcl.train.config_file import load_config
from mpcl.train.export import load_model
from mpcl.train.loop import Job
from mpcl.train.metrics import read_metrics
from tests.data.files import write_shards
from tests.harness.compare import assert_equal
from tests.harness.ranks import rank_outcomes, run_ranks
from tests.train.jobs import (
    ENGINES,
    SHARDED,
    TINY,
    attempt,
    losses,
    refusals,
    run_command,
    signal_in_step,
    train,
    write_queries,
)

# Dropout, random crops and a queue: every part of the state shows in the weights.
STATEFUL = [
    "steps=6",
    "save_every=2",
    "keep_checkpoints=1",
    "batch.microbatch=4",
    "model.dropout=0.2",
    "loss.name=swav",
    "loss.options.queue_length=24",
]


def kill_at(owner, name, call, after=None):
    """Kill a rank on entering its `call`th call of a function, or once `after` has spoilt it."""

    def prepare(rank):
        original, calls = getattr(owner, name), iter(range(1, 10**9))

        def deadly(*args, **kwargs):
            if next(calls) != call:
                return original(*args, **kwargs)
            if after:
                after(original, *args, **kwargs)
            os.kill(os.getpid(), signal.SIGKILL)

        setattr(owner, name, deadly)

    return prepare


def half_a_file(save, state, file, **options):
    save(state, file, **options)
    os.truncate(file, 100)


def kill_while_removing_a_checkpoint(rank):
    def rmtree(folder, remove=shutil.rmtree, **options):
        if (manifest := Path(folder) / "manifest.json").exists():
            manifest.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        remove(folder, **options)

    shutil.rmtree = rmtree


def run_killed(output, overrides, prepare):
    arguments = [TINY, f"output={output}", *overrides]
    ranks = load_config(TINY, overrides).engine.ranks
    outcomes = rank_outcomes(ranks, run_command, arguments, prepare, stop_on_error=True)
    assert -signal.SIGKILL in [outcome.exit_code for outcome in outcomes]


def exported(output):
    return (output / "model.safetensors").read_bytes()


def folders(output):
    return sorted(path.name for path in (output / "checkpoints").iterdir())


@pytest.mark.parametrize("engine", ["megatron", "pipeline", "zero2"])
def test_a_job_killed_again_and_again_ends_with_the_same_bits(tmp_path, engine):
    overrides = [*ENGINES[engine], *STATEFUL]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(whole, *overrides)

    run_killed(broken, overrides, kill_at(Job, "step", 4))
    assert folders(broken) == ["step-00000002"]
    run_killed(broken, overrides, kill_at(checkpoint, "write_tensors", 1, after=half_a_file))
    assert folders(broken) == ["step-00000002", "step-00000004.partial"]
    run_killed(broken, overrides, kill_while_removing_a_checkpoint)
    assert folders(broken) == ["step-00000002.partial", "step-00000004"]

    assert "resuming from" in train(broken, *overrides)
    assert exported(broken) == exported(whole)
    assert losses(broken) == losses(whole)
    assert folders(broken) == ["step-00000006"]


def layout(name, ranks, stages=1, *more):
    return [f"engine.name={name}", f"engine.ranks={ranks}", f"engine.stages={stages}", *more]


@pytest.mark.parametrize(
    ("saved", "others"),
    [
        (
            layout("megatron", 4, 2, *SHARDED),
            [layout("megatron", 1), layout("megatron", 3, 1, *SHARDED), ENGINES["pipeline"]],
        ),
        (ENGINES["zero2"], [[*ENGINES[x], "engine.ranks=3"] for x in ("zero2", "zero3")]),
    ],
    ids=["megatron", "zero"],
)
def test_a_job_resumes_in_another_layout(tmp_path, saved, others):
    job = [*STATEFUL, "model.dropout=0", "batch.size=12", "batch.microbatch=2", "steps=5"]
    job += ["keep_checkpoints=3"]
    train(tmp_path / "first", *saved, *job)
    for index, other in enumerate(others):
        step, output = "checkpoints/step-00000002", tmp_path / str(index)
        shutil.copytree(tmp_path / "first" / step, output / step)
        assert "resuming from" in train(output, *other, *job)
        assert_equal(losses(output), losses(tmp_path / "first")[2:], 1e-5, str(other))


@pytest.mark.parametrize("engine", [("megatron", 4, 2, *SHARDED), ("zero", 1)], ids=lambda x: x[0])
def test_a_signal_to_one_rank_saves_all_at_one_step(tmp_path, engine):
    overrides, ranks = [*layout(*engine), *STATEFUL, "engine.precision=bf16"], engine[1]
    overrides += ["data.eval=emoji:eval", "data.eval_records=8", "eval_every=3"]
    prepare = signal_in_step(3, victim=ranks // 2)
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    train(whole, *overrides)
    assert {status for status, _ in attempt(stopped, *overrides, prepare=prepare)} == {143}
    assert folders(stopped) == ["step-00000003"]
    train(stopped, *overrides)
    assert (exported(stopped), losses(stopped)) == (exported(whole), losses(whole))
    assert [line["step"] for line in read_metrics(stopped, "eval")] == [0, 3, 6]


def kill_anywhere(victim, fraction):
    """Count a rank's calls over two steps and a save, and kill it that far into the next two."""

    def prepare(rank):
        steps, calls, deadline, step = 0, 0, math.inf, Job.step

        def watch(*_):
            nonlocal calls
            calls += 1
            if calls > deadline:
                os.kill(os.getpid(), signal.SIGKILL)

        def counted_step(*args):
            nonlocal steps, deadline
            steps += 1
            if steps == 2:  # the first is lengthened by imports
                sys.setprofile(watch)
            if steps == 4:
                deadline = calls * (1 + fraction)
            return step(*args)

        if rank == victim:
            Job.step = counted_step

    return prepare


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["megatron", "pipeline", "zero1", "zero3"])
def test_one_rank_killed_at_any_moment_in_bfloat16(tmp_path, engine):
    overrides = [*ENGINES[engine], *STATEFUL, "steps=12", "engine.precision=bf16"]
    overrides += ["model.image.depth=1", "batch.size=8"]
    train(tmp_path / "whole", *overrides)
    ranks, dice = load_config(TINY, overrides).engine.ranks, random.Random(engine)
    for victim in (0, ranks - 1):
        run_killed(tmp_path / "broken", overrides, kill_anywhere(victim, dice.random()))
    assert "resuming from" in train(tmp_path / "broken", *overrides)
    assert exported(tmp_path / "broken") == exported(tmp_path / "whole")


ALONE = [*STATEFUL, "engine.name=zero", "keep_checkpoints=3"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    train(output, *ALONE)
    return output


@pytest.fixture
def at_step_4(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints/step-00000006")
    return tmp_path


def replace_state(folder, state, without=()):
    """Gives rank 0 this state, and the checkpoint a manifest that agrees."""
    torch.save(state, path := folder / "rank-0.pt")
    manifest = json.loads((folder / "manifest.json").read_text())
    for key in ("sha256", *without):
        del manifest[key]
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    manifest["files"][path.name] = {"size": path.stat().st_size, "sha256": digest}
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("part", ["random", "loss", "data"])
def test_the_weights_depend_on_each_stored_part(finished, at_step_4, part):
    now, earlier = (at_step_4 / f"checkpoints/step-0000000{step}/rank-0.pt" for step in (4, 2))
    replace_state(now.parent, torch.load(now) | {part: torch.load(earlier)[part]})
    train(at_step_4, *ALONE)
    assert exported(at_step_4) != exported(finished)


def test_a_torn_line_of_metrics_is_dropped(finished, at_step_4):
    lines = (at_step_4 / "metrics.jsonl").read_text().splitlines(keepends=True)
    (at_step_4 / "metrics.jsonl").write_text("".join(lines[:4]) + lines[4][:20])
    train(at_step_4, *ALONE)
    assert losses(at_step_4) == losses(finished)


def test_a_finished_job_says_so_and_trains_no_more(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    printed = train(tmp_path, *ALONE)
    assert "already finished at step 6" in printed and "100%" not in printed
    assert (losses(tmp_path), exported(tmp_path)) == (losses(finished), exported(finished))


def test_another_jobs_checkpoint_is_left_alone(at_step_4):
    (message,) = refusals(at_step_4, *ALONE, "model.embed_dim=4", "optimizer.lr=1")
    assert "from another job: model.embed_dim was 6 and is 4. Restore" in message
    (message,) = refusals(at_step_4, *ALONE, "loss.options.queue_length=32")
    assert "does not fit loss.options" in message and "queue_length" in message
    assert len(losses(at_step_4)) == 6


def zero_the_middle(path):
    whole = path.read_bytes()
    third = len(whole) // 3
    path.write_bytes(whole[:third] + bytes(third) + whole[2 * third :])
    return whole


def test_a_damaged_or_newer_checkpoint_is_refused(at_step_4):
    folder = at_step_4 / "checkpoints/step-00000004"
    for path in (folder / "exp_avg/__0_0.distcp", folder / "rank-0.pt"):
        whole = zero_the_middle(path)
        assert f"{path.name} is damaged" in refusals(at_step_4, *ALONE)[0]
        path.write_bytes(whole)
    os.truncate(folder / "rank-0.pt", 10)
    assert "rank-0.pt has 10 bytes" in refusals(at_step_4, *ALONE)[0]
    (folder / "manifest.json").write_text('{"format": 3}')
    assert "has format 3, and this mpcl reads formats up to 2" in refusals(at_step_4, *ALONE)[0]


def test_a_changed_manifest_is_refused(at_step_4):
    path = at_step_4 / "checkpoints/step-00000004/manifest.json"
    stored = json.loads(path.read_text())
    older = {key: stored[key] for key in ("format", "settings", "files")}
    for manifest, cause in [
        (older | {"step": 5}, "manifest.json says step 5"),
        (stored | {"step": 5}, "manifest.json says step 5"),
        (stored | {"files": {}}, "manifest.json is damaged"),
    ]:
        path.write_text(json.dumps(manifest))
        assert cause in refusals(at_step_4, *ALONE)[0]


def test_changed_data_is_refused_until_it_is_accepted(tmp_path):
    path = write_queries(tmp_path / "queries.jsonl")
    job = ["engine.ranks=2", "loss.name=retrieval", f"data.train={path}", "save_every=1"]
    job += ["batch.microbatch=8"]
    train(tmp_path, *job, "steps=1")
    lines = path.read_text().splitlines(keepends=True)

    path.write_text("".join(reversed(lines)))
    messages = refusals(tmp_path, *job)
    assert all(f"data.train ({path}) has changed since" in message for message in messages)
    consent = messages[0].split()[-1]
    assert "resuming from" in train(tmp_path, *job, consent, "steps=2")
    assert "resuming from" in train(tmp_path, *job)

    path.write_text("".join(lines[1:] + lines[2:3]))
    assert "has changed since" in refusals(tmp_path, *job, consent)[0]
    assert len(losses(tmp_path)) == 3


@pytest.mark.parametrize("loss", ["retrieval", "clip"])
def test_without_a_digest_another_count_is_refused_until_it_is_accepted(tmp_path, loss):
    def write(count):
        if loss == "clip":
            return write_shards(tmp_path, shards=count, samples=4) / "*.tar"
        return write_queries(tmp_path / "queries.jsonl", count)

    output = tmp_path / "output"
    job = ["engine.name=zero", "engine.ranks=2", f"loss.name={loss}", f"data.train={write(4)}"]
    job += ["save_every=1", "batch.microbatch=8"]
    train(output, *job, "steps=1")
    # Version 0.1.0 stored the count with the place in the data, and no digest.
    folder = output / "checkpoints/step-00000001"
    state = torch.load(folder / "rank-0.pt")
    state["data"]["size"] = 4
    replace_state(folder, state, without=["data"])
    assert "resuming from" in train(output, *job, "steps=1")

    write(5)
    messages = refusals(output, *job)
    assert all(f"has changed since {folder} was saved" in message for message in messages)
    assert "resuming from" in train(output, *job, messages[0].split()[-1], "steps=2")
    assert len(losses(output)) == 2


def test_a_full_disk_on_one_rank_stops_all_and_spares_the_last_checkpoint(tmp_path):
    overrides = [*ENGINES["megatron"], *STATEFUL]

    def fill_the_disk(rank):
        def write_tensors(state, path, write=checkpoint.write_tensors):
            if rank == 3 and "00004" in str(path):
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
            try:
                write(state, path)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

        checkpoint.write_tensors = write_tensors

    for message in refusals(tmp_path, *overrides, prepare=fill_the_disk):
        assert "on rank 3: cannot write" in message and "rank-3.pt; is the disk full?" in message
    assert folders(tmp_path) == ["step-00000002", "step-00000004.partial"]


def test_a_full_disk_at_any_file_is_named_on_every_rank(tmp_path):
    job = [TINY, "engine.name=zero", "engine.ranks=2", "batch.microbatch=8", "save_every=1"]
    job += ["data.eval=emoji:eval", "data.eval_records=8", "model.image.depth=0"]
    # The file, which of its openings finds the disk full, and what the message names.
    cases = [
        ("metrics.jsonl", 1, "metrics.jsonl"),
        ("metrics.jsonl", 2, "metrics.jsonl"),  # an evaluation's line
        ("tfevents", 1, "tensorboard"),
        ("tfevents", 4, "tensorboard"),
        ("distcp", 1, "step-00000002.partial/weight"),
        (".metadata", 1, "step-00000002.partial/weight"),
        ("manifest.json", 1, "step-00000002.partial/manifest.json"),
        ("model.partial", 1, "model.safetensors"),
        ("report.png", 1, "report.png"),
    ]

    def run_all(rank):
        victim, left = "", 0

        def open_on_a_full_disk(path, mode="r", *args, real=open, **options):
            nonlocal left
            file = real(path, mode, *args, **options)
            if victim and victim in str(path) and mode in ("a", "ab", "w", "wb", "w+b"):
                left -= 1
                if left <= 0:
                    with real("/dev/full", "wb") as full:
                        os.dup2(full.fileno(), file.fileno())
            return file

        if rank == 0:
            builtins.open = io.open = open_on_a_full_disk
        results = [run_command(rank, [*job, f"output={tmp_path}", "steps=1"])]
        for victim, left, _ in cases:  # noqa: B007
            results.append(run_command(rank, [*job, f"output={tmp_path}", "steps=2"]))
        victim = ""
        return [*results, run_command(rank, [*job, f"output={tmp_path}", "steps=2"])]

    for first, *failed, last in run_ranks(2, run_all):
        assert first[0] == last[0] == 0
        for (status, printed), (*_, name) in zip(failed, cases, strict=True):
            assert status == 1 and f"{name}; is the disk full?" in printed, (name, printed)
    assert folders(tmp_path) == ["step-00000001", "step-00000002"]
    assert len(losses(tmp_path)) == 2


STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("engine", ["megatron", "zero", "pipeline"])
def test_checkpoints_of_format_1_still_resume(tmp_path, engine):
    shutil.copytree(STORED / engine, tmp_path / "checkpoints")
    printed = train(tmp_path, f"engine.name={engine}", config=STORED / "job.yaml")
    assert "resuming from" in printed
    assert_equal(losses(tmp_path), json.loads((STORED / "losses.json").read_text())[engine], 1e-4)


def test_format_1_says_when_it_is_damaged_or_in_another_layout(tmp_path):
    shutil.copytree(STORED / "megatron", tmp_path / "checkpoints")
    job = {"config": STORED / "job.yaml"}
    assert "opens only in its own layout" in refusals(tmp_path, "engine.name=zero", **job)[0]
    path = tmp_path / "checkpoints/step-00000002/stage-0.pt"
    size = len(zero_the_middle(path))
    assert "stage-0.pt is damaged" in refusals(tmp_path, "engine.name=megatron", **job)[0]
    path.write_bytes(bytes(size))
    assert "stage-0.pt is damaged" in refusals(tmp_path, "engine.name=megatron", **job)[0]


@pytest.mark.parametrize("sample", ["format-2", "format-2-with-digests"])
def test_a_checkpoint_of_format_2_still_resumes(tmp_path, sample):
    shutil.copytree(STORED / sample, tmp_path / "checkpoints")
    assert "resuming from" in train(tmp_path, "engine.name=zero", config=STORED / "job.yaml")
    assert_equal(losses(tmp_path), json.loads((STORED / "losses.json").read_text())["zero"], 1e-4)


def test_an_export_of_format_1_still_loads():
    model, _ = load_model(STORED / "model.safetensors")
    pixels = torch.arange(2 * 3 * 4 * 4, dtype=torch.uint8).reshape(2, 3, 4, 4)
    expected = json.loads((STORED / "features.json").read_text())
    assert_equal(model.embed({"image_pixels": pixels})["image"], expected, 1e-5)
