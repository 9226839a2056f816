"""The shape of the code: no import cycles, a shallow stack, and private names in one file each."""

import ast
import graphlib
import inspect
from pathlib import Path

import pytest
import torch

import mpcl
from tests.harness.models import Function

ROOT = Path(mpcl.__file__).parent


def module_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_files_import_each_other():
    trees = {module_of(path): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}

    def imported(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in trees else node.module for name in names)

    # `import mpcl` gives the trainer and the tools the public interface, and none of it uses them.
    graph = {name: {x for x in imported(tree) if x in trees} for name, tree in trees.items()}
    graphlib.TopologicalSorter(graph).prepare()
    assert "mpcl.step.step" in graph["mpcl.step.sequential"]


def test_few_of_our_frames_lie_above_the_users_forward():
    def forward(_, x):
        depths.append(sum(ROOT in Path(x.filename).parents for x in inspect.stack(0)))
        return x, x, 1.0

    depths, chunks = [], torch.ones(2, 2, 3, requires_grad=True)
    mpcl.cached_backward(Function(forward), mpcl.ClipLoss(), chunks.unbind(), keep=0)
    assert depths == [3] * 4


@pytest.mark.parametrize(
    "package",
    ["step", *(f"integrations/{x}" for x in ("automodel", "deepspeed", "megatron", "pipelining"))],
)
def test_a_frameworks_private_names_stand_in_one_file(package):
    # `cpu.py` stands in for CUDA in tests, and checks each name as it replaces it.
    paths = [x for x in (ROOT / package).glob("*.py") if x.name not in ("private.py", "cpu.py")]
    found = []
    for path in paths:
        tree = ast.parse(path.read_text())
        attributes = [x for x in ast.walk(tree) if isinstance(x, ast.Attribute)]
        ours = {x.attr for x in attributes if ast.unparse(x.value) == "self"}
        ours |= {"_asdict", "_make", "_replace"}  # a named tuple's, which are public
        found += [
            f"{path.name}: {ast.unparse(x)}"
            for x in attributes
            if x.attr.startswith("_") and not x.attr.endswith("__") and x.attr not in ours
            if ast.unparse(x.value) not in ("cls", "super()")
        ]
    assert paths and not found
