"""The step in a LightningModule under manual optimisation."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mpcl.step import Keep, LossLike, Outputs, ReplayTolerance
from mpcl.step.pytorch import PyTorch
from mpcl.step.sequential import run_step

__all__ = ["cached_backward"]


def cached_backward(
    lightning_module: Any,
    loss: LossLike,
    chunks: Iterable[Any],
    *,
    keep: Keep = "auto",
    once: Iterable[Any] = (),
    outputs: Outputs = None,
    replay_tolerance: ReplayTolerance = "auto",
) -> Tensor:
    """Take the place of the forward, the loss and `manual_backward` in `training_step`.

    The hook `on_after_backward` runs once, and `on_before_backward` does not run. The other
    arguments, and the result, are those of [`mpcl.cached_backward`][].

    Args:
        lightning_module: Your module, whose `forward` gets each microbatch. It must use manual
            optimisation, on one device or under DDP.

    Examples:
        ```python
        def training_step(self, batch):
            self.log("loss", cached_backward(self, self.loss, batch.split(16)))
            self.optimizers().step()
            self.optimizers().zero_grad()
        ```
    """
    if getattr(lightning_module, "automatic_optimization", True):
        raise ValueError(
            "cached_backward takes a LightningModule, and runs the backward itself. Set "
            "self.automatic_optimization = False, and step the optimizer in training_step."
        )
    trainer = lightning_module.trainer
    model, precision = trainer.strategy.model, trainer.precision_plugin
    is_alone = trainer.world_size == 1 and model is trainer.lightning_module
    if not (is_alone or isinstance(model, DistributedDataParallel)):
        raise ValueError(
            f'mpcl does not support {type(trainer.strategy).__name__}. Use strategy="ddp", or '
            "shard the model under Accelerate."
        )
    engine = PyTorch(model, getattr(precision, "scaler", None))
    options: Any = {"keep": keep, "replay_tolerance": replay_tolerance}
    value = run_step(engine, loss, chunks, once, outputs, **options).value
    return precision.post_backward(value, lightning_module)
