"""`mpcl demo`: `mpcl train` with the config that ships in the package."""

from collections.abc import Sequence
from importlib.resources import files

from mpcl.tools import train


def main(argv: Sequence[str]) -> int:
    return train.main([str(files("mpcl.train") / "demo.yaml"), *argv])
