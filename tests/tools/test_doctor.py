import subprocess
import sys

import pytest
import torch

from mpcl.tools import doctor
from mpcl.tools.cli import main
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


NVIDIA_APEX = {"apex/__init__.py": "", "apex/multi_tensor_apply/__init__.py": ""}


def test_a_sound_machine_has_no_problems(examine):
    assert examine() == ""
    assert torch.__version__ in examine.output and "gloo            available" in examine.output


def test_pypis_apex_is_recognised_without_importing_it(examine):
    look_alike = {"apex/__init__.py": "raise SystemExit('imported')", "apex/views.py": ""}
    assert "unrelated web toolkit, not NVIDIA's. Run: pip uninstall apex" in examine(look_alike)


def test_nvidias_apex_needs_its_extensions(examine):
    assert "CUDA extensions are missing" in examine(NVIDIA_APEX)
    assert examine({"amp_C.py": "", "fused_layer_norm_cuda.py": ""}) == ""
    assert "NVIDIA's CUDA build" in examine.output


def test_an_old_package_is_a_problem(examine):
    assert "deepspeed 0.9.5 is too old" in examine(installed("deepspeed", "0.9.5+abc"))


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


def test_with_torch_alone(tmp_path):
    python, environment = python_with_torch_alone(tmp_path)
    output = subprocess.check_output([*python, "-m", "mpcl", "doctor"], env=environment, text=True)
    assert "deepspeed       not installed" in output and "No problems found" in output


@pytest.mark.slow
def test_the_development_environment_is_sound():
    result = subprocess.run(
        [sys.executable, "-m", "mpcl", "doctor"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert "megatron-core   0." in result.stdout
