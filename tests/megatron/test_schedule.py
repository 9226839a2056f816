"""What `global_batch_schedule` promises beyond the layout test."""

import gc
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from mpcl.integrations.megatron import global_batch_schedule
from mpcl.losses import reference
from tests.harness.compare import assert_equal
from tests.layouts.table import CASES
from tests.megatron.job import Job, Setup, assert_exact, whole_batch
from tests.megatron.model import ROWS

CLIP, SIGLIP, _, SWAV, _ = CASES
PP2_DP2 = Setup(pp=2, dp=2)


@dataclass
class Pixels:
    values: torch.Tensor


def test_the_data_is_read_once_and_may_be_drawn_reused_and_changed():
    def work(cluster):
        job, reads = Job(cluster, CLIP), []

        def loader():
            reused = torch.empty(4, ROWS, 3, dtype=torch.float64)
            for batch in [*job.batches(0, cluster.groups.dp.rank()), None]:
                reads.append(torch.rand(()))  # as an augmentation would
                yield batch | {"a": Pixels(reused.copy_(2 * batch["a"]))}

        def forward_step(data_iterator, model):
            batch = next(data_iterator)
            ids, batch["a"] = batch.pop("ids"), batch["a"].values.div_(2)
            return model(batch), lambda output: CLIP.arguments(*output, ids)

        assert_exact(job, data_iterator=loader(), forward_step_func=forward_step)
        assert len(reads) == 4

    PP2_DP2.run(work)


def test_generators_and_buffers_advance_as_in_one_pass():
    def work(cluster):
        job = Job(cluster, CLIP)
        norm = job.stages[0].norm = torch.nn.BatchNorm1d(3, affine=False, dtype=torch.float64)
        tracker = get_cuda_rng_tracker()

        def forward_step(data_iterator, model):
            batch = next(data_iterator)
            norm(batch["a"][0])
            return job.forward_step(iter([batch]), model)

        def states():
            return torch.stack([torch.get_rng_state(), *tracker.get_states().values()])

        start, tracked = torch.get_rng_state(), tracker.get_states()
        job.forward_backward(forward_only=True)
        after_one_pass = states()
        assert not torch.equal(after_one_pass[0], start)
        torch.set_rng_state(start)
        tracker.set_states(tracked)
        job.forward_backward(forward_step_func=forward_step)
        assert torch.equal(states(), after_one_pass)
        assert norm.num_batches_tracked == 4

    Setup(pp=2).run(work)


@pytest.mark.parametrize("virtual", [None, 2])
def test_a_step_leaves_no_tensor_for_the_garbage_collector(virtual):
    """Megatron-LM can turn the collector off."""

    def count_tensors():
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    def work(cluster):
        job, counts = Job(cluster, CLIP), []
        gc.freeze()
        gc.disable()
        for _ in range(3):
            job.step()
            job.masks.clear()
            counts.append(count_tensors())
        assert counts[1] == counts[2]

    Setup(pp=2, virtual=virtual, ddp={"overlap_grad_reduce": True}).run(work)


def test_middle_stages_need_no_iterator():
    def work(cluster):
        job = Job(cluster, CLIP)
        if cluster.groups.pp.rank() in (0, 3):
            return assert_exact(job)
        numbers = iter(2 * [0, 1, 2, 3])

        def forward_step(data_iterator, model):
            assert data_iterator is None
            return model({"number": next(numbers)}), None

        assert_exact(job, data_iterator=None, forward_step_func=forward_step)

    Setup(pp=4).run(work)


def test_variable_lengths_and_partial_checkpointing_pass_through():
    def work(cluster):
        job, flags = Job(cluster, CLIP, global_batch_schedule(CLIP.loss(), keep=0)), []

        def forward_step(data_iterator, model, checkpoint_activations):
            flags.append(checkpoint_activations)
            return job.forward_step(data_iterator, model)

        assert_exact(job, forward_step_func=forward_step, seq_length=1)
        assert flags == 2 * ([False] * 4 if cluster.is_last else [False, True] * 2)

    config = {
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # the default refuses variable lengths
        "num_microbatches_with_partial_activation_checkpoints": 1,
    }
    Setup(pp=2, config=config).run(work)


def test_evaluation_gives_the_loss_and_its_stats_and_changes_nothing():
    def work(cluster):
        loss = SWAV.loss(stats=True)
        job = Job(cluster, SWAV, global_batch_schedule(loss))
        results = job.forward_backward(forward_only=True)
        (expected,) = job.one_process(1)
        assert all(x.grad is None and not x.main_grad.any() for x in job.parameters.values())
        assert loss.training and loss.steps == 0 and loss.queued_rows == 0
        assert len(results) == 4 * cluster.is_last
        for result in results:
            assert loss.stats and result.keys() == {"loss", *loss.stats}
            assert all(x.shape == (1,) and not x.requires_grad for x in result.values())
            assert_equal(result["loss"][0], expected["loss"], 1e-10)
            result["loss"].zero_()  # as a training loop's all-reduce would
        job.step()
        assert loss.steps == cluster.is_last

    PP2_DP2.run(work)


@pytest.mark.parametrize(
    ("setup", "is_split"),
    [(PP2_DP2, False), (Setup(cp=2, dp=2), True), (Setup(cp=2), False)],
    ids=["PP2×DP2", "CP2×DP2, each rank's own tokens", "CP2, all tokens on both"],
)
def test_a_microbatch_loss_is_averaged_over_all_tokens(setup, is_split):
    def captioning(output, batch, shard=slice(None)):
        real = batch["mask"][:, shard]
        return (output[1][:, :1] * batch["b"][shard, :, 0].T * real).square().sum(), real.sum()

    def dense(outputs, batches):
        sums, counts = zip(*map(captioning, outputs, batches), strict=True)
        return SIGLIP.dense()(**whole_batch(SIGLIP, outputs, batches)) + sum(sums) / sum(counts)

    def work(cluster):
        first = 4 * cluster.groups.cp.rank()
        shard = slice(first, first + 4) if is_split else slice(None)

        def forward_step(data_iterator, model):
            batch = next(data_iterator)
            return (
                model(batch),
                lambda output: (
                    SIGLIP.arguments(*output, batch["ids"])
                    | {"microbatch_loss": captioning(output, batch, shard)}
                ),
            )

        for per_token in (False, True):
            job = Job(cluster, SIGLIP, config={"calculate_per_token_loss": per_token})
            assert_exact(job, dense, forward_step_func=forward_step)

    setup.run(work)


def test_a_plain_callable_gets_a_list_for_each_argument():
    def siglip(a, b, scales, biases):
        return reference.siglip_loss(torch.cat(a), torch.cat(b), scales[0], biases[-1])

    def work(cluster):
        assert_exact(
            Job(cluster, SIGLIP, global_batch_schedule(siglip)),
            lambda outputs, _: siglip(*zip(*outputs, strict=True)),
            forward_step_func=lambda data, model: (model(next(data)), lambda output: output),
        )

    Setup(pp=2).run(work)


def test_non_loss_data_is_collected_as_without_mpcl():
    def forward_step(data_iterator, model):
        return model(next(data_iterator)), lambda output, non_loss_data: output[0]

    def work(cluster):
        found = []
        for schedule in (None, get_forward_backward_func()):
            job = Job(cluster, CLIP, schedule)
            job.model[0].eval()
            options = {"forward_only": True, "collect_non_loss_data": True}
            found.append(torch.cat(job.forward_backward(forward_step_func=forward_step, **options)))
        assert found[0].shape == (4 * ROWS, 6) and torch.equal(*found)

    Setup().run(work)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_under_megatrons_optimizer_and_loss_scaler(dtype):
    def work(cluster):
        job = Job(cluster, SIGLIP)
        job.forward_backward(force_all_reduce=True)  # every rank then has the whole gradient
        scale = job.optimizer.get_loss_scale()
        (expected,) = job.one_process(1, gradients=True)
        names = list(job.parameters)
        found = torch.cat([job.parameters[name].main_grad.flatten() / scale for name in names])
        whole = torch.cat([expected[name].flatten() for name in names])
        # Each of the model's dozen layers rounds once.
        assert_equal(found, whole, 12 * torch.finfo(dtype).eps)
        if cluster.is_last:
            for name in ("head.logits.log_scale", "head.logits.bias"):
                assert job.parameters[name].dtype == torch.float32
                gradient = job.parameters[name].main_grad / scale
                assert_equal(gradient, expected[name], 12 * torch.finfo(dtype).eps, name)
        assert job.optimizer.step()[0]
        if dtype == torch.float16:
            batches = job.batches(0, cluster.groups.dp.rank())
            batches[1]["a"] *= torch.inf if dist.get_rank() == 0 else 1
            job.forward_backward(data_iterator=iter(batches))
            assert not job.optimizer.step()[0]
            assert job.optimizer.get_loss_scale() == scale / 2

    scaler = {"initial_loss_scale": 1024.0, "hysteresis": 1}
    sharded = {"use_distributed_optimizer": dtype == torch.bfloat16}
    Setup(pp=2, dp=2, dtype=dtype, ddp=sharded, optimizer=scaler | sharded).run(work)
