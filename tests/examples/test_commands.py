"""The commands of the Megatron pages run as written, and print what follows them."""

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
    for page in ("docs/megatron.md", "docs/multimodal.md")
    for command, printed in itertools.pairwise(blocks(page))
    if command.marker == "tested in tests/examples/test_commands.py"
]
# Those that name one checkpoint run in turn: training, and then embedding.
BY_CHECKPOINT = {
    name: [x for x in COMMANDS if f"runs/{name}" in x[0]]
    for name in ("embedder", "siglip", "towers")
}


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", BY_CHECKPOINT)
def test_the_commands_print_the_figures_of_the_docs(checkpoint, tmp_path):
    assert BY_CHECKPOINT[checkpoint] and sum(map(len, BY_CHECKPOINT.values())) == len(COMMANDS)
    for name in ("examples", "launch"):
        (tmp_path / name).symlink_to(ROOT / name)
    variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    variables |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    for command, printed in BY_CHECKPOINT[checkpoint]:
        environment = os.environ | variables | {"MASTER_PORT": str(free_port())}
        command = re.sub("^deepspeed ", "deepspeed --master_port $MASTER_PORT ", command)
        done = subprocess.run(
            ["bash", "-euc", command], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        pattern = SHARE.join(map(re.escape, re.split(SHARE, printed)))
        matches = re.findall(pattern, done.stdout)
        assert matches, done.stdout[-3000:]
        print(last := matches[-1])
        found, expected = ([float(x) for x in re.findall(SHARE, text)] for text in (last, printed))
        # Another processor rounds otherwise, and training amplifies that into another draw. A
        # share of 700 pairs has a standard error of 0.008 to 0.018.
        assert found == pytest.approx(expected, rel=0.25, abs=0.03)
        if "examples/pretrain_" in command:
            assert re.search(r"iteration +30/.* loss: .* recall@1: .* logit_scale: ", done.stdout)
