"""Accelerate's layouts on CPU ranks."""

import os
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState

from mpcl.step import patched
from mpcl.tools.bench.meters import keep_freed_memory
from tests.harness.engines.base import whole
from tests.harness.engines.deepspeed import master_weights
from tests.harness.ranks import run_ranks
from tests.trainers.models import two_towers


@dataclass
class Layout:
    name: str
    ranks: int = 2
    stage: int | None = None

    def run(self, work):
        def main(rank):
            AcceleratorState._reset_state(True)  # which another test may have left in this process
            keep_freed_memory()  # or page faults take most of MiniLM's time
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": str(self.ranks)}
            os.environ |= {"OMP_NUM_THREADS": "1", "MASTER_PORT": "0"}
            if self.ranks == 1:
                dist.destroy_process_group()
                for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
                    del os.environ[name]
            with self._counting_ranks(rank):
                return work(rank)

        return run_ranks(self.ranks, main, timeout=400)

    def _counting_ranks(self, rank):
        """Without an accelerator, its DeepSpeed mode takes every process for the only one."""
        start = PartialState.__init__

        def init(state, *args, **kwargs):
            start(state, *args, **kwargs)
            if self.stage is not None:
                state.num_processes = self.ranks
                state.process_index = state.local_process_index = rank

        return patched(PartialState, "__init__", init)

    def two_towers(self, kind):
        model = two_towers(kind)
        if self.name == "FSDP2":  # which takes no parameter without dimensions
            model.logit_scale = torch.nn.Parameter(model.logit_scale.detach().reshape(1))
        return model

    def deepspeed(self, **more):
        zero = {"stage": self.stage, "reduce_bucket_size": 500_000}
        zero |= {"allgather_bucket_size": 500_000, "stage3_param_persistence_threshold": 0}
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        sizes = (
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
        return config | dict.fromkeys(sizes, "auto") | more

    def training_arguments(self):
        return {"deepspeed": self.deepspeed()} if self.stage is not None else {"use_cpu": True}

    def shard(self, accelerator):
        """Accelerate starts FSDP only on an accelerator, though its code runs on the CPU too."""
        if self.name == "FSDP2":
            plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                state_dict_type="FULL_STATE_DICT",  # as TrainingArguments has it
            )
            accelerator.state.distributed_type = DistributedType.FSDP
            PartialState().distributed_type = DistributedType.FSDP  # which that one is renewed from
            accelerator.state.fsdp_plugin = plugin

    def weights(self, model):
        if self.stage is None:
            return whole(dict(model.named_parameters()))
        return master_weights(model)


ALONE, DDP = Layout("one process", ranks=1), Layout("DDP")
LAYOUTS = [ALONE, DDP, Layout("ZeRO 2", stage=2), Layout("ZeRO 3", stage=3), Layout("FSDP2")]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)


def with_layout(layout, trainer):
    layout.shard(trainer.accelerator)
    trainer.is_fsdp_enabled = layout.name == "FSDP2"
    return trainer


SGD = {
    "optim": "sgd",
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
