"""The trainer's own choices: what it trims, masks, keeps, logs, stores and refuses."""

import copy
from pathlib import Path

import pytest
import sentence_transformers as theirs
import torch
import torch.nn.functional as F
from datasets import Dataset
from PIL import Image
from sentence_transformers import SentenceTransformer, util
from sentence_transformers.base.modules import Module, Transformer
from sentence_transformers.base.sampler import NoDuplicatesBatchSampler
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from transformers import (
    DataCollatorWithFlattening,
    SiglipImageProcessor,
    SiglipProcessor,
    TrainerCallback,
)

import mpcl
from mpcl.integrations import sentence_transformers as ours
from mpcl.integrations.sentence_transformers.features import row_ids
from tests.harness.compare import assert_equal
from tests.trainers.encoders import (
    LR,
    WIDTH,
    Encoders,
    columns,
    logged,
    make_trainer,
    texts,
    tokenizer,
    train,
    whole_loss,
)
from tests.trainers.layouts import ALONE, DDP, LAYOUTS
from tests.trainers.models import OneProcess, two_towers

PAIRS, TRIPLETS = columns(2), columns(3)
SCORED = columns(2, torch.linspace(0, 1, 12))
Ranking, Cached = losses.MultipleNegativesRankingLoss, ours.CachedMultipleNegativesRankingLoss


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return Encoders(tmp_path_factory.mktemp("encoders"))


def embed(model, column):
    return model(model.preprocess(list(column)))["sentence_embedding"]


def info_nce(a, b, dropped=None):
    logits = 20 * util.cos_sim(a, b)
    logits = logits if dropped is None else logits.masked_fill(dropped, -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(a)))


def static():
    torch.manual_seed(0)
    bags = modules.StaticEmbedding(tokenizer(), embedding_dim=WIDTH)
    return SentenceTransformer(modules=[bags], device="cpu")


def siglip(folder):
    model = two_towers("siglip")
    model.text_model.resize_token_embeddings(len(tokenizer()))
    model.config.text_config.vocab_size = len(tokenizer())
    model.save_pretrained(folder)
    images = SiglipImageProcessor(size={"height": 4, "width": 4})
    SiglipProcessor(images, tokenizer()).save_pretrained(folder)
    options = {"text": {"padding": "max_length", "max_length": 16, "return_attention_mask": True}}
    first = Transformer(str(folder), processing_kwargs=options)
    return SentenceTransformer(modules=[first], device="cpu")


def with_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.1
    return model


def training_masks(model):
    masks = []
    model.register_forward_pre_hook(
        lambda module, args: masks.append(args[0]["attention_mask"]) if module.training else None
    )
    return masks


def test_minilm_equals_their_loss_with_a_prompt_and_is_trimmed(tmp_path):
    config = {"num_hidden_layers": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = SentenceTransformer(name, device="cpu", config_kwargs=config)

    def work(_):
        one, masks = OneProcess(model, LR), training_masks(model)
        loss = Cached(model, mini_batch_num_tokens=14, keep=1)
        trainer = make_trainer(DDP, tmp_path, model, loss, TRIPLETS, {"prompts": {"text0": "a: "}})
        for rows in (range(8), range(8, 12)):
            one.step(whole_loss(trainer, Ranking(one.model), TRIPLETS.select(rows)))
        trainer.train()
        assert_equal(logged(trainer), one.losses, 1e-5)
        one.check(DDP.weights(model), 1e-5)
        assert all(mask[0].all() for mask in masks)

    DDP.run(work)


def test_under_their_trainer_our_losses_are_the_originals(encoders, tmp_path):
    def run(package):
        model, guide = encoders["dense"], encoders["dense"]
        loss = {
            "pairs": package.CachedMultipleNegativesRankingLoss(model),
            "triplets": package.CachedGISTEmbedLoss(model, guide, temperature=0.2),
            "scored": losses.CoSENTLoss(model),
        }
        data = {"pairs": columns(2), "triplets": columns(3), "scored": copy.copy(SCORED)}
        settings = {"ddp_find_unused_parameters": True}
        make_trainer(DDP, tmp_path, model, loss, data, settings, package=theirs).train()
        return model.state_dict()

    DDP.run(lambda _: torch.testing.assert_close(run(ours), run(losses), rtol=0, atol=0))


class OverAllPositions(Module):
    """A mean that divides by the padded length, which no other padding token would show."""

    def forward(self, features):
        tokens = features["token_embeddings"] * features["attention_mask"][..., None]
        return features | {"sentence_embedding": tokens.mean(1) + 0.3}

    def save(self, *args, **kwargs):
        pass


def test_padding_stays_where_it_changes_the_output(encoders, tmp_path):
    def padded_alike(model, side="right"):
        model[0].processing_kwargs = {"text": {"padding_side": side}}
        return model

    def work(_):
        for model, is_trimmed in (
            (siglip(tmp_path / "siglip"), False),
            (
                padded_alike(
                    SentenceTransformer(modules=[encoders["dense"][0], OverAllPositions()])
                ),
                False,
            ),
            (padded_alike(encoders["dense"], "left"), False),  # BERT's positions are absolute
            (padded_alike(encoders["dense"]), True),
        ):
            one, masks = OneProcess(model, LR), training_masks(model)
            one.step(info_nce(*(embed(one.model, x) for x in PAIRS[:8].values())))
            loss = Cached(model, mini_batch_size=2)
            settings = {"max_steps": 1, "per_device_train_batch_size": 2}
            settings["gradient_accumulation_steps"] = 4
            make_trainer(ALONE, tmp_path, model, loss, PAIRS, settings).train()
            one.check(ALONE.weights(model), 1e-4)
            assert (len({mask.shape[1] for mask in masks}) > 2) == is_trimmed

    ALONE.run(work)


def test_no_duplicates_holds_for_the_whole_window_of_texts_bags_and_images(encoders, tmp_path):
    pixels = torch.randint(256, (4, 4, 4, 3), generator=torch.Generator().manual_seed(0)).byte()
    images = [Image.fromarray(x.numpy()) for x in pixels]
    answers = ["a ring", "of ranks passes", "blocks", "text"]

    class Wrapped(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.inner = Ranking(model)

        def forward(self, features, labels):
            return self.inner(features, labels)

    def work(_):
        for model, positives, make in (
            (encoders["dense"], answers, lambda x: Cached(x, mini_batch_size=3)),
            (encoders["dense"], answers, Wrapped),
            (static(), answers, Cached),
            (siglip(tmp_path / "siglip"), images, Ranking),
        ):
            one = OneProcess(model, LR)
            queries, passages = embed(one.model, texts(7, 8)), embed(one.model, positives * 2)
            one.step(info_nce(queries, passages, torch.eye(8, dtype=torch.bool).roll(4, 0)))
            data = Dataset.from_dict({"question": texts(7, 8), "answer": positives * 2})
            sampler = NoDuplicatesBatchSampler if make is Cached else "no_duplicates"
            settings = {"batch_sampler": sampler, "gradient_accumulation_steps": 3}
            make_trainer(ALONE, tmp_path, model, make(model), data, settings).train()
            one.check(ALONE.weights(model), 1e-4)

    ALONE.run(work)

    # As sentence-transformers packs them under flash attention, which needs a GPU.
    padded = dict(tokenizer()(answers * 2, padding=True, return_tensors="pt"))
    rows = [{"input_ids": x} for x in tokenizer()(answers * 2)["input_ids"]]
    packed = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    assert torch.equal(row_ids(packed), row_ids(padded)) and len(row_ids(packed).unique()) == 4


def test_functions_bags_local_negatives_and_a_subclass_on_two_ranks(encoders, tmp_path):
    retrieval = mpcl.RetrievalLoss()

    def tiled(anchors, positives, *negatives):
        unit = [F.normalize(x) for x in (anchors, positives, *negatives)]
        return retrieval(*unit[:2], 20.0, negatives=unit[2:])

    def squared(a, b, labels):
        return (F.cosine_similarity(a, b) - labels).square().mean()

    def of(model, data, rows):
        return [embed(model, x) for name, x in data[rows].items() if name != "label"]

    def ranked(model, data, rows):
        first, *others = of(model, data, rows)
        return info_nce(first, torch.cat(others))

    def scored(model, data, rows):
        return squared(*of(model, data, rows), torch.tensor(data[rows]["label"]))

    def locally(model, data, rows):
        shares = [[row for row in rows if row // 2 % 2 == rank] for rank in (0, 1)]
        return sum(ranked(model, data, x) * len(x) for x in shares) / len(rows)

    def by_letters(model, data, rows):
        return ranked(model, data, rows) / sum(map(len, data[rows]["text0"]))

    class Trainer(ours.SentenceTransformerTrainer):
        def compute_loss(self, model, inputs, **options):
            assert inputs["text0_ids"] == inputs["sizes"].tolist()
            factor = 1 / inputs.pop("sizes").sum()
            return super().compute_loss(model, inputs, **options) * factor

        def get_data_collator(self, model, *args, **options):
            class Collator(self.data_collator_class):
                def __call__(self, rows):
                    sizes = [len(row["text0"]) for row in rows]
                    return super().__call__(rows) | {
                        "sizes": torch.tensor(sizes),
                        "text0_ids": sizes,
                    }

            return Collator(model.preprocess)

    class Package:
        SentenceTransformerTrainer = Trainer

    def work(_):
        for model, make, data, expected, package in (
            (encoders["dense"], lambda _: mpcl.whole_batch(tiled), TRIPLETS, ranked, ours),
            (
                encoders["dense"],
                lambda _: mpcl.whole_batch(info_nce, gather=True),
                PAIRS,
                ranked,
                ours,
            ),
            (encoders["dense"], lambda _: mpcl.whole_batch(squared), SCORED, scored, ours),
            (static(), Ranking, TRIPLETS, ranked, ours),
            (static(), lambda x: losses.CosineSimilarityLoss(x), SCORED, scored, ours),
            (
                encoders["dense"],
                lambda x: Cached(x, gather_across_devices=False),
                PAIRS,
                locally,
                ours,
            ),
            (encoders["dense"], Ranking, PAIRS, by_letters, Package),
        ):
            one, data = OneProcess(model, LR), data.select(range(11))
            for rows in (range(8), range(8, 11)):
                one.step(expected(one.model, data, list(rows)))
            trainer = make_trainer(DDP, tmp_path, model, make(model), data, package=package)
            trainer.evaluate(data)  # after which Accelerate would leave out DDP
            assert not train(trainer)
            assert_equal(logged(trainer), one.losses, 1e-5)
            one.check(DDP.weights(model), 1e-4)

    DDP.run(work)


def test_mixed_data_sets_share_negatives_only_through_one_tiled_loss(encoders, tmp_path):
    def work(_):
        model = encoders["dense"]
        one = OneProcess(model, LR)
        data = {"a": TRIPLETS.select(range(2)), "b": columns(2).select(range(4, 8))}
        data["c"] = SCORED.select(range(2))
        shared = Cached(model)
        loss = {"a": shared, "b": shared, "c": losses.CoSENTLoss(model)}
        a, b = ([embed(one.model, x) for x in data[name][:].values()] for name in "ab")
        ranked = info_nce(torch.cat([a[0], b[0]]), torch.cat([a[1], b[1], a[2]]))
        trainer = make_trainer(DDP, tmp_path, model, loss, data, mix_datasets=True)
        scored = whole_loss(trainer, losses.CoSENTLoss(one.model), SCORED.select(range(2)))
        one.step((3 * ranked + scored) / 4)
        trainer.train()
        one.check(DDP.weights(model), 1e-4)

    DDP.run(work)


class TwoViews(torch.nn.Module):
    """SimCSE, and a cached loss whose second calls must get the dropout of its first."""

    def __init__(self, model):
        super().__init__()
        self.model, self.cached = model, Cached(model, mini_batch_size=3)
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        self.head = torch.nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, features, labels):
        a, b = (self.model(features[0])["sentence_embedding"] for _ in range(2))
        assert torch.equal(a, b) != self.model.training
        views = info_nce(self.head(a - self.mean), b)
        for old, new in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.1 * self.model.training)
        self.mean.lerp_(a.detach().mean(0), 0.1 * self.model.training)
        return {"views": views, "cached": self.cached(features, labels)}


def test_each_call_has_its_own_dropout_and_the_gradient_is_that_of_the_value(encoders, tmp_path):
    def value(shift):
        model = with_dropout(encoders["dense"].double())
        torch.manual_seed(0)
        loss = TwoViews(model).double()
        model[0].auto_model.embeddings.LayerNorm.bias.data[0] += shift
        settings = {"max_steps": 1, "learning_rate": 1.0}
        trainer = make_trainer(DDP, tmp_path, model, loss, PAIRS, settings, keep=0)
        found, track = [], trainer.track_loss_components
        trainer.track_loss_components = lambda x: (found.append(sum(x.values())), track(x))
        before = model[0].auto_model.embeddings.LayerNorm.bias[0].item()
        assert not train(trainer) and logged(trainer, "views")
        return found[0].item(), before - model[0].auto_model.embeddings.LayerNorm.bias[0].item()

    def work(_):
        (low, _), (_, gradient), (high, _) = map(value, (-1e-4, 0, 1e-4))
        assert_equal(gradient, (high - low) / 2e-4, 1e-4)

    DDP.run(work)


@pytest.mark.parametrize("layout", [DDP, *LAYOUTS[3:]], ids=lambda layout: layout.name)
def test_a_run_evaluates_resumes_exactly_and_opens(layout, encoders, tmp_path):
    def run(checkpoint=None):
        model = with_dropout(encoders["dense"])
        own = TwoViews(model) if layout is DDP else losses.CoSENTLoss(model)
        loss = {"pairs": Cached(model, mini_batch_num_tokens=12), "scored": own}
        data = {"pairs": columns(2), "scored": columns(2, torch.linspace(0, 1, 12))}
        settings = {"num_train_epochs": 2, "save_steps": 5, "eval_strategy": "epoch"}
        settings |= {"save_strategy": "steps", "learning_rate": 0.01, "optim": "adamw_torch"}
        if layout.stage:
            settings["deepspeed"] = layout.deepspeed()
            zero = settings["deepspeed"]["zero_optimization"]
            zero["stage3_gather_16bit_weights_on_model_save"] = True
        evaluator = evaluation.TripletEvaluator(*TRIPLETS[:4].values()) if layout is DDP else None
        options = {"eval_dataset": {"pairs": columns(2)}, "evaluator": evaluator}
        trainer = make_trainer(layout, tmp_path, model, loss, data, settings, **options)
        trainer.train(checkpoint)
        assert logged(trainer, "eval_pairs_loss")
        assert evaluator is None or logged(trainer, "eval_cosine_accuracy")
        torch.distributed.barrier()
        return layout.weights(model), own.state_dict() if layout is DDP else {}

    def work(_):
        whole = run()
        torch.testing.assert_close(run(str(tmp_path / "checkpoint-5")), whole, rtol=0, atol=0)
        return {name: x.detach() for name, x in whole[0].items()}

    weights = layout.run(work)[0]
    opened = SentenceTransformer(str(tmp_path / "checkpoint-8"), device="cpu")
    torch.testing.assert_close(dict(opened.named_parameters()), weights, rtol=0, atol=0)
    assert "mpcl" not in (tmp_path / "checkpoint-8/modules.json").read_text()


def test_the_stored_state_of_the_losses_opens(encoders, tmp_path):
    def work(_):
        model = encoders["dense"]
        loss = losses.SoftmaxLoss(model, WIDTH, 2)
        trainer = make_trainer(ALONE, tmp_path, model, loss, PAIRS)
        trainer._load_rng_state(str(Path(__file__).with_name("losses-format-1")))
        assert loss.classifier.bias.tolist() == [1, 2] and (loss.classifier.weight == 3).all()

    ALONE.run(work)


def test_options_counts_of_forwards_and_refusals(encoders, tmp_path):
    class Noisy(TrainerCallback):
        def on_step_begin(self, *args, model, **kwargs):
            noise = torch.Generator()
            model[1].register_forward_hook(
                lambda _, __, x: (
                    x
                    | {
                        "sentence_embedding": x["sentence_embedding"]
                        + torch.rand((), generator=noise)
                    }
                )
            )

    def trainer_of(make, data=TRIPLETS, **options):
        model = encoders["dense"]
        settings = {"max_steps": 1}
        return make_trainer(ALONE, tmp_path, model, make(model), data, settings, **options)

    def work(_):
        for keep, passes in ((0, 2), ("all", 1)):
            trainer = trainer_of(lambda x: Cached(x, mini_batch_size=4), keep=keep, stats=True)
            masks = training_masks(trainer.model)
            trainer.train()
            assert len(masks) == 2 + passes * 4  # the queries run once
            lengths = torch.cat([mask.sum(1) for mask in masks[:2]]).tolist()
            assert lengths == sorted(lengths, reverse=True)
            assert logged(trainer, "candidates") == [16]

        with pytest.raises(mpcl.ReplayError):
            trainer_of(losses.TripletLoss, keep=0, callbacks=[Noisy()]).train()
        trainer_of(losses.TripletLoss, keep=0, callbacks=[Noisy()], replay_tolerance=None).train()

        with pytest.raises(ValueError, match=r"pass mpcl.whole_batch of"):
            trainer_of(lambda _: mpcl.RetrievalLoss())
        with pytest.raises(ValueError, match=r"has 3 column.s. and no labels for the function"):
            trainer_of(lambda _: mpcl.whole_batch(lambda a, b: a.sum())).train()
        with pytest.raises(ValueError, match="Leave that argument out"):
            trainer_of(lambda x: Cached(x, 20, util.euclidean_sim, gather_across_devices=False))
        twice = trainer_of(Ranking)
        once = twice.training_step
        twice.training_step = lambda *x, **y: once(*x, **y) + once(*x, **y)
        with pytest.raises(ValueError, match="more or less than once for each batch"):
            twice.train()
        with pytest.raises(ValueError, match="keep must be"):
            trainer_of(Ranking, keep="most")

    ALONE.run(work)
