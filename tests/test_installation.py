"""The committed tree, installed as a user would into a new environment outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.harness.docs import ROOT
from tests.tools.torch_alone import link_torch, python_with_torch_alone

NEW_MODULES = """
import sys, torch
before = set(sys.modules)
import mpcl
print(*set(sys.modules) - before)
"""


def run(*command, check=True, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert not (check and result.returncode), result.stdout[-2000:] + result.stderr[-4000:]
    return result


def test_with_torch_alone_the_import_is_light_and_a_missing_extra_names_its_command(tmp_path):
    python, environment = python_with_torch_alone(tmp_path)
    options = {"env": environment, "cwd": tmp_path}
    imported = run(*python, "-c", NEW_MODULES, **options).stdout.split()
    assert {name.split(".")[0] for name in imported} <= {"mpcl", *sys.stdlib_module_names}
    for arguments, extra in (
        (["-c", "import mpcl.integrations.megatron"], "megatron"),
        (["-c", "import mpcl; mpcl.integrations.deepspeed"], "deepspeed"),
        (["-m", "mpcl", "demo"], "train"),
    ):
        result = run(*python, *arguments, check=False, **options)
        assert result.returncode and f"pip install '.[{extra}]'" in result.stderr


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    options = {"env": environment, "cwd": tmp_path}
    run(sys.executable, "-m", "venv", "fresh", **options)
    pip, command = (tmp_path / "fresh" / "bin" / name for name in ("pip", "mpcl"))
    # Older pips refuse `name @ URL` when the URL has no host.
    url = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    run(pip, "wheel", "--no-deps", url, **options)
    (wheel,) = tmp_path.glob("mpcl-*.whl")
    assert "mpcl/py.typed" in zipfile.ZipFile(wheel).namelist()

    # The user already has torch. The links lie outside the environment, so pip leaves them alone.
    (linked := tmp_path / "linked").mkdir()
    link_torch(linked)
    (site_packages,) = tmp_path.glob("fresh/lib/python*/site-packages")
    (site_packages / "torch.pth").write_text(str(linked))
    constraints = ROOT / "constraints.txt"
    for output, source in (("wheel", f"{wheel}[train]"), ("git", f"mpcl[train] @ {url}")):
        run(pip, "install", "--constraint", constraints, source, **options)
        run(command, "demo", "steps=2", f"output={output}", **options)
        lines = (tmp_path / output / "metrics.jsonl").read_text().splitlines()
        assert json.loads(lines[-1])["step"] == 2
        assert (tmp_path / output / "report.png").stat().st_size
        run(pip, "uninstall", "--yes", "mpcl", **options)
