"""Finds the subcommand and hands it the remaining arguments."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import mpcl
from mpcl.extras import MissingExtraError

# Each is a module of `mpcl.tools` with `main(argv) -> int`, imported only when it is called.
COMMANDS = {
    "demo": "train a small image-text model on four ranks",
    "train": "train from a config file",
    "data": "show how a data file is read",
    "check": "test a cluster's collectives and losses against the dense definitions",
    "bench": "measure the time and memory of the losses, or of a whole step",
    "doctor": "print versions, devices, back ends and problems",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    # The deepspeed runner puts this before the subcommand; it also sets LOCAL_RANK.
    if arguments and arguments[0].startswith("--local_rank="):
        del arguments[0]
    parser = argparse.ArgumentParser(prog="mpcl", description=mpcl.__doc__)
    parser.add_argument("--version", action="version", version=f"mpcl {mpcl.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        return int(importlib.import_module(f"mpcl.tools.{command}").main(arguments[1:]))
    except MissingExtraError as error:
        print(f"mpcl {command}: {error}", file=sys.stderr)
        return 1
