"""`mpcl bench` checks what it times, and reports it. No test here depends on a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mpcl.comm import Peers
from mpcl.kernels import matmul
from mpcl.kernels.torch_kernel import TorchKernel
from mpcl.tools import cli
from mpcl.tools.bench import contenders, contest, embedder, meters
from mpcl.tools.bench.cases import CASES
from tests.commands import run
from tests.harness.ranks import run_ranks
from tests.tools.torch_alone import python_with_torch_alone
from tests.trainers.layouts import ALONE
from tests.trainers.models import save_narrow

ROOT = Path(__file__).parents[2]
SMALL = ["--rows", "24", "--width", "32", "--scale", "20", "--repeats", "1", "--device", "cpu"]
EAGER = [
    "mpcl",
    "five-line",
    "matmuls",
    "dense",
    "plain",
    "textbook",
    "open_clip eager",
    "open_clip chunked",
]


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(contest, "_SHORTEST_TURN_SECONDS", 0)


def bench(folder, *arguments):
    status = cli.main(["bench", *SMALL, "--output", str(folder), *arguments])
    return status, read(folder)


def test_the_step_is_checked_and_its_flops_follow_the_forwards_that_it_saves(tmp_path):
    options = ["--step", "--microbatches", "4", "--output", str(tmp_path)]
    assert cli.main(["bench", *SMALL, *options]) == 0 and (tmp_path / "step.png").exists()
    results = {
        x["contender"]: x for x in json.loads((tmp_path / "step.json").read_text())["results"]
    }
    assert all(x["error"] < 1e-4 for name, x in results.items() if "mpcl" in name)
    for name, ratio in {"keep=0": 4 / 3, "keep=2": 7 / 6, "keep=all": 1, "once": 13 / 12}.items():
        assert results[f"mpcl {name}"]["flops_ratio"] == pytest.approx(ratio, abs=0.02)
    for variant in ("", "frozen: ", "recomputed: "):
        assert results[f"{variant}mpcl"]["flops_ratio"] == pytest.approx(1, abs=0.02)


def test_the_embedders_step_has_sentence_transformers_gradient(capfd, monkeypatch, tmp_path):
    monkeypatch.setattr(embedder, "MODEL", save_narrow(embedder.MODEL, tmp_path))

    def work(_):
        return cli.main(["bench", "--embedder", "--rows", "3", "--repeats", "1", "--device", "cpu"])

    assert ALONE.run(work) == [0]
    rows = [x for x in capfd.readouterr().out.splitlines() if x.startswith(("its ", "mpcl "))]
    assert len(rows) == 8 and all(float(row.split()[-1]) < 1e-4 for row in rows)


def read(folder):
    results = json.loads((folder / "bench.json").read_text())["results"]
    return {(record["loss"], record["contender"]): record for record in results}


def test_every_loss_beside_its_peers(tmp_path, capsys):
    status, results = bench(tmp_path, "--losses", *CASES, "--only", *EAGER)
    assert status == 0
    assert {loss for loss, name in results if name == "mpcl"} == set(CASES)
    assert {name for _, name in results} == set(EAGER)
    printed = capsys.readouterr().out
    for (loss, name), record in results.items():
        assert record["problem"] is None and name in printed
        assert name == "matmuls" or record["error"] < 1e-5
        assert record["time_over_mpcl"] == record["seconds"] / results[loss, "mpcl"]["seconds"]
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_is_not_timed_and_fails_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(TorchKernel, "softmax_backward", lambda *_: None)
    status, results = bench(tmp_path, "--losses", "clip", "--only", "mpcl", "dense")
    assert status == 1 and "wrong" in capsys.readouterr().out
    assert "seconds" not in results["clip", "mpcl"] and "seconds" in results["clip", "dense"]


def test_a_peer_that_raises_or_would_not_fit_is_reported_and_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(contenders, "_three_matmuls", lambda *_: 1 / 0)
    monkeypatch.setattr(contest, "free_bytes", lambda _: 1000)
    status, results = bench(tmp_path, "--losses", "siglip", "--only", *EAGER)
    problems = {name: record["problem"] for (_, name), record in results.items()}
    assert status == 0 and problems["mpcl"] is problems["open_clip chunked"] is None
    assert "ZeroDivisionError" in problems["matmuls"] and "out of memory" in problems["dense"]


def test_a_large_batch_is_checked_on_a_cut_and_timed_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(contest, "_MOST_CHECKED_LOGITS", 200)
    monkeypatch.setattr(contest, "_CUT_LOGITS", 100)
    sizes, dots = [], matmul.Route.dots
    monkeypatch.setattr(matmul.Route, "dots", lambda *x: sizes.append(len(x[1])) or dots(*x))
    _, results = bench(tmp_path, "--losses", "siglip", "--only", "mpcl", "--route", "mm")
    assert results["siglip", "mpcl"]["checked_rows"] == 6 and sizes == [6, 24]


def test_a_forced_route_is_taken(tmp_path, monkeypatch):
    calls, linear = [], matmul._linear
    monkeypatch.setattr(matmul, "_linear", lambda *x: calls.append(x) or linear(*x))
    options = ["--losses", "clip", "--only", "mpcl", "--dtype", "bfloat16", "--route"]
    assert bench(tmp_path, *options, "mm")[0] == 0 and not calls
    assert bench(tmp_path, *options, "onednn")[0] == 0 and len(calls) >= 6


def test_peak_memory_is_that_of_the_turn_alone():
    def peak(mebibytes):
        turn = meters.take_turn(
            lambda: torch.ones(mebibytes * 2**18), 1, Peers(), torch.device("cpu")
        )
        return turn.peak_bytes / 2**20

    assert 190 < peak(200) < 220
    assert 40 < peak(50) < 70


def test_two_ranks_report_each_exchange_and_its_traffic(tmp_path):
    def work(rank):
        only = ["--only", "mpcl", "matmuls", "open_clip eager", "open_clip bidir"]
        losses = ["--losses", "clip", "siglip", "retrieval-all-pairs", "swav"]
        return cli.main(["bench", *SMALL, "--output", str(tmp_path), *losses, *only])

    assert run_ranks(2, work) == [0, 0]
    results = read(tmp_path)
    assert all(record["ranks"] == 2 and not record["problem"] for record in results.values())
    assert results["siglip", "open_clip bidir"]["error"] < 1e-5
    for exchange in ("gather", "sliced", "ring", "bidir"):
        record = results["siglip", f"mpcl {exchange}"]
        # A block goes out and a gradient comes back. The rest is the handshake and a few scalars.
        assert 0 < record["bytes_sent"] - 2 * 12 * 32 * 4 < 1024 and record["seconds_waited"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows", "0"], "--rows must be 1 or more"),
        (["--scale", "nan"], "--scale must be a positive number"),
        (["--only", "openclip"], "--only knows no 'openclip'"),
        (["--route", "half"], "--route half cannot take torch.float32"),
        (["--output", __file__], "File exists"),
    ],
)
def test_bad_arguments(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit):
        bench(tmp_path, *arguments)
    assert message in capsys.readouterr().err


def test_it_runs_with_torch_alone(tmp_path):
    python, environment = python_with_torch_alone(tmp_path)
    command = [*python, "-m", "mpcl", "bench", *SMALL, "--losses", "clip", "--output", "out"]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "No plot: install matplotlib" in result.stdout
    assert [name for _, name in read(tmp_path / "out")] == ["mpcl", "matmuls", "dense", "plain"]


@pytest.mark.slow
def test_under_torchrun_with_the_compiled_peer(tmp_path):
    torchrun = ["torchrun", "--standalone", "--nproc-per-node=2", "-m", "mpcl"]
    run(*torchrun, "bench", *SMALL, "--losses", "clip", "--output", tmp_path, cwd=ROOT)
    assert read(tmp_path)["clip", "open_clip compiled"]["error"] < 1e-5


@pytest.mark.slow
def test_gpu_check_passes_its_rehearsal_on_the_cpu(tmp_path):
    run(ROOT / ".ci/gpu-check", cwd=ROOT, PYTHON=sys.executable, DEVICE="cpu", OUTPUT=tmp_path)
    logs = {path.stem: path.read_text() for path in tmp_path.glob("*.log")}
    assert " passed" in logs["tests"] and "checks passed" in logs["ranks"]
    assert logs["tiles"].count("TFLOP/s") == 9 and "plain" in logs["pairs"] and len(logs) == 6


def test_gpu_check_fails_without_a_gpu():
    variables = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    assert "sees no GPU" in run(ROOT / ".ci/gpu-check", cwd=ROOT, status=1, **variables)
