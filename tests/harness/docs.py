"""The fenced code blocks of the README and the docs, each with the marker line above it."""

import os
import re
import runpy
import secrets
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from tests.harness.ranks import run_ranks

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"(?:^<!-- ([^\n]*?) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    line: int
    marker: str | None
    language: str
    code: str


def blocks(page):
    """The blocks of a page, given by its path from the repository's root."""
    text = (ROOT / page).read_text()
    return [
        Block(page, text.count("\n", 0, match.start()) + 1, *match.groups())
        for match in _BLOCK.finditer(text)
    ]


def run_python(code, folder, ranks=None):
    """Run a script in `folder`: alone, or as torchrun would on that many ranks."""
    (script := folder / "block.py").write_text(code)
    run_ranks(ranks or 1, _run_script, script, ranks and free_port())


def free_port():
    """Below the range from which other tests' sockets get theirs, so that it stays free."""
    while True:
        port = 10_000 + secrets.randbelow(19_000)  # tests seed `random`
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _run_script(rank, script, port):
    dist.barrier()
    dist.destroy_process_group()
    if port:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    else:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
    os.chdir(script.parent)
    sys.argv = [str(script)]
    runpy.run_path(str(script), run_name="__main__")
