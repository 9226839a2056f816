"""The two pretrain examples, and the diffs in the docs, under Megatron-LM's own `pretrain()`."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model
from megatron.training import initialize, training
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mpcl
from mpcl.integrations.megatron import install
from mpcl.losses import reference
from mpcl.train.data.wordnet import write_wordnet
from tests.examples.pretrain import (
    EMBEDDING,
    PP2_DP2,
    SIGLIP,
    TP2_PP2,
    Enough,
    place,
    pretrain,
    set_weights,
    shards,
)
from tests.harness.compare import TOLERANCE, assert_equal
from tests.harness.stateful import closing_over_a_queue
from tests.manual import own_blocks

DENSE = {EMBEDDING: reference.retrieval_loss, SIGLIP: reference.siglip_loss}
each_example = pytest.mark.parametrize("script", DENSE, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def own_options(tmp_path_factory):
    write_wordnet(folder := tmp_path_factory.mktemp("wordnet"), 20000)
    records = {"train-records": folder / "train.jsonl", "valid-records": folder / "eval.jsonl"}
    return {EMBEDDING: records | {"position-embedding-type": "rope"}, SIGLIP: {}}


@each_example
def test_the_first_step_has_the_gradients_of_one_float64_process(script, own_options):
    def dense_step(_, results, forward_step, data, model, *__):
        set_weights(model)
        torch.set_default_dtype(torch.float64)
        output, to_arguments = forward_step(data, unwrap_model(model)[0].double())
        arguments = to_arguments(output)
        terms = {name: x / n for name, (x, n) in arguments.pop("microbatch_loss", {}).items()}
        value, own = DENSE[script](**arguments) + sum(terms.values()), shards(model)
        whole = {x.key: torch.zeros(x.global_shape) for x in own}
        for x, grad in zip(own, torch.autograd.grad(value, [x.data for x in own]), strict=True):
            whole[x.key][place(x)] = grad
        results.append(({name: x.detach() for name, x in (terms | {"loss": value}).items()}, whole))
        raise Enough

    def first_step(train_step, results, _, __, model, *___):
        set_weights(model)
        logged, *_ = train_step()
        for name, value in values.items() if logged else ():
            assert_equal(logged[name], value, TOLERANCE[torch.float32], name)
        for x in shards(model):
            expected = gradients[x.key][place(x)]
            assert_equal(x.data.main_grad, expected, TOLERANCE[torch.float32], x.key)
            results.append(x.key)
        raise Enough

    options = own_options[script] | {"clip-grad": 0, "embed-dim": 16, "num-layers": 4}
    options |= {"caption-weight": 0.5} if script == SIGLIP else {}
    (((values, gradients),),) = pretrain(script, 1, options | {"micro-batch-size": 16}, dense_step)
    assert ("caption" in values) == ("captioner.words" in gradients) == (script == SIGLIP)
    interleaved = {"num-layers-per-virtual-pipeline-stage": 1}
    interleaved |= PP2_DP2 | {"once": True, "keep": 1, "overlap-grad-reduce": True}
    for layout in {
        EMBEDDING: [TP2_PP2 | {"keep": "all"}, interleaved],
        SIGLIP: [PP2_DP2 | {"keep": 0}, TP2_PP2 | {"once": True}, interleaved],
    }[script]:
        compared = pretrain(script, 4, options | layout, first_step)
        assert {key for keys in compared for key in keys} == gradients.keys()


def test_the_captioner_reads_the_image_and_only_earlier_tokens(monkeypatch):
    monkeypatch.syspath_prepend(SIGLIP.parent)
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2)
    captioner = runpy.run_path(str(SIGLIP))["Captioner"](config, 3, 2).double()
    images = torch.randn(2, 4, 1, 8, dtype=torch.float64)

    def chance(image, *tokens, real=2):
        return (-captioner(image, torch.tensor([tokens]), torch.arange(2)[None] < real)).exp()

    # If it saw the token that it predicts, or counted padding, these would not be probabilities.
    captions = list(itertools.product(range(3), repeat=2))
    assert sum(chance(images[0], *x) for x in captions).item() == pytest.approx(1, abs=1e-12)
    assert sum(chance(images[0], *x, real=1) for x in captions).item() == pytest.approx(3)
    assert chance(images[0], 0, 1) != chance(images[1], 0, 1)


def test_a_bfloat16_run_resumes_in_another_layout(tmp_path):
    def step(train_step, results, _, __, model, *___):
        head = getattr(unwrap_model(model)[0], "head", None)
        before = head and torch.cat([head.logits.log_scale, head.logits.bias]).detach()
        logged, *_ = outcome = train_step()
        results.append(logged and (logged["loss"].item(), before))
        return outcome

    options = {"bf16": True, "use-distributed-optimizer": True, "train-iters": 4, "lr": 0.01}
    options |= {"dist-ckpt-optim-fully-reshardable": True, "caption-weight": 1}
    saving = {"save": tmp_path, "save-interval": 2}
    *_, whole = pretrain(SIGLIP, 4, options | saving | PP2_DP2, step)
    loading = {"load": tmp_path, "ckpt-step": 2, "tensor-model-parallel-size": 2}
    *_, resumed = pretrain(SIGLIP, 2, options | loading, step)

    assert len(resumed) == 2  # the second loss shows the optimizer's state too
    for (expected, _), (found, _) in zip(whole[2:], resumed, strict=True):
        assert found == pytest.approx(expected, rel=torch.finfo(torch.bfloat16).eps)
    scalars = resumed[0][1]
    assert scalars.dtype == torch.float32 and torch.equal(scalars, whole[2][1])
    assert not torch.equal(scalars, scalars.bfloat16().float())


@pytest.mark.parametrize("form", ["torch_dist", "torch"])
def test_the_state_of_a_loss_goes_with_the_checkpoint(form, tmp_path, monkeypatch):
    monkeypatch.setattr(mpcl, "SigLipLoss", lambda **_: closing_over_a_queue())
    options = {"train-iters": 3, "lr": 0.01, "ckpt-format": form, "embed-dim": 16}
    # Only a distributed checkpoint opens in another layout.
    savers, ranks, layout = (4, 1, {}) if form == "torch_dist" else (2, 2, PP2_DP2)
    *_, whole = pretrain(SIGLIP, savers, options | PP2_DP2 | {"save": tmp_path, "save-interval": 2})
    *_, (resumed,) = pretrain(SIGLIP, ranks, options | layout | {"load": tmp_path, "ckpt-step": 2})
    assert_equal(resumed["loss"], whole[2]["loss"], TOLERANCE[torch.float32])


def test_install_lets_the_wheels_pretrain_start_without_cpu_mode():
    # The wheel lacks the Makefile that this runs.
    with pytest.warns(RuntimeWarning, match="never ran"), install(mpcl.ClipLoss()):
        assert initialize._compile_dependencies() is None


def test_megatrons_fsdp_trains_as_its_ddp_does(own_options):
    # Without the per-token loss it scales inside its reduction, which gloo cannot.
    options = own_options[EMBEDDING] | {"calculate-per-token-loss": True, "embed-dim": 16}
    sharded = {"use-megatron-fsdp": True, "ckpt-format": "fsdp_dtensor"}
    sharded |= {"data-parallel-sharding-strategy": "optim_grads_params"}
    (expected, _), (found, _) = (pretrain(EMBEDDING, 2, options | x) for x in ({}, sharded))
    assert_equal([x["loss"] for x in found], [x["loss"] for x in expected], 1e-5)


def test_the_batch_ramps_up_and_a_replay_counts_no_tokens(own_options):
    def step(train_step, results, _, __, model, *___):
        def count(*_):
            training.update_seqlen_stats_from_cu_seqlens(torch.tensor([0, 3, 10]))

        with unwrap_model(model)[0].decoder.register_forward_pre_hook(count):
            logged, *_ = outcome = train_step()
        tokens, _ = training.consume_seqlen_stats_in_iteration()
        results.append((tokens, logged and round(logged["candidates"].item())))
        return outcome

    options = own_options[EMBEDDING] | PP2_DP2 | {"hard-negatives": 0, "train-iters": 4}
    options |= {"global-batch-size": None}
    options |= {"step-batch-size-schedule": "0:8 384:16"}
    *_, last = pretrain(EMBEDDING, 4, options, step)
    assert last == [(20, 8), (20, 8), (40, 16), (40, 16)]


def test_a_nan_that_does_not_repeat_makes_megatron_rerun_the_step(own_options, tmp_path):
    def step(train_step, results, _, __, model, *___):
        def spoil_once(_, __, hidden):
            return hidden * torch.nan if len(results) == 1 and next(calls) == 0 else hidden

        calls = itertools.count()
        with unwrap_model(model)[0].decoder.register_forward_hook(spoil_once):
            _, _, _, exits, exit_code, *_ = outcome = train_step()
        results.append(exit_code)
        if exits:
            raise Enough
        return outcome

    options = own_options[EMBEDDING] | {"rerun-mode": "validate_results", "keep": "all"}
    options |= {"result-rejected-tracker-filename": (log := tmp_path / "rejected.txt")}
    assert pretrain(EMBEDDING, 1, options, step) == [[0, 17]]  # Megatron's code for a bad result
    verdict = log.read_text().splitlines()[-1]
    assert "found NaN or Inf in the loss" in verdict and "NOT_REPRODUCIBLE" in verdict.upper()


def test_the_diffs_in_the_docs_make_a_language_model_an_embedder_and_log_its_recall(tmp_path):
    stock = Path(__file__).with_name("stock_gpt.py")
    text = stock.read_text()
    diffs = [block.code for block in own_blocks(__file__)]
    for hunk in "@@\n".join(diffs).split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(x[1:] or x for x in lines if x[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (script := tmp_path / "pretrain_gpt.py").write_text(text)

    saved = tmp_path / "language-model"
    *_, logged = pretrain(stock, 2, PP2_DP2 | {"save": saved, "save-interval": 3})
    assert logged[0].keys() == {"lm loss"}
    options = PP2_DP2 | {"pretrained-checkpoint": saved, "train-iters": 30, "lr": 3e-3}
    options |= {"global-batch-size": 32, "eval-iters": 1, "tensorboard-dir": tmp_path}
    *_, logged = pretrain(script, 2, options)
    assert logged[-1]["candidates"] == 16 and logged[-1]["loss"] < logged[0]["loss"] / 2
    (recall,) = (
        EventAccumulator(str(tmp_path)).Reload().Scalars("query_to_passage_recall@5 validation")
    )
    hits = 45 * recall.value  # of 45 pairs, which no number of microbatches holds; chance gives 5
    assert hits > 15 and hits == pytest.approx(round(hits))
