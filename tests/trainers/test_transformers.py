import peft
import pytest
import torch
from transformers import AutoModel, Trainer, TrainingArguments

import mpcl
from mpcl.integrations.transformers import ContrastiveTrainer
from tests.harness.compare import assert_equal
from tests.harness.stateful import OwnRows, closing_over_a_queue
from tests.trainers.layouts import ALONE, DDP, LAYOUTS, SGD, each_layout, with_layout
from tests.trainers.models import LOSSES, LR, OneProcess, dense_loss, pairs, two_towers

DATA = pairs(20)
RECORDS = [{name: x[row] for name, x in DATA.items()} for row in range(20)]
WINDOWS = (slice(0, 12), slice(12, 20))  # the last one is short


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
    models = {kind: layout.two_towers(kind) for kind in LOSSES}

    def work(_):
        for keep, (kind, model) in enumerate(models.items()):
            one = trained_alone(model)
            options = {"keep": keep, "compute_metrics": lambda x: {"rows": len(x.predictions[1])}}
            settings = {"gradient_checkpointing": kind == "siglip"}
            trainer = make_trainer(
                layout, tmp_path, model, LOSSES[kind](stats=True), settings, **options
            )
            trainer.train()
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
        with pytest.raises(ValueError, match="the loss has parameters"):
            make_trainer(ALONE, tmp_path, model, mpcl.whole_batch(Learned(1, 1)))
        with pytest.raises(ValueError, match=r"returned 3 values, but the loss takes .*logit_bias"):
            make_trainer(ALONE, tmp_path, model, mpcl.SigLipLoss()).train()

    ALONE.run(work)


def test_a_version_that_lacks_a_private_name_is_refused(monkeypatch):
    monkeypatch.delattr(Trainer, "_save_rng_state")
    with pytest.raises(ImportError, match=r"transformers \d.* has no _save_rng_state"):
        ContrastiveTrainer(loss=mpcl.ClipLoss())
