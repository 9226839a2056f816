"""Runs a function on real gloo ranks, forked from the test process so that imports are shared.

Every job runs in strict mode, and fails on a breach of NCCL's rules.
"""

import gc
import io
import json
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from mpcl.comm import presence
from tests.harness.nccl_rules import breaches
from tests.harness.strict import StrictMode


@dataclass
class Outcome:
    """How one rank ended. `exit_code` is None if it had to be killed."""

    result: object = None
    error: str | None = None
    exit_code: int | None = None


def run_ranks(world_size, function, *args, timeout=120):
    """Return `function(rank, *args)` of every rank. Closures work; results are pickled."""
    outcomes = rank_outcomes(world_size, function, *args, timeout=timeout, stop_on_error=True)
    failures = [f"rank {rank}:\n{o.error}" for rank, o in enumerate(outcomes) if o.error]
    assert not failures, "\n".join(failures)
    codes = [outcome.exit_code for outcome in outcomes]
    assert codes == [0] * world_size, f"exit codes {codes}; None is a hang"
    return [outcome.result for outcome in outcomes]


def rank_outcomes(world_size, function, *args, timeout=120, stop_on_error=False):
    """Like `run_ranks`, for tests in which ranks are meant to die."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            context.Process(target=_rank_main, args=(rank, world_size, folder, function, args))
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            _join(processes, timeout, stop_on_error)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        found = breaches([_read_log(folder / f"log{rank}") for rank in range(world_size)])
        assert not found, "\n".join(found)
        outcomes = []
        for rank, code in enumerate(codes):
            file = folder / f"outcome{rank}"
            outcome = pickle.loads(file.read_bytes()) if file.exists() else Outcome()
            outcome.exit_code = code
            outcomes.append(outcome)
        return outcomes


def from_every_rank(x, group=None):
    """Each rank's `x`, in a list. Without a process group, this one's."""
    if not dist.is_initialized():
        return [x]
    found = [None] * dist.get_world_size(group)
    dist.all_gather_object(found, _dumps(x), group)
    return list(map(pickle.loads, found))


def merged(items, group=None):
    """The union of every rank's dict."""
    return {key: value for part in from_every_rank(items, group) for key, value in part.items()}


def from_rank_0(function):
    """Rank 0 alone calls `function`, and every rank gets the result."""
    found = [_dumps(function()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(found)
    return pickle.loads(found[0])


class _Pickler(pickle.Pickler):
    """Writes a tensor as a list. torch's own way makes an archive of each, which is slow."""

    def reducer_override(self, x):
        if isinstance(x, torch.Tensor):
            return _tensor, (x.tolist(), x.dtype, tuple(x.shape))
        return NotImplemented


def _tensor(values, dtype, shape):
    return torch.tensor(values, dtype=dtype).view(shape)


def _dumps(x):
    _Pickler(file := io.BytesIO()).dump(x)
    return file.getvalue()


def idle_until_done(ranks):
    """This rank stays alive and silent, as a stuck one would, until those ranks have ended."""
    while not all(Path(os.environ["RANKS_FOLDER"], f"outcome{rank}").exists() for rank in ranks):
        time.sleep(0.05)


def _read_log(file):
    # A rank that was killed may have left half a line.
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines]


def _join(processes, timeout, stop_on_error):
    deadline = time.monotonic() + timeout
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if stop_on_error and any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + 2)
        if not wait(running, max(0, deadline - time.monotonic())):
            return


def _rank_main(rank, world_size, folder, function, args):
    gc.freeze()  # a collection would copy every page of the test process's objects
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ["RANKS_FOLDER"] = str(folder)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=120)
    )
    # A rank that exits at once would break the connections that its peers are still making.
    store.set(f"connected{rank}", "")
    store.wait([f"connected{peer}" for peer in range(world_size)])
    outcome, strict = Outcome(), StrictMode(folder / f"log{rank}")
    try:
        outcome.result = function(rank, *args)
        if not any(history.failure for history in presence._histories.values()):
            strict.finish()
    except BaseException:
        outcome.error = traceback.format_exc()
    (folder / f"partial{rank}").write_bytes(pickle.dumps(outcome))
    (folder / f"partial{rank}").rename(folder / f"outcome{rank}")
    sys.exit(1 if outcome.error else 0)
