"""An interpreter that sees mpcl, torch and what torch requires, and nothing else."""

import os
import re
import sys
from importlib import metadata
from pathlib import Path

import mpcl


def python_with_torch_alone(folder):
    """Links the packages into `folder`, and returns the command and its environment."""
    (folder / "mpcl").symlink_to(Path(mpcl.__file__).parent)
    link_torch(folder)
    return [sys.executable, "-S"], os.environ | {"PYTHONPATH": str(folder)}


def link_torch(folder):
    wanted, seen = ["torch"], set()
    while wanted:
        package = next(metadata.distributions(name=wanted.pop()), None)
        if package is None or package.name in seen:
            continue
        seen.add(package.name)
        wanted += [re.match(r"[\w.-]+", r)[0] for r in package.requires or [] if "extra" not in r]
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(package.locate_file(name))
