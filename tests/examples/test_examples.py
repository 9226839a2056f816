"""The examples that run in the main environment."""

import runpy
import subprocess
import sys

import pytest
import transformers.models.clip.modeling_clip  # noqa: F401 (imported once here, not by each rank)

import mpcl.integrations.deepspeed  # noqa: F401
from tests.harness.docs import ROOT
from tests.harness.ranks import run_ranks


def test_a_hugging_face_clip_model_learns_under_zero_3():
    def work(_):
        sys.argv = ["clip_zero.py", "--stage=3", "--steps=40"]
        return runpy.run_path(str(ROOT / "examples/clip_zero.py"))["loss"].stats["recall@1"]

    assert min(run_ranks(2, work)) > 4 / 128


@pytest.mark.parametrize("name", ["pretrain_embedding", "pretrain_siglip"])
def test_the_pretrain_scripts_name_the_megatron_that_they_need(name):
    done = subprocess.run([sys.executable, ROOT / f"examples/{name}.py"], capture_output=True)
    assert done.returncode == 1 and b"Traceback" not in done.stderr
    assert b"needs megatron-core 0.21.0 or later" in done.stderr and b"0.16.1" in done.stderr
