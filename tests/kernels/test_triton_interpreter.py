import os
import subprocess
import sys
from pathlib import Path


def test_the_kernels_pass_the_contract_in_the_interpreter():
    """In a process of its own, since Triton picks the interpreter once, when it is imported."""
    here = Path(__file__).parent
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", here / "interpreted.py"],
        cwd=here.parents[1],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    assert "skipped" not in result.stdout
