"""The commands of megatron.md and evaluation.md run as written, and print what follows them."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.docs import ROOT, blocks, free_port

SHARE = r"\b0\.\d+"
COMMANDS = [
    (command.code, printed.code.strip())
    for page in ("docs/megatron.md", "docs/evaluation.md")
    for command, printed in itertools.pairwise(blocks(page))
    if command.marker == "tested in tests/examples/test_commands.py"
]


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["runs/embedder", "runs/siglip"])
def test_an_example_learns_and_then_embeds(checkpoint, tmp_path):
    assert len(COMMANDS) == 4
    for name in ("examples", "launch"):
        (tmp_path / name).symlink_to(ROOT / name)
    variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    variables |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    training, embedding = (x for x in COMMANDS if checkpoint in x[0])
    for command, printed in (training, embedding):
        environment = os.environ | variables | {"MASTER_PORT": str(free_port())}
        done = subprocess.run(
            ["bash", "-euc", command], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        pattern = f"({SHARE})".join(map(re.escape, re.split(SHARE, printed)))
        assert (found := re.search(pattern, done.stdout)), done.stdout[-3000:]
        expected = [float(x) for x in re.findall(SHARE, printed)]
        assert [float(x) for x in found.groups()] == pytest.approx(expected, rel=0.2, abs=0.01)
        if command == training[0]:
            assert re.search(r"iteration +30/.* loss: .* recall@1: .* logit_scale: ", done.stdout)
