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
    """Stands for the forward, the loss and `manual_backward` in `training_step`.

    Each chunk goes to the module's `forward`. The other arguments, and the result, are those of
    `mpcl.cached_backward`. `on_after_backward` runs once, and `on_before_backward` does not.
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
