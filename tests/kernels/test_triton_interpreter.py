import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


def interpret(arguments):
    """In a process of its own, since Triton picks the interpreter once, when it is imported."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    return result.stdout


@pytest.mark.slow
def test_the_kernels_pass_the_contract_in_the_interpreter():
    listed = interpret(["--collect-only", "tests/kernels/interpreted.py"]).splitlines()
    tests = [line for line in listed if "::" in line]
    assert tests
    with ThreadPoolExecutor() as pool:  # the interpreter uses one core
        assert "skipped" not in "".join(pool.map(interpret, [tests[::2], tests[1::2]]))
