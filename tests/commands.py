"""Runs commands as a user's shell would, beside other tests that do the same."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.harness.docs import free_port


def _first_in(variable, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def environment(**variables):
    defaults = {
        "PATH": _first_in("PATH", Path(sys.executable).parent),
        "PYTHONPATH": _first_in("PYTHONPATH", Path(__file__).with_name("startup")),
        "MASTER_PORT": free_port(),
        "OMP_NUM_THREADS": 1,
        # glibc keeps freed memory, and does not fault it in again on each step.
        "MALLOC_MMAP_MAX_": 0,
        "MALLOC_TRIM_THRESHOLD_": 2**30,
    }
    return os.environ | {name: str(x) for name, x in (defaults | variables).items()}


def run(*command, cwd, status=0, **variables):
    """Returns all that it printed."""
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def run_block(code, cwd, **variables):
    """A shell block of the manual. The deepspeed runner's own default port would be shared."""
    code = re.sub(r"(?m)^deepspeed (?!.*--master_port)", r"\g<0>--master_port $MASTER_PORT ", code)
    return run("bash", "-euc", code, cwd=cwd, **variables)
