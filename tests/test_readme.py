"""The README's commands, which cannot run as they stand inside a test run."""

import shlex
import subprocess
import tomllib

from tests.harness.docs import ROOT
from tests.manual import own_blocks


def test_the_commands_name_real_targets_and_extras():
    # They run elsewhere: the demo among the launch tests, the install in test_installation.py.
    (block,) = own_blocks(__file__)
    *makes, install = (shlex.split(line, comments=True) for line in block.code.splitlines())
    for command in makes:
        subprocess.run([*command, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert install[-1].strip(".[]") in extras
