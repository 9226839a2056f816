"""A job loses nothing that it finds in its output folder."""

import errno
import fcntl

import pytest
from transformers import BertConfig, BertModel, BertTokenizer

from mpcl.train.output import lock
from tests.train.jobs import losses, refusals, train, write_queries


def test_a_new_job_moves_earlier_results_aside(tmp_path):
    printed = train(tmp_path, "steps=2")
    assert "728 training records" in printed and "earlier job" not in printed
    before = losses(tmp_path), (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "earlier-1").mkdir()
    earlier = tmp_path / "earlier-2"
    assert f"earlier job to {earlier}" in train(tmp_path, "steps=1")
    assert (losses(earlier), (earlier / "model.safetensors").read_bytes()) == before
    assert len(losses(tmp_path)) == 1


def test_a_second_job_is_refused(tmp_path):
    with lock(tmp_path):
        for message in refusals(tmp_path, "engine.ranks=2"):
            assert f"another job is running in {tmp_path}" in message


def test_a_file_system_without_locks_will_do(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    with lock(tmp_path) as file:
        assert not file.closed


@pytest.fixture
def fine_tune(tmp_path):
    """Overrides that train a tiny encoder of 8 positions, which is in `first/encoder`."""
    folder = tmp_path / "first/encoder"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "thing", "is", *map(str, range(50))]
    sizes = {"hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 8}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=1, num_attention_heads=1, **sizes)
    BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))
    BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    queries = write_queries(tmp_path / "queries.jsonl")
    job = ["engine.name=zero", "loss.name=retrieval", "batch.microbatch=16", "save_every=1"]
    return [*job, f"model.pretrained={folder}", f"data.train={queries}"]


@pytest.mark.parametrize("output", ["first", "first/encoder"])
def test_the_pretrained_folder_is_not_written_over(tmp_path, fine_tune, output):
    assert "where this job writes its results" in refusals(tmp_path / output, *fine_tune)[0]
    assert (tmp_path / "first/encoder/model.safetensors").exists()


def test_a_later_export_keeps_the_users_files(tmp_path, fine_tune):
    train(tmp_path, *fine_tune, "steps=1")
    weights, card = tmp_path / "encoder/model.safetensors", tmp_path / "encoder/README.md"
    before = weights.read_bytes()
    card.write_text("mine")
    train(tmp_path, *fine_tune, "steps=2")
    assert card.read_text() == "mine" and weights.read_bytes() != before
    assert not (tmp_path / "encoder.partial").exists()


def test_a_length_beyond_the_encoders_is_refused_by_name(tmp_path, fine_tune):
    assert "set data.passage_length=8" in refusals(tmp_path, *fine_tune, "data.passage_length=9")[0]
