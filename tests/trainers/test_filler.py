"""No row that only fills a short last batch counts, in training or in evaluation."""

import datasets
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)
from transformers import TrainingArguments

import mpcl
from mpcl.integrations.transformers import ContrastiveTrainer
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.trainers.layouts import ALONE, DDP, SGD, Layout, each_layout, with_layout
from tests.trainers.models import LR, OneProcess, dense_loss, pairs, two_towers

DATA = pairs(29)
RECORDS = [{name: x[row] for name, x in DATA.items()} for row in range(29)]


def arguments(layout, folder, **settings):
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    defaults = {"learning_rate": LR, "num_train_epochs": 1, "gradient_accumulation_steps": 2}
    defaults |= {"train_sampling_strategy": "sequential"}
    return TrainingArguments(
        str(folder), **SGD | sizes | defaults | layout.training_arguments() | settings
    )


@each_layout
def test_a_short_last_batch_gives_the_loss_and_gradient_of_its_real_rows(layout, tmp_path):
    # The last window has a short batch, and then a rank has nothing but filler.
    models = {count: two_towers("siglip") for count in (29, 19)}

    def work(_):
        for count, model in models.items():
            one = OneProcess(model)
            for window in (slice(0, 16), slice(16, count)):
                one.step(dense_loss(one.model, DATA, window, ids=True))
            settings = {"gradient_accumulation_steps": 4 // layout.ranks}
            settings |= {"per_device_eval_batch_size": 8 // layout.ranks}
            args = arguments(layout, tmp_path, include_num_input_tokens_seen="all", **settings)
            trainer = ContrastiveTrainer(
                model, args, train_dataset=RECORDS[:count], loss=mpcl.SigLipLoss()
            )
            with_layout(layout, trainer).train()
            assert_equal([x["loss"] for x in trainer.state.log_history[:2]], one.losses, 1e-5)
            one.check(layout.weights(model), 1e-5)
            assert trainer.state.num_input_tokens_seen == 5 * count

            full, short = (dense_loss(one.model, DATA, x, True) for x in (slice(8), slice(8, 11)))
            found = trainer.evaluate(RECORDS[:11])["eval_loss"]
            assert_equal(found, (8 * full + 3 * short) / 11, 1e-5)

    layout.run(work)


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(200, 4)

    def forward(self, queries, passages, labels=None, note=None):
        return self.table(queries), self.table(passages), 2.0


def collate(samples):
    """Three passages for each query, and a value that is no tensor."""
    ids = torch.tensor([sample["id"] for sample in samples])
    passages = (50 + 3 * ids[:, None] + torch.arange(3)).flatten()
    return {"queries": ids, "passages": passages, "labels": ids, "note": "text"}


def rows(count):
    return [{"id": i} for i in range(count)]


class Stream(IterableDataset):
    """It starts at another row in each epoch."""

    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ({"id": (i + self.epoch) % self.count} for i in range(self.count))


class Recording(ContrastiveTrainer):
    def __init__(self, layout, folder, data, loader=None, options=None, **settings):
        args = arguments(layout, folder, remove_unused_columns=False, **settings)
        loss = mpcl.RetrievalLoss()
        super().__init__(Lookup(), args, collate, data, loss=loss, **options or {})
        self.windows, self.loader = [], loader

    def get_train_dataloader(self):
        return self.loader(self) if self.loader else super().get_train_dataloader()

    def train_on_window(self, model, batches):
        real = [x.inputs["queries"].tolist() for x in batches if not x.is_filler]
        self.windows.append([row for batch in real for row in batch])
        return super().train_on_window(model, batches)


def joined(ranks):
    return [sorted(row for own in window for row in own) for window in zip(*ranks, strict=True)]


def spreading(**config):
    return {"accelerator_config": config}


class Whole(list):
    def __getitem__(self, indices):
        return collate([{"id": i} for i in indices])


class Prebatched(IterableDataset):
    def __iter__(self):
        return (collate(rows(19)[i : i + 4]) for i in range(0, 19, 4))


def test_every_kind_of_loader_gives_each_row_once(tmp_path):
    data, split = rows(19), {"per_device_train_batch_size": 8}
    stream, batches = {"max_steps": 2}, BatchSampler(SequentialSampler(data), 4, False)

    def prepared(*args, **options):
        return {"loader": lambda x: x.accelerator.prepare(DataLoader(*args, **options))}

    def distributed(_):
        sampler = DistributedSampler(data, shuffle=False)
        return DataLoader(data, 4, sampler=sampler, collate_fn=collate)

    def uneven(trainer):
        own = [data[:8] + data[16:], data[8:16]][trainer.args.process_index]
        return DataLoader(own, 4, collate_fn=collate)

    # Each rank reads two shards, which hold 10 rows and 9.
    order = [*range(8), 16, 17, *range(8, 16), 18]
    shards = datasets.Dataset.from_dict({"id": order}).to_iterable_dataset(num_shards=4)
    workers = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
    cases = {
        "workers": (data, workers),
        "uneven batches": (data, spreading(even_batches=False)),
        "split": (data, split | spreading(split_batches=True)),
        "dispatched": (data, spreading(dispatch_batches=True)),
        "a stream": (Stream(19), stream),
        "a stream, split": (Stream(19), stream | split | spreading(split_batches=True)),
        "a stream that all read": (Stream(19), stream | spreading(dispatch_batches=False)),
        "a stream in shards": (shards, stream | spreading(dispatch_batches=False)),
        "a stream of batches": (data, stream | prepared(Prebatched(), batch_size=None)),
        "the user's loader": (data, prepared(data, 4, collate_fn=collate)),
        "whole batches": (data, prepared(Whole(data), None, sampler=batches)),
        "DistributedSampler": (data, {"loader": distributed}),
        "loaders of different lengths": (data, {"loader": uneven}),
    }

    def work(_):
        found = {}
        for name, (given, settings) in cases.items():
            trainer = Recording(DDP, tmp_path, given, **settings)
            trainer.train()
            found[name] = trainer.windows
        return found

    ranks = DDP.run(work)
    found = {name: joined(rank[name] for rank in ranks) for name in cases}
    assert found == {name: [list(range(16)), [16, 17, 18]] for name in cases}


def test_a_resume_goes_on_with_the_same_real_rows_in_any_epoch(tmp_path):
    layout, shuffled = Layout("DDP", ranks=3), {"train_sampling_strategy": "random"}
    cases = [
        (rows(29), shuffled),
        (rows(29), shuffled | spreading(use_seedable_sampler=False)),
        (Stream(29), {}),
    ]

    def work(_):
        found = []
        for data, settings in cases:
            saving = {"save_strategy": "steps", "save_steps": 1}
            whole = Recording(layout, tmp_path, data, max_steps=5, **settings | saving)
            whole.train()
            whole.accelerator.wait_for_everyone()
            for step in (2, 3):
                resumed = Recording(layout, tmp_path, data, max_steps=5, **settings)
                resumed.train(str(tmp_path / f"checkpoint-{step}"))
                assert resumed.windows == whole.windows[step:]
                assert torch.equal(resumed.model.table.weight, whole.model.table.weight)
            found.append(whole.windows)
        return found

    for ranks in zip(*layout.run(work), strict=True):
        windows = joined(ranks)
        assert sorted(windows[0] + windows[1]) == sorted(windows[2] + windows[3]) == [*range(29)]
        assert windows[1] != windows[3]


@pytest.mark.parametrize("layout", [ALONE, DDP], ids=lambda x: x.name)
def test_metrics_get_each_sides_real_rows_in_order(layout, tmp_path):
    whole, table = collate(rows(10)), Lookup().table.weight.detach()
    queries, passages = table[whole["queries"]], table[whole["passages"]]
    size = 4 * layout.ranks
    spans = zip(queries.double().split(size), passages.double().split(3 * size), strict=True)
    loss = sum(len(q) * reference.retrieval_loss(q, p, 2.0) for q, p in spans) / 10

    def metrics(x, compute_result=True):
        return {"passages": len(x.predictions[1]), "is_last": compute_result}

    def work(_):
        options = {"options": {"compute_metrics": metrics}}
        for data in (rows(10), Stream(10)):
            trainer = Recording(layout, tmp_path, None, **options)
            found = trainer.predict(data)
            assert found.metrics["test_passages"] == 30
            assert_equal(found.metrics["test_loss"], loss, 1e-6)
            assert [x.tolist() for x in found.predictions] == [queries.tolist(), passages.tolist()]
            assert found.label_ids.tolist() == list(range(10))
        trainer = Recording(layout, tmp_path, None, batch_eval_metrics=True, **options)
        found = trainer.evaluate(rows(10))
        assert (found["eval_passages"], found["eval_is_last"]) == (6, True)

    layout.run(work)


def test_filler_that_cannot_be_told_from_real_rows_is_refused(tmp_path):
    data = rows(19)

    class Own(DataLoader):
        pass

    def wrapped(trainer):
        yield from trainer.accelerator.prepare(DataLoader(data, 4, collate_fn=collate))

    def one_is_empty(trainer):
        return DataLoader(data[: 4 * trainer.args.process_index], 4, collate_fn=collate)

    def work(_):
        for loader, message in (
            (wrapped, "generator wraps a prepared data loader"),
            (lambda _: Own(data, sampler=DistributedSampler(data)), "DistributedSampler repeats"),
            (one_is_empty, "has no batch at all"),
        ):
            with pytest.raises(ValueError, match=message):
                Recording(DDP, tmp_path, data, loader, max_steps=2).train()
        texts, strategy = [{"input_ids": [1]}] * 19, {"train_sampling_strategy": "batch_rebalance"}
        strategy |= spreading(even_batches=False)  # without which Accelerate 1.10 refuses it
        with pytest.raises(ValueError, match="last window's 3 rows up to 4 with repeats"):
            Recording(DDP, tmp_path, texts, **strategy).train()

    DDP.run(work)
