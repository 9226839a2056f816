"""Images in their many forms, and what happens to those that cannot be read."""

import multiprocessing
import struct
import zlib
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

from mpcl.train.data import DataError
from mpcl.train.data.images import open_image
from mpcl.train.data.records import Picture, UnreadableError, stable_id
from tests.data.files import batches, dataset, encoded, noise_png, write_table, write_tar
from tests.harness.ranks import run_ranks


def decoded(content):
    return open_image(Picture("here", "name", content=content), side=8)[0]


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("L", (8, 8), 100), "JPEG", (100, 100, 100)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGB", (8, 8), (0, 0, 255)), "GIF", (0, 0, 255)),
        (Image.fromarray(np.full((8, 8), 100 * 256, np.uint16)), "PNG", (100, 100, 100)),
    ],
)
def test_every_mode_becomes_rgb(image, format, colour):
    assert decoded(encoded(image, format)).getpixel((4, 4)) == colour


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decoded(encoded(Image.new("RGB", (20, 10)), "JPEG", exif=exif)).size == (10, 20)


def test_too_many_pixels_are_refused_before_decoding():
    png = noise_png(0)
    header = b"IHDR" + struct.pack(">II", 12_000, 12_000) + png[24:29]
    with pytest.raises(UnreadableError, match="12000x12000 is over the limit"):
        decoded(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


def test_paths_from_the_table_the_working_folder_and_windows(tmp_path, monkeypatch):
    (tmp_path / "lists/images").mkdir(parents=True)
    (tmp_path / "lists/images/a.png").write_bytes(noise_png(0))
    names = ["images/a.png", "images\\a.png", "lists/images/a.png", tmp_path / "lists/images/a.png"]
    (tmp_path / "lists/a.csv").write_text("filepath,title\n" + "".join(f"{n},x\n" for n in names))
    monkeypatch.chdir(tmp_path)
    assert len(next(batches(dataset("lists/a.csv", max_unreadable=0)))["image_ids"].unique()) == 1


@pytest.fixture
def damaged(tmp_path):
    table = write_table(tmp_path, 12)
    (tmp_path / "0.png").unlink()
    (tmp_path / "1.png").write_text("<html>404</html>")
    (tmp_path / "2.png").write_bytes(noise_png(2)[:200])
    return table


def test_unreadable_images_are_counted_and_no_rank_falls_behind(damaged):
    def train(rank):
        stream = batches(dataset(damaged, max_unreadable=3), rows=3, rank=rank, world_size=2)
        seen, counts = set(), []
        for batch in islice(stream, 2):
            everyone = [torch.empty(3, dtype=torch.int64) for _ in range(2)]
            dist.all_gather(everyone, batch["text_ids"])
            seen |= set(torch.cat(everyone).tolist())
            counts.append(stream.unreadable)
        return seen, counts[-1]

    (seen, first), (_, second) = run_ranks(2, train)
    assert seen == {stable_id(f"caption {i}") for i in range(3, 12)}
    assert first + second >= 3


def test_an_image_counts_once_however_often_it_is_met(damaged, caplog):
    data = dataset(damaged, max_unreadable=3)
    stream, resumed = batches(data), batches(data)
    list(islice(stream, 12))
    resumed.load_state_dict(stream.state_dict())
    assert resumed.unreadable == len(caplog.records) == 3
    assert "pairs.tsv:2: 0.png: no such file" in caplog.text
    (batch,) = data.evaluation_batches(rows=12, rank=0, world_size=1, split="train")
    assert batch["valid"].tolist() == [False] * 3 + [True] * 9


@pytest.mark.parametrize(("workers", "rows"), [(0, 1), (2, 12)])
def test_the_limit_stops_the_job_with_a_plain_message(damaged, workers, rows):
    stream = batches(dataset(damaged, max_unreadable=2, workers=workers), rows)
    with pytest.raises(DataError, match=r"^\S+pairs.tsv:\d: .* 3 unreadable .*max_unreadable is 2"):
        list(islice(stream, 12))
    assert not multiprocessing.active_children()


def test_bad_samples_in_a_shard_are_skipped(tmp_path):
    members = [("no caption.png", noise_png(0)), ("no image.txt", b"a")]
    members += [("good.png", noise_png(1)), ("good.txt", b"b"), ("._good.txt", b"macOS")]
    members += [("dots.v2.png", noise_png(2)), ("dots.v2.txt", b"c")]
    stream = batches(dataset(write_tar(tmp_path / "a.tar", members)))
    assert set(next(stream)["text_ids"].tolist()) == {stable_id("b"), stable_id("c")}
    assert stream.unreadable == 2


def test_data_with_nothing_readable_does_not_loop_for_ever(tmp_path):
    (tmp_path / "a.csv").write_text("filepath,title\nx.png,a\ny.png,b\n")
    write_tar(tmp_path / "a.tar", [("x.png", noise_png(0)), ("y.png", noise_png(1))])
    for name in ("a.csv", "a.tar"):
        with pytest.raises(DataError, match="None of the 2 images"):
            next(batches(dataset(tmp_path / name)))
    write_tar(tmp_path / "b.tar", [("x.png", noise_png(0)), ("x.txt", b"a")])
    with pytest.raises(DataError, match="too few samples for 2 readers"):
        next(batches(dataset(tmp_path / "b.tar"), rank=1, world_size=2))
