"""examples/towers.py, whose towers have ranks of their own."""

import contextlib
import importlib
import io
import re
import shutil
import sys

import pytest
import torch
from megatron.core.dist_checkpointing import ShardedTensor

from mpcl.integrations.megatron import cpu_mode, load_tower, tower_groups
from tests.harness.docs import ROOT
from tests.harness.ranks import run_ranks


def test_a_checkpoint_resumes_in_another_layout_with_the_same_losses_and_recall(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("towers")

    def work(_, options):
        sys.argv = ["towers.py", "--batch=64", "--steps=3", "--interval=1", *options.split()]
        sys.argv += ["--text-lr=0.02", f"--checkpoint={tmp_path}"]
        with example.common.on_this_hardware(), contextlib.redirect_stdout(io.StringIO()) as text:
            example.main(example.parse_arguments())
        return text.getvalue()

    def figures(ranks, options):
        text = "".join(run_ranks(ranks, work, options, timeout=300))
        steps = re.findall(r"step [23]: loss (\S+), gradient norm (\S+)", text)
        return [float(x) for step in steps for x in step], re.findall(r"among .*", text)

    steps, recall = figures(5, "--image-tp=2 --image-pp=2 --image-rows=16")
    assert len(steps) == 4 and len(recall) == 2 and min(steps[1::2]) > 1  # so it clips
    for step in "23":
        shutil.rmtree(tmp_path / step)
    resumed = figures(4, "--image-dp=2 --text-pp=2 --text-rows=8")
    assert resumed == (pytest.approx(steps, rel=1e-4), recall)


def test_a_stored_checkpoint_of_format_1_opens():
    def work(rank):
        with cpu_mode():
            name, groups = tower_groups(text={}, image={})
            state = {"weight": ShardedTensor.from_rank_offsets("weight", torch.zeros(4))}
            found = load_tower(state, ROOT / "tests/examples/towers-format-1", name, groups)
        return found["weight"].tolist(), found["lr"]

    assert run_ranks(2, work) == [([10, 11, 12, 13], 0.2), ([0, 1, 2, 3], 0.1)]
