"""Writes small data sets in each format."""

import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from mpcl.train.data import DataConfig, Dataset, HashedWords


def noise_png(seed, side=12):
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), dtype=np.uint8)
    return encoded(Image.fromarray(pixels))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_table(folder, count):
    for i in range(count):
        (folder / f"{i}.png").write_bytes(noise_png(i))
    path = folder / "pairs.tsv"
    path.write_text("filepath\ttitle\n" + "".join(f"{i}.png\tcaption {i}\n" for i in range(count)))
    return path


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_shards(folder, shards, samples, side=12):
    for shard in range(shards):
        members = []
        for i in range(shard * samples, (shard + 1) * samples):
            members += [(f"{i}.png", noise_png(i, side)), (f"{i}.txt", f"caption {i}".encode())]
        write_tar(folder / f"{shard:03}.tar", members)
    return folder


def write_queries(folder, count, padding=""):
    """Each passage ends with its score."""
    path = folder / "queries.jsonl"
    with path.open("w") as file:
        for i in range(count):
            good, bad = [10 * i, 10 * i + 1], [10 * i + 2, 10 * i + 3, 10 * i + 4]
            record = {"query": f"query {i}", "pos_scores": good, "neg_scores": bad}
            record["pos"] = [f"{padding}passage {score}" for score in good]
            record["neg"] = [f"passage {score}" for score in bad]
            print(json.dumps(record), file=file)
    return path


def gzipped(path):
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes(), 1))
    path.unlink()
    return packed


def write_parts(folder, rows, parts=1, group=None, split="train"):
    """Parquet files under the names that Hugging Face gives them."""
    (folder / "data").mkdir(exist_ok=True)
    table, size = pyarrow.Table.from_pylist(rows), len(rows) // parts
    for part in range(parts):
        path = folder / "data" / f"{split}-{part:05}-of-{parts:05}.parquet"
        pyarrow.parquet.write_table(table.slice(part * size, size), path, row_group_size=group)
    return folder


def image_rows(count, side=12):
    images = ({"bytes": noise_png(i, side), "path": None} for i in range(count))
    return [{"image": image, "text": f"caption {i}"} for i, image in enumerate(images)]


def dataset(path, task="image_text", tokenizer=None, **settings):
    config = DataConfig(**{"train": str(path), "image_size": 8} | settings)
    return Dataset(config, task, tokenizer or HashedWords(1000))


def batches(data, rows=4, rank=0, world_size=1, seed=0):
    return data.training_batches(rows=rows, rank=rank, world_size=world_size, seed=seed)
