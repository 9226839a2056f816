"""The README's first two blocks, which cannot run as they stand inside a test run."""

import shlex
import subprocess
import tomllib

from tests.harness.docs import ROOT, blocks, run_python

COMMANDS, MEGATRON = blocks("README.md")[:2]


def test_the_commands_name_real_targets_and_extras():
    # They run elsewhere: the demo among the launch tests, the install in test_installation.py.
    *makes, install = (shlex.split(line, comments=True) for line in COMMANDS.code.splitlines())
    for command in makes:
        subprocess.run([*command, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert install[-1].strip(".[]") in extras


def test_the_megatron_lines_train_in_the_complete_script(tmp_path):
    (script,) = (x.code for x in blocks("docs/megatron.md") if x.language == "python")
    own_schedule = next(line for line in script.splitlines() if "forward_backward = " in line)
    script = script.replace(own_schedule, "").replace(
        "torch.distributed.init", MEGATRON.code + "torch.distributed.init"
    )
    run_python(script, tmp_path, ranks=4)
