from functools import partial

import peft
import pytest
import torch
from transformers import AutoModel, CLIPModel, Trainer, TrainingArguments

import mpcl
from mpcl.integrations.transformers import ContrastiveTrainer
from mpcl.integrations.transformers.window import Batch
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.harness.stateful import OwnRows, closing_over_a_queue
from tests.trainers.layouts import ALONE, DDP, LAYOUTS, SGD, Layout, each_layout, with_layout
from tests.trainers.models import LOSSES, LR, OneProcess, dense_loss, pairs, rows_of, two_towers

DATA = pairs(20)
RECORDS = [{name: x[row] for name, x in DATA.items()} for row in range(20)]
WINDOWS = (slice(0, 12), slice(12, 20))  # the last one is short
KINDS = ("gated", "by hand", "lora")


def make_trainer(layout, folder, model, loss, settings=None, **options):
    rows = 4 // layout.ranks
    settings = SGD | {"learning_rate": LR, "num_train_epochs": 1} | (settings or {})
    args = TrainingArguments(
        str(folder),
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=3,
        **{"train_sampling_strategy": "sequential"} | layout.training_arguments() | settings,
    )
    data = {"train_dataset": RECORDS, "eval_dataset": RECORDS[:8]}
    return with_layout(layout, ContrastiveTrainer(model, args, loss=loss, **data | options))


def trained_alone(model):
    one = OneProcess(model)
    for window in WINDOWS:
        one.step(dense_loss(one.model, DATA, window, ids=True))
    return one


@each_layout
def test_a_window_is_one_batch_and_the_log_and_evaluation_show_it(layout, tmp_path):
    models = {kind: two_towers(kind) for kind in LOSSES}

    def work(_):
        for keep, (kind, model) in enumerate(models.items()):
            one = trained_alone(model)
            options = {"keep": keep, "compute_metrics": lambda x: {"rows": len(x.predictions[1])}}
            settings = {"gradient_checkpointing": kind == "siglip"}
            # The one asks the loss for its stats, and the other the trainer.
            loss = LOSSES[kind](stats=kind == "clip")
            options["stats"] = kind == "siglip"
            trainer = make_trainer(layout, tmp_path, model, loss, settings, **options)
            trainer.train()
            assert loss.options["stats"] == (kind == "clip")
            one.check(layout.weights(model), 1e-5)
            logged = [x for x in trainer.state.log_history if "loss" in x]
            assert_equal([x["loss"] for x in logged], one.losses, 1e-5)
            assert [x["candidates"] for x in logged] == [12, 8]

            metrics = trainer.evaluate()
            batches = [dense_loss(one.model, DATA, slice(i, i + 4), ids=True) for i in (0, 4)]
            assert_equal(metrics["eval_loss"], sum(batches) / 2, 1e-5)
            assert metrics["eval_rows"] == 8

    layout.run(work)


def test_peft_and_mixed_precision(tmp_path):
    def work(_):
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(two_towers("siglip"), lora)
        one = trained_alone(model)
        settings = {"gradient_checkpointing": True}
        make_trainer(DDP, tmp_path, model, mpcl.SigLipLoss(), settings).train()
        one.check(DDP.weights(model), 1e-5)

        model, dtypes = two_towers("clip"), set()
        one = trained_alone(model)
        model.text_projection.register_forward_hook(lambda *x: dtypes.add(x[2].dtype))
        make_trainer(DDP, tmp_path, model, mpcl.ClipLoss(), {"bf16": True}).train()
        assert dtypes == {torch.bfloat16}
        one.check(DDP.weights(model), 0.1)

    DDP.run(work)


@pytest.mark.parametrize("layout", LAYOUTS[1:3], ids=lambda layout: layout.name)
def test_a_resumed_run_ends_with_the_same_weights_which_open_without_mpcl(layout, tmp_path):
    def swav_arguments(output, _):
        embeddings, prototypes = torch.cat([output.image_embeds, output.text_embeds]), torch.eye(6)
        return {"scores": embeddings.clone(), "embeddings": embeddings, "prototypes": prototypes}

    def work(_):
        ends = []
        for checkpoint in (None, tmp_path / "checkpoint-1", tmp_path / "checkpoint-2"):
            model, loss = (
                two_towers("clip", dropout=0.2),
                mpcl.SwAVLoss(num_crops=2, queue_length=9),
            )
            settings = {"optim": "adamw_torch", "num_train_epochs": 2, "learning_rate": 0.01}
            settings |= {"train_sampling_strategy": "random", "save_steps": 1}
            settings |= {"save_strategy": "no" if checkpoint else "steps"}
            trainer = make_trainer(layout, tmp_path, model, loss, settings, outputs=swav_arguments)
            trainer.train(checkpoint and str(checkpoint))
            ends.append(layout.weights(model))
            torch.testing.assert_close(ends[-1], ends[0], rtol=0, atol=0)
        return ends[0]

    weights = layout.run(work)[0]
    opened = AutoModel.from_pretrained(tmp_path / "checkpoint-4")
    torch.testing.assert_close(dict(opened.named_parameters()), weights, rtol=0, atol=0)


class Gated(CLIPModel):
    """A model that no adapter knows, and whose code needs its scalar to have no dimensions."""

    def __init__(self, config):
        super().__init__(config)
        self.text_projection.gate = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, input_ids, pixel_values):
        output, gate = super().forward(input_ids, pixel_values), self.text_projection.gate
        output.text_embeds = output.text_embeds * torch.stack([gate, gate.new_ones(())]).sum()
        return output


@pytest.mark.parametrize(
    "layout", [DDP, Layout("ZeRO 0", stage=0), *LAYOUTS[3:]], ids=lambda layout: layout.name
)
def test_scalar_parameters_train_resume_and_open_with_from_pretrained(layout, tmp_path):
    def made(kind):
        model = two_towers("clip")
        if kind == "by hand":
            model.logit_scale = torch.nn.Parameter(model.logit_scale.detach().reshape(1))
        if kind == "lora":
            lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
            return peft.get_peft_model(model, lora)
        return Gated(model.config) if kind == "gated" else model

    def opened(kind, folder):
        if kind == "lora":
            return peft.PeftModel.from_pretrained(two_towers("clip"), folder)
        return (Gated if kind == "gated" else CLIPModel).from_pretrained(folder)

    kinds = {"DDP": ["by hand"], "ZeRO 0": ["gated"], "ZeRO 3": ["gated"]}.get(layout.name, KINDS)
    models = {kind: (made(kind), made(kind)) for kind in kinds}

    def work(_):
        # The best model is the first, and the clipping runs but changes nothing.
        settings = {"save_strategy": "steps", "save_steps": 1, "max_grad_norm": 1e3}
        best = {"eval_strategy": "steps", "load_best_model_at_end": True}
        best |= {"metric_for_best_model": "step", "greater_is_better": False}
        sgd = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": LR, "momentum": 0.5})}
        for kind, (model, resumed) in models.items():
            folder = tmp_path / kind
            trainer = make_trainer(layout, folder, model, mpcl.ClipLoss(), settings | best, **sgd)
            trainer.compute_metrics = lambda _, x=trainer: {"step": x.state.global_step}
            trainer.train()
            trainer.save_model(str(folder / "best"))
            trainer = make_trainer(
                layout, folder / "again", resumed, mpcl.ClipLoss(), settings, **sgd
            )
            trainer.train(str(folder / "checkpoint-1"))

    layout.run(work)
    saved = (["best"], ["checkpoint-2", "again/checkpoint-2"])
    for kind in kinds:
        one = OneProcess(made(kind), momentum=0.5)
        for window, names in zip(WINDOWS, saved, strict=True):
            one.step(dense_loss(one.model, DATA, window, ids=True))
            for name in names:
                one.check(dict(opened(kind, tmp_path / kind / name).named_parameters()), 1e-5)


@pytest.mark.parametrize("layout", [DDP, *LAYOUTS[3:]], ids=lambda layout: layout.name)
def test_filler_leaves_no_trace(layout, tmp_path):
    """The ranks hold 2 and 1 real batches in the first window, and 1 and 0 in the second."""
    real = [[(0, 2), (12,)], [(4,), ()]]
    windows = (slice(0, 6), slice(12, 14))

    def with_terms(output, batch):
        images, texts = output.image_embeds, output.text_embeds
        return {
            "a": images,
            "b": texts,
            "microbatch_loss": {"term": (texts[:, 0].sum(), len(texts))},
            "report": {"id": batch["text_ids"].float().mean()},
        }

    def function(clip, a, b, *, text_ids=None):
        return clip(a, b, 2.0, text_ids=text_ids) + (a[:, 0] * b[:, 1]).mean()

    def dense(model, span):
        y = model(**rows_of(DATA, span, torch.float64))
        ids, term = DATA["text_ids"][span], y.text_embeds[:, 0].mean()
        return function(reference.clip_loss, y.image_embeds, y.text_embeds, text_ids=ids) + term

    def check(rank, model, loss, dense=lambda m, span: dense_loss(m, DATA, span, True), **options):
        def batches(step):
            starts = [*real[rank][step], 18, 18][:2]
            return [Batch({n: x[i : i + 2] for n, x in DATA.items()}, i == 18) for i in starts]

        one = OneProcess(model)
        one.step(dense(one.model, slice(6, 10)))
        for window in windows:
            one.step(dense(one.model, window))
        trainer = make_trainer(layout, tmp_path, model, loss, {"max_steps": 3}, keep=0, **options)
        full = [Batch({n: x[6 + 2 * rank :][:2] for n, x in DATA.items()})]
        given, train = iter([full, batches(0), batches(1)]), trainer.train_on_window
        trainer.train_on_window = lambda model, _: train(model, next(given))
        trainer.train()
        one.check(layout.weights(model), 1e-5)
        logged = [x for x in trainer.state.log_history if "loss" in x]
        assert_equal([x["loss"] for x in logged], one.losses, 1e-5)
        value, features = trainer.evaluate_batch(trainer.model_wrapped, batches(1)[0])
        assert_equal(value, dense(one.model, windows[1]), 1e-5)
        assert [len(x) for x in features] == [2 - 2 * rank] * 2
        return logged

    siglip, frozen, model = map(two_towers, ("siglip", "clip", "clip"))

    def work(rank):
        check(rank, siglip, mpcl.SigLipLoss())
        frozen.vision_model.requires_grad_(False)
        check(rank, frozen, mpcl.ClipLoss())

        loss = mpcl.whole_batch(partial(function, mpcl.ClipLoss()))
        # It changes no output, and counts the batches that it has seen.
        model.text_projection.norm = norm = torch.nn.BatchNorm1d(6, affine=False)
        model.text_projection.register_forward_hook(lambda m, _, y: y + 0 * m.norm(y))
        logged = check(rank, model, loss, dense, outputs=with_terms, stats=True)
        assert [(x["id"], x["candidates"]) for x in logged] == [(7.5, 4), (2.5, 6), (1.5, 2)]
        # With the evaluation. DDP gives every rank the first one's buffers.
        assert norm.num_batches_tracked == (5 if rank == 0 else 3 if layout is DDP else 2)

    layout.run(work)


def test_a_functions_state_resumes_even_where_it_differs_by_rank(tmp_path):
    def work(_):
        for make in (lambda: mpcl.whole_batch(OwnRows(6)), closing_over_a_queue):
            ends = []
            for checkpoint in (None, str(tmp_path / "checkpoint-1")):
                model = two_towers("clip")
                settings = {"save_steps": 1, "save_strategy": "no" if checkpoint else "steps"}
                outputs = {"outputs": lambda x, _: (x.image_embeds, x.text_embeds, 5.0)}
                make_trainer(DDP, tmp_path, model, make(), settings, **outputs).train(checkpoint)
                ends.append(DDP.weights(model))
            torch.testing.assert_close(*ends, rtol=0, atol=0)

    DDP.run(work)


def test_what_would_be_ignored_or_wrong_is_refused(tmp_path):
    class Learned(torch.nn.Linear):
        def forward(self, image_features, text_features, logit_scale):
            return self.weight.sum()

    def work(_):
        model, loss = two_towers("clip"), mpcl.ClipLoss()
        with pytest.raises(ValueError, match=r"has compute_loss_func.*Put it into `loss`"):
            make_trainer(ALONE, tmp_path, model, loss, compute_loss_func=print)
        with pytest.raises(ValueError, match="has label_smoothing_factor"):
            make_trainer(ALONE, tmp_path, model, loss, {"label_smoothing_factor": 0.1})
        with pytest.raises(ValueError, match="stats must be"):
            make_trainer(ALONE, tmp_path, model, loss, stats="some")
        with pytest.raises(ValueError, match="stats needs an mpcl loss"):
            make_trainer(ALONE, tmp_path, model, print, stats=True)
        with pytest.raises(ValueError, match="the loss has parameters"):
            make_trainer(ALONE, tmp_path, model, mpcl.whole_batch(Learned(1, 1)))
        with pytest.raises(ValueError, match=r"returned 3 values, but the loss takes .*logit_bias"):
            make_trainer(ALONE, tmp_path, model, mpcl.SigLipLoss()).train()

    ALONE.run(work)


def test_a_version_that_lacks_a_private_name_is_refused(monkeypatch):
    monkeypatch.delattr(Trainer, "_save_rng_state")
    with pytest.raises(ImportError, match=r"transformers \d.* has no _save_rng_state"):
        ContrastiveTrainer(loss=mpcl.ClipLoss())
