"""The reference has every public name, with its arguments, their shapes and an example that runs.

It reads the docstrings as mkdocstrings does, from the source, so it needs no NeMo.
"""

import ast
import doctest
import re
import textwrap

import griffe
import pytest
import torch

import mpcl
from tests.harness.docs import ROOT

PINNED = (ROOT / "tests/public_interface.txt").read_text().splitlines()
NAMES = [re.match(r"[\w.]+", line)[0] for line in PINNED if line.startswith("mpcl.")]
OPTIONS = "mpcl.losses.common.base.Options"
REFERENCE = "\n".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
SHAPE = re.compile(r"`\[.+?\]`|any shape|one-element|scalar", re.DOTALL)


def pinned(kind):
    return [line.removeprefix(f"{kind} ") for line in PINNED if line.startswith(f"{kind} ")]


@pytest.fixture(scope="module")
def source():
    package = griffe.load("mpcl", search_paths=[ROOT], allow_inspection=False)
    return package.modules_collection


def described(item, depth=2):
    """The description of each argument, in an item's docstring or in one that it links to."""
    found = {}
    text = item.docstring.value if item.docstring else ""
    # Only the text above the sections hands arguments on to another docstring.
    lead = re.split(r"^\w+:$", text, flags=re.MULTILINE)[0]
    for title, target in re.findall(r"\[`([\w.]+)`\]\[([\w.]*)\]", lead) if depth else ():
        name = target or title
        other = item.modules_collection[name if "." in name else item.resolve(name)]
        found |= described(other, depth - 1)
        if other.is_class and "forward" in other.members:
            found |= described(other["forward"], depth - 1)
    for section in griffe.Docstring(text).parse("google", warnings=False):
        if section.kind.value in ("parameters", "attributes"):
            found |= {x.name.lstrip("*"): x.description for x in section.value}
    return found


def test_every_public_name_is_on_a_page():
    listed = set()
    for name, members in re.findall(r"^::: (\S+)(?:\n .*members: \[(.*)\])?", REFERENCE, re.M):
        listed |= {name, *(f"{name}.{member}" for member in members.split(", "))}
    assert not {*NAMES, OPTIONS} - listed


def test_every_argument_is_described_and_every_tensor_has_its_shape(source):
    missing = []
    for name in NAMES:
        item = source[name]
        assert item.docstring, name
        texts = described(item)
        for x in item.parameters:
            if x.name == "self" or (x.name in ("args", "kwargs") and x.name not in texts):
                continue
            if x.name not in texts:
                missing.append(f"{name}: {x.name}")
            elif re.match(r"Tensor|Rows", str(x.annotation)) and not SHAPE.search(texts[x.name]):
                missing.append(f"{name}: the shape of {x.name}")
    assert not missing


def test_every_common_option_is_described(source):
    assert {line.split("=")[0] for line in pinned("option")} == set(described(source[OPTIONS]))


def test_every_command_and_config_key_is_on_a_page():
    for command in {line.split()[0] for line in pinned("command")}:
        assert f"<!-- mpcl {command} --help -->" in REFERENCE
    text = (ROOT / "docs/config.md").read_text() + (ROOT / "docs/data.md").read_text()
    keys = pinned("config")
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert not [
        x for x in leaves if f"`{x}`" not in text and f"`{x.split('data.')[-1]}`" not in text
    ]


@pytest.mark.parametrize(
    "name", [OPTIONS, *(x for x in NAMES if x.rpartition(".")[0] not in NAMES)]
)
def test_the_example(source, name):
    """One with `>>>` runs with only the imports that the reference names. Any other must parse."""
    _, heading, example = source[name].docstring.value.partition("\nExamples:\n")
    assert heading
    if block := re.fullmatch(r"```(\w+)\n(.*)```", textwrap.dedent(example), re.DOTALL):
        assert block[1] == "bash" or ast.parse(block[2]).body
        return
    test = doctest.DocTestParser().get_doctest(example, {"torch": torch, "mpcl": mpcl}, name, "", 0)
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
    assert result.attempted and not result.failed
