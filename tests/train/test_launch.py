"""Whole jobs, through the scripts in launch/ and the real launchers."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from mpcl.train.metrics import read_metrics
from tests.commands import environment, run, run_block
from tests.harness.docs import free_port
from tests.manual import own_blocks
from tests.train.jobs import ENGINES, ROOT, TINY, attempt, losses, signal_in_step, train

AWKWARD = """a b'c"d $HOME `id` %h %% ;&|*\\ é"""
MULTI_NODE = ROOT / "launch/multi_node.sh"
ISOLATE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_demo_learns_and_its_export_loads_without_an_engine(tmp_path):
    _, command, _, use_weights = (block.code for block in own_blocks(__file__))
    printed = run_block(command, cwd=tmp_path)
    assert "4 = 2 pipeline × 2 data-parallel" in printed and "device   the CPU" in printed
    scores = read_metrics(tmp_path / "runs/demo", "eval")[-1]
    assert min(scores["text_to_image_recall@1"], scores["image_to_text_recall@1"]) >= 0.22
    assert (tmp_path / "runs/demo/report.png").read_bytes().startswith(b"\x89PNG")

    no_engines = "import sys; sys.modules.update(megatron=None, deepspeed=None)\n"
    run(sys.executable, "-c", no_engines + use_weights, cwd=tmp_path)


@pytest.mark.slow
def test_one_process_needs_no_launcher(tmp_path):
    command = own_blocks(__file__)[2].code
    # Without tests/startup, so that one job has the collector as a user has it.
    run_block(command, cwd=ROOT, TMPDIR=tmp_path, PYTHONPATH=ROOT)
    assert len(losses(tmp_path / "swav")) == 4


@pytest.mark.slow
def test_torchrun_resumes_what_the_deepspeed_runner_began(tmp_path):
    job = Path(TINY).read_text().replace("save_every: 0", "save_every: 2")
    (tmp_path / "job.yaml").write_text(job.replace("device: cpu", "name: pipeline, stages: 2"))
    by_deepspeed, by_torchrun = own_blocks(__file__)[0].code.splitlines()
    run_block(by_deepspeed, cwd=tmp_path, PORT=free_port())
    before = losses(tmp_path / "runs/job")
    shutil.rmtree(tmp_path / "runs/job/checkpoints/step-00000003")
    assert "resuming from" in run_block(by_torchrun, cwd=tmp_path)
    assert losses(tmp_path / "runs/job") == before


@pytest.mark.slow
def test_sigterm_ends_the_runner_and_the_ranks(tmp_path):
    command = [sys.executable, "-m", "mpcl", "train", TINY, "engine.ranks=2", "steps=100000"]
    options = {"cwd": tmp_path, "env": environment(), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as job:
        assert any(line.startswith("device ") for line in job.stdout)
        family = psutil.Process(job.pid).children(recursive=True)
        job.terminate()
        status = job.wait()
    _, left = psutil.wait_procs(family, timeout=5)
    alive = [member for member in left if member.status() != psutil.STATUS_ZOMBIE]
    for member in alive:
        member.kill()
    assert (status, alive) == (143, []) and len(family) >= 4


@pytest.mark.slow
def test_sigterm_to_the_deepspeed_runner_saves_and_the_job_resumes_bit_for_bit(tmp_path):
    job = ["engine.ranks=2", "engine.stages=2", "model.dropout=0.2", "data.workers=1"]
    job += ["steps=100000", "save_every=100000"]
    runner = ["deepspeed", "--num_gpus=2", f"--master_port={free_port()}", "--module", "mpcl.train"]
    output, whole = tmp_path / "runs/job", tmp_path / "whole"
    options = {"cwd": tmp_path, "env": environment(), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*runner, TINY, *job], **options) as process:
        while not ((output / "metrics.jsonl").exists() and losses(output)):
            assert process.poll() is None
            time.sleep(0.02)
        process.terminate()
        process.wait()
        before = len(losses(output))
        printed = process.stdout.read()  # until the last rank has gone
    (saved,) = (output / "checkpoints").iterdir()
    step = int(saved.name.removeprefix("step-"))
    # The step under way may just have looked for a request.
    assert step <= before + 2 and f"stopped on request after saving step {step}" in printed
    for folder in (output, whole):
        attempt(folder, *job, prepare=signal_in_step(step + 4))
    assert losses(output) == losses(whole) and len(losses(whole)) == step + 4


@pytest.fixture
def cluster(tmp_path):
    """A working folder with an awkward name, a hostfile and an environment file."""
    folder = tmp_path / AWKWARD
    folder.mkdir()
    (folder / "hosts").write_text("# two nodes\r\nnode-a slots=2\r\n\r\nnode-b slots=2")
    (folder / "env").write_text(
        (ROOT / "launch/cluster.env.example").read_text().replace("eth0", "link0")
    )
    return folder


WITHOUT_SSH = """
NODE_RANK=1 ip netns exec node-b "$@" &
NODE_RANK=0 "$@" && wait $!
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["pdsh", "no_ssh"])
def test_two_nodes_get_the_losses_of_one(tmp_path, cluster, way):
    probe = subprocess.run([*ISOLATE, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"namespaces are not allowed here: {probe.stderr.strip()}")
    for program in ("ip", "pdsh", "/usr/sbin/sshd"):
        if not shutil.which(program) and not os.environ.get("CI"):
            pytest.skip(f"needs {program}, which .ci/run installs")
    overrides = [*ENGINES["megatron"], f"data.query_prefix={AWKWARD}\n", "save_every=3"]
    train(tmp_path / "one", *overrides)

    nodes = [*ISOLATE, Path(__file__).with_name("two_nodes.sh"), tmp_path]
    start = [] if way == "pdsh" else ["bash", "-c", WITHOUT_SSH, "start"]
    job = [MULTI_NODE, "hosts", TINY, f"output={AWKWARD}", *overrides]
    printed = run(*nodes, *start, *job, cwd=cluster, ENV_FILE="env")

    assert ("node-b: " in printed) == (way == "pdsh")
    assert losses(cluster / AWKWARD) == losses(tmp_path / "one")
    manifest = json.loads(
        (cluster / AWKWARD / "checkpoints/step-00000003/manifest.json").read_text()
    )
    assert manifest["settings"]["data.query_prefix"] == f"{AWKWARD}\n"


def test_a_hostfile_must_fit_the_config(cluster):
    printed = run(MULTI_NODE, "hosts", TINY, "engine.ranks=8", cwd=cluster, status=2)
    assert "hosts has 4 slots, but engine.ranks is 8" in printed
    assert "There is no hostfile" in run(MULTI_NODE, "absent", TINY, cwd=cluster, status=2)


def test_a_hostfile_as_people_save_it(cluster):
    show = cluster / "show"
    show.write_text(
        '#!/bin/sh\ncase "$*" in *--dry-run) echo "ranks 4 =";; *) cat /dev/fd/3;; esac'
    )
    show.chmod(0o755)

    def read(content, status=0):
        (cluster / "hosts").write_bytes(content)
        return run(MULTI_NODE, "hosts", TINY, cwd=cluster, status=status, PYTHON=show, NODE_RANK=0)

    clean = "a slots=2\nb slots=2\n"
    for content in (
        clean.encode("utf-8-sig"),
        clean.encode("utf-16"),
        b"a slots = 2\rb\tslots=2",
    ):
        assert read(content).endswith(clean)
    assert "hosts:3: a is on line 1 too" in read(b"a slots=2\n\na slots=2", status=2)
    assert "hosts:2: expected HOST slots=N" in read(b"a slots=2\nb", status=2)


def test_the_environment_file_reaches_the_job_unchanged(cluster):
    script = ROOT / "launch/single_node.sh"
    show = cluster / "show"
    show.write_text('#!/bin/sh\nprintf "%s\\n" "$PLAIN" "$QUOTED" "$@"\n')
    show.chmod(0o755)
    (cluster / "env").write_text(f"\ufeff# note\r\n\r\nPLAIN={AWKWARD}\r\nexport QUOTED='a b'")
    printed = run(script, AWKWARD, cwd=cluster, PYTHON=show, ENV_FILE="env")
    assert printed.splitlines() == [AWKWARD, "a b", "-m", "mpcl", "train", AWKWARD]

    (cluster / "env").write_text("PLAIN=a#b  # it's a note\nQUOTED='c # d' # 'another'\n")
    printed = run(script, TINY, cwd=cluster, PYTHON=show, ENV_FILE="env")
    assert printed.splitlines()[:2] == ["a#b", "c # d"]

    (cluster / "env").write_bytes(b'PLAIN="eth0" \r\nQUOTED=eth1 \r\n')
    printed = run(script, TINY, cwd=cluster, PYTHON=show, ENV_FILE="env")
    assert printed.split("\n")[:2] == ["eth0", "eth1"]

    (cluster / "env").write_text("A=1\nB 2\n")
    assert "env:2: expected NAME=value" in run(script, TINY, cwd=cluster, status=2, ENV_FILE="env")


def test_the_slurm_script_starts_each_node(cluster):
    """With stand-ins for Slurm's two commands."""
    stand_ins = {
        "scontrol": """[ $1 = show ] && printf 'node-%s\\n' 1 2 3 4 || echo "$@" """,
        "srun": 'shift; SCRIPT=$PPID SLURM_NODEID=3 "$@"; s=$?; [ -e saved ] && ls saved; exit $s',
        "multi_node.sh": 'cat "$1"; shift; printf "%s\\n" "$NODE_RANK" "$MASTER_PORT" "$@"',
    }
    for name, body in stand_ins.items():
        (cluster / name).write_text(f"#!/bin/sh\n{body}\n")
        (cluster / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": 123456, "SLURM_JOB_NODELIST": "node-[1-4]", "SLURM_GPUS_ON_NODE": 8}
    slurm["MASTER_PORT"] = ""
    path = f"{cluster}{os.pathsep}{os.environ['PATH']}"
    printed = run(
        ROOT / "launch/slurm.sbatch", AWKWARD, cwd=cluster, PATH=path, LAUNCH_DIR=cluster, **slurm
    )
    hosts = [f"node-{i} slots=8" for i in (1, 2, 3, 4)]
    assert printed.splitlines() == [*hosts, "3", "23456", AWKWARD]

    warn_and_wait = (
        'kill -USR1 $SCRIPT; until [ -e "$MPCL_STOP_FILE" ]; do sleep 0.1; done; exit 143'
    )
    (cluster / "multi_node.sh").write_text(f"#!/bin/sh\nsleep 0.2; {warn_and_wait}\n")
    script = ROOT / "launch/slurm.sbatch"
    printed = run(script, TINY, cwd=cluster, status=143, PATH=path, LAUNCH_DIR=cluster, **slurm)
    assert printed == "requeue 123456\n" and not list(cluster.glob(".*"))

    # SIGTERM reaches the task and the runner, and the task still waits for a rank that saves.
    (cluster / "multi_node.sh").write_text("#!/bin/sh\n(sleep 0.5; touch saved) & kill $PPID $$\n")
    printed = run(script, TINY, cwd=cluster, status=143, PATH=path, LAUNCH_DIR=cluster, **slurm)
    assert printed.endswith("saved\n")
