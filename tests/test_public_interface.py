"""What has been released keeps working: a line of public_interface.txt may be added, not changed.

Run this file as a module to print the current lines.
"""

import ast
import contextlib
import inspect
import io
import re
from pathlib import Path

import mpcl
from mpcl.integrations import (
    accelerate,
    deepspeed,
    gradcache,
    lightning,
    megatron,
    nemo,
    open_clip,
    pipelining,
    sentence_transformers,
    transformers,
)
from mpcl.losses import reference
from mpcl.losses.common.base import DEFAULTS
from mpcl.tools import cli
from mpcl.train.config import Config
from mpcl.train.config_file import dotted_keys

METHODS = (
    "forward",
    "train_batch",
    "eval_batch",
    "pack",
    "unpack",
    "reduce",
    "allocate_queue",
    "push",
    "share",
)


def signature(function):
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def names():
    trainers = (accelerate, lightning, pipelining, sentence_transformers, transformers)
    for module in (mpcl, reference, deepspeed, gradcache, megatron, nemo, open_clip, *trainers):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(item) and issubclass(item, Exception):
                yield f"{path} is a {item.__base__.__name__}"
                continue
            yield path + signature(item)
            for method in METHODS:
                if getattr(getattr(item, method, None), "__module__", "").startswith("mpcl."):
                    yield f"{path}.{method}{signature(getattr(item, method))}"


def names_that_need_nemo():
    """Read from the source, as no NeMo is in this environment."""
    for package, file in (("nemo", "lightning.py"), ("automodel", "recipe.py")):
        tree = ast.parse((Path(mpcl.__file__).parent / "integrations" / package / file).read_text())
        for item in tree.body:
            if isinstance(item, ast.ClassDef) and not item.name.startswith("_"):
                for method in item.body:
                    if getattr(method, "name", None) == "__init__":
                        del method.args.args[0]
                        for argument in method.args.args + method.args.kwonlyargs:
                            argument.annotation = None
                        yield f"mpcl.integrations.{package}.{item.name}({ast.unparse(method.args)})"


def commands():
    for command in cli.COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            cli.main([command, "--help"])
        for flag in re.findall(r"^  (?:-\w, )?(--[\w-]+)", text.getvalue(), re.MULTILINE):
            yield f"command {command} {flag}"


def interface():
    keys = (f"config {key}" for key in dotted_keys(Config))
    options = (f"option {name}={default!r}" for name, default in DEFAULTS.items())
    return sorted([*options, *names(), *names_that_need_nemo(), *commands(), *keys])


def test_the_public_interface_is_as_pinned():
    assert interface() == Path(__file__).with_name("public_interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*interface(), sep="\n")
