"""`ContrastiveTrainer` runs a known model's towers no more often than it must, and only if safe."""

import copy
from functools import wraps

import peft
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import (
    CLIPConfig,
    CLIPModel,
    SiglipConfig,
    SiglipModel,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

import mpcl
from mpcl.integrations.transformers import ContrastiveTrainer
from tests.trainers.layouts import ALONE, DDP, SGD, each_layout
from tests.trainers.models import OneProcess, dense_loss, pairs, rows_of, two_towers
from tests.trainers.test_transformers import WINDOWS, make_trainer, trained_alone


class Runs(TorchFunctionMode):
    """Counts the images that enter their tower. A hook would make the towers run together."""

    def __init__(self, pixels):
        self.shape, self.images, self.dtypes = pixels.shape[1:], 0, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.__name__ in ("conv2d", "linear", "matmul") and args[0].shape[1:] == self.shape:
            self.images += len(args[0])
            self.dtypes.add(result.dtype)
        return result


def image_runs(layout, folder, model, kind="siglip", settings=None, more=(), **options):
    """Trains with no graph kept, checks the update, and returns the forwards for each image."""
    data, one = pairs(20, kind) | dict(more), OneProcess(model)
    for window in WINDOWS:
        one.step(dense_loss(one.model, data, window, ids=True))
    records = [{name: x[row] for name, x in data.items()} for row in range(20)]
    options = {"loss": mpcl.SigLipLoss() if "siglip" in kind else mpcl.ClipLoss()} | options
    trainer = make_trainer(
        layout, folder, model, settings=settings, train_dataset=records, keep=0, **options
    )
    with Runs(data["pixel_values"]) as runs:
        trainer.train()
    one.check(layout.weights(model), 0.1 if trainer.args.bf16 else 2e-5)
    assert runs.dtypes == {torch.bfloat16 if trainer.args.bf16 else torch.float32}
    return runs.images * layout.ranks / len(records)


def frozen(kind, *names, **options):
    model = two_towers(kind, **options)
    for name in names:
        model.get_submodule(name).requires_grad_(False)
    return model


def with_lora(model, **options):
    options = {"target_modules": r"text_model.*v_proj", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


@each_layout
def test_frozen_images_and_siglips_run_once(layout, tmp_path):
    checkpointing = {"gradient_checkpointing": True}
    cases = [
        (frozen("clip", "vision_model"), "clip", checkpointing),
        (two_towers("siglip2"), "siglip2"),
        (with_lora(two_towers("siglip"), target_modules=["v_proj"]), "siglip"),
        (frozen("dual", "vision_model", "visual_projection"), "dual"),
        (frozen("siglip", "text_model"), "siglip", checkpointing),
        (with_lora(two_towers("clip"), modules_to_save=["visual_projection"]), "clip"),
        (frozen("clip", "vision_model"), "clip", {"bf16": True}),
    ][: {"ZeRO 2": 3, "ZeRO 3": 2, "FSDP2": 6}.get(layout.name)]

    def work(_):
        assert [image_runs(layout, tmp_path, *case) for case in cases] == [1] * len(cases)

    layout.run(work)


def test_what_may_join_the_towers_makes_them_run_together(tmp_path):
    class Swapped(SiglipModel):
        @wraps(SiglipModel.forward)
        def forward(self, input_ids, pixel_values):
            return super().forward(input_ids, pixel_values + input_ids[:, :1, None, None] / 9)

    def conditioned():
        model = two_towers("siglip")
        # As CoCoOp does, it shows each text its image.
        model.vision_model.head.register_forward_hook(lambda m, _, y: seen.append(y))
        model.text_model.head.register_forward_hook(lambda m, _, y: y + seen.pop())
        return model

    def work(rank):
        def runs(model, **options):
            return image_runs(DDP, tmp_path, model, **options)

        assert runs(conditioned()) == 2
        torch.manual_seed(0)
        assert runs(Swapped(two_towers("siglip").config)) == 2
        watched, watching, calls = two_towers("siglip"), mpcl.SigLipLoss(), []
        if rank == 0:
            watched.register_forward_hook(lambda *x: calls.append(x[2].logits_per_text))
        assert runs(watched) == 2
        watching.register_forward_hook(lambda *x: calls.append(None))
        assert runs(two_towers("siglip"), loss=watching) == 2
        unknown = {"more": {"mine": torch.ones(20)}, "settings": {"remove_unused_columns": False}}
        assert runs(two_towers("siglip"), **unknown) == 2

        model = two_towers("siglip")
        scalars = lambda: (model.logit_scale.exp(), model.logit_bias)  # noqa: E731
        assert runs(model, outputs=lambda y, _: (y.image_embeds, y.text_embeds, *scalars())) == 2

    seen = []
    DDP.run(work)


def test_several_texts_for_an_image_dropout_and_compilation(tmp_path):
    def with_negatives(inputs):
        texts = torch.stack([inputs["input_ids"], inputs["input_ids"].roll(1, 1)], 1).flatten(0, 1)
        return {"input_ids": texts, "pixel_values": inputs["pixel_values"], "return_loss": False}

    def work(_):
        model, data = frozen("clip", "text_model"), pairs(20)
        one = OneProcess(model)
        for window in WINDOWS:
            logits = one.model(
                **with_negatives(rows_of(data, window, torch.float64))
            ).logits_per_image
            one.step(F.cross_entropy(logits, 2 * torch.arange(len(logits))))
        options = {"data_collator": lambda x: with_negatives(default_data_collator(x)), "keep": 0}
        make_trainer(ALONE, tmp_path, model, mpcl.RetrievalLoss(), **options).train()
        one.check(ALONE.weights(model), 2e-5)

        # A replay that skips a frozen tower must still draw what the first pass drew after it.
        ends = []
        for options in ({}, {"outputs": lambda y, _: (y.image_embeds, y.text_embeds, 1.0)}):
            model = frozen("clip", "vision_model", dropout=0.3)
            model.logit_scale.requires_grad_(False).zero_()
            make_trainer(ALONE, tmp_path, model, mpcl.ClipLoss(), keep=0, **options).train()
            ends.append(ALONE.weights(model))
        torch.testing.assert_close(*ends)

        model = frozen("siglip", "text_model")
        one = trained_alone(model)
        settings = {"torch_compile_backend": "eager"}
        make_trainer(ALONE, tmp_path, model, mpcl.SigLipLoss(), settings, keep=0).train()
        one.check(ALONE.weights(model), 2e-5)

    ALONE.run(work)


def test_the_flops_of_b16_with_no_graph_kept(tmp_path):
    """A layer costs the same however many there are, so one of B/16's twelve stands for all."""

    def flops(kind, model, length, **options):
        row = {"pixel_values": torch.randn(3, 224, 224), "input_ids": torch.arange(length)}
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        args = TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, **SGD | settings)
        trainer = kind(copy.deepcopy(model), args, train_dataset=[row] * 2, **options)
        collate = trainer.data_collator
        trainer.data_collator = lambda x: collate(x) | {"return_loss": True}
        with FlopCounterMode(display=False) as counter:
            trainer.train()
        return counter.get_total_flops()

    def work(_):
        small = {"num_hidden_layers": 1, "vocab_size": 80}
        small |= {"bos_token_id": None, "eos_token_id": 2}
        towers = {"text_config": small, "vision_config": small | {"patch_size": 16}}
        siglip, clip = SiglipModel(SiglipConfig(**towers)), CLIPModel(CLIPConfig(**towers))
        clip.vision_model.requires_grad_(False)
        return [
            flops(ContrastiveTrainer, model, length, loss=loss, keep=0)
            / flops(Trainer, model, length)
            for model, length, loss in (
                (siglip, 64, mpcl.SigLipLoss()),
                (clip, 77, mpcl.ClipLoss()),
            )
        ]

    siglip, frozen_clip = ALONE.run(work)[0]
    assert 1 < siglip <= 1.12
    assert 1 < frozen_clip <= 1.15
