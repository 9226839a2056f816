import contextlib
import gc
import os
import sys

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("DS_ACCELERATOR", "cpu")
# A rank that is forked after the tokenizer has started its threads would wait for them forever.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# With more ranks than cores, gloo's thread would pre-empt a lock's holder and spin on the lock.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
import torch

# Ranks are forked from this process, and a fork does not inherit OpenMP's threads.
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports every framework. Each full scan of their objects would take a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report a leak at exit


@pytest.fixture(autouse=True)
def no_watch_outlives_its_test():
    """A loss that never met its model leaves a global hook, which later ranks would inherit."""
    yield
    if finder := sys.modules.get("mpcl.integrations.megatron.finder"):
        finder._watch.stop()
        finder._watch.seen = None
