"""The committed tree, installed as a user would into a new environment outside the checkout."""

import json
import os
import re
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.util import find_spec

import pytest

from tests.harness.docs import ROOT
from tests.tools.torch_alone import link_torch, python_with_torch_alone

PIP = sys.executable, "-m", "pip"
# Older pips refuse `name @ URL` when the URL has no host.
URL = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
# Python's own variables could show the checkout, or make each rank compile every library again.
OUTSIDE = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")}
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


def stand_in(folder, package, version):
    """What pip knows of an installed package."""
    (info := folder / f"{package.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", URL, cwd=folder)
    (wheel,) = folder.glob("mpcl-*.whl")
    return wheel


def test_the_wheel_has_every_file_of_the_package(wheel):
    committed = run("git", "ls-tree", "-r", "--name-only", "HEAD", "mpcl", cwd=ROOT).stdout.split()
    assert {"mpcl/py.typed", *committed} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize(
    ("triton", "transformers"),
    [("pytorch-triton", "5.18.0"), ("triton", "5.21.1")],
    ids=["Automodel's transformers", "Megatron-Bridge's"],
)
def test_no_extra_replaces_what_a_container_has(wheel, tmp_path, triton, transformers):
    pins = "".join(
        (ROOT / x).read_text() for x in ("constraints.txt", ".ci/compat-oldest-torch.txt")
    )
    versions = dict(re.findall(r"^([\w-]+)==([\w.]+)", pins, re.MULTILINE))
    del versions["triton"]
    versions |= {"torch": "2.8.0a0+5228986c39.nv25.06", "transformers": transformers}
    versions[triton] = "3.3.0+git96316ce52.nvinternal"
    venv.create(tmp_path, symlinks=True)
    (site_packages,) = tmp_path.glob("lib/python*/site-packages")
    for package, version in versions.items():
        stand_in(site_packages, package, version)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = ",".join(project["optional-dependencies"].keys() - {"dev"})
    # Without an index, pip fails if it wants anything else.
    install = "install", "--dry-run", "--no-index", f"{wheel}[{extras}]"
    result = run(*PIP, "--python", tmp_path, *install, env=OUTSIDE, cwd=tmp_path)
    assert re.search(r"^Would install mpcl-\S+$", result.stdout, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_demo_runs_from_a_wheel_and_from_a_git_url(wheel, tmp_path):
    options = {"env": OUTSIDE | {"OMP_NUM_THREADS": "1"}, "cwd": tmp_path}
    venv.create(fresh := tmp_path / "fresh", symlinks=True)
    pip = *PIP, "--python", fresh
    # The user already has torch. The links lie outside the environment, so pip leaves them alone.
    (linked := tmp_path / "linked").mkdir()
    link_torch(linked)
    (site_packages,) = fresh.glob("lib/python*/site-packages")
    (site_packages / "torch.pth").write_text(str(linked))
    install = *pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt"

    def demo(output, *overrides, check=True):
        command = fresh / "bin" / "mpcl", "demo", "steps=2", f"output={output}", *overrides
        result = run(*command, check=check, **options)
        if check:
            lines = (tmp_path / output / "metrics.jsonl").read_text().splitlines()
            assert json.loads(lines[-1])["step"] == 2
            assert (tmp_path / output / "report.png").stat().st_size
        return result

    run(*install, f"mpcl[train] @ {URL}", **options)
    assert not [*site_packages.glob("torch-*"), *site_packages.glob("triton*")]
    one_rank = "engine.ranks=1", "engine.stages=1"
    if not (linked / "triton").exists():  # as beside a torch for the CPU
        if sys.version_info >= (3, 12):  # whose megatron-core imports it
            assert "run: pip install triton" in demo("none", *one_rank, check=False).stderr
        (linked / "triton").symlink_to(find_spec("triton").submodule_search_locations[0])
    demo("git", *one_rank)
    run(*pip, "uninstall", "--yes", "mpcl", **options)
    run(*install, f"{wheel}[train]", **options)
    demo("wheel")
