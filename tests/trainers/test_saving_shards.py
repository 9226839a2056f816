"""A SentenceTransformer saves itself module by module, and must not save its shards."""

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.base.modules import Module
from transformers import AutoModel

from mpcl.integrations import sentence_transformers as ours
from tests.trainers.layouts import LAYOUTS, SGD, with_layout


class Shift(Module):
    def __init__(self):
        super().__init__()
        self.by = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, features):
        return features | {"sentence_embedding": features["sentence_embedding"] + self.by}

    def save(self, output_path, **_):
        self.save_torch_weights(output_path)


@pytest.mark.parametrize("layout", LAYOUTS[3:], ids=lambda layout: layout.name)
def test_a_sharded_embedder_with_a_scalar_parameter_is_saved_whole(layout, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 5}
    model = SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2",
        device="cpu",
        config_kwargs=sizes,
        model_kwargs={"ignore_mismatched_sizes": True},
    ).append(Shift())
    data = Dataset.from_dict({"anchor": list("abcd"), "positive": list("efgh")})

    def work(_):
        settings = SGD | layout.training_arguments() | {"per_device_train_batch_size": 2}
        args = SentenceTransformerTrainingArguments(str(tmp_path), max_steps=1, **settings)
        loss = ours.CachedMultipleNegativesRankingLoss(model)
        trainer = with_layout(layout, ours.SentenceTransformerTrainer(model, args, data, loss=loss))
        trainer.train()
        trainer.save_model()
        return layout.weights(model[0].auto_model), layout.weights(model[-1])["by"]

    weights, shift = layout.run(work)[0]
    opened = AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(dict(opened.named_parameters()), weights, rtol=0, atol=0)
    saved = load_file(tmp_path / "3_Shift" / "model.safetensors")["by"]
    torch.testing.assert_close(saved, shift.reshape(()), rtol=0, atol=0)
    assert saved != 0.5
