"""Trains two towers under NeMo's MegatronParallel, with the whole batch as negatives.

MegatronStrategy needs GPUs, so this drives the MegatronParallel inside it, on CPU ranks:

torchrun --nproc-per-node 4 examples/nemo_clip.py
"""

import lightning
import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from nemo.lightning.megatron_parallel import CallbackConnector, MegatronParallel, MegatronStep
from torch import nn

import mpcl
from mpcl.integrations.megatron import ContrastiveHead, cpu_mode
from mpcl.integrations.nemo import ClipMegatronLoss, GlobalBatchCallback

# Only distillation uses this, and it imports all of nemo.collections.llm.
MegatronStep.adjust_tensor_shapes_fn = None


class Towers(nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config):
        super().__init__()
        self.config, self.head = config, ContrastiveHead(config, [16, 16], embed_dim=8)  # mpcl

    def set_input_tensor(self, _):
        """There is no earlier stage."""

    def forward(self, batch):
        return self.head(batch["images"], batch["texts"])


class Clip(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config, self.module = config, Towers(config)

    def data_step(self, dataloader_iter):
        return next(dataloader_iter)

    def training_step(self, batch, batch_idx=None):
        return self.module(batch)

    @property
    def training_loss_reduction(self):
        return ClipMegatronLoss()  # mpcl


def pairs(seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        meaning = torch.randn(1, 4, 16, generator=generator)
        yield {"images": meaning, "texts": meaning.flip(2)}


torch.distributed.init_process_group("gloo")
with cpu_mode():
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=1,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = Clip(config)
    model.trainer = lightning.Trainer(accelerator="cpu", logger=False)
    parallel = MegatronParallel(
        model,
        callbacks=CallbackConnector([GlobalBatchCallback(mpcl.ClipLoss())]),  # mpcl
        ddp_config=DistributedDataParallelConfig(),
    )
    parallel.init_model_parallel()
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.02), [model.module])
    data, losses = pairs(seed=parallel_state.get_data_parallel_rank()), []

    for _ in range(20):
        model.module.zero_grad_buffer()
        optimizer.zero_grad()
        loss = parallel.training_step(data, seq_length=1, micro_batch_size=4, num_microbatches=2)
        optimizer.step()
        losses.append(loss.item())

print(f"the loss of 32 pairs fell from {losses[0]:.2f} to {losses[-1]:.2f}")
