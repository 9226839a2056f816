"""What a pipeline keeps, and what that costs."""

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup
from megatron.core.enums import ModelType
from torch import nn

import mpcl
from mpcl.integrations.megatron import global_batch_schedule, settings
from mpcl.step import patched
from tests.harness.compare import assert_equal
from tests.harness.simulation import duration, most_graphs, recording_work
from tests.layouts.table import CASES
from tests.layouts.towers import failing
from tests.megatron import model
from tests.megatron.job import MOE, RECOMPUTE, Job, Setup

CLIP = CASES[0]


@pytest.mark.parametrize("stages", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_the_simulated_cost_is_the_least_that_an_exact_step_can_have(stages):
    def work(cluster):
        job, orders = Job(cluster, CLIP), []
        for schedule in [job.schedule] * 3 + [global_batch_schedule(CLIP.loss(), keep=0)]:
            job.schedule = schedule
            with recording_work() as order:
                job.step()
            orders.append(order)
        return orders

    first, _, warm, none = zip(*Setup(pp=stages, microbatches=8).run(work), strict=True)
    plain = 3 * (8 + stages - 1)
    in_flight = list(range(stages, 0, -1))
    assert [sum(what == "pass" for what, _ in x) for x in first] == in_flight
    assert list(map(most_graphs, first)) == in_flight
    assert (duration(first), duration(warm)) == (plain + 8 - 1, plain)
    assert duration(none) == plain + 8 + stages - 1


def test_out_of_memory_on_one_stage_is_recovered_from():
    def work(cluster):
        job, found, is_culprit = Job(cluster, CLIP), [], torch.distributed.get_rank() == 2
        for call in (1, 0, 3, 2):
            with failing(job.stages[0].towers[1], call, is_culprit, torch.OutOfMemoryError):
                found.append(job.step())
        job.check(found, tolerance=1e-5)

    Setup(pp=2, dp=2).run(work)


class TwoStages(nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, is_last):
        super().__init__()
        torch.manual_seed(is_last)
        self.config, self.is_last = config, is_last
        self.image, self.text = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, tower, x):
        x = getattr(self, tower)(self.received if self.is_last else x).tanh()
        return {f"{tower}_features": x[0], "logit_scale": 3.0} if self.is_last else x


def test_a_tower_that_is_frozen_on_all_its_stages_runs_once():
    def work(cluster):
        def step(keep):
            config = cluster.setup.transformer_config()
            config.finalize_model_grads_func = None
            stage, runs = TwoStages(config, cluster.is_last).double(), []
            stage.image.register_forward_hook(lambda *_: runs.append(0))
            rows = torch.randn(8, 1, 2, 8, generator=torch.Generator().manual_seed(0)).double()
            global_batch_schedule(mpcl.ClipLoss(), keep=keep)(
                forward_step_func=lambda data, model: (model(*next(data)), None),
                data_iterator=zip(["image"] * 4 + ["text"] * 4, rows, strict=True),
                model=[stage],
                num_microbatches=8,
                seq_length=1,
                micro_batch_size=2,
            )
            return len(runs), stage.text.weight.grad

        runs, expected = step(0)
        assert runs == 8
        for keep in ("auto", "0B"):
            runs, gradient = step(keep)
            assert runs == 4 and torch.equal(gradient, expected)

    Setup(pp=2).run(work)


def test_replicas_whose_routers_communicate_keep_the_same_graphs():
    config = MOE | {"moe_router_load_balancing_type": "global_aux_loss"}

    def work(cluster):
        def step(keep):
            torch.manual_seed(0)
            tensor_parallel.model_parallel_cuda_manual_seed(1)
            return Job(cluster, CLIP, global_batch_schedule(CLIP.loss(), keep=keep)).step()

        expected, found = step("all"), step(["1GiB", "0B"][cluster.groups.dp.rank()])
        for name, x in found.items():
            assert_equal(x, expected[name], 1e-6, name)

    Setup(dp=2, blocks=True, lengths=(4, 4), config=config).run(work)


def test_what_else_makes_replicas_wait_for_each_other():
    wide = Setup(config=MOE | {"expert_tensor_parallel_size": 2}).transformer_config()
    narrow = Setup(config=MOE).transformer_config()
    assert settings.replicas_communicate(wide, []) and not settings.replicas_communicate(narrow, [])
    assert settings.replicas_communicate(narrow, [nn.Module()])  # any wrapper but DDP shards


def test_a_kept_input_may_be_sharded_over_tensor_parallel_ranks(monkeypatch):
    def sharding(self, batch):
        if self.pre_process:
            return forward(self, batch)

        def rest(x):
            self.received = [x]
            return forward(self, batch)[:2]

        return *tensor_parallel.checkpoint(rest, True, self.received[0]), 2.0, 0.0

    def work(cluster):
        def step(keep):
            torch.manual_seed(0)
            tensor_parallel.model_parallel_cuda_manual_seed(1)
            return Job(cluster, CLIP, global_batch_schedule(CLIP.loss(), keep=keep)).step()

        expected = step(0)
        for keep in (1, "auto"):
            assert all(torch.equal(x, expected[name]) for name, x in step(keep).items())

    forward = model.Stage.forward
    monkeypatch.setattr(model.Stage, "forward", sharding)
    Setup(tp=2, pp=2, config=RECOMPUTE | {"distribute_saved_activations": True}).run(work)


def test_aligned_parameter_gathers_are_prefetched():
    ddp = dict.fromkeys(
        ["overlap_grad_reduce", "overlap_param_gather", "use_distributed_optimizer"], True
    )
    ddp |= {"align_param_gather": True, "bucket_size": 100}

    def work(cluster):
        def prefetches(keep):
            job = Job(cluster, CLIP, global_batch_schedule(CLIP.loss(), keep=keep))
            finish, early = _ParamAndGradBucketGroup.finish_param_sync, {}

            def noted(group, **options):
                early.setdefault(group, group.param_gather_dispatched)
                finish(group, **options)

            job.step()
            with patched(_ParamAndGradBucketGroup, "finish_param_sync", noted):
                job.step()
            return sum(early.values()), len(early)

        found, buckets = prefetches(0)
        # Nothing comes before a virtual stage's first bucket.
        assert found >= buckets - 2
        assert prefetches("all") == prefetches("auto") == (found, buckets)
        return found

    optimizer = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    setup = Setup(pp=2, dp=2, virtual=2, dtype=torch.float32, ddp=ddp, optimizer=optimizer)
    assert setup.run(work)[0] > 0  # only the first stage has several buckets
