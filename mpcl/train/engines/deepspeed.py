"""Training with DeepSpeed: ZeRO, or its pipeline."""

from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from mpcl.integrations.deepspeed import PipelineLoss, cached_backward
from mpcl.train import apex
from mpcl.train.config import DEEPSPEED_AUTO, Config
from mpcl.train.data import Batch
from mpcl.train.errors import JobError
from mpcl.train.loss import labels
from mpcl.train.model import Model

_REFUSALS = (AssertionError, TypeError, ValueError, DeepSpeedConfigError, ZeRORuntimeException)


class _DeepSpeedEngine:
    def __init__(self, config: Config, loss: Any, device: torch.device) -> None:
        self.config, self.loss, self.device = config, loss, device
        # On the CPU, DeepSpeed would first spend a minute compiling a collective of its own.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend())

    def initialize(self, module: nn.Module, rows_per_call: int) -> None:
        config, adam = self.config, self.config.optimizer
        learned = [parameter for parameter in module.parameters() if parameter.requires_grad]
        # As in Megatron, biases, gains and the temperature do not decay.
        groups = [
            {"params": [p for p in learned if p.ndim > 1], "weight_decay": adam.weight_decay},
            {"params": [p for p in learned if p.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = apex.adamw_class(self.device)(
            [group for group in groups if group["params"]],
            lr=adam.lr,
            betas=(adam.beta1, adam.beta2),
            eps=adam.eps,
        )
        settings = {key: x for key, x in config.engine.deepspeed.items() if x not in DEEPSPEED_AUTO}
        settings |= {
            "train_batch_size": config.batch.size,
            "train_micro_batch_size_per_gpu": rows_per_call,
            "gradient_clipping": adam.clip,
            "bf16": {"enabled": config.engine.precision == "bf16"},
        }
        try:
            self.engine, *_ = deepspeed.initialize(
                model=module, optimizer=optimizer, config=settings
            )
        except _REFUSALS as error:
            raise JobError(
                f"DeepSpeed refuses its settings: {error}\n"
                "Correct or remove that setting in engine.deepspeed"
            ) from error

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.engine.optimizer.param_groups:
            group["lr"] = learning_rate

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder), tag="deepspeed", save_latest=False)

    def load(self, folder: Path) -> None:
        path, _ = self.engine.load_checkpoint(str(folder), tag="deepspeed")
        if path is None:  # DeepSpeed only warns
            raise FileNotFoundError(f"{folder / 'deepspeed'} holds no model")


class WholeModel(nn.Module):
    """Maps a microbatch to all of the loss's arguments."""

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__()
        self.model, self.job = Model(config, device=device), config

    def forward(self, microbatch: Batch) -> dict[str, Any]:
        return self.model(microbatch) | labels(self.job, microbatch)


class ZeroEngine(_DeepSpeedEngine):
    def __init__(self, config: Config, loss: Any, device: torch.device) -> None:
        super().__init__(config, loss, device)
        self.replica, self.pipeline_group = dist.get_rank(), None
        # DeepSpeed sees one microbatch, the rank's whole batch; mpcl feeds it in chunks.
        self.initialize(WholeModel(config, device), rows_per_call=config.local_rows)

    def step(self, microbatches: list[Batch], learning_rate: float) -> Tensor | None:
        chunks = [(chunk,) for chunk in microbatches]
        value = cached_backward(self.engine, self.loss, chunks, keep=self.config.batch.keep)
        self.set_learning_rate(learning_rate)
        self.engine.step()
        return value

    def weights(self) -> dict[str, Tensor]:
        model = self.engine.module.model
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: x.to("cpu", copy=True) for name, x in model.state_dict().items()}


class Stage(nn.Module):
    """A `Model` as a layer of DeepSpeed's pipeline, whose input is a flat tuple of tensors."""

    def __init__(self, config: Config, stage: int, device: torch.device) -> None:
        super().__init__()
        self.model = Model(config, stage, config.engine.stages, device)
        self.structure: Any = None

    def forward(self, inputs: Tensor | tuple[Tensor, ...]) -> Any:
        is_packed = isinstance(inputs, Tensor)
        return self.model(inputs if is_packed else tree_unflatten(inputs, self.structure))


class PipelineEngine(_DeepSpeedEngine):
    def __init__(self, config: Config, loss: Any, device: torch.device) -> None:
        super().__init__(config, loss, device)
        self.pipeline_loss = PipelineLoss(
            loss, keep=config.batch.keep, arguments=lambda learned, given: learned | given
        )
        module = PipelineModule(
            [LayerSpec(Stage, config, stage, device) for stage in range(config.engine.stages)],
            num_stages=config.engine.stages,
            partition_method="uniform",
            loss_fn=self.pipeline_loss,
        )
        (self.stage,) = module.forward_funcs
        self.initialize(module, rows_per_call=config.batch.microbatch)
        self.replica = self.engine.grid.get_data_parallel_rank()
        self.pipeline_group = self.engine.grid.get_pipe_parallel_group()

    def step(self, microbatches: list[Batch], learning_rate: float) -> Tensor | None:
        pairs = []
        for microbatch in microbatches:
            tensors, self.stage.structure = tree_flatten(microbatch)
            pairs.append((tensors, labels(self.config, microbatch)))
        self.set_learning_rate(learning_rate)
        return self.pipeline_loss.train_batch(self.engine, iter(pairs))

    def weights(self) -> dict[str, Tensor]:
        return self.stage.model.state_dict()
