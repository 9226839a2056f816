"""Training with DeepSpeed: ZeRO, or its pipeline."""

from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.zero.config import get_zero_config
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
    safe_set_local_fp32_param,
    safe_set_local_optimizer_state,
)
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from mpcl.integrations.deepspeed import PipelineLoss, cached_backward
from mpcl.train import apex
from mpcl.train.config import Config
from mpcl.train.data import Batch
from mpcl.train.deepspeed_file import fit_to_job
from mpcl.train.engines.base import Engine
from mpcl.train.errors import JobError
from mpcl.train.loss import labels
from mpcl.train.model import Model
from mpcl.train.pretrained import encoder_config

_REFUSALS = (AssertionError, TypeError, ValueError, DeepSpeedConfigError, ZeRORuntimeException)


class _DeepSpeedEngine(Engine):
    _is_linked = False

    def __init__(self, config: Config, loss: Any, device: torch.device) -> None:
        super().__init__(config, loss, device)
        # On the CPU, DeepSpeed would first spend a minute compiling a collective of its own.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend())

    def initialize(self, module: nn.Module) -> None:
        config, adam = self.config, self.config.optimizer
        learned = [parameter for parameter in module.parameters() if parameter.requires_grad]
        # As in Megatron, biases, gains and the temperature do not decay.
        groups: list[dict[str, Any]] = [
            {"params": [p for p in learned if p.ndim > 1], "weight_decay": adam.weight_decay},
            {"params": [p for p in learned if p.ndim <= 1], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        self._learned = [list(group["params"]) for group in groups]
        self._places = {x: (g, i) for g, xs in enumerate(self._learned) for i, x in enumerate(xs)}
        width = max(tower.width for tower in config.towers.values())
        if config.model.pretrained:
            width = encoder_config(config.model.pretrained).hidden_size
        settings, betas = fit_to_job(config, width), (adam.beta1, adam.beta2)
        try:
            offload = get_zero_config(settings).offload_optimizer
            # An offloaded optimizer steps on the CPU, where apex's cannot.
            place = torch.device("cpu") if offload and offload.device != "none" else self.device
            self.adam = apex.adamw_class(place)(groups, lr=adam.lr, betas=betas, eps=adam.eps)
            self.engine, *_ = deepspeed.initialize(
                model=module, optimizer=self.adam, config=settings
            )
        except _REFUSALS as error:
            raise JobError(
                f"DeepSpeed refuses its settings: {error}\n"
                "Correct or remove that setting in engine.deepspeed"
            ) from error

    def learning_rate(self, step: int) -> float:
        if (scheduler := self.engine.lr_scheduler) is None:
            return super().learning_rate(step)
        if step > 1:  # DeepSpeed's count is -1 in step 1. Setting it serves a resumed job too.
            scheduler.step(step - 2)
        return self.adam.param_groups[0]["lr"]

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.engine.optimizer.param_groups:
            group["lr"] = learning_rate

    def weights(self) -> dict[str, Tensor]:
        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return {name: x.to("cpu", copy=True) for name, x in self.model.state_dict().items()}

    def set_weights(self, weights: dict[str, Tensor]) -> None:
        with deepspeed.zero.GatheredParameters(list(self.model.parameters()), modifier_rank=0):
            self.model.load_state_dict(weights)

    def start_optimizer(self, step: int, masters: Any = None) -> None:
        outer, self.engine.global_steps = self.engine.optimizer, step
        super().start_optimizer(step, getattr(outer, "fp32_partitioned_groups_flat", masters))
        self._link_state()

    def _link_state(self) -> None:
        """ZeRO 1 and 2 link parameters to their moments once, when only one group has any."""
        outer = self.engine.optimizer
        if not self._is_linked and hasattr(outer, "_lazy_init_hp_params_optimizer_state"):
            outer._hp_optimizer_states_linked = False
            outer._lazy_init_hp_params_optimizer_state()
        self._is_linked = True

    def gather(self, parameter: Tensor, kind: str) -> Tensor:
        if not _is_partitioned(parameter):
            return self._unpartitioned(parameter, kind)
        if kind == "weight":
            return safe_get_full_fp32_param(parameter)
        self._link_state()
        return safe_get_full_optimizer_state(parameter, kind)

    def scatter(self, parameter: Tensor, kind: str, whole: Tensor) -> None:
        if not _is_partitioned(parameter):
            self._unpartitioned(parameter, kind).copy_(whole)
            return
        set_weight, set_moment = safe_set_full_fp32_param, safe_set_full_optimizer_state
        if hasattr(parameter, "ds_id"):
            # At stage 3 those two fail on a parameter that does not divide over the ranks.
            set_weight, set_moment = safe_set_local_fp32_param, safe_set_local_optimizer_state
            whole = _own_partition(parameter, whole)
        if kind == "weight":
            set_weight(parameter, whole.to(self.device))
        else:
            set_moment(parameter, whole.to(self.device), kind)

    def _unpartitioned(self, parameter: Tensor, kind: str) -> Tensor:
        """At stage 0 a group's masters are its parameters, copies of them, or one flat copy."""
        group, index = self._places[parameter]
        learned, masters = self._learned[group], self.adam.param_groups[group]["params"]
        if len(masters) == len(learned):
            return self.state_of(masters[index], kind).view(parameter.shape)
        flat = self.state_of(masters[0], kind)
        return flat.split([x.numel() for x in learned])[index].view(parameter.shape)

    def load_format_1(self, folder: Path) -> None:
        path, _ = self.engine.load_checkpoint(str(folder), tag="deepspeed")
        if path is None:  # DeepSpeed only warns
            raise FileNotFoundError(f"{folder / 'deepspeed'} holds no model")


def _is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def _own_partition(parameter: Any, whole: Tensor) -> Tensor:
    size, rank = parameter.ds_tensor.numel(), dist.get_rank(parameter.ds_process_group)
    own = whole.flatten()[rank * size :][:size]
    return nn.functional.pad(own, (0, size - len(own)))


class WholeModel(nn.Module):
    """Maps a microbatch to all of the loss's arguments."""

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__()
        self.model, self.job = Model(config, device=device), config

    def forward(self, microbatch: Batch, only: int | None) -> dict[str, Any]:
        return self.model(microbatch, only) | ({} if only == 0 else labels(self.job, microbatch))


class ZeroEngine(_DeepSpeedEngine):
    def __init__(self, config: Config, loss: Any, device: torch.device) -> None:
        super().__init__(config, loss, device)
        self.replica, self.pipeline_group = dist.get_rank(), None
        self.initialize(WholeModel(config, device))
        self.model = self.engine.module.model

    def step(self, microbatches: list[Batch], learning_rate: float) -> Tensor | None:
        batch = self.config.batch
        inputs = [(microbatch, 1 if batch.once else None) for microbatch in microbatches]
        once = [(microbatch, 0) for microbatch in microbatches if batch.once]
        value = cached_backward(self.engine, self.loss, inputs, keep=batch.keep, once=once)
        self.set_learning_rate(learning_rate)
        self.engine.step()
        return value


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
        self.model = self.stage.model
        self.initialize(module)
        self.replica = self.engine.grid.get_data_parallel_rank()
        self.pipeline_group = self.engine.grid.get_pipe_parallel_group()

    def step(self, microbatches: list[Batch], learning_rate: float) -> Tensor | None:
        pairs = []
        for microbatch in microbatches:
            tensors, self.stage.structure = tree_flatten(microbatch)
            pairs.append((tensors, labels(self.config, microbatch)))
        self.set_learning_rate(learning_rate)
        return self.pipeline_loss.train_batch(self.engine, iter(pairs))
