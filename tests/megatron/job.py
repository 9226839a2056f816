"""Trains the model in a Megatron layout, and the same model in one process beside it."""

import itertools
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from mpcl.integrations.megatron import cpu_mode, global_batch_schedule
from tests.harness.compare import assert_equal, relative_error
from tests.harness.ranks import run_ranks
from tests.layouts.table import STEPS
from tests.megatron.masks import DrawnMasks, GivenMasks
from tests.megatron.model import DROPOUT, HIDDEN, LAYERS, ROWS, Stage, make_batch

LR, EPS = 0.05, 0.05
# No momentum: two steps' gradients can cancel in it, which leaves an update of mostly rounding.
BETAS = (0.0, 0.999)


@dataclass
class Setup:
    """`config`, `ddp` and `optimizer` are keywords of Megatron's three configs."""

    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1
    virtual: int | None = None
    microbatches: int = 4
    lengths: tuple = (4, 8)
    blocks: bool = False
    own_groups: bool = False
    loss_scale: float = 1.0
    dtype: torch.dtype = torch.float64
    config: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)
    optimizer: dict | None = None

    @property
    def ranks(self):
        return self.tp * self.cp * self.dp * self.pp

    def run(self, work):
        """Return `work(cluster)` of every rank."""

        def main(_):
            with cpu_mode():
                return work(Cluster(self))

        return run_ranks(self.ranks, main)

    def compare(self, rank, cases):
        """A row of the layout test."""
        with cpu_mode():
            cluster = Cluster(self)
            for case in cases:
                yield from cluster.compare(case)

    def transformer_config(self, split=True):
        dtype = self.dtype if split else torch.float64
        layout = {
            "tensor_model_parallel_size": self.tp,
            "context_parallel_size": self.cp,
            "pipeline_model_parallel_size": self.pp,
            "expert_model_parallel_size": self.ep,
            "virtual_pipeline_model_parallel_size": self.virtual,
            "finalize_model_grads_func": finalize_model_grads,
        }
        of_the_model = {name: x for name, x in self.config.items() if "moe" in name}
        return TransformerConfig(
            num_layers=LAYERS,
            hidden_size=HIDDEN,
            ffn_hidden_size=HIDDEN,
            num_attention_heads=2,
            hidden_dropout=DROPOUT,
            attention_dropout=DROPOUT,
            add_bias_linear=False,
            use_cpu_initialization=True,
            perform_initialization=True,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            **(layout | self.config if split else of_the_model),
        )


class Cluster:
    """A rank's groups. They are made once, and serve many jobs."""

    def __init__(self, setup):
        self.setup = setup
        alone, _ = dist.new_subgroups(1)
        names = ProcessGroupCollection.__dataclass_fields__
        self.alone = ProcessGroupCollection(**dict.fromkeys(names, alone))
        if setup.own_groups:
            self.groups = self._own_groups(dict.fromkeys(names, alone))
        else:
            parallel_state.initialize_model_parallel(
                setup.tp,
                setup.pp,
                setup.virtual,
                context_parallel_size=setup.cp,
                expert_model_parallel_size=setup.ep,
            )
            self.groups = ProcessGroupCollection.use_mpu_process_groups()
        self.is_last = self.groups.pp.rank() == setup.pp - 1
        seed = 1 + 100 * self.groups.pp.rank() + 10 * self.groups.dp_cp.rank()
        tensor_parallel.model_parallel_cuda_manual_seed(
            seed, tp_rank=self.groups.tp.rank(), ep_rank=self.groups.ep.rank(), etp_rank=0
        )

    def _own_groups(self, groups):
        """Without parallel_state, and in another order: a pipeline's ranks are adjacent."""
        grid = torch.arange(self.setup.ranks).view(self.setup.dp, self.setup.pp)
        pp, dp = (dist.new_subgroups_by_enumeration(x.tolist())[0] for x in (grid, grid.T))
        groups |= {name: dp for name in groups if "dp" in name}
        return ProcessGroupCollection(**groups | {"pp": pp, "embd": None, "pos_embd": None})

    def compare(self, case):
        """Yield `(case, step, what, actual, one process's)`."""
        job = Job(self, case, global_batch_schedule(case.loss(), keep=case.keep()))
        found = [job.step() for _ in range(STEPS)]
        for step, (expected, actual) in enumerate(zip(job.one_process(STEPS), found, strict=True)):
            for what, x in actual.items():
                yield case, step, what, x, job.shard(what, expected[what])


class Job:
    def __init__(self, cluster, case, schedule=None, **changes):
        self.cluster, self.case, self.setup = cluster, case, replace(cluster.setup, **changes)
        self.schedule = schedule or global_batch_schedule(case.loss())
        self.config, self.masks, self.steps = self.setup.transformer_config(), DrawnMasks(), 0
        setup, config = self.setup, self.config
        self.stages = [
            Stage(config, cluster.groups, self.masks, setup.lengths, setup.blocks, vp_stage)
            for vp_stage in (range(setup.virtual) if setup.virtual else [None])
        ]
        self.parameters = {n: x for stage in self.stages for n, x in stage.whole_names().items()}
        self.keywords = {}
        if setup.own_groups:
            communicator = P2PCommunicator(cluster.groups.pp, config)
            self.keywords = {"pg_collection": cluster.groups, "p2p_communicator": communicator}
        self.model = [self._wrapped(stage) for stage in self.stages]
        if setup.ddp.get("overlap_grad_reduce"):
            config.no_sync_func = self._per_chunk("no_sync")
        if setup.ddp.get("align_param_gather"):
            config.param_sync_func = self._per_chunk("start_param_sync")
            config.grad_sync_func = self._per_chunk("start_grad_sync")
        self.optimizer = None if setup.optimizer is None else self._optimizer()
        scale = torch.tensor([setup.loss_scale])
        config.grad_scale_func = self.optimizer.scale_loss if self.optimizer else scale.mul

    def batches(self, step, replica):
        first = (step * self.setup.dp + replica) * self.setup.microbatches
        numbers = range(first, first + self.setup.microbatches)
        return [make_batch(number, self.setup.lengths, self.setup.dtype) for number in numbers]

    def forward_step(self, data_iterator, model):
        batch = next(data_iterator)
        return model(batch), lambda output: self.case.arguments(*output, batch["ids"])

    def forward_backward(self, **changes):
        for chunk in self.model:
            chunk.zero_grad_buffer()
        batches = self.batches(self.steps, self.cluster.groups.dp.rank())
        keywords = {
            "forward_step_func": self.forward_step,
            "data_iterator": [iter(batches) for _ in self.model],
            "model": self.model,
            "num_microbatches": self.setup.microbatches,
            "seq_length": self.stages[0].packing.seq_length,
            "micro_batch_size": ROWS,
            "forward_only": False,
        }
        return self.schedule(**keywords | self.keywords | changes)

    def step(self, **changes):
        """The loss, and each parameter's gradient; or its update, under Megatron's optimizer."""
        results = self.forward_backward(**changes)
        self.steps += 1
        assert len(results) == self.setup.microbatches * self.cluster.is_last
        found = {"loss": torch.cat([r["loss"] for r in results]).mean()} if results else {}
        if self.optimizer:
            before = self.weights()
            assert self.optimizer.step()[0]
            self.optimizer.zero_grad()
            return found | {name: x - before[name] for name, x in self.weights().items()}
        for name, x in self.parameters.items():
            found[name] = x.main_grad / self.setup.loss_scale
            x.data -= LR * found[name]
        return found

    def shard(self, name, whole):
        return self.stages[0].shard(self.parameters.get(name), whole)

    def one_process(self, steps, loss=None, gradients=False):
        """What `step` should have given, in float64 by plain autograd. Rank 0 works it out."""
        groups, reports, results = self.cluster.groups, [None] * self.setup.ranks, [None]
        dist.all_gather_object(reports, (groups.tp.rank(), groups.cp.rank(), self.masks))
        if dist.get_rank() == 0:
            masks = GivenMasks(reports, self.setup.tp, self.setup.cp)
            with torch.random.fork_rng([]):  # tensor-parallel peers' generators must stay equal
                results = [list(itertools.islice(self._dense_steps(masks, loss, gradients), steps))]
        dist.broadcast_object_list(results)
        return results[0]

    def _dense_steps(self, masks, loss, gradients):
        setup, dense = self.setup, self.case.dense()
        config = setup.transformer_config(split=False)
        model = Stage(config, self.cluster.alone, masks, setup.lengths, setup.blocks)
        adam = torch.optim.Adam(model.parameters(), LR, BETAS, EPS)
        optimizer = adam if self.optimizer else torch.optim.SGD(model.parameters(), LR)
        for step in itertools.count():
            batches = [
                batch for replica in range(setup.dp) for batch in self.batches(step, replica)
            ]
            MoEAuxLossAutoScaler.set_loss_scale(torch.tensor([1 / len(batches)]))
            outputs = [model(x | {"a": x["a"].double(), "b": x["b"].double()}) for x in batches]
            if loss:
                value = loss(outputs, batches)
            else:
                value = dense(**whole_batch(self.case, outputs, batches))
            optimizer.zero_grad()
            value.backward()
            before = {name: x.detach().clone() for name, x in model.named_parameters()}
            optimizer.step()
            yield {"loss": value.detach()} | {
                name: x.detach() - before[name] if self.optimizer and not gradients else x.grad
                for name, x in model.named_parameters()
            }

    def _wrapped(self, stage):
        is_half = self.setup.dtype.itemsize == 2
        return DistributedDataParallel(
            self.config,
            DistributedDataParallelConfig(grad_reduce_in_fp32=is_half, **self.setup.ddp),
            Float16Module(self.config, stage) if is_half else stage,
            pg_collection=self.keywords.get("pg_collection"),
        )

    def _per_chunk(self, method):
        methods = [getattr(chunk, method) for chunk in self.model]
        return methods if self.setup.virtual else methods[0]

    def _optimizer(self):
        options = {"lr": LR, "adam_eps": EPS, "weight_decay": 0.0, "clip_grad": 0.0}
        options["adam_beta1"], options["adam_beta2"] = BETAS
        precision = {name: getattr(self.config, name) for name in ("bf16", "fp16", "params_dtype")}
        config = OptimizerConfig(**options | precision | self.setup.optimizer)
        return get_megatron_optimizer(config, self.model)

    def weights(self):
        """Leaves a rank's stale shards stale: overlap_param_gather fetches them in forward."""
        weights = {name: x.detach().clone() for name, x in self.parameters.items()}
        if self.setup.ddp.get("overlap_param_gather"):
            for name, x in self.parameters.items():
                weights[name] = self._own_shard(x)
                dist.all_reduce(weights[name], group=self.cluster.groups.dp_cp)
        return weights

    def _own_shard(self, parameter):
        (optimizer,), own = self.optimizer.chained_optimizers, torch.zeros_like(parameter)
        if parameter in optimizer.model_param_gbuf_map:
            part = optimizer._get_model_param_range_map(parameter)["param"]
            own.view(-1)[part.start : part.end] = parameter.data.view(-1)[part.start : part.end]
        return own


def whole_batch(case, outputs, batches):
    a, b, scales, biases = zip(*outputs, strict=True)
    ids = torch.cat([batch["ids"] for batch in batches])
    return case.arguments(torch.cat(a), torch.cat(b), scales[0], biases[0], ids)


def assert_exact(job, loss=None, tolerance=1e-10, **changes):
    """One step's value and gradients are one process's. `loss(outputs, batches)` is its loss."""
    found = job.step(**changes)
    (expected,) = job.one_process(1, loss)
    for what, x in found.items():
        assert_equal(x, job.shard(what, expected[what]), tolerance, what)


def worst_error(job, **changes):
    """For controls: the largest relative error of one step's gradients, on any rank."""
    found = job.step(**changes)
    (expected,) = job.one_process(1)
    errors = [
        relative_error(found[name], job.shard(name, expected[name])) for name in job.parameters
    ]
    worst = torch.tensor(max(errors))
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return float(worst)


def microbatch_by_microbatch(dense, microbatches):
    """A one-pass step's loss: `dense(a, b, scale, bias)` on one microbatch of each replica."""

    def loss(outputs, _):
        total = 0 * outputs[0][3].sum()  # a loss may ignore the bias
        for index in range(microbatches):
            a, b, scales, biases = zip(*outputs[index::microbatches], strict=True)
            total = total + dense(torch.cat(a), torch.cat(b), scales[0], biases[0]) / microbatches
        return total

    return loss
