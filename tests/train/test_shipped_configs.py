"""Every config in configs/ adds up, takes real steps once shrunk, and the small ones learn."""

import math
import re

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoTokenizer

from mpcl.tools.train import main
from mpcl.train.config_file import load_config
from mpcl.train.data.wordnet import write_wordnet
from mpcl.train.metrics import read_metrics
from mpcl.train.model import Model
from tests.train.jobs import ROOT, losses, train, write_queries
from tests.trainers.models import save_narrow

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
every_config = pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)


@every_config
def test_dry_run(path, capsys):
    config = load_config(path)
    small = [f"model.pretrained={MINILM}"] * bool(config.model.pretrained)
    assert main([str(path), *small, "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert f"the loss sees {config.batch.size} rows at once" in printed
    assert "\nhost     about " in printed
    with torch.device("meta"):
        model = (
            AutoModel.from_config(AutoConfig.from_pretrained(MINILM)) if small else Model(config)
        )
    count = sum(x.numel() for x in model.parameters())
    shares = sum(int(x.replace(",", "")) for x in re.findall(r"for ([\d,]+) parameters", printed))
    assert shares == pytest.approx(count, rel=0.02 * len(small))
    assert 1 <= float(re.search(r"([\d.]+)× plain accumulation", printed)[1]) <= 1.34


def test_every_deepspeed_file_is_used():
    used = "".join(path.read_text() for path in CONFIGS)
    assert all(f"deepspeed/{file.name}" in used for file in (ROOT / "configs/deepspeed").iterdir())


def write_pictures(folder):
    """The same pictures as class folders, a TSV and tar shards."""
    rows, random = ["filepath\ttitle"], np.random.default_rng(0)
    for shard in range(2):
        (folder / f"pictures/{shard}").mkdir(parents=True)
        with webdataset.TarWriter(str(folder / f"{shard:05d}.tar")) as tar:
            for i in range(8):
                path, caption = folder / f"pictures/{shard}/{i}.png", f"picture {shard} {i}"
                Image.fromarray(random.integers(0, 256, (40, 48, 3), np.uint8)).save(path)
                rows.append(f"{path}\t{caption}")
                tar.write({"__key__": f"{shard}-{i}", "png": path.read_bytes(), "txt": caption})
    (folder / "pictures.tsv").write_text("\n".join(rows))


def shrink(config, folder):
    """Smaller sizes and data of the same format. The engine, loss and precision stay."""
    write_pictures(folder)
    data = {
        "jsonl": write_queries(folder / "queries.jsonl"),
        "tsv": folder / "pictures.tsv",
        "tar": folder / "{00000..00001}.tar",
        "data/train": folder / "pictures",
    }[config.data.train.rpartition(".")[2]]
    ranks = config.engine.stages * min(config.engine.replicas, 2)
    overrides = f"""
        steps=2 engine.ranks={ranks} engine.device=cpu batch.size=8 batch.microbatch=2
        model.image.width=16 model.image.depth=2 model.image.heads=2
        model.text.width=16 model.text.depth=2 model.text.heads=2
        data.image_size=32 data.text_length=8 data.passage_length=8 data.eval_records=8
        data.workers={min(config.data.workers, 1)} data.shuffle_buffer=4
    """.split()
    overrides += [f"data.train={data}", f"data.eval={data}"]
    if config.model.pretrained:
        overrides.append(f"model.pretrained={save_narrow(MINILM, folder / 'encoder')}")
    return overrides


# The demo and the laptop's configs take their steps unshrunk, in the tests that they learn.
LARGE = [path for path in CONFIGS if not path.stem.startswith(("demo", "laptop_"))]


@pytest.mark.slow
@pytest.mark.parametrize("path", LARGE, ids=lambda path: path.stem)
def test_real_steps_when_shrunk(path, tmp_path):
    train(tmp_path / "out", *shrink(load_config(path), tmp_path), config=path, timeout=400)
    values = losses(tmp_path / "out")
    assert len(values) == 2 and all(map(math.isfinite, values))
    assert [line["step"] for line in read_metrics(tmp_path / "out", "eval")] == [0, 2]


def first_and_last(output, name):
    scores = read_metrics(output, "eval")
    return scores[0][name], scores[-1][name]


@pytest.mark.slow
def test_swav_learns_on_emoji(tmp_path):
    train(tmp_path, config=ROOT / "configs/laptop_swav.yaml", timeout=590)
    untrained, trained = first_and_last(tmp_path, "neighbour_accuracy")
    assert trained > untrained + 0.03


@pytest.mark.slow
def test_minilm_learns_on_wordnet_and_its_export_loads(tmp_path):
    write_wordnet(tmp_path)
    data = [f"data.{split}={tmp_path / split}.jsonl" for split in ("train", "eval")]
    config = ROOT / "configs/laptop_retrieval.yaml"
    train(tmp_path, *data, config=config, timeout=590)
    untrained, trained = first_and_last(tmp_path, "recall@1")
    assert trained > untrained + 0.03

    text = AutoTokenizer.from_pretrained(tmp_path / "encoder")("a word", return_tensors="pt")
    tuned, original = (
        AutoModel.from_pretrained(name)(**text).last_hidden_state.flatten()
        for name in (tmp_path / "encoder", MINILM)
    )
    assert 0.5 < torch.cosine_similarity(tuned, original, dim=0) < 0.9999
