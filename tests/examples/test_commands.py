"""The commands of the Megatron pages run as written, and print what follows them."""

import itertools
import re

import pytest

from tests.commands import run_block
from tests.harness.docs import ROOT
from tests.manual import BLOCKS, own_blocks

SHARE = r"\b0\.\d+"
COMMANDS = [
    (command.code, printed.code.strip())
    for command, printed in itertools.pairwise(BLOCKS)
    if command in own_blocks(__file__)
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
    for command, printed in BY_CHECKPOINT[checkpoint]:
        output = run_block(command, cwd=tmp_path)
        pattern = SHARE.join(map(re.escape, re.split(SHARE, printed)))
        matches = re.findall(pattern, output)
        assert matches, output[-3000:]
        print(last := matches[-1])
        found, expected = ([float(x) for x in re.findall(SHARE, text)] for text in (last, printed))
        # Another processor rounds otherwise, and training amplifies that into another draw. A
        # share of 700 pairs has a standard error of 0.008 to 0.018.
        assert found == pytest.approx(expected, rel=0.25, abs=0.03)
        if "examples/pretrain_" in command:
            assert re.search(r"iteration +30/.* loss: .* recall@1: .* logit_scale: ", output)
