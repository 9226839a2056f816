"""Parquet and gzipped files as they are published, and the digest that tells data apart."""

import json
import os
import shutil
import tempfile
from itertools import islice

import datasets
import pytest
import torch

from mpcl.train.data import DataError, split_batch
from mpcl.train.data.records import stable_id
from tests.data.files import (
    batches,
    dataset,
    gzipped,
    image_rows,
    noise_png,
    write_parts,
    write_queries,
    write_shards,
    write_table,
    write_tar,
)


def as_parquet(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    path.unlink()
    return write_parts(path.parent, rows, parts=2, group=2)


@pytest.mark.parametrize("publish", [gzipped, as_parquet, lambda path: gzipped(path).parent])
def test_published_queries_give_the_plain_files_batches_on_any_ranks(tmp_path, publish):
    path = write_queries(tmp_path, 10)
    plain = batches(dataset(path, "retrieval", teacher_scores=True), rows=6)
    expected = list(islice(plain, 4))
    data = dataset(publish(path), "retrieval", teacher_scores=True)
    alone = batches(data, rows=6)
    torch.testing.assert_close(next(alone), expected[0], rtol=0, atol=0)
    for rank in range(2):
        resumed = batches(data, 3, rank, 2)
        resumed.load_state_dict(alone.state_dict())
        mine = [split_batch(batch, 3)[rank] for batch in expected[1:]]
        torch.testing.assert_close(list(islice(resumed, 3)), mine, rtol=0, atol=0)


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_a_gzipped_table_finds_its_images(tmp_path, suffix):
    path = write_table(tmp_path, 4).rename(tmp_path / f"pairs.{suffix}")
    path.write_text(path.read_text().replace("\t", "," if suffix == "csv" else "\t"))
    expected = next(batches(dataset(path)))
    torch.testing.assert_close(next(batches(dataset(gzipped(path)))), expected, rtol=0, atol=0)


def test_images_as_the_datasets_library_writes_them(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = write_table(tmp_path, 4)
    columns = {
        "image": [{"bytes": noise_png(i), "path": f"{i}.png"} for i in range(3)]
        + [{"bytes": None, "path": "3.png"}],
        "caption": [[f"caption {i}", "another"] for i in range(4)],
        "label": [0, 1, 0, -1],
    }
    path = tmp_path / "a.parquet"
    datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).to_parquet(path)
    monkeypatch.undo()
    assert run("a.parquet")[2:] == [
        {"filepath": "2.png", "title": "caption 2", "label": "0"},
        {"filepath": "3.png", "title": "caption 3"},
    ]
    actual, expected, labelled = (
        next(dataset(x, task, eval=str(x)).evaluation_batches(rows=4, rank=0, world_size=1))
        for x, task in ((path, "image_text"), (table, "image_text"), (path, "swav"))
    )
    assert actual.pop("captions") == expected.pop("captions")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert labelled["labels"].tolist() == [*map(stable_id, "010"), -1]


@pytest.mark.parametrize(("group", "world_size"), [(2, 2), (2, 4), (None, 3)])
def test_ranks_share_out_the_images_and_mix_a_sorted_set(tmp_path, group, world_size):
    data = dataset(write_parts(tmp_path, image_rows(24), group=group), shuffle_buffer=6)
    numbers = {stable_id(f"caption {i}"): i for i in range(24)}
    ranks = [next(batches(data, 24 // world_size, x, world_size)) for x in range(world_size)]
    seen = [[numbers[x] for x in batch["text_ids"].tolist()] for batch in ranks]
    assert sorted(x for rank in seen for x in rank) == list(range(24))
    assert all(max(rank) - min(rank) > 12 for rank in seen)


def test_rows_without_an_image_or_a_caption_are_skipped(run, tmp_path):
    rows = image_rows(4)
    rows[0]["text"] = rows[1]["image"] = None
    stream = batches(dataset(write_parts(tmp_path, rows)))
    assert set(next(stream)["text_ids"].tolist()) == {stable_id(f"caption {i}") for i in (2, 3)}
    assert stream.unreadable == len(run("")) - 2 == 2
    assert "parquet:row 1: the row has no caption" in run.warning


GOOD = {"anchor": "007", "positive": "NA", "negative_1": "a", "negative_2": "b"}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([GOOD] * 3 + [GOOD | {"anchor": None}], "1-of-00002.parquet:row 2: 'anchor' must be text"),
        ([GOOD | {"positive": b"\x89PNG"}] * 2, "row 1: 'positive' must be text"),
        ([{"anchor": 1, "positive": 2}] * 2, "every passage is a whole number"),
        ([{"question": "a", "answer": "b"}] * 2, "but found 'question', 'answer'"),
        ([{"image": b"x", "text": "a", "caption": "b"}] * 2, "expected one column 'title'"),
        ([{"image": 7, "text": "a"}] * 2, "row 1: expected an image or its path"),
    ],
)
def test_parquet_that_cannot_be_used_gets_the_row_and_the_cause(run, tmp_path, rows, cause):
    write_parts(tmp_path, rows, parts=2)
    assert cause in run("")


def test_a_published_folder_is_read_only_if_it_is_one_whole_set(run, tmp_path):
    write_parts(tmp_path, [GOOD, GOOD | {"negative_2": None}], parts=2)
    (tmp_path / "logo.png").touch()
    expected = [{"query": "007", "pos": ["NA"], "neg": neg} for neg in (["a", "b"], ["a"])]
    assert run("") == run("data") == expected
    write_parts(tmp_path, [GOOD], split="test")
    assert "several splits" in run("") and "data/train-*.parquet" in run("")
    assert run("data/train-*.parquet") == expected
    for name in ("test-00000-of-00001", "train-00001-of-00002"):
        (tmp_path / f"data/{name}.parquet").unlink()
    assert "only 1 of 2 parts" in run("")


def test_a_file_beside_its_gzipped_copy_is_read_once(run, tmp_path):
    gzipped(write_queries(tmp_path, 2))
    write_queries(tmp_path, 2)
    assert len(run("")) == 2


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    path = gzipped(write_queries(tmp_path, 2))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda *x, **y: open("/dev/full", *x, **y))  # noqa: SIM115
    with pytest.raises(DataError, match=r"jsonl\.gz: No space left on device\. Set TMPDIR"):
        dataset(path, "retrieval")


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def queries(numbers):
    return [{"query": f"q{i}", "pos": "a", "neg": "b"} for i in numbers]


def write_images(folder, numbers):
    for place, i in enumerate(numbers):
        (folder / f"{place}.png").write_bytes(noise_png(i))
    return folder


WRITERS = {
    "table": lambda x, order: write_lines(x / "a.csv", ["filepath", *order]),
    "jsonl.gz": lambda x, order: gzipped(
        write_lines(x / "a.jsonl", map(json.dumps, queries(order)))
    ),
    "parquet of queries": lambda x, order: write_parts(x, queries(order), parts=3),
    "parquet of images": lambda x, order: write_parts(x, [image_rows(4)[i] for i in order]),
    "tar": lambda x, order: write_tar(x / "a.tar", [(f"{i}.png", noise_png(i)) for i in order]),
    "folder": write_images,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_the_digest_follows_the_records_and_not_the_files(tmp_path, kind):
    task = "retrieval" if kind in ("jsonl.gz", "parquet of queries") else "swav"
    (folder := tmp_path / "here").mkdir()
    digests = set()
    for order in ([0, 1, 2], [1, 0, 2], [0, 3, 2]):
        path = WRITERS[kind](folder, order)
        digests.add(digest := dataset(path, task).digest())
    assert len(digests) == 3
    moved = shutil.copytree(folder, tmp_path / "there")
    for file in moved.rglob("*"):
        os.utime(file, (0, 0))
    assert dataset(moved / path.relative_to(folder), task).digest() == digest


def test_the_digest_reads_little_of_a_terabyte_and_follows_the_order_of_shards(tmp_path):
    first, second = sorted(write_shards(tmp_path, 2, 1).iterdir())
    before = dataset(tmp_path).digest()
    assert (
        before == dataset(f"{first}::{second}").digest() != dataset(f"{second}::{first}").digest()
    )
    os.truncate(second, 2**40)  # sparse; to read it all would run into the time limit
    assert dataset(tmp_path).digest() != before
