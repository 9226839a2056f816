"""Waits for a group to arrive, and names the ranks that did not.

A collective cannot tell who is missing, so a rank that has waited for a while checks in at the
group's key-value store. Apart from a group's first call, only such a wait touches the store.
"""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from mpcl.comm.groups import Peers
from mpcl.errors import RankTimeoutError

_CHECK_IN_AFTER_SECONDS = 1.0
_ANSWER_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 0.1
_AHEAD_OF_WATCHDOG_SECONDS = 10.0
_DROP_OUT_SECONDS = 10.0
_CAUSE = "mpcl/cause"
_Answer = TypeVar("_Answer")


@dataclass
class _History:
    calls: int = 0
    failure: str | None = None


_histories: WeakKeyDictionary[dist.ProcessGroup, _History] = WeakKeyDictionary()


def failure_of(peers: Peers) -> str | None:
    """Why the group can no longer be used, if a timeout or a lost link has broken it."""
    return None if peers.group is None else _history(peers).failure


def lost_contact(peers: Peers, partners: Sequence[int], cause: Exception) -> RankTimeoutError:
    others = set(partners) or set(range(peers.size)) - {peers.rank}
    with suppress(RuntimeError, TimeoutError):
        store = _store_of(peers)
        if _within(_CHECK_IN_AFTER_SECONDS, lambda: store.check([_CAUSE])):
            return _give_up(peers, _within(_ANSWER_SECONDS, lambda: store.get(_CAUSE)).decode())
    return _give_up(
        peers,
        f"{peers.name([peers.rank])} lost contact during an exchange with {peers.name(others)}: "
        f"a rank died, a link is down, or nothing came for {peers.timeout:g} s. Read those ranks' "
        f"logs, check the network with `mpcl check`, and restart the job. The cause: {cause}",
    )


def drop_out(peers: Peers, operations: int, cause: Exception) -> None:
    """This rank cannot go on after that many `operations` of a call.

    The group stays usable if all ranks stop there, as they do when a buffer fits on none of them.
    """
    message = (
        f"{peers.name([peers.rank])} could not finish an exchange, so the job must be restarted. "
        f"The cause: {type(cause).__name__}: {cause}"
    )
    store, key = _store_of(peers), f"mpcl/dropped/{_history(peers).calls}/{operations}"
    deadline = time.monotonic() + min(_DROP_OUT_SECONDS, peers.timeout / 2)
    everyone = -(-store.add(key, 1) // peers.size) * peers.size  # without handshakes a key recurs
    while store.add(key, 0) < everyone:
        if time.monotonic() > deadline:
            store.set(_CAUSE, message)
            _give_up(peers, message)
            return
        time.sleep(_LONGEST_PAUSE_SECONDS)


class Rendezvous:
    """One arrival of all the ranks of a group at the same call."""

    def __init__(self, peers: Peers, caller: str) -> None:
        history = _history(peers)
        if history.failure:
            raise RankTimeoutError(f"this group broke in an earlier call: {history.failure}")
        history.calls += 1
        self._peers, self._caller, self._number = peers, caller, history.calls
        self._store = _store_of(peers)
        self._start = time.monotonic()
        self._checked_in = False
        self._timeout = min(peers.timeout, _time_before_watchdog(peers))
        # On a GPU the wait includes the queued forward, and the GPU idles for as long as the host
        # oversleeps. On a CPU, frequent polls would take time from the ranks that are awaited.
        self._pause_share = 1 / 50 if set(peers.backends().values()) == {"gloo"} else 1 / 2000
        # NCCL connects in a group's first operation, which blocks the host until everyone comes.
        if self._number == 1:

            def all_have_checked_in() -> bool:
                newcomers = int(not self._checked_in)
                self._check_in()
                return self._store.add("mpcl/arrivals", newcomers) >= peers.size

            self.wait_until(lambda: self._use_store(all_have_checked_in))

    def wait_until(self, arrived: Callable[[], bool]) -> None:
        try:
            while not arrived():
                waited = time.monotonic() - self._start
                if waited > self._timeout:
                    raise self.failed()
                if (
                    waited > min(_CHECK_IN_AFTER_SECONDS, self._timeout / 4)
                    and not self._checked_in
                ):
                    self._use_store(self._check_in)
                time.sleep(min(waited * self._pause_share, _LONGEST_PAUSE_SECONDS))
        except RuntimeError as error:
            raise lost_contact(self._peers, (), error) from error

    def failed(self) -> RankTimeoutError:
        """The error for a rendezvous that timed out, or that a dead rank broke up."""
        peers, waited = self._peers, time.monotonic() - self._start
        try:
            self._use_store(self._check_in, _ANSWER_SECONDS)
            time.sleep(_CHECK_IN_AFTER_SECONDS)
            absent = self._use_store(self._absent_ranks, _ANSWER_SECONDS)
        except RuntimeError as error:  # the store's host may be the rank that is gone
            return lost_contact(peers, (), error)
        # One of us may host the store: let the others read it before we exit.
        time.sleep(_CHECK_IN_AFTER_SECONDS)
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

    def _check_in(self) -> None:
        if not self._checked_in:
            self._store.set(_key(self._peers.rank), str(self._number))
            self._checked_in = True

    def _absent_ranks(self) -> list[int]:
        """The first rank to ask reads every rank's key and publishes the answer for the others."""
        key = f"mpcl/absent/{self._number}"
        if self._store.add(f"{key}/readers", 1) == 1:
            self._store.set(key, json.dumps(self._absent(range(self._peers.size))))
        return json.loads(self._store.get(key))

    def _absent(self, ranks: range) -> list[int]:
        """Bisects, since reading a key that is missing would block."""
        keys = [_key(rank) for rank in ranks]
        if self._store.check(keys):
            latest = zip(ranks, self._store.multi_get(keys), strict=True)
            return [rank for rank, number in latest if int(number) < self._number]
        half = len(ranks) // 2
        return self._absent(ranks[:half]) + self._absent(ranks[half:]) if half else list(ranks)

    def _use_store(self, request: Callable[[], _Answer], seconds: float | None = None) -> _Answer:
        """Use the store from a thread: over a cut link its client would wait for ever."""
        if seconds is None:
            seconds = max(self._start + self._timeout - time.monotonic(), _ANSWER_SECONDS)
        try:
            return _within(seconds, request)
        except TimeoutError:
            raise RuntimeError(
                "the job's key-value store, on the master node, does not answer"
            ) from None


def _time_before_watchdog(peers: Peers) -> float:
    """NCCL's watchdog ends the process at the group's own timeout, without naming anyone."""
    if not peers.uses_nccl():
        return math.inf
    seconds = peers.backend(torch.device("cuda")).options._timeout.total_seconds()
    return max(seconds - _AHEAD_OF_WATCHDOG_SECONDS, seconds / 2)


def _key(rank: int) -> str:
    return f"mpcl/arrived/{rank}"


def _store_of(peers: Peers) -> dist.Store:
    assert peers.group is not None
    return dist.distributed_c10d._get_process_group_store(peers.group)


def _history(peers: Peers) -> _History:
    assert peers.group is not None
    return _histories.setdefault(peers.group, _History())


def _give_up(peers: Peers, message: str) -> RankTimeoutError:
    assert peers.group is not None
    _history(peers).failure = message
    # A waiting NCCL kernel would keep the process from exiting. Gloo times out by itself.
    if peers.uses_nccl():
        # An abort can block behind another group's kernel, so log first and do not wait for it.
        logging.getLogger("mpcl").error("%s", message)
        with suppress(RuntimeError, TimeoutError):
            _within(_ANSWER_SECONDS, peers.group.abort)
    return RankTimeoutError(message)


def _within(seconds: float, work: Callable[[], _Answer]) -> _Answer:
    """Run `work` on a thread, and raise TimeoutError if it takes longer. It may never end."""
    answer: Future[_Answer] = Future()

    def run() -> None:
        try:
            answer.set_result(work())
        except Exception as error:
            answer.set_exception(error)

    # Not an executor's thread, which the interpreter would wait for at exit.
    threading.Thread(target=run, daemon=True).start()
    return answer.result(seconds)
