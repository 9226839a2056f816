"""Notices a request to save and stop.

A second SIGTERM to `mpcl train` ends the ranks at once.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

# A job that stopped early exits as if SIGTERM had ended it, so that no script takes it for done.
STOPPED = 128 + signal.SIGTERM


def watch_runner() -> Callable[[], bool]:
    """A test for the end of the deepspeed runner, from now on.

    SIGTERM ends the runner without a word to its launcher, which then has another parent.
    """
    launcher = psutil.Process(os.getppid() or None)
    if "LOCAL_SIZE" not in os.environ or "deepspeed.launcher.launch" not in launcher.cmdline():
        return lambda: False
    runner = launcher.ppid()
    return lambda: not (launcher.is_running() and launcher.ppid() == runner)


@contextmanager
def stop_requests(runner_has_ended: Callable[[], bool]) -> Iterator[Callable[[], bool]]:
    """Yields a test for SIGTERM, SIGUSR1, `$MPCL_STOP_FILE` and the end of the runner."""
    caught: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGTERM, signal.SIGUSR1)
    }
    stop_file = os.environ.get("MPCL_STOP_FILE", "")
    try:
        yield lambda: bool(caught) or os.path.exists(stop_file) or runner_has_ended()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
