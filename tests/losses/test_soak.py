import ctypes
import gc
import random
import time

import pytest
import torch

from tests.harness.batches import OPTIONS, make_batch
from tests.harness.ranks import run_ranks


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("sizes", ctypes.c_size_t * 10),)


def allocated_bytes():
    """Not the resident set, which moves by megabytes as the heap is trimmed."""
    gc.collect()
    read = ctypes.CDLL(None).mallinfo2
    read.restype = Heap
    *_, mapped, _, _, in_use, _, _ = read().sizes
    return mapped + in_use


@pytest.mark.slow
def test_1000_steps_with_changing_batches_and_delays_stay_exact_in_flat_memory():
    def work(rank):
        shared, own, usage = random.Random(0), random.Random(rank), []
        for step in range(1000):
            split = [shared.choice([0, 1, 2, 3, 5, 8, 13, 40]) for _ in range(4)]
            loss, options = shared.choice(OPTIONS)
            batch = make_batch(loss, split, seed=step, width=16, **options)
            # Now and then long enough that the others sign the store.
            time.sleep(1.2 if own.random() < 0.001 else own.random() * 0.003)
            batch.check(rank, exchange=shared.choice(["gather", "sliced", "ring", "bidir"]))
            if step in (249, 999):
                tensors = sum(type(x) is torch.Tensor for x in gc.get_objects())
                usage.append((allocated_bytes(), tensors))
        return usage

    for (early_bytes, early_tensors), (late_bytes, late_tensors) in run_ranks(4, work, timeout=500):
        print(f"memory grew by {(late_bytes - early_bytes) / 2**20:.2f} MiB")
        assert late_bytes - early_bytes < 2**20
        assert late_tensors <= early_tensors + 10
