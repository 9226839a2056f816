"""Memory does not grow with the data, beyond the index."""

import re
import subprocess
import sys
import tracemalloc
from itertools import islice

import numpy as np
import pyarrow.parquet
import pytest

from mpcl.train.data import DataConfig
from mpcl.train.data.sources import open_source
from tests.data.files import batches, dataset, gzipped, write_queries, write_shards


def many_queries(folder, records):
    return write_queries(folder, records, padding="word " * 800), "retrieval"


def gzipped_queries(folder, records):
    return gzipped(many_queries(folder, records)[0]), "retrieval"


def many_shards(folder, records):
    return write_shards(folder, records // 50, 50, side=36), "image_text"


def one_long_shard(folder, records):
    return write_shards(folder, 1, records, side=36), "image_text"


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("write", [many_queries, gzipped_queries, many_shards, one_long_shard])
def test_an_epoch_of_ten_times_the_data_takes_no_more_memory(tmp_path, write):
    def measure(records):
        (folder := tmp_path / str(records)).mkdir()
        path, task = write(folder, records)

        def epoch():
            stream = batches(dataset(path, task, shuffle_buffer=20), rows=10)
            assert sum(1 for _ in islice(stream, records // 10)) == records // 10

        return peak_bytes(epoch), path

    measure(50)  # The first use imports modules.
    (small, _), (large, path) = measure(100), measure(1000)
    everything = peak_bytes(lambda: list(open_source(str(path), DataConfig())))
    print(f"peak bytes: {small:,}, at ten times the size {large:,}, held whole {everything:,}")
    allowed = 16 * 900 + 100_000  # the index, and garbage that awaits collection
    assert large - small < allowed
    assert everything - small > 20 * allowed


@pytest.mark.parametrize("columns", [("query", "pos"), ("text", "image")])
def test_a_parquet_row_group_is_not_held_whole(tmp_path, columns):
    path, random = tmp_path / "a.parquet", np.random.default_rng(0)
    large = [random.bytes(5000).hex() for _ in range(3000)]
    table = pyarrow.table([["a"] * 3000, large], names=columns)
    pyarrow.parquet.write_table(table, path, write_batch_size=64)
    assert pyarrow.parquet.read_metadata(path).num_row_groups == 1

    # tracemalloc does not see Arrow's memory, so that is noted after each record.
    before, held = pyarrow.total_allocated_bytes(), []

    def read():
        for _ in open_source(str(path), DataConfig()):
            held.append(pyarrow.total_allocated_bytes() - before)

    peak = peak_bytes(read) + max(held)
    print(f"peak bytes: {peak:,}, held whole {table.nbytes:,}")
    assert len(held) == 3000 and peak < table.nbytes / 3


JOB = """
steps: 20
save_every: 0
engine: {name: zero, device: cpu}
batch: {size: 100, microbatch: 100}
model: {embed_dim: 8, image: {width: 8, depth: 0}, text: {width: 8, depth: 0}}
data: {image_size: 8, shuffle_buffer: 20}
"""
# The child reads its own peak: getrusage's would start from that of the test process.
TRAIN_AND_REPORT = """
import sys
from mpcl.tools.cli import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read())
"""


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["retrieval", "clip"])
def test_the_trainer_takes_no_more_memory_on_ten_times_the_data(tmp_path, loss):
    def peak_mib(records):
        (folder := tmp_path / str(records)).mkdir()
        (folder / "job.yaml").write_text(JOB)
        if loss == "retrieval":
            path = write_queries(folder, records, padding="w" * 30_000)
        else:
            path = write_shards(folder, records // 100, 100, side=140)
        job = ["train", "job.yaml", f"loss.name={loss}", f"data.train={path}"]
        status = subprocess.check_output(
            [sys.executable, "-c", TRAIN_AND_REPORT, *job], cwd=folder, text=True
        )
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024

    # The job reads all of the larger set, which is 100 MiB more than the smaller.
    small, large = peak_mib(200), peak_mib(2000)
    print(f"peak resident memory: {small:.0f} MiB, at ten times the size {large:.0f} MiB")
    assert large - small < 20
