"""Settings that give a wrong gradient in silence: each is right, or refused on every rank."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, rerun_state_machine
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.package_info import MINOR
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from mpcl import ReplayError
from mpcl.integrations.megatron import (
    global_batch_schedule,
    microbatch_loss_func,
    settings,
    tape,
)
from mpcl.losses import reference
from mpcl.step import patched
from tests.harness.compare import assert_equal
from tests.layouts.megatron_engine import MOE, PER_TOKEN
from tests.layouts.table import CASES
from tests.megatron.job import Job, Setup, assert_exact, whole_batch, worst_error

CLIP, SIGLIP, _, SWAV, _ = CASES


def one_pass(cluster, case, loss=None, **changes):
    """A job under Megatron's own schedule, with `microbatch_loss_func`."""
    job = Job(cluster, case, get_forward_backward_func(), **changes)
    loss_func, two_pass_step = microbatch_loss_func(loss or case.loss()), job.forward_step

    def forward_step(data_iterator, model):
        output, to_arguments = two_pass_step(data_iterator, model)
        return output, lambda output: loss_func(to_arguments(output))

    job.forward_step = forward_step
    return job


def test_one_pass_has_one_microbatch_of_each_rank_as_negatives():
    def dense(outputs, batches):
        losses = [CLIP.dense()(**whole_batch(CLIP, outputs[i::4], batches[i::4])) for i in range(4)]
        return sum(losses) / 4

    def work(cluster):
        for config in ({}, PER_TOKEN):
            assert_exact(one_pass(cluster, CLIP, config=config), dense)
        assert worst_error(one_pass(cluster, CLIP)) > 0.1  # it is not the whole batch's

        loss = SWAV.loss(stats=True)
        results = one_pass(cluster, SWAV, loss).forward_backward(forward_only=True)
        assert loss.steps == 0
        assert all(loss.stats and x.keys() == {"loss", *loss.stats} for x in results)

    Setup(pp=2, dp=2).run(work)
    Setup(cp=2, dp=2).run(work)


def test_two_stages_with_virtual_stages_do_not_swap_messages():
    def work(cluster):
        job = Job(cluster, CLIP)
        assert_exact(job)
        assert job.config.batch_p2p_comm
        with patched(settings, "swaps_messages", lambda _: False):
            job = Job(cluster, CLIP, global_batch_schedule(CLIP.loss(), replay_tolerance=None))
            assert (worst_error(job) > 0.01) == (MINOR < 21)
        if MINOR < 21:
            job = one_pass(cluster, CLIP)
            with pytest.raises((ValueError, RuntimeError)) as caught:
                job.step()
            # Only the last stage runs a loss_func. The first fails when that process exits.
            assert not cluster.is_last or "Set batch_p2p_comm=False" in str(caught.value)

    Setup(pp=2, virtual=2).run(work)


def test_the_trackers_state_is_needed_for_the_replay():
    def work(cluster):
        with patched(tape, "trackers", list):
            with pytest.raises(ReplayError):
                Job(cluster, CLIP).step()
            unchecked = global_batch_schedule(CLIP.loss(), replay_tolerance=None)
            assert worst_error(Job(cluster, CLIP, unchecked)) > 0.01

    Setup(tp=2).run(work)


def test_per_token_loss_with_other_numbers_of_microbatches_on_each_rank():
    def work(cluster):
        job, replica = Job(cluster, CLIP), cluster.groups.dp.rank()
        batches = job.batches(0, 0) + job.batches(0, 1)
        own = batches[3:] if replica else batches[:3]
        job.forward_backward(data_iterator=iter(own), num_microbatches=len(own))
        (expected,) = job.one_process(1)
        for name, x in job.parameters.items():
            torch.testing.assert_close(x.main_grad, expected[name], rtol=1e-10, atol=1e-13)

    for config in ({}, PER_TOKEN):
        Setup(dp=2, config=config).run(work)


def test_moe_under_per_token_loss_needs_the_routers_token_count():
    def work(cluster):
        # Each tower has its own routers, which see half of the packed sequence.
        job = Job(cluster, CLIP)
        assert_exact(job, seq_length=4)
        with pytest.raises(ValueError, match="= 16 tokens, and one saw 8"):
            job.step()
        with patched(settings, "weighs_by_tokens", lambda _: False):
            assert worst_error(Job(cluster, CLIP)) > 0.1
        with pytest.raises(ValueError, match="Set calculate_per_token_loss=False"):
            one_pass(cluster, CLIP).step()

    Setup(dp=2, blocks=True, microbatches=2, lengths=(4, 4), config=MOE | PER_TOKEN).run(work)


def test_a_group_with_model_parallel_peers_is_refused():
    def work(cluster):
        groups = (
            dist.group.WORLD,
            parallel_state.get_tensor_model_parallel_group,
            parallel_state.get_pipeline_model_parallel_group,
            parallel_state.get_data_parallel_group(with_context_parallel=True),
        )
        for group in groups:
            with pytest.raises(ValueError, match="outside the data-parallel group of rank"):
                Job(cluster, CLIP, global_batch_schedule(CLIP.loss(group=group))).step()
        loss = CLIP.loss(group=parallel_state.get_data_parallel_group)
        assert_exact(Job(cluster, CLIP, global_batch_schedule(loss), microbatches=1))

    Setup(tp=2, cp=2, pp=2).run(work)


def test_unsupported_settings_are_refused_before_any_data_is_read():
    refusals = [
        ({"cuda_graph_impl": "local"}, 'Set cuda_graph_impl="none"'),
        ({"cuda_graph_impl": "full_iteration"}, 'Set cuda_graph_impl="none"'),
        ({"overlap_moe_expert_parallel_comm": True}, "Set overlap_moe_expert_parallel_comm=False"),
        ({"hybrid_context_parallel": True}, "Set hybrid_context_parallel=False"),
        ({"gtp_weight_remat_size": 2}, "Set gtp_weight_remat_size=1"),
        (PER_TOKEN | {"finalize_model_grads_func": None}, "Set config.finalize_model_grads_func"),
    ]

    def work(cluster):
        for changes, remedy in refusals:
            job, data = Job(cluster, CLIP), iter([0])
            vars(job.config).update(changes)
            with pytest.raises(ValueError, match=remedy):
                job.step(data_iterator=data)
            assert list(data) == [0]

    Setup(pp=2).run(work)
    with pytest.raises(ValueError, match='Use the default, grad_reduction="mean"'):
        global_batch_schedule(CLIP.loss(grad_reduction="sum"))


def test_a_temperature_outside_the_model_is_refused():
    def work(cluster):
        scale = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        schedule = global_batch_schedule(lambda **x: scale * sum(x["image_features"]).sum())
        with pytest.raises(ValueError, match="Make it part of the model"):
            Job(cluster, CLIP, schedule).step()

    Setup(pp=2).run(work)


def test_a_callables_float16_gradients_take_the_loss_scale():
    def faint(a, b, *_):
        return 1e-7 * reference.clip_loss(torch.cat(a).double(), torch.cat(b).double(), 1.0)

    def work(cluster):
        job = Job(cluster, CLIP, global_batch_schedule(faint), loss_scale=65536.0)

        def forward_step(data_iterator, model):
            return model(next(data_iterator)), lambda output: [x.half() for x in output]

        found = job.step(forward_step_func=forward_step)
        (expected,) = job.one_process(1, lambda outputs, _: faint(*zip(*outputs, strict=True)))
        for name in (name for name in job.parameters if "logits" not in name):
            assert_equal(found[name], expected[name], 4 * 2**-11, name)

    Setup().run(work)


def test_a_step_that_megatron_runs_again_leaves_swavs_state_as_one_run_would():
    def work(cluster):
        tracker = get_cuda_rng_tracker()
        rerun_state_machine.initialize_rerun_state_machine(
            state_save_func=tracker.get_states,  # as Megatron's `pretrain` sets it up
            state_restore_func=tracker.set_states,
            mode=rerun_state_machine.RerunMode.REPORT_DETERMINISM_STATS,
        )
        machine, loss = rerun_state_machine.get_rerun_state_machine(), SWAV.loss()
        job, values = Job(cluster, SWAV, global_batch_schedule(loss)), []
        batches = [batch for step in range(3) for batch in job.batches(step, 0)]
        data = rerun_state_machine.RerunDataIterator(iter(batches))
        for _ in range(3):
            while machine.should_run_forward_backward(data):
                values.append(job.forward_backward(data_iterator=data)[0]["loss"])
                machine.rerun_requested = True  # as `validate_result` does in this mode
        assert loss.steps == 3 and len(values) == 6 and values[::2] == values[1::2]

    Setup().run(work)


def test_too_many_terms_for_bfloat16_sums_are_refused():
    def work(cluster):
        job = Job(cluster, CLIP, microbatches=257)
        job.model = [
            DistributedDataParallel(job.config, DistributedDataParallelConfig(), *job.stages)
        ]
        with pytest.raises(ValueError, match=r"257 microbatches in bfloat16.*grad_reduce_in_fp32"):
            job.step()

    Setup(dtype=torch.bfloat16).run(work)
