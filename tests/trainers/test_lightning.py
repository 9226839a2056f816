import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from mpcl.integrations.lightning import cached_backward
from tests.harness.compare import assert_equal
from tests.trainers.layouts import DDP
from tests.trainers.models import (
    LOSSES,
    LR,
    OneProcess,
    arguments,
    dense_loss,
    pairs,
    rows_of,
    two_towers,
)

DATA, BATCHES = pairs(20), torch.arange(20).split(10)


class Module(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.automatic_optimization = False
        self.towers, self.loss, self.losses, self.backwards = (
            two_towers(kind),
            LOSSES[kind](),
            [],
            0,
        )

    def forward(self, **inputs):
        return arguments(self.towers, self.towers(**inputs))

    def training_step(self, rows):
        own = rows.tensor_split([4])[self.global_rank]
        self.optimizers().zero_grad()
        self.losses.append(
            cached_backward(self, self.loss, [rows_of(DATA, x) for x in own.split(2)])
        )
        self.optimizers().step()

    def on_after_backward(self):
        self.backwards += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)


def fit(module, **options):
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(cluster_environment=TorchElasticEnvironment()),
        max_epochs=1,
        barebones=True,
        use_distributed_sampler=False,
        **options,
    ).fit(module, DataLoader(BATCHES, batch_size=None))


class ScaledFloat32(MixedPrecision):
    """The loss scaler alone, so that the result can be exact."""

    def autocast_context_manager(self):
        return torch.autocast("cpu", enabled=False)


def test_two_steps_under_ddp_equal_one_process():
    def work(_):
        scaled = ScaledFloat32("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        for kind, plugins in (("clip", []), ("siglip", [scaled])):
            module = Module(kind)
            one = OneProcess(module.towers)
            fit(module, plugins=plugins)
            for rows in BATCHES:
                one.step(dense_loss(one.model, DATA, rows))
            one.check(DDP.weights(module.towers), 1e-5)
            assert_equal(module.losses, one.losses, 1e-5)
            assert module.backwards == 2

        module.automatic_optimization = True
        with pytest.raises(ValueError, match=r"Set self.automatic_optimization = False"):
            cached_backward(module, module.loss, [{}])

    DDP.run(work)
