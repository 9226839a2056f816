"""The examples that need no Megatron."""

import runpy
import sys

import transformers.models.clip.modeling_clip  # noqa: F401 (imported once here, not by each rank)

import mpcl.integrations.deepspeed  # noqa: F401
from tests.harness.docs import ROOT
from tests.harness.ranks import run_ranks


def test_a_hugging_face_clip_model_learns_under_zero_3():
    def work(_):
        sys.argv = ["clip_zero.py", "--stage=3", "--steps=40"]
        return runpy.run_path(str(ROOT / "examples/clip_zero.py"))["loss"].stats["recall@1"]

    assert min(run_ranks(2, work)) > 4 / 128
