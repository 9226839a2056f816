"""The loss reductions and the callback under NeMo's own MegatronParallel."""

import dataclasses
import runpy
from contextlib import nullcontext

import lightning
import pytest
import torch
from lightning.pytorch.trainer import call
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import DistributedOptimizer
from nemo.lightning.megatron_parallel import CallbackConnector, MegatronParallel, MegatronStep

from mpcl.integrations.nemo import ClipMegatronLoss, GlobalBatchCallback, SigLipMegatronLoss
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.harness.docs import ROOT
from tests.harness.ranks import run_ranks
from tests.layouts.table import CASES
from tests.megatron.job import Job, Setup, assert_exact, microbatch_by_microbatch


@pytest.fixture(autouse=True)
def without_distillation(monkeypatch):
    """This property imports all of nemo.collections.llm, to return None for a model like ours."""
    monkeypatch.setattr(MegatronStep, "adjust_tensor_shapes_fn", None)


class Module(lightning.LightningModule):
    def __init__(self, stage, to_arguments, reduction):
        super().__init__()
        self.module, self.config, self.to_arguments = stage, stage.config, to_arguments
        self.reduction = reduction
        self.is_last, self.vp_stage = stage.post_process, stage.vp_stage
        self.trainer = lightning.Trainer(accelerator="cpu", logger=False)

    def data_step(self, dataloader_iter):
        return next(dataloader_iter)

    def forward(self, batch):
        output = self.module(batch)
        return self.to_arguments(output, batch) if self.is_last else output

    def training_step(self, batch, batch_idx=None):
        return self(batch)

    @property
    def training_loss_reduction(self):
        return self.reduction

    validation_step, validation_loss_reduction = training_step, training_loss_reduction


class Sampler:
    """NeMo's data sampler comes after the user's callbacks, and likewise replaces the step."""

    def on_megatron_step_start(self, step):
        return dataclasses.replace(step)


class NemoJob(Job):
    def __init__(self, cluster, case, to_arguments, reduction, *callbacks):
        self.module_options = to_arguments, reduction
        super().__init__(cluster, case, self._through_nemo)
        self.parallel = MegatronParallel(
            self.model,
            callbacks=CallbackConnector([*callbacks, Sampler()]),
            ddp_config=DistributedDataParallelConfig(),
        )
        self.parallel.init_model_parallel()
        self.wrappers = self.model  # NeMo has given each its DDP

    def wrap(self, stage, _):
        return Module(stage, *self.module_options)

    def _through_nemo(self, *, data_iterator, forward_only, **given):
        run = self.parallel.validation_step if forward_only else self.parallel.training_step
        sizes = ("seq_length", "micro_batch_size", "num_microbatches")
        value = run(data_iterator[0], **{name: given[name] for name in sizes})
        return [{"loss": value.reshape(1)}] * self.setup.microbatches * self.cluster.is_last


SETUPS = {
    "PP2×DP2": Setup(pp=2, dp=2),
    "TP2×DP2": Setup(tp=2, dp=2),
    "PP2, interleaved": Setup(pp=2, virtual=2),
}


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_the_callback_gives_the_gradient_of_the_whole_batch(setup):
    def work(cluster):
        for case in CASES:

            def to_arguments(output, batch, case=case):
                return case.arguments(*output, batch["ids"])

            # Where a graph is kept, the callback maps the output, and elsewhere the model does.
            outputs = None if case.keeps == (0,) else to_arguments
            in_model = (lambda output, _: output) if outputs else to_arguments
            callback = GlobalBatchCallback(case.loss(), keep=case.keep(), outputs=outputs)
            job = NemoJob(cluster, case, in_model, ClipMegatronLoss(), callback)
            results = job.forward_backward(forward_only=True)
            (expected,) = job.one_process(1)
            for result in results:
                assert_equal(result["loss"][0], expected["loss"], 1e-10)
            job.masks.clear()
            assert_exact(job)
            job.parallel.teardown_ddp()

    setup.run(work)


@pytest.mark.parametrize("layout", ["PP2×DP2", "TP2×DP2"])
def test_the_reductions_alone_span_the_data_parallel_group(layout):
    def work(cluster):
        for reduction, count, dense in (
            (ClipMegatronLoss(), 3, lambda *x: reference.clip_loss(*x[:3])),
            (SigLipMegatronLoss(), 4, reference.siglip_loss),
        ):
            job = NemoJob(cluster, CASES[0], lambda output, _, n=count: output[:n], reduction)
            assert_exact(job, microbatch_by_microbatch(dense, 4))
            assert not torch.nn.modules.module._global_forward_pre_hooks
            if cluster.setup.pp == 1:
                job.config.calculate_per_token_loss = True
                with pytest.raises(ValueError, match="Set calculate_per_token_loss=False"):
                    job.step()
            job.parallel.teardown_ddp()

    SETUPS[layout].run(work)


def test_lightnings_checkpoint_on_the_first_stage_holds_swavs_queue():
    def work(cluster):
        case = CASES[3]
        callback, resumed = GlobalBatchCallback(case.loss()), GlobalBatchCallback(case.loss())
        job = NemoJob(
            cluster, case, lambda x, batch: case.arguments(*x, None), ClipMegatronLoss(), callback
        )
        job.step()
        trainer = job.model[0].trainer
        trainer.callbacks, trainer.strategy.model = [callback], job.model[0]
        checkpoint = {"callbacks": call._call_callbacks_state_dict(trainer)}
        trainer.callbacks = [resumed]
        call._call_callbacks_load_state_dict(trainer, checkpoint)
        assert callback.loss.steps == cluster.is_last and resumed.loss.steps == 1
        return callback.loss.queue, resumed.loss.queue

    (_, on_the_first_stage), (trained, _) = Setup(pp=2).run(work)
    assert trained.any() and torch.equal(on_the_first_stage, trained)


@pytest.mark.parametrize("fails", [False, True])
def test_the_callback_repairs_the_optimizer_for_as_long_as_the_trainer_runs(fails):
    def build():
        return vars(DistributedOptimizer)["_build_optimizer_group_ranges"]

    class Linear(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def configure_optimizers(self):
            seen.append(build())
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch):
            if fails:
                raise KeyError
            return self.layer(batch).sum()

    stock, seen = build(), []
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [GlobalBatchCallback(CASES[0].loss())]
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, callbacks=callbacks, **quiet)
    with pytest.raises(KeyError) if fails else nullcontext():
        trainer.fit(Linear(), iter([torch.ones(1)]))
    assert seen[0] is not stock and build() is stock


def test_a_reduction_has_nemos_return_shapes():
    reduction, features = ClipMegatronLoss(), torch.eye(3)
    value, figures = reduction.forward({}, (features, features, torch.tensor(2.0)))
    assert value.shape == () and figures.keys() == {"avg"} and figures["avg"].shape == (1,)
    assert_equal(reduction.reduce([figures] * 2), reference.clip_loss(features, features, 2), 1e-5)


def test_the_example_learns(monkeypatch):
    monkeypatch.setattr(torch.distributed, "init_process_group", _only_once())

    def work(_):
        return runpy.run_path(str(ROOT / "examples/nemo_clip.py"))["losses"]

    losses = run_ranks(4, work)[-1]
    assert losses[-1] < losses[0] / 2


def _only_once():
    """The harness has started the group that the script would start under torchrun."""
    start = torch.distributed.init_process_group
    return lambda *args, **kwargs: torch.distributed.is_initialized() or start(*args, **kwargs)
