"""MiniLM under mpcl's trainer and losses, against sentence-transformers' own on one process."""

import copy

import pytest
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments, util
from sentence_transformers.base.sampler import DefaultBatchSampler
from sentence_transformers.sentence_transformer import evaluation, losses
from torch.utils.data import SequentialSampler

import mpcl
from mpcl.integrations import sentence_transformers as ours
from tests.harness.compare import assert_equal
from tests.trainers.layouts import ALONE, DDP, SGD, each_layout, with_layout
from tests.trainers.models import OneProcess

LR = 0.5
SENTENCE = "a ring of ranks passes blocks of text around while each keeps its own images and sums"
WORDS = SENTENCE.split()


def texts(seed, count=12):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 9, (count,), generator=generator).tolist()
    return [
        " ".join(WORDS[i] for i in torch.randperm(len(WORDS), generator=generator)[:n])
        for n in lengths
    ]


TRIPLETS = Dataset.from_dict({"anchor": texts(0), "positive": texts(1), "negative": texts(2)})
PAIRS = Dataset.from_dict({"question": texts(3, 4), "answer": texts(4, 4)})
SCORED = Dataset.from_dict({"a": texts(5, 2), "b": texts(6, 2), "score": [0.2, 0.9]})


@pytest.fixture(scope="module")
def minilm():
    """Two of its six layers, without dropout."""
    config = {"num_hidden_layers": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", device="cpu", config_kwargs=config
    )


def in_order(dataset, **options):
    return DefaultBatchSampler(SequentialSampler(dataset), **options)


def make_trainer(layout, folder, model, loss, data, settings=None, **options):
    defaults = {"learning_rate": LR, "num_train_epochs": 1, "gradient_accumulation_steps": 2}
    defaults |= {"per_device_train_batch_size": 4 // layout.ranks, "batch_sampler": in_order}
    args = SentenceTransformerTrainingArguments(
        str(folder), **SGD | defaults | layout.training_arguments() | (settings or {})
    )
    return with_layout(
        layout, ours.SentenceTransformerTrainer(model, args, data, loss=loss, **options)
    )


def their_loss(loss, rows, prompt=""):
    first, *others = rows.values()
    columns = [[prompt + text for text in first], *others]
    return loss([loss.model.preprocess(column) for column in columns], None)


@each_layout
def test_two_steps_equal_their_uncached_loss_on_the_whole_window(layout, minilm, tmp_path):
    def work(_):
        one = OneProcess(minilm, LR)
        for window in (slice(0, 8), slice(8, 12)):
            one.step(
                their_loss(
                    losses.MultipleNegativesRankingLoss(one.model), TRIPLETS[window], "find: "
                )
            )
        loss = ours.CachedMultipleNegativesRankingLoss(minilm, mini_batch_num_tokens=14, keep=1)
        trainer = make_trainer(
            layout, tmp_path, minilm, loss, TRIPLETS, {"prompts": {"anchor": "find: "}}
        )
        trainer.train()
        assert_equal([x["loss"] for x in trainer.state.log_history[:2]], one.losses, 1e-5)
        one.check(layout.weights(minilm), 1e-5)

    layout.run(work)


def test_matryoshka_directions_gist_and_local_negatives(minilm, tmp_path):
    guide, dims = copy.deepcopy(minilm), ([384, 32], [1, 0.5])
    options = {"directions": ("query_to_doc", "doc_to_doc"), "similarity_fct": util.dot_score}
    options |= {"hardness_mode": "all_negatives", "hardness_strength": 2.0, "scale": 5.0}
    gist = {"temperature": 0.1, "margin": -0.05}
    small = {"mini_batch_size": 3}
    cases = [
        (
            lambda x: losses.MatryoshkaLoss(
                x, ours.CachedMultipleNegativesRankingLoss(x, **small), *dims
            ),
            lambda x: losses.MatryoshkaLoss(x, losses.MultipleNegativesRankingLoss(x), *dims),
        ),
        (
            lambda x: ours.CachedMultipleNegativesRankingLoss(x, **small, **options),
            lambda x: losses.MultipleNegativesRankingLoss(x, **options),
        ),
        (
            lambda x: ours.CachedGISTEmbedLoss(x, guide, **small, **gist),
            lambda x: losses.GISTEmbedLoss(x, guide, **gist),
        ),
        (
            lambda x: ours.CachedMultipleNegativesRankingLoss(x, gather_across_devices=False),
            losses.MultipleNegativesRankingLoss,
        ),
    ]

    def work(_):
        for make, make_theirs in cases:
            model = copy.deepcopy(minilm)
            one, loss = OneProcess(model, LR), make(model)
            is_global = getattr(loss, "gather_across_devices", True)
            shares = [range(8)] if is_global else [[0, 1, 4, 5], [2, 3, 6, 7]]
            one.step(
                sum(their_loss(make_theirs(one.model), TRIPLETS[x]) for x in shares) / len(shares)
            )
            make_trainer(DDP, tmp_path, model, loss, TRIPLETS, {"max_steps": 1}).train()
            one.check(DDP.weights(model), 1e-5)

    DDP.run(work)


def test_no_duplicates_holds_for_the_whole_window(minilm, tmp_path):
    rows = {"question": texts(7, 4), "answer": ["a ring", "of ranks passes", "blocks", "text"]}
    repeated = {name: column * 2 for name, column in rows.items()}

    def work(_):
        one = OneProcess(minilm, LR)
        queries, passages = (
            one.model(one.model.preprocess(column))["sentence_embedding"]
            for column in repeated.values()
        )
        is_copy = torch.eye(8, dtype=torch.bool).roll(4, 0)
        logits = (20 * util.cos_sim(queries, passages)).masked_fill(is_copy, -torch.inf)
        one.step(torch.nn.functional.cross_entropy(logits, torch.arange(8)))
        loss = ours.CachedMultipleNegativesRankingLoss(minilm, mini_batch_size=3)
        settings = {"batch_sampler": "no_duplicates"}
        make_trainer(ALONE, tmp_path, minilm, loss, Dataset.from_dict(repeated), settings).train()
        one.check(ALONE.weights(minilm), 1e-5)

    ALONE.run(work)


def test_data_sets_with_their_own_losses_in_one_window(minilm, tmp_path):
    def work(_):
        one = OneProcess(minilm, LR)
        plain, sharp = (losses.MultipleNegativesRankingLoss(one.model, scale) for scale in (20, 5))
        scored = losses.CosineSimilarityLoss(
            one.model, loss_fct=lambda x, y: (x - y).square().mean()
        )
        features = [one.model.preprocess(SCORED[name][:]) for name in "ab"]
        terms = their_loss(plain, TRIPLETS[:2]), their_loss(sharp, PAIRS[:])
        one.step((terms[0] + 2 * terms[1] + scored(features, torch.tensor(SCORED["score"][:]))) / 4)

        data = {"triplets": TRIPLETS.select(range(2)), "pairs": PAIRS, "scored": SCORED}
        loss = {
            "triplets": ours.CachedMultipleNegativesRankingLoss(minilm),
            "pairs": ours.CachedMultipleNegativesRankingLoss(minilm, scale=5),
            "scored": losses.CosineSimilarityLoss(minilm),
        }
        make_trainer(DDP, tmp_path, minilm, loss, data).train()
        one.check(DDP.weights(minilm), 1e-5)

    DDP.run(work)


def test_queries_run_once_padding_is_trimmed_and_a_run_evaluates_resumes_and_opens(
    minilm, tmp_path
):
    def run(checkpoint=None):
        model, calls = copy.deepcopy(minilm), []
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.1

        def note(module, args):
            if module.training:
                calls.append(args[0]["attention_mask"])

        model.register_forward_pre_hook(note)
        evaluator = evaluation.TripletEvaluator(*TRIPLETS[:4].values())
        settings = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
        settings |= {"learning_rate": 0.01, "save_steps": 1, "eval_strategy": "epoch"}
        settings |= {"save_strategy": "no" if checkpoint else "steps"}
        loss = ours.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
        trainer = make_trainer(
            ALONE,
            tmp_path,
            model,
            loss,
            TRIPLETS,
            settings,
            evaluator=evaluator,
            eval_dataset=PAIRS,
        )
        trainer.train(checkpoint)
        assert {"eval_loss", "eval_cosine_accuracy"} <= trainer.state.log_history[-2].keys()
        return model, calls

    def work(_):
        model, calls = run()
        assert len(calls) == 2 * (3 + 2 * 6) and all(mask[0].all() for mask in calls)
        lengths = torch.cat([mask.sum(1) for mask in calls[:3]]).tolist()
        assert lengths == sorted(lengths, reverse=True)
        resumed, _ = run(str(tmp_path / "checkpoint-1"))
        opened = SentenceTransformer(str(tmp_path / "checkpoint-2"), device="cpu")
        for other in (resumed, opened):
            torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert "mpcl" not in (tmp_path / "checkpoint-2/modules.json").read_text()

        with pytest.raises(ValueError, match="passages in another order"):
            make_trainer(ALONE, tmp_path, model, mpcl.RetrievalLoss(), PAIRS)

        class Doubled(ours.CachedMultipleNegativesRankingLoss):
            def forward(self, *args):
                return 2 * super().forward(*args)

        with pytest.raises(ValueError, match=r"would not call Doubled.forward"):
            make_trainer(ALONE, tmp_path, model, Doubled(model), PAIRS)
        wrapped = torch.nn.Sequential(ours.CachedMultipleNegativesRankingLoss(model))
        with pytest.raises(ValueError, match="Sequential would call mpcl's loss batch by batch"):
            make_trainer(ALONE, tmp_path, model, wrapped, PAIRS)
        with pytest.raises(ValueError, match=r"must be util.cos_sim or util.dot_score"):
            ours.CachedMultipleNegativesRankingLoss(model, similarity_fct=util.euclidean_sim)

    ALONE.run(work)
