"""Training with Megatron's pipeline schedule, DDP and optimizer."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mpcl.comm import all_sum, resolve
from mpcl.integrations.megatron import (
    global_batch_schedule,
    microbatch_loss_func,
    mixed_dtype_optimizer,
    runs_tower,
)
from mpcl.train import apex
from mpcl.train.config import Config
from mpcl.train.data import Batch
from mpcl.train.engines.base import Engine
from mpcl.train.errors import JobError
from mpcl.train.loss import labels
from mpcl.train.model import Model, ScaleHead


class Stage(nn.Module):
    """A `Model` with the attributes that Megatron's schedule looks for."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, model: Model, config: TransformerConfig) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.pre_process = parallel_state.is_pipeline_first_stage()
        self.received: Tensor | None = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self.received,) = tensors

    def forward(self, microbatch: Batch) -> Any:
        only = None if runs_tower(0) and runs_tower(1) else int(runs_tower(1))
        return self.model(microbatch if self.pre_process else self.received, only)


class MegatronEngine(Engine):
    def __init__(self, config: Config, loss: Any, device: torch.device) -> None:
        super().__init__(config, loss, device)
        _refuse_unusable_apex(device)
        stages, adam = config.engine.stages, config.optimizer
        bf16 = config.engine.precision == "bf16"
        dtype = torch.bfloat16 if bf16 else torch.float32
        parallel_state.initialize_model_parallel(pipeline_model_parallel_size=stages)
        self.stage = parallel_state.get_pipeline_model_parallel_rank()
        self.replica = parallel_state.get_data_parallel_rank()
        self.pipeline_group = parallel_state.get_pipeline_model_parallel_group()

        self.model = Model(config, self.stage, stages, device)
        for part in self.model.children():
            if not isinstance(part, ScaleHead):  # bfloat16 would move the scale in steps of 3%
                part.to(dtype)
        schedule_config = TransformerConfig(
            num_layers=stages,
            num_attention_heads=1,
            hidden_size=1,
            pipeline_model_parallel_size=stages,
            pipeline_dtype=dtype,
            params_dtype=dtype,
            bf16=bf16,
            finalize_model_grads_func=finalize_model_grads,
        )
        schedule_config.variable_seq_lengths = config.batch.once  # the towers then travel apart
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=config.engine.overlap_grad_reduce,
            use_distributed_optimizer=config.engine.distributed_optimizer,
        )
        self.ddp = DistributedDataParallel(
            schedule_config, ddp_config, Stage(self.model, schedule_config)
        )
        if ddp_config.overlap_grad_reduce:
            schedule_config.no_sync_func = self.ddp.no_sync
        optimizer_config = OptimizerConfig(
            lr=adam.lr,
            weight_decay=adam.weight_decay,
            adam_beta1=adam.beta1,
            adam_beta2=adam.beta2,
            adam_eps=adam.eps,
            clip_grad=adam.clip,
            params_dtype=dtype,
            bf16=bf16,
            use_distributed_optimizer=ddp_config.use_distributed_optimizer,
        )
        with mixed_dtype_optimizer():
            self.optimizer = get_megatron_optimizer(optimizer_config, [self.ddp])
        (self._inner,) = self.optimizer.chained_optimizers
        self.adam = self._inner.optimizer

        self.loss_func: Callable[[dict[str, Any]], Any]
        if config.batch.negatives == "batch":
            self.forward_backward = global_batch_schedule(
                loss, keep=config.batch.keep, once="split" if config.batch.once else 0
            )
            self.loss_func = lambda arguments: arguments
        else:
            self.forward_backward = get_forward_backward_func()
            self.loss_func = microbatch_loss_func(loss, self.ddp)

    def step(self, microbatches: list[Batch], learning_rate: float) -> Tensor | None:
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        results = self.forward_backward(
            forward_step_func=self._forward_step,
            data_iterator=iter(microbatches),
            model=self.ddp,
            num_microbatches=len(microbatches),
            seq_length=self.model.packing().seq_length,
            micro_batch_size=self.model.packing().micro_batch_size,
            forward_only=False,
        )
        for group in self.optimizer.param_groups:  # as Megatron's scheduler would
            group["lr"] = learning_rate
            group["weight_decay"] = self.config.optimizer.weight_decay * group["wd_mult"]
        self.optimizer.step()
        return torch.stack([result["loss"] for result in results]).mean() if results else None

    def _forward_step(self, microbatches: Iterator[Batch], model: nn.Module) -> tuple[Any, Any]:
        microbatch = next(microbatches)
        given = labels(self.config, microbatch)
        return model(microbatch), lambda learned: self.loss_func(learned | given)

    def gather(self, parameter: Tensor, kind: str) -> Tensor:
        whole = torch.zeros(parameter.numel(), device=self.device)
        for span, own in self._own_part(parameter, kind):
            whole[span] = own
        if self.config.engine.distributed_optimizer:
            all_sum(resolve(parallel_state.get_data_parallel_group()), whole)
        return whole.view(parameter.shape)

    def scatter(self, parameter: Tensor, kind: str, whole: Tensor) -> None:
        for span, own in self._own_part(parameter, kind):
            own.copy_(whole.flatten()[span])

    def _own_part(self, parameter: Tensor, kind: str) -> Iterator[tuple[slice, Tensor]]:
        """The span of the flattened parameter that this rank updates, if any, and its state."""
        inner, span, master = self._inner, slice(None), getattr(parameter, "main_param", parameter)
        if self.config.engine.distributed_optimizer:
            if parameter not in inner.model_param_group_index_map:
                return
            group, index = inner.model_param_group_index_map[parameter]
            master = self.adam.param_groups[group]["params"][index]
            owned = inner._get_model_param_range_map(parameter)["param"]
            span = slice(owned.start, owned.end)
        yield span, self.state_of(master, kind).view(-1)

    def load_format_1(self, folder: Path) -> None:
        state = torch.load(folder / f"stage-{self.stage}.pt", map_location="cpu", weights_only=True)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def _refuse_unusable_apex(device: torch.device) -> None:
    """Megatron takes its Adam from any NVIDIA apex that it can import."""
    found = apex.find_apex()
    if found is apex.Apex.PYTHON_ONLY:
        raise JobError(f"apex is {found.value}")
    if found is apex.Apex.CUDA and device.type == "cpu":
        raise JobError(
            "Megatron would use apex's Adam, which cannot run on the CPU. "
            "Set engine.ranks to the number of GPUs, or engine.name=pipeline"
        )
