"""A pretrained encoder trains as its makers meant, and its export gives the trained features."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers import SentenceTransformer

from tests.train.jobs import losses, train, write_queries

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=8)),
        lambda: transformers.T5EncoderModel(transformers.T5Config(**SIZES, d_ff=8, d_kv=4)),
    ],
    ids=["bert", "t5"],
)
def test_own_pooling_cut_texts_and_the_export(tmp_path, make):
    source, output = tmp_path / "source", tmp_path / "output"
    make().save_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer.save_pretrained(source)
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    job = ["engine.name=zero", "loss.name=retrieval", f"model.pretrained={source}", "steps=1"]
    job += [f"data.train={write_queries(tmp_path / 'queries.jsonl', 48)}", "data.text_length=9"]
    printed = train(output, *job, "data.query_prefix=query: ")
    assert "33.3% of the texts checked, at data.text_length=9" in printed and losses(output)

    text, opened = "a question " * 20, SentenceTransformer(str(output / "encoder"), device="cpu")
    with torch.no_grad():
        hidden = opened[0].auto_model.eval()(
            tokenizer("query: " + text, return_tensors="pt").input_ids
        )
    found = opened.encode_query([text], convert_to_tensor=True)
    torch.testing.assert_close(found, F.normalize(hidden.last_hidden_state[:, 0]))
    assert json.loads((output / "encoder/tokenizer.json").read_text())["truncation"] is None
