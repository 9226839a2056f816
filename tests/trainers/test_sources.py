"""Which rows make up a window under sentence-transformers' trainer, with several data sets."""

import random
from collections import Counter

import pytest
import sentence_transformers
import torch
from datasets import Dataset, DatasetDict
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.base.sampler import MultiDatasetDefaultBatchSampler
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers

from mpcl.integrations.sentence_transformers.sources import SourceWindows
from tests.trainers.layouts import ALONE, DDP, SGD

# A row's label is its number, and the hundreds are its set's.
SIZES = {"large": 27, "middle": 11, "small": 3}
ROWS = {name: [100 * at + i for i in range(n)] for at, (name, n) in enumerate(SIZES.items())}
EVERY_ROW = [row for rows in ROWS.values() for row in rows]


def data_sets():
    return {
        name: Dataset.from_dict(
            {"a": [f"a{i}" for i in rows], "b": [f"b{i}" for i in rows], "label": rows}
        )
        for name, rows in ROWS.items()
    }


class Theirs(sentence_transformers.SentenceTransformerTrainer):
    def training_step(self, model, inputs, *_):
        self.windows.append(inputs["label"].tolist())
        return torch.zeros(())


class Ours(SourceWindows, sentence_transformers.SentenceTransformerTrainer):
    def train_on_window(self, model, batches):
        self.windows.append(
            [
                (x.inputs.get("dataset_name"), x.inputs["label"].tolist(), x.is_filler)
                for x in batches
            ]
        )
        self.words = batches[0].inputs["a_input_ids"].tolist()
        return torch.zeros(())

    def evaluate_batch(self, model, batch):
        return batch.inputs["label"].double().mean(), ()


def make(folder, data=None, kind=Ours, drop_last=False, options=None, **settings):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "find": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    model = SentenceTransformer(
        modules=[modules.StaticEmbedding(tokenizer, embedding_dim=2)], device="cpu"
    )
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    defaults |= {"num_train_epochs": 1, "use_cpu": True, "logging_strategy": "no"}
    args = SentenceTransformerTrainingArguments(str(folder), **SGD | defaults | settings)
    args.dataloader_drop_last = drop_last
    loss = losses.CoSENTLoss(model)
    trainer = kind(model, args, data or data_sets(), loss=loss, **options or {})
    trainer.windows = []
    trainer.pop_callback(sentence_transformers.base.model_card.BaseModelCardCallback)
    return trainer


def trained(*args, checkpoint=None, **options):
    trainer = make(*args, **options)
    trainer.train(checkpoint)
    assert trainer.state.global_step == trainer.state.max_steps
    return trainer.windows


def whole_windows(ranks):
    """Each window's one source, and its real rows on all ranks."""
    found = []
    for window in zip(*ranks, strict=True):
        batches = [batch for own in window for batch in own]
        [name] = {name for name, _, _ in batches}
        assert {row for _, rows, _ in batches for row in rows} <= set(ROWS[name])
        found.append(
            (name, [row for _, rows, is_filler in batches if not is_filler for row in rows])
        )
    return found


def rows_in(windows):
    return sorted(row for _, rows in windows for row in rows)


class Drawing(MultiDatasetDefaultBatchSampler):
    """Draws 12 batches with Python's generator, so that each epoch has other proportions."""

    def __iter__(self):
        offsets = [0, *self.dataset.cumulative_sizes]
        for source in random.choices(range(3), [3, 2, 1], k=len(self)):
            yield [offsets[source] + row for row in next(iter(self.batch_samplers[source]))]

    def __len__(self):
        return 12


def test_all_ranks_fill_a_window_from_one_source_in_the_samplers_proportions(tmp_path):
    split = {"per_device_train_batch_size": 4, "accelerator_config": {"split_batches": True}}
    cases = {
        "proportional": {},
        "no_duplicates": {"batch_sampler": "no_duplicates", "dataloader_num_workers": 1},
        "split": split,
        "dispatched": {"accelerator_config": {"dispatch_batches": True}},
        "drop_last": {"drop_last": True},
        "round robin": {"multi_dataset_batch_sampler": "round_robin"},
        "the user's": {"multi_dataset_batch_sampler": Drawing, "num_train_epochs": 6},
    }

    def work(_):
        assert len(make(tmp_path).get_train_dataloader()) == 7 * 2
        return {name: trained(tmp_path, **settings) for name, settings in cases.items()}

    ranks = DDP.run(work)
    found = {name: whole_windows(rank[name] for rank in ranks) for name in cases}
    sizes = {name: sorted((x, len(rows)) for x, rows in found[name]) for name in cases}
    full = [("large", 8)] * 3
    for name in ("proportional", "no_duplicates", "split", "dispatched"):
        assert rows_in(found[name]) == EVERY_ROW
        assert sizes[name] == [("large", 3), *full, ("middle", 3), ("middle", 8), ("small", 3)]
    assert sizes["drop_last"] == [("large", 2), *full, ("middle", 2), ("middle", 8), ("small", 2)]
    assert sizes["round robin"] == [("large", 4), ("middle", 4), ("small", 3)]
    drawn = Counter(name for name, rows in found["the user's"] for _ in rows)
    assert drawn.total() == 6 * 12 * 2 and drawn["large"] > drawn["middle"] > drawn["small"]


def test_mixing_keeps_their_order_and_names_each_batchs_source(tmp_path):
    settings = {"drop_last": True, "num_train_epochs": 2}

    def work(_):
        windows = trained(tmp_path, options={"mix_datasets": True}, **settings)
        batches = [batch for window in windows for batch in window]
        assert [rows for _, rows, _ in batches] == trained(tmp_path, kind=Theirs, **settings)
        assert all(set(rows) <= set(ROWS[name]) for name, rows, _ in batches)
        assert any(len({name for name, _, _ in window}) > 1 for window in windows)
        return trained(tmp_path, options={"mix_datasets": True})

    batches = [batch for rank in DDP.run(work) for window in rank for batch in window]
    assert sorted(x for _, rows, is_filler in batches if not is_filler for x in rows) == EVERY_ROW


def test_a_resume_in_the_second_epoch_gets_the_same_batches(tmp_path):
    cases = [
        {},
        {"options": {"mix_datasets": True}},
        {"multi_dataset_batch_sampler": Drawing},
        {"data": data_sets()["large"], "batch_sampler": "no_duplicates"},
    ]

    def work(_):
        for settings in cases:
            settings["num_train_epochs"] = 2
            step = len(make(tmp_path, **settings).get_train_dataloader()) // 2 + 2
            whole = trained(tmp_path, save_strategy="steps", save_steps=step, **settings)
            torch.distributed.barrier()
            checkpoint = str(tmp_path / f"checkpoint-{step}")
            assert trained(tmp_path, checkpoint=checkpoint, **settings) == whole[step:]
            assert whole[step:] and whole[step:] != whole[step - len(whole) // 2 : len(whole) // 2]

    DDP.run(work)


def test_evaluation_weighs_real_samples_and_evaluators_still_run(tmp_path):
    def work(_):
        evaluator = evaluation.TripletEvaluator(["find"], ["find"], ["other"])
        trainer = make(tmp_path, options={"evaluator": evaluator}, per_device_eval_batch_size=2)
        assert trainer.evaluate()["eval_cosine_accuracy"] == 1
        found = trainer.evaluate(DatasetDict(data_sets()))
        for name, rows in ROWS.items():
            assert found[f"eval_{name}_loss"] == pytest.approx(sum(rows) / len(rows))

    DDP.run(work)


def test_prompts_stay_and_what_has_no_one_source_is_refused(tmp_path):
    class Across(Drawing):
        def __iter__(self):
            yield [0, 40]

    class Listing(Ours):
        def get_train_dataloader(self):
            return list(super().get_train_dataloader())

    def work(_):
        data = data_sets()
        trainer = make(tmp_path, data, prompts="find ", max_steps=1)
        trainer.train()
        assert trainer.words[:2] == [1, 0] and list(data["small"][0]) == ["a", "b", "label"]
        with pytest.raises(ValueError, match=r"Across puts rows of several.*mix_datasets=True"):
            trained(tmp_path, multi_dataset_batch_sampler=Across)
        with pytest.raises(ValueError, match="cannot tell which data set"):
            trained(tmp_path, kind=Listing)

    ALONE.run(work)
