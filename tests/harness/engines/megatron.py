"""Megatron's DDP, schedules and optimizer, around stages that a test has built."""

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from mpcl.integrations.megatron import cpu_mode
from tests.harness.ranks import run_ranks

LR, EPS = 0.05, 0.05
# No momentum: two steps' gradients can cancel in it, which leaves an update of mostly rounding.
BETAS = (0.0, 0.999)

# The first config imports much, which every forked rank would otherwise do for itself.
TransformerConfig(num_layers=1, hidden_size=2, num_attention_heads=1)


def run_megatron(ranks, work, **options):
    """Return `work(rank)` of every rank, where the CPU stands in for a GPU."""

    def main(rank):
        with cpu_mode():
            return work(rank)

    return run_ranks(ranks, main, **options)


def groups_of_one():
    """For the model that is not split. Every rank must call it."""
    alone, _ = dist.new_subgroups(1)
    names = ProcessGroupCollection.__dataclass_fields__
    return ProcessGroupCollection(**dict.fromkeys(names, alone))


def shard(parameter, whole, tp):
    """This rank's part of a tensor that is shaped like the unsplit parameter."""
    is_split = getattr(parameter, "tensor_model_parallel", False)
    return whole.chunk(tp.size(), parameter.partition_dim)[tp.rank()] if is_split else whole


class Megatron:
    """A rank's part of a job. A subclass fills `model`, by `wrap`, and calls `run_schedule`.

    `parameters` are the learning ones, under their names in the unsplit model. Without
    `start_optimizer`, a step is SGD on `main_grad`, since Megatron's optimizer has no float64.
    """

    def __init__(self, config, parameters, schedule, keywords=None):
        self.config, self.schedule, self.keywords = config, schedule, keywords or {}
        self.parameters = {name: x for name, x in parameters.items() if x.requires_grad}
        self.model, self.wrappers, self.optimizer, self.steps = [], [], None, 0

    def wrap(self, module, groups=None, config=None, **ddp):
        config = config or self.config
        is_half = config.params_dtype.itemsize == 2
        self.wrappers.append(
            DistributedDataParallel(
                config,
                DistributedDataParallelConfig(**{"grad_reduce_in_fp32": is_half} | ddp),
                Float16Module(config, module) if is_half else module,
                pg_collection=groups,
            )
        )
        return self.wrappers[-1]

    def overlap(self, overlap_grad_reduce=False, align_param_gather=False, **_):
        """Gives the schedule the hooks that these options of DDP call for."""

        def of_each_chunk(method):
            methods = [getattr(chunk, method) for chunk in self.model]
            return methods if methods[1:] else methods[0]

        if overlap_grad_reduce:
            self.config.no_sync_func = of_each_chunk("no_sync")
        if align_param_gather:
            self.config.param_sync_func = of_each_chunk("start_param_sync")
            self.config.grad_sync_func = of_each_chunk("start_grad_sync")

    def adam(self, **changes):
        options = {"lr": LR, "adam_eps": EPS, "weight_decay": 0.0, "clip_grad": 0.0}
        options["adam_beta1"], options["adam_beta2"] = BETAS
        precision = {name: getattr(self.config, name) for name in ("bf16", "fp16", "params_dtype")}
        return OptimizerConfig(**options | precision | changes)

    def start_optimizer(self, options, **keywords):
        self.optimizer = get_megatron_optimizer(self.adam(**options), self.model, **keywords)
        self.config.grad_scale_func = self.optimizer.scale_loss

    def run_schedule(self, batches, changes, **keywords):
        """`batches` is this rank's microbatches, and `changes` overrules every other keyword."""
        for wrapper in self.wrappers:
            wrapper.zero_grad_buffer()
        keywords |= {
            "data_iterator": [iter(batches) for _ in self.model],
            "model": self.model,
            "num_microbatches": len(batches),
            "forward_only": False,
        }
        return self.schedule(**keywords | self.keywords | changes)

    def update(self, loss_scale=1.0):
        """Each parameter's gradient; or its change, under an optimizer, which sets `norm`."""
        self.steps += 1
        if self.optimizer is None:
            found = {name: x.main_grad / loss_scale for name, x in self.parameters.items()}
            for name, x in self.parameters.items():
                x.data -= LR * found[name]
            return found
        before = self.weights()
        has_stepped, self.norm, _ = self.optimizer.step()
        assert has_stepped
        self.optimizer.zero_grad()
        return {name: x - before[name] for name, x in self.weights().items()}

    def weights(self):
        """Leaves a rank's stale shards stale: overlap_param_gather fetches them in forward."""
        weights = {name: x.detach().clone() for name, x in self.parameters.items()}
        if self.wrappers and self.wrappers[0].ddp_config.overlap_param_gather:
            (optimizer,) = self.optimizer.chained_optimizers
            for name, x in self.parameters.items():
                weights[name] = _own_shard(optimizer, x)
                dist.all_reduce(weights[name], group=optimizer.data_parallel_group)
        return weights


def _own_shard(optimizer, parameter):
    own = torch.zeros_like(parameter)
    if parameter in optimizer.model_param_gbuf_map:
        part = optimizer._get_model_param_range_map(parameter)["param"]
        own.view(-1)[part.start : part.end] = parameter.data.view(-1)[part.start : part.end]
    return own


def dense_update(value, parameters, optimizer, clip=None, gradients=False):
    """What `Megatron.update` should give, from one process's loss and its SGD or Adam."""
    optimizer.zero_grad()
    value.backward()
    found = {"loss": value.detach()}
    if clip:
        found["norm"] = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
        assert found["norm"] > clip, "the gradient is too small to be clipped"
    before = {name: x.detach().clone() for name, x in parameters.items()}
    optimizer.step()
    gradients = gradients or isinstance(optimizer, torch.optim.SGD)
    return found | {
        name: x.grad if gradients else x.detach() - before[name] for name, x in parameters.items()
    }


def dense_optimizer(parameters, is_adam):
    if is_adam:
        return torch.optim.Adam(parameters, LR, BETAS, EPS)
    return torch.optim.SGD(parameters, LR)
