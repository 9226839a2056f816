"""known-values.json holds the outputs of the original implementations."""

import json
from itertools import cycle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import mpcl
from mpcl.losses import reference
from tests.harness.batches import SCALARS, Batch, gradients
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks

ENTRIES = {
    e["name"]: e for e in json.loads(Path(__file__).with_name("known-values.json").read_text())
}


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def batch_of(entry, split):
    given = entry["inputs"] | entry["constants"]
    arguments = {n: torch.tensor(x) if n.endswith("_ids") else tensor(x) for n, x in given.items()}
    return Batch(entry["loss"], arguments, split, entry["options"])


def check(entry, batch, rank, value, found):
    assert_equal(value, entry["value"], entry["rtol"], entry["name"])
    assert found.keys() == entry["grads"].keys()
    for name, gradient in found.items():
        factor = 1 if name in SCALARS else len(batch.split)
        expected = factor * batch.share(name, tensor(entry["grads"][name]), rank)
        assert_equal(gradient, expected, entry["rtol"], f"{entry['name']} {name}")


def check_loss(entry, split, rank=0, **common):
    batch = batch_of(entry, split)
    arguments = batch.local(rank)
    value = batch.call(arguments, **common)
    check(entry, batch, rank, value, gradients(value, arguments))


@pytest.mark.parametrize("name", ENTRIES)
def test_one_process_and_the_dense_definition(name):
    check_loss(ENTRIES[name], [8])
    batch = batch_of(ENTRIES[name], [8])
    check(ENTRIES[name], batch, 0, *batch.dense())


def test_split_unevenly_over_a_subgroup():
    def work(rank):
        group = dist.new_group([1, 2, 3])
        for entry, exchange in zip(ENTRIES.values(), cycle(["gather", "ring", "bidir"])):
            if rank:
                check_loss(entry, [5, 1, 2], rank - 1, group=group, exchange=exchange)

    run_ranks(4, work)


def test_albef_form():
    def work(rank):
        entry = ENTRIES["clip_ids"]
        batch = batch_of(entry, [3, 5])
        x = batch.local(rank)
        features, ids = (x["image_features"], x["text_features"]), (x["image_ids"], x["text_ids"])
        value = mpcl.image_text_contrastive_loss(*features, 1 / x["logit_scale"], *ids)
        check(entry, batch, rank, value, gradients(value, x))
        in_columns = mpcl.image_text_contrastive_loss(
            *features, 1 / 14.25, *(i[:, None] for i in ids)
        )
        assert_equal(in_columns, value, 1e-12)

    run_ranks(2, work)


@pytest.mark.parametrize("name", [name for name in ENTRIES if name.startswith("retrieval")])
def test_simlm_functions(name):
    entry = ENTRIES[name]
    queries, passages, scale = map(tensor, entry["inputs"].values())
    all_pairs, run = entry["options"]["all_pairs"], len(passages) // 8
    scores, labels = reference.full_contrastive_scores_and_labels(queries, passages, all_pairs)
    assert scores.shape == (8, len(passages) + 24 * all_pairs)
    assert_equal(F.cross_entropy(scale * scores, labels), entry["value"], entry["rtol"])

    own_runs = reference.select_grouped_indices(scores[2:5], run, start=2 * run)
    assert own_runs.tolist() == [[i * run + j for j in range(run)] for i in (2, 3, 4)]
    with pytest.raises(ValueError, match="Check group_size and start"):
        reference.select_grouped_indices(scores, 9)
    with pytest.raises(ValueError, match="equal runs"):
        reference.full_contrastive_scores_and_labels(queries, passages[1:])
