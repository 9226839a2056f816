"""The order, contents and resumption of batches."""

import json
import multiprocessing
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from mpcl.losses.recall import recall_by_id
from mpcl.train.data import DataError, HashedWords, split_batch
from mpcl.train.data.order import permute
from mpcl.train.data.records import stable_id
from tests.data.files import (
    batches,
    dataset,
    image_rows,
    write_parts,
    write_queries,
    write_shards,
    write_table,
    write_tar,
)

SOURCES = {
    "table": lambda folder, **more: dataset(write_table(folder, 10), random_crop=0.5, **more),
    "shards": lambda folder, **more: dataset(
        write_shards(folder, 5, 5), random_crop=0.5, shuffle_buffer=3, **more
    ),
    "parquet": lambda folder, **more: dataset(
        write_parts(folder, image_rows(24), 2, 3), random_crop=0.5, shuffle_buffer=5, **more
    ),
    "queries": lambda folder, **more: dataset(write_queries(folder, 10), "retrieval", **more),
    "folder": lambda folder, **more: dataset(write_table(folder, 10).parent, "swav", **more),
}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def ids(some_batches, key="text_ids"):
    return [value for batch in some_batches for value in batch[key].tolist()]


def caption_ids(numbers):
    return [stable_id(f"caption {i}") for i in numbers]


@pytest.mark.parametrize("size", [1, 2, 5, 256, 257, 5000])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, "key")) == list(range(size))


def test_permute_is_uniform():
    orders = Counter(tuple(permute(np.arange(3), 3, str(key))) for key in range(120))
    assert len(orders) == 6 and max(orders.values()) < 35
    places = permute(np.arange(5000), 5000, "key")
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.05


def test_each_epoch_has_every_record_once_in_a_new_order(tmp_path):
    data = SOURCES["table"](tmp_path)
    seen = ids(islice(batches(data), 5))
    assert sorted(seen[:10]) == sorted(seen[10:]) == sorted(caption_ids(range(10)))
    assert seen[:10] != seen[10:]
    assert seen != ids(islice(batches(data, seed=1), 5))


@pytest.mark.parametrize(("source", "workers"), [("table", 0), ("queries", 2), ("folder", 2)])
def test_the_global_batch_does_not_depend_on_ranks_or_workers(tmp_path, source, workers):
    parallel = SOURCES[source](tmp_path, workers=workers)
    ranks = [list(islice(batches(parallel, 2, rank, 3), 4)) for rank in range(3)]
    for step, whole in enumerate(islice(batches(SOURCES[source](tmp_path), rows=6), 4)):
        assert_same([rank[step] for rank in ranks], split_batch(whole, 2))


@pytest.mark.parametrize(("shards", "world_size", "workers"), [(4, 2, 2), (4, 2, 0), (1, 2, 2)])
def test_ranks_and_workers_share_out_the_shards(tmp_path, shards, world_size, workers):
    data = dataset(write_shards(tmp_path, shards, 24 // shards), workers=workers)
    ranks = [ids(islice(batches(data, 3, rank, world_size), 8)) for rank in range(world_size)]
    first, second = ranks[0][:12] + ranks[1][:12], ranks[0][12:] + ranks[1][12:]
    assert sorted(first) == sorted(second) == sorted(caption_ids(range(24)))
    assert first != second


@pytest.mark.parametrize(
    ("source", "workers"), [*((source, 0) for source in SOURCES), ("table", 2), ("shards", 2)]
)
def test_resuming_is_exact(tmp_path, source, workers):
    data = SOURCES[source](tmp_path, workers=workers)
    stream = batches(data, rank=1, world_size=2)
    states, expected = zip(*[(stream.state_dict(), next(stream)) for _ in range(9)], strict=True)
    with pytest.raises(AssertionError):
        assert_same(next(batches(data, rank=1, world_size=2)), expected[1])
    for step in (1, 4, 5):
        stream.load_state_dict(json.loads(json.dumps(states[step])))
        assert_same(list(islice(stream, 4)), expected[step : step + 4])
    stream.close()
    assert not multiprocessing.active_children()


def test_shards_start_a_new_pass_in_a_new_layout(tmp_path, caplog):
    data = SOURCES["shards"](tmp_path)
    old, new = batches(data, world_size=2), batches(data, rows=25)
    next(old)
    new.load_state_dict(old.state_dict())
    assert "new pass" in caplog.text
    assert_same(next(new), list(islice(batches(data, rows=25), 2))[1])
    with pytest.raises(DataError, match="another format"):
        batches(SOURCES["table"](tmp_path)).load_state_dict(old.state_dict())


@pytest.mark.parametrize("write", [write_table, lambda folder, n: write_shards(folder, n, 2)])
def test_a_position_beyond_data_that_has_shrunk_goes_on_within_it(tmp_path, write):
    old = batches(dataset(write(tmp_path, 5)), rows=9)
    next(old)
    (smaller := tmp_path / "smaller").mkdir()
    new = batches(data := dataset(write(smaller, 2)), rows=8)
    new.load_state_dict(old.state_dict())
    assert set(ids([next(new)])) == set(caption_ids(range(data.size or 4)))


@pytest.mark.parametrize("workers", [0, 1])
def test_global_generators_are_untouched(tmp_path, workers):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state()[1:3])

    before = states()
    data = SOURCES["folder"](tmp_path, workers=workers)
    next(batches(data))
    list(data.evaluation_batches(rows=4, rank=0, world_size=1, split="train"))
    assert states() == before


def test_repeats_get_equal_ids_in_every_format(tmp_path):
    table = write_table(tmp_path, 2)
    image = (tmp_path / "0.png").read_bytes()
    (tmp_path / "copy.png").write_bytes(image)
    table.write_text("filepath\ttitle\n0.png\tcafé\ncopy.png\ttea\n1.png\tcafe\u0301\n")
    shard = write_tar(tmp_path / "a.tar", [("x.png", image), ("x.txt", b"tea")])
    batch = next(dataset(table, eval=str(table)).evaluation_batches(rows=3, rank=0, world_size=1))
    images, texts = batch["image_ids"], batch["text_ids"]
    assert images[0] == images[1] != images[2] and texts[0] == texts[2] != texts[1]
    other = next(batches(dataset(shard), rows=1))
    assert (other["image_ids"], other["text_ids"]) == (images[0], texts[1])
    # `printf tea | b2sum -l 64`, so no process's hash seed matters.
    assert texts[1] == 0xBA6587C1BB84C490 >> 1


def test_passages_come_positive_first_with_their_own_scores(tmp_path):
    def last_number(texts, length):
        assert all(text.startswith(("q: query", "p: passage")) for text in texts)
        tokens = torch.tensor([[int(text.split()[-1])] * length for text in texts])
        return tokens, tokens >= 0

    settings = {"query_prefix": "q: ", "passage_prefix": "p: ", "teacher_scores": True}
    data = dataset(
        write_queries(tmp_path, 5), "retrieval", last_number, hard_negatives=4, **settings
    )
    batch = next(batches(data, rows=20))
    passages = batch["passage_tokens"][..., 0]
    assert batch["passage_mask"].shape == (20, 5, 32) and batch["passage_ids"].shape == (20, 5)
    assert_same(batch["teacher_scores"], passages.float())
    own = passages - 10 * batch["query_tokens"][:, :1]
    assert set(own[:, 0].tolist()) == {0, 1}
    assert all(set(row) == {2, 3, 4} for row in own[:, 1:].tolist())


def test_what_the_task_lacks_is_reported_before_training(tmp_path):
    path = write_queries(tmp_path, 2)
    path.write_text(path.read_text() + '{"query": "a", "pos": ["b"]}\n')
    with pytest.raises(DataError, match=r"jsonl:3: the query has no negative"):
        dataset(path, "retrieval")
    with pytest.raises(DataError, match=r"jsonl:3: not every passage has a teacher's score"):
        dataset(path, "retrieval", hard_negatives=0, teacher_scores=True)
    assert next(batches(dataset(path, "retrieval", hard_negatives=0)))["passage_ids"].shape[1] == 1
    with pytest.raises(DataError, match="a folder of images, but image_text needs"):
        dataset(write_table(tmp_path, 1).parent)
    with pytest.raises(DataError, match="but retrieval needs"):
        dataset("emoji", "retrieval")


def test_evaluation_needs_no_negatives_or_scores(tmp_path):
    held = tmp_path / "held.jsonl"
    held.write_text('{"query": "a", "pos": ["b"]}\n{"query": "c", "pos": ["d"], "neg": ["e"]}\n')
    settings = {"eval": str(held), "hard_negatives": 2, "teacher_scores": True}
    data = dataset(write_queries(tmp_path, 2), "retrieval", **settings)
    (batch,) = data.evaluation_batches(rows=3, rank=0, world_size=1)
    passages = batch["passage_ids"][batch["valid"]]
    assert passages.tolist() == [[stable_id(text) for text in run] for run in ("bbb", "ded")]
    # Query a is nearest to d, then b; query c is nearest to d.
    places = {stable_id("b"): [1.0, 0.0], stable_id("d"): [2.0, 1.0], stable_id("e"): [0.0, 0.0]}
    keys = torch.tensor([places[i] for i in passages.flatten().tolist()]), passages.flatten()
    queries = torch.eye(2), batch["query_ids"][:2]
    scores = recall_by_id(queries, keys, passages[:, 0], group="local")
    assert scores == {1: 0.5, 5: 1, 10: 1}


def test_swav_evaluation_needs_labels_on_both_sides(tmp_path):
    (tmp_path / "cat").mkdir()
    table = write_table(tmp_path / "cat", 2)
    assert dataset(tmp_path, "swav", eval=str(tmp_path)).has_evaluation
    assert not dataset(table, "swav").has_evaluation
    for train, held in ((tmp_path, table), (table, tmp_path)):
        with pytest.raises(DataError, match=r"pairs\.tsv: found no labels"):
            dataset(train, "swav", eval=str(held))


@pytest.mark.parametrize(("source", "workers"), [("table", 0), ("queries", 2)])
def test_a_file_that_changes_under_the_job_is_an_error(tmp_path, source, workers):
    data = SOURCES[source](tmp_path, workers=workers)
    {"table": write_table, "queries": write_queries}[source](tmp_path, 3)
    with pytest.raises(DataError, match="has changed since the job opened it"):
        next(batches(data))


def test_the_share_of_cut_texts_counts_prefixes_and_opens_no_image(tmp_path):
    (path := tmp_path / "a.csv").write_text("filepath,title\na.png,a b\nb.png,a b c\n")
    assert dataset(path, text_length=2).shares_cut() == {"text_length": 0.5}
    assert dataset(path, "swav").shares_cut() == {}
    limits = {"text_length": 2, "passage_length": 3, "passage_prefix": "p "}
    data = dataset(write_queries(tmp_path, 2, padding="long "), "retrieval", **limits)
    assert data.shares_cut() == {"text_length": 0, "passage_length": 0.5}


def test_swav_crops_differ(tmp_path):
    crops = [{"count": 2, "size": 8}, {"count": 3, "size": 4, "scale": [0.1, 0.3]}]
    large, small = next(batches(SOURCES["folder"](tmp_path, crops=crops)))["image_crops"].values()
    assert (large.shape, small.shape) == ((4, 2, 3, 8, 8), (4, 3, 3, 4, 4))
    assert large.dtype == torch.uint8 and len(large.flatten(0, 1).unique(dim=0)) == 8


@pytest.mark.parametrize(("source", "workers"), [("table", 0), ("table", 2), ("shards", 0)])
def test_evaluation_sees_each_record_once_and_pads_the_rest(tmp_path, source, workers):
    data = SOURCES[source](tmp_path, workers=workers, eval_records=10)
    ranks = [
        list(data.evaluation_batches(rows=2, rank=rank, world_size=4, split="train"))
        for rank in range(4)
    ]
    in_order = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert ids(in_order, "valid") == [True] * 10 + [False] * 6
    assert ids(in_order)[:10] == caption_ids(range(10))
    assert all(b["image_pixels"].shape == (2, 3, 8, 8) and b["text_mask"].any() for b in in_order)


def test_a_limited_evaluation_is_spread_over_the_file(tmp_path):
    data = SOURCES["table"](tmp_path, eval=str(tmp_path / "pairs.tsv"), eval_records=2)
    (batch,) = data.evaluation_batches(rows=2, rank=0, world_size=1)
    assert batch["captions"] == ["caption 0", "caption 5"]


def test_hashed_words():
    texts = ["Red, café!", "red CAFE\u0301", "", "a b c d e", "medium-light #", "東京"]
    tokens, mask = HashedWords(5000)(texts, 4)
    assert mask.sum(1).tolist() == [2, 2, 1, 4, 2, 2]
    assert tokens[0].equal(tokens[1]) and tokens[0, 0] != tokens[0, 1]
    assert mask.equal(tokens > 0) and tokens.max() < 5000


@pytest.mark.parametrize("write", [lambda x: write_table(x, 24), lambda x: write_shards(x, 4, 6)])
def test_a_small_prefetch_cuts_batches_into_pieces_and_resumes(tmp_path, write):
    path = write(tmp_path)
    stream, resumed = (batches(dataset(path, workers=2, prefetch=2000), rows=6) for _ in range(2))
    assert stream._order.pieces == 6
    first = next(stream)
    resumed.load_state_dict(stream.state_dict())
    torch.testing.assert_close(next(resumed), next(stream), rtol=0, atol=0)
    assert len(set(first["image_ids"].tolist())) == 6
    if path.is_file():
        torch.testing.assert_close(first, next(batches(dataset(path), rows=6)), rtol=0, atol=0)


def test_the_limit_on_unreadable_images_may_be_a_share(tmp_path):
    path = write_table(tmp_path, 12)
    for i in range(3):
        (tmp_path / f"{i}.png").unlink()
    assert len(next(batches(dataset(path, max_unreadable="0.035%"), rows=12))["image_ids"]) == 12
    with pytest.raises(DataError, match=r"max_unreadable is 0.025% of the rows read"):
        next(batches(dataset(path, max_unreadable="0.025%"), rows=12))
