import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from mpcl.tools import doctor
from mpcl.tools.cli import main
from tests.harness.docs import ROOT
from tests.tools.torch_alone import python_with_torch_alone


@pytest.fixture
def examine(tmp_path, monkeypatch, capsys):
    """Runs the doctor with the given files installed, and gives the problems that it lists."""
    # Importing the real frameworks takes ten seconds; the slow test does that.
    monkeypatch.setattr(doctor, "PACKAGES", {"trial": "trial"})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def examine(files=None):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        monkeypatch.syspath_prepend(tmp_path)
        code = main(["doctor"])
        examine.output = capsys.readouterr().out
        problems = examine.output.partition("\nProblems\n")[2]
        assert code == bool(problems)
        return problems

    yield examine
    for module in ("amp_C", "fused_layer_norm_cuda"):
        sys.modules.pop(module, None)


def installed(package, version):
    return {f"{package}-{version}.dist-info/METADATA": f"Name: {package}\nVersion: {version}\n"}


def mpcl_as_it_is_now():
    """An editable installation keeps the requirements of the day on which it was made."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    lines = "".join(f"Requires-Dist: {x}\n" for group in groups for x in group)
    return {name: content + lines for name, content in installed("mpcl", "1").items()}


def line_of(name, output):
    return re.search(rf"^  {name}  +(.*)", output, re.MULTILINE)[1]


NVIDIA_APEX = {"apex/__init__.py": "", "apex/multi_tensor_apply/__init__.py": ""}


def test_a_sound_machine_has_no_problems(examine):
    assert examine() == ""
    assert torch.__version__.partition("+")[0] in line_of("torch", examine.output)
    assert line_of("gloo", examine.output) == "available"


def test_pypis_apex_is_recognised_without_importing_it(examine):
    look_alike = {"apex/__init__.py": "raise SystemExit('imported')", "apex/views.py": ""}
    assert "unrelated web toolkit, not NVIDIA's. Run: pip uninstall apex" in examine(look_alike)


def test_nvidias_apex_needs_its_extensions(examine):
    assert "CUDA extensions are missing" in examine(NVIDIA_APEX)
    assert examine({"amp_C.py": "", "fused_layer_norm_cuda.py": ""}) == ""
    assert "NVIDIA's CUDA build" in examine.output


@pytest.mark.parametrize(
    ("package", "version", "is_old", "is_new"),
    [
        ("torch", "2.7.1+cu128", True, False),
        ("torch", "2.8.0a0+5228986c39.nv25.06", False, False),
        ("torch", "2.13.0+cu130", False, False),
        ("torch", "2.100.0a0+5228986c39.nv25.06", False, True),
        ("deepspeed", "0.9.5+abc", True, False),
        ("transformers", "5.18.0.dev0", True, False),  # as pip has it
        ("transformers", "5.18.0", False, False),
        ("sentence-transformers", "10.0.0", False, True),
    ],
)
def test_an_old_version_is_a_problem_and_a_new_one_gets_a_note(
    examine, package, version, is_old, is_new
):
    problems = examine(mpcl_as_it_is_now() | installed(package.replace("-", "_"), version))
    assert (f"{package} {version} is too old" in problems) if is_old else not problems
    assert (f"{version} (newer than" in line_of(package, examine.output)) == is_new


def test_the_tested_versions_are_the_newest_that_ci_pins():
    files = [ROOT / "constraints.txt", *ROOT.glob(".ci/compat*")]
    pins = re.findall(r"([\w-]+)==(\d[\w.]*)", "".join(map(Path.read_text, files)))
    newest = dict(sorted(pins, key=lambda pin: Version(pin[1])))
    assert doctor.TESTED.items() <= newest.items()


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import absent", "No module named 'absent'"), ("import os; os._exit(9)", "exit status 9")],
)
def test_a_package_that_does_not_import_is_a_problem(examine, source, cause):
    problems = examine(installed("trial", "1.0") | {"trial.py": source})
    assert "`import trial` fails" in problems and cause in problems


@pytest.mark.parametrize(
    ("library", "value", "wrong"),
    [
        ("GLOO", "lo", False),
        ("GLOO", "lo,absent0", True),
        ("NCCL", "absent,l", False),
        ("NCCL", "^absent", False),
        ("NCCL", "=l", True),
    ],
)
def test_interface_names(examine, monkeypatch, library, value, wrong):
    monkeypatch.setenv(f"{library}_SOCKET_IFNAME", value)
    assert (f"{library}_SOCKET_IFNAME={value} is not" in examine()) == wrong


def test_a_blank_line_in_the_runners_environment_file(examine):
    assert examine({".deepspeed_env": "A=1\n\nB=2\n"}).count(".deepspeed_env:2:") == 1


def test_with_a_containers_torch_and_triton_alone(tmp_path):
    python, environment = python_with_torch_alone(tmp_path)
    for name, content in installed("pytorch_triton", "3.3.0+git96316ce52.nvinternal").items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(content)
    (tmp_path / "triton.py").touch()
    output = subprocess.check_output([*python, "-m", "mpcl", "doctor"], env=environment, text=True)
    assert line_of("deepspeed", output) == "not installed" and "No problems found" in output
    assert line_of("triton", output) == "3.3.0+git96316ce52.nvinternal"


@pytest.mark.slow
def test_the_development_environment_is_sound():
    result = subprocess.run(
        [sys.executable, "-m", "mpcl", "doctor"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert line_of("megatron-core", result.stdout).startswith("0.")
    assert "newer than" not in result.stdout
