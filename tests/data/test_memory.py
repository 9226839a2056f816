"""Memory does not grow with the data, beyond the index."""

import tracemalloc
from itertools import islice

import pytest

from mpcl.train.data import DataConfig
from mpcl.train.data.sources import open_source
from tests.data.files import batches, dataset, write_queries, write_shards


def many_queries(folder, records):
    return write_queries(folder, records, padding="word " * 800), "retrieval"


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


@pytest.mark.parametrize("write", [many_queries, many_shards, one_long_shard])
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
