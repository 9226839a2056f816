"""Trains the model in a Megatron layout, and the same model in one process beside it."""

from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    finalize_model_grads,
)
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from mpcl.integrations.megatron import global_batch_schedule
from tests.harness.compare import assert_equal, relative_error
from tests.harness.engines.megatron import (
    Megatron,
    dense_optimizer,
    dense_update,
    groups_of_one,
    run_megatron,
    shard,
)
from tests.harness.ranks import from_every_rank, from_rank_0
from tests.megatron.masks import DrawnMasks, GivenMasks
from tests.megatron.model import DROPOUT, HIDDEN, ROWS, Stage, make_batch

RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
MOE = {
    "num_moe_experts": 2,
    "moe_ffn_hidden_size": 4,
    "moe_router_topk": 1,
    "moe_router_pre_softmax": True,
    "moe_aux_loss_coeff": 0.5,
    "moe_z_loss_coeff": 0.1,
    "moe_token_dispatcher_type": "alltoall",
}
PER_TOKEN = {"calculate_per_token_loss": True}
OVERLAP = {"overlap_grad_reduce": True, "bucket_size": 200}
SHARDED = {"use_distributed_optimizer": True, "overlap_param_gather": True}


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
        return run_megatron(self.ranks, lambda _: work(Cluster(self)))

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
            num_layers=max(2, self.pp * (self.virtual or 1)),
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
        self.setup, self.alone = setup, groups_of_one()
        if setup.own_groups:
            self.groups = self._own_groups(dict(vars(self.alone)))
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


class Job(Megatron):
    def __init__(self, cluster, case, schedule=None, **changes):
        self.cluster, self.case, self.setup = cluster, case, replace(cluster.setup, **changes)
        setup, config, self.masks = self.setup, self.setup.transformer_config(), DrawnMasks()
        self.stages = [
            Stage(config, cluster.groups, self.masks, setup.lengths, setup.blocks, vp_stage)
            for vp_stage in (range(setup.virtual) if setup.virtual else [None])
        ]
        parameters = {n: x for stage in self.stages for n, x in stage.whole_names().items()}
        super().__init__(config, parameters, schedule or global_batch_schedule(case.loss()))
        if setup.own_groups:
            communicator = P2PCommunicator(cluster.groups.pp, config)
            self.keywords = {"pg_collection": cluster.groups, "p2p_communicator": communicator}
        groups = self.keywords.get("pg_collection")
        self.model = [self.wrap(stage, groups, **setup.ddp) for stage in self.stages]
        self.overlap(**setup.ddp)
        config.grad_scale_func = torch.tensor([setup.loss_scale]).mul
        if setup.optimizer is not None:
            self.start_optimizer(setup.optimizer)

    def batches(self, step, replica):
        first = (step * self.setup.dp + replica) * self.setup.microbatches
        numbers = range(first, first + self.setup.microbatches)
        return [make_batch(number, self.setup.lengths, self.setup.dtype) for number in numbers]

    def forward_step(self, data_iterator, model):
        batch = next(data_iterator)
        return model(batch), lambda output: self.case.arguments(*output, batch["ids"])

    def forward_backward(self, **changes):
        return self.run_schedule(
            self.batches(self.steps, self.cluster.groups.dp.rank()),
            changes,
            forward_step_func=self.forward_step,
            seq_length=self.stages[0].packing.seq_length,
            micro_batch_size=ROWS,
        )

    def step(self, **changes):
        """The loss, and each parameter's gradient; or its update, under Megatron's optimizer."""
        results = self.forward_backward(**changes)
        assert len(results) == self.setup.microbatches * self.cluster.is_last
        found = {"loss": torch.cat([r["loss"] for r in results]).mean()} if results else {}
        return found | self.update(self.setup.loss_scale)

    def shard(self, name, whole):
        return shard(self.parameters.get(name), whole, self.cluster.groups.tp)

    def check(self, found, loss=None, tolerance=1e-10):
        """`found`, the results of this job's steps so far, are one process's."""
        for step, expected in enumerate(self.one_process(len(found), loss)):
            for what, x in found[step].items():
                where = f"{self.case}, step {step}, {what}"
                assert_equal(x, self.shard(what, expected[what]), tolerance, where)

    def one_process(self, steps, loss=None, gradients=False):
        """What `step` should have given, in float64 by plain autograd. Rank 0 works it out."""
        groups = self.cluster.groups
        reports = from_every_rank((groups.tp.rank(), groups.cp.rank(), self.masks))
        masks = GivenMasks(reports, self.setup.tp, self.setup.cp)
        with torch.random.fork_rng([]):  # tensor-parallel peers' generators must stay equal
            return from_rank_0(lambda: list(self._dense_steps(steps, masks, loss, gradients)))

    def _dense_steps(self, steps, masks, loss, gradients):
        setup, dense = self.setup, self.case.dense()
        config = setup.transformer_config(split=False)
        model = Stage(config, self.cluster.alone, masks, setup.lengths, setup.blocks)
        optimizer = dense_optimizer(model.parameters(), self.optimizer)
        for step in range(steps):
            batches = [
                batch for replica in range(setup.dp) for batch in self.batches(step, replica)
            ]
            MoEAuxLossAutoScaler.set_loss_scale(torch.tensor([1 / len(batches)]))
            outputs = [model(x | {"a": x["a"].double(), "b": x["b"].double()}) for x in batches]
            if loss:
                value = loss(outputs, batches)
            else:
                value = dense(**whole_batch(self.case, outputs, batches))
            yield dense_update(value, dict(model.named_parameters()), optimizer, None, gradients)


def whole_batch(case, outputs, batches):
    a, b, scales, biases = zip(*outputs, strict=True)
    ids = torch.cat([batch["ids"] for batch in batches])
    return case.arguments(torch.cat(a), torch.cat(b), scales[0], biases[0], ids)


def assert_exact(job, loss=None, tolerance=1e-10, steps=1, **changes):
    """The value and gradients are one process's. `loss(outputs, batches)` is its loss."""
    job.check([job.step(**changes) for _ in range(steps)], loss, tolerance)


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
