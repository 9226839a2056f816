"""Tiny training jobs on forked ranks."""

import contextlib
import io
import json
import os
import signal
from pathlib import Path

import safetensors.torch

# Imported once here, not by each rank.
import mpcl.train.engines.deepspeed
import mpcl.train.engines.megatron
import mpcl.train.report  # noqa: F401
from mpcl.tools.bench.meters import keep_freed_memory
from mpcl.tools.train import main
from mpcl.train.config_file import load_config
from mpcl.train.loop import Job
from mpcl.train.metrics import read_metrics
from tests.harness.ranks import run_ranks

ROOT = Path(__file__).parents[2]
TINY = str(Path(__file__).with_name("tiny.yaml"))

ENGINES = {
    "megatron": ["engine.name=megatron", "engine.ranks=4", "engine.stages=2"],
    "pipeline": [
        "engine.name=pipeline",
        "engine.ranks=4",
        "engine.stages=2",
        f"engine.deepspeed={ROOT}/configs/deepspeed/pipeline.json",
    ],
    **{
        f"zero{stage}": [
            "engine.name=zero",
            "engine.ranks=2",
            f"engine.deepspeed={ROOT}/configs/deepspeed/zero{stage}.json",
            "engine.deepspeed.zero_optimization.reduce_bucket_size=10000",
            *["engine.deepspeed.zero_optimization.stage3_param_persistence_threshold=0"]
            * (stage == 3),
        ]
        for stage in (1, 2, 3)
    },
}
SHARDED = ["engine.distributed_optimizer=true", "engine.overlap_grad_reduce=true"]


def run_command(rank, arguments, prepare=None):
    """One rank's `mpcl train`: its exit status and all that it printed."""
    keep_freed_memory()
    if prepare:
        prepare(rank)
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        return main(arguments), printed.getvalue()


def attempt(output, *overrides, config=TINY, prepare=None, timeout=120):
    arguments = [str(config), f"output={output}", *overrides]
    ranks = load_config(config, overrides).engine.ranks
    return run_ranks(ranks, run_command, arguments, prepare, timeout=timeout)


def train(output, *overrides, **options):
    """Run a job that must succeed, and return what rank 0 printed."""
    results = attempt(output, *overrides, **options)
    assert not any(status for status, _ in results), results
    return results[0][1]


def refusals(output, *overrides, **options):
    """Run a job that must fail on every rank, and return what each said last."""
    results = attempt(output, *overrides, **options)
    assert all(status == 1 for status, _ in results), results
    return [printed.rpartition("mpcl train: ")[2] for _, printed in results]


def signal_in_step(wanted, victim=0):
    """As `prepare`: one rank is asked to stop."""

    def prepare(rank):
        def step(job, number, step=Job.step):
            if (rank, number) == (victim, wanted):
                os.kill(os.getpid(), signal.SIGUSR1)
            return step(job, number)

        Job.step = step

    return prepare


def losses(output):
    return [line["loss"] for line in read_metrics(Path(output), "train")]


def weights(output):
    return safetensors.torch.load_file(Path(output) / "model.safetensors")


def write_queries(path, count=64):
    """Retrieval records with teacher scores, in which texts repeat and differ in length."""
    records = (
        {
            "query": f"what is thing {i % 50}" + " exactly" * (i % 50 % 3),
            "pos": [f"thing {i % 40} is"],
            "neg": [f"thing {i + 1} is", f"{i} nothing at all"],
            "pos_scores": [2.0],
            "neg_scores": [i % 3, -1.0],
        }
        for i in range(count)
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
