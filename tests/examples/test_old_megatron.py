"""The pretrain examples before megatron-core 0.21."""

import subprocess
import sys

import pytest

from tests.harness.docs import ROOT


@pytest.mark.parametrize("name", ["pretrain_embedding", "pretrain_siglip", "embed"])
def test_the_pretrain_scripts_name_the_megatron_that_they_need(name):
    done = subprocess.run([sys.executable, ROOT / f"examples/{name}.py"], capture_output=True)
    assert done.returncode == 1 and b"Traceback" not in done.stderr
    assert b"needs megatron-core 0.21.0 or later" in done.stderr and b"0.16.1" in done.stderr
