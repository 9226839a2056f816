"""Notices a request to save and stop."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

# A job that stopped early exits as if SIGTERM had ended it, so that no script takes it for done.
STOPPED = 128 + signal.SIGTERM


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a test for SIGTERM, SIGUSR1, `$MPCL_STOP_FILE` and the end of the deepspeed runner."""
    caught: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGTERM, signal.SIGUSR1)
    }
    stop_file = os.environ.get("MPCL_STOP_FILE", "")
    # SIGTERM ends the runner without a word to its launcher, which then has another parent.
    launcher = psutil.Process(os.getppid() or None)
    runner = launcher.ppid() if "LOCAL_SIZE" in os.environ and _is_deepspeeds(launcher) else None

    def requested() -> bool:
        is_orphan = runner is not None and not (launcher.is_running() and launcher.ppid() == runner)
        return bool(caught) or os.path.exists(stop_file) or is_orphan

    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_deepspeeds(launcher: psutil.Process) -> bool:
    return "deepspeed.launcher.launch" in launcher.cmdline()
