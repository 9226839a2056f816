"""Waits for a group to arrive, and names the ranks that did not.

A collective cannot tell who is missing, so a rank that has waited for a while signs the group's
key-value store. Prompt calls, after the first, never touch the store.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from mpcl.comm.groups import Peers
from mpcl.errors import RankTimeoutError

_SIGN_AFTER_SECONDS = 1.0
_ANSWER_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 0.1
_AHEAD_OF_WATCHDOG_SECONDS = 10.0
_Answer = TypeVar("_Answer")


@dataclass
class _History:
    meetings: int = 0
    failure: str | None = None


_histories: WeakKeyDictionary[dist.ProcessGroup, _History] = WeakKeyDictionary()


def failure_of(peers: Peers) -> str | None:
    """Why the group can no longer be used, if a timeout or a lost link has broken it."""
    return None if peers.group is None else _history(peers).failure


def lost_contact(peers: Peers, partners: Sequence[int], cause: Exception) -> RankTimeoutError:
    others = set(partners) or set(range(peers.size)) - {peers.rank}
    return _give_up(
        peers,
        f"{peers.name([peers.rank])} lost contact during an exchange with {peers.name(others)}: "
        f"a rank died, a link is down, or nothing came for {peers.timeout:g} s. Read those ranks' "
        f"logs, check the network with `mpcl check`, and restart the job. The cause: {cause}",
    )


class Meeting:
    """One arrival of all the ranks of a group at the same call."""

    def __init__(self, peers: Peers, caller: str) -> None:
        history = _history(peers)
        if history.failure:
            raise RankTimeoutError(f"this group broke in an earlier call: {history.failure}")
        assert peers.group is not None
        history.meetings += 1
        self._peers, self._caller, self._number = peers, caller, history.meetings
        self._store = dist.distributed_c10d._get_process_group_store(peers.group)
        self._start = time.monotonic()
        self._signed = False
        self._timeout = min(peers.timeout, _time_before_watchdog(peers))
        # NCCL connects in a group's first operation, which blocks the host until everyone comes.
        if self._number == 1:

            def all_have_signed() -> bool:
                newcomers = int(not self._signed)
                self._sign()
                return self._store.add("mpcl/arrivals", newcomers) >= peers.size

            self.wait_until(lambda: self._ask(all_have_signed))

    def wait_until(self, arrived: Callable[[], bool]) -> None:
        try:
            while not arrived():
                waited = time.monotonic() - self._start
                if waited > self._timeout:
                    raise self.failed()
                if waited > min(_SIGN_AFTER_SECONDS, self._timeout / 4) and not self._signed:
                    self._ask(self._sign)
                time.sleep(min(waited / 50, _LONGEST_PAUSE_SECONDS))
        except RuntimeError as error:
            raise lost_contact(self._peers, (), error) from error

    def failed(self) -> RankTimeoutError:
        """The error for a meeting that timed out, or that a dead rank broke up."""
        peers, waited = self._peers, time.monotonic() - self._start
        try:
            self._ask(self._sign, _ANSWER_SECONDS)
            time.sleep(_SIGN_AFTER_SECONDS)
            absent = self._ask(lambda: self._absent(range(peers.size)), _ANSWER_SECONDS)
        except RuntimeError as error:  # the store's host may be the rank that is gone
            return lost_contact(peers, (), error)
        # One of us may host the store: let the others read it before we exit.
        time.sleep(_SIGN_AFTER_SECONDS)
        if not absent:
            return lost_contact(peers, (), TimeoutError(f"{self._caller} did not begin"))
        return _give_up(
            peers,
            f"{peers.name(absent)} did not arrive at {self._caller}: {peers.name([peers.rank])} "
            f"waited {waited:.0f} s (timeout={self._timeout:g}). Every rank of the group must make "
            "the call. On a pipeline's last stage pass the data-parallel group, not the world; "
            "give every rank the same number of batches; read the missing ranks' logs for a "
            "crash or a network fault; or, if they are only slow, raise the loss's `timeout` "
            "and, on NCCL, the process group's.",
        )

    def _sign(self) -> None:
        if not self._signed:
            self._store.set(_key(self._peers.rank), str(self._number))
            self._signed = True

    def _absent(self, ranks: range) -> list[int]:
        """Bisects, since a request from every rank about every rank would flood the store."""
        keys = [_key(rank) for rank in ranks]
        if self._store.check(keys):
            signed = zip(ranks, self._store.multi_get(keys), strict=True)
            return [rank for rank, number in signed if int(number) < self._number]
        half = len(ranks) // 2
        return self._absent(ranks[:half]) + self._absent(ranks[half:]) if half else list(ranks)

    def _ask(self, request: Callable[[], _Answer], seconds: float | None = None) -> _Answer:
        """Use the store from a thread: over a cut link its client would wait for ever."""
        if seconds is None:
            seconds = max(self._start + self._timeout - time.monotonic(), _ANSWER_SECONDS)
        answer: Future[_Answer] = Future()

        def run() -> None:
            try:
                answer.set_result(request())
            except Exception as error:
                answer.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(seconds)
        if not answer.done():
            raise RuntimeError("the job's key-value store, on the master node, does not answer")
        return answer.result()


def _time_before_watchdog(peers: Peers) -> float:
    """NCCL's watchdog ends the process at the group's own timeout, without naming anyone."""
    assert peers.group is not None
    if peers.backends().get("cuda") != "nccl":
        return math.inf
    backend: Any = peers.group._get_backend(torch.device("cuda"))
    seconds = backend.options._timeout.total_seconds()
    return max(seconds - _AHEAD_OF_WATCHDOG_SECONDS, seconds / 2)


def _key(rank: int) -> str:
    return f"mpcl/meeting/{rank}"


def _history(peers: Peers) -> _History:
    assert peers.group is not None
    return _histories.setdefault(peers.group, _History())


def _give_up(peers: Peers, message: str) -> RankTimeoutError:
    assert peers.group is not None
    _history(peers).failure = message
    # A waiting NCCL kernel would keep the process from exiting. Gloo times out by itself.
    if "nccl" in peers.backends().values():
        with suppress(RuntimeError):
            peers.group.abort()
    return RankTimeoutError(message)
