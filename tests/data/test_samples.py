"""The emoji that ship in the package, and the retrieval set made from WordNet."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from mpcl.train.data import DataConfig, Dataset, HashedWords, emoji, wordnet
from mpcl.train.data.emoji import make
from tests.data.files import dataset


def test_emoji_are_distinct_and_a_fifth_is_held_out():
    data = Dataset(DataConfig(), "image_text", HashedWords(8192))
    splits = [
        next(data.evaluation_batches(rows=rows, rank=0, world_size=1, split=split))
        for split, rows in (("train", 2913), ("eval", 728))
    ]
    assert data.size == 2913 and all(batch["valid"].all() for batch in splits)
    assert splits[1]["image_pixels"].shape == (728, 3, 32, 32)
    for key in ("image_ids", "text_ids"):
        assert len({value for batch in splits for value in batch[key].tolist()}) == 3641


def test_emoji_groups_are_swavs_labels():
    batches = Dataset(DataConfig(), "swav").evaluation_batches(rows=728, rank=0, world_size=1)
    assert len(next(batches)["labels"].unique()) == 9


def test_no_skin_tone_variant_leaks_into_the_held_out_fifth():
    # By code points, whereas the split goes by names; and by names, where code points differ.
    splits = {}
    for row in emoji.read_names():
        toneless = re.sub(r" (1F3F[B-F]|FE0F)", "", row["code"])
        for family in (toneless, make.family(row["name"])):
            assert splits.setdefault(family, row["split"]) == row["split"]
    assert make.family("kiss: person, person, light skin tone, dark skin tone") == "kiss"
    assert make.family("man: light skin tone, red hair") == make.family("man: red hair") != "man"


@pytest.mark.slow
@pytest.mark.skipif(
    not (make.FONT.exists() and make.EMOJI_TEST.exists()),
    reason="needs Debian's fonts-noto-color-emoji and unicode-data",
)
def test_the_script_makes_the_shipped_emoji(tmp_path):
    if "# Version: 15.0" not in make.EMOJI_TEST.read_text(encoding="utf-8"):
        pytest.skip("the shipped data is of Unicode 15.0, as in Debian 12")
    subprocess.run([sys.executable, "-m", make.__name__, tmp_path], check=True)
    assert (tmp_path / emoji.NAMES.name).read_bytes() == emoji.NAMES.read_bytes()
    made = np.load(tmp_path / emoji.PICTURES.name)["pixels"]
    assert np.array_equal(made, np.load(emoji.PICTURES)["pixels"])


@pytest.mark.skipif(not wordnet.NOUNS.exists(), reason="needs Debian's wordnet-base")
def test_wordnet_splits_share_no_text(tmp_path):
    wordnet.write_wordnet(tmp_path, records=500)
    texts = []
    for name, size in (("train.jsonl", 400), ("eval.jsonl", 100)):
        assert dataset(tmp_path / name, "retrieval", hard_negatives=3).size == size
        records = [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        assert not any(record["pos"][0] in record["neg"] for record in records)
        texts.append({text for r in records for text in (r["query"], *r["pos"], *r["neg"])})
    assert not texts[0] & texts[1]
