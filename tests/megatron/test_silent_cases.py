"""Settings that give a wrong gradient in silence: each is right, or refused on every rank."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, rerun_state_machine
from megatron.core.package_info import MINOR
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig

from mpcl import ReplayError
from mpcl.integrations.megatron import (
    finder,
    global_batch_schedule,
    microbatch_loss_func,
    settings,
    tape,
)
from mpcl.losses import reference
from mpcl.step import patched
from tests.harness.compare import assert_equal
from tests.layouts.table import CASES
from tests.megatron.job import MOE, PER_TOKEN, Job, Setup, assert_exact, whole_batch, worst_error

CLIP, SIGLIP, _, SWAV, _ = CASES


def one_pass(cluster, case, loss=None, made="early", **changes):
    """A job under Megatron's own schedule, with `microbatch_loss_func`.

    That is `made` "with the model"; or without it, "early" or "late", after each forward.
    """
    schedule = get_forward_backward_func(cluster.setup.pp, cluster.setup.virtual)
    job, loss = Job(cluster, case, schedule, **changes), loss or case.loss()
    given, two_pass_step = [job.model] * (made == "with the model"), job.forward_step
    early = None if made == "late" else microbatch_loss_func(loss, *given)

    def forward_step(data_iterator, model):
        output, to_arguments = two_pass_step(data_iterator, model)
        loss_func = early or microbatch_loss_func(loss)
        return output, lambda output: loss_func(to_arguments(output))

    job.forward_step = forward_step
    return job


def each_microbatch(outputs, batches):
    losses = [CLIP.dense()(**whole_batch(CLIP, outputs[i::4], batches[i::4])) for i in range(4)]
    return sum(losses) / 4


def test_one_pass_has_one_microbatch_of_each_rank_as_negatives():
    def work(cluster):
        for config in ({}, PER_TOKEN):
            assert_exact(one_pass(cluster, CLIP, config=config), each_microbatch)
        for made in ("with the model", "late"):
            assert_exact(one_pass(cluster, CLIP, made=made), each_microbatch)
        assert worst_error(one_pass(cluster, CLIP)) > 0.1  # it is not the whole batch's

        loss = SWAV.loss(stats=True)
        results = one_pass(cluster, SWAV, loss).forward_backward(forward_only=True)
        assert loss.steps == 0
        assert all(loss.stats and x.keys() == {"loss", *loss.stats} for x in results)
        one_pass(cluster, SWAV, loss).step()
        assert loss.steps == 4 * cluster.is_last

    Setup(pp=2, dp=2).run(work)
    Setup(cp=2, dp=2).run(work)


def test_one_pass_without_parallel_state_takes_the_models_groups_or_asks_for_the_model():
    def work(cluster):
        for made in ("early", "with the model"):
            assert_exact(one_pass(cluster, CLIP, made=made), each_microbatch)
        assert not torch.nn.modules.module._global_forward_pre_hooks
        with pytest.raises(ValueError, match=r"Use microbatch_loss_func\(loss, model\)"):
            one_pass(cluster, CLIP, made="late").step()

        # No Megatron model runs now, and the hook that waits for one must not stay.
        other = torch.nn.Identity()
        assert torch.nn.modules.module._global_forward_pre_hooks
        for _ in range(finder.PATIENCE):
            other(None)
        assert not torch.nn.modules.module._global_forward_pre_hooks

    Setup(dp=2, own_groups=True).run(work)


def test_one_pass_advances_a_losss_state_as_direct_calls_would():
    def work(cluster):
        job, loss, direct = Job(cluster, SWAV), SWAV.loss(), SWAV.loss()
        loss_func, batches = microbatch_loss_func(loss, job.model), job.batches(0, 0)

        def arguments(batch):
            return SWAV.arguments(*job.model[0](batch), batch["ids"])

        for given in map(arguments, batches):
            value, *_ = loss_func(given)
            assert_equal(value, direct(**given), 1e-10)
            value.backward()
            torch.testing.assert_close(loss.state_dict(), direct.state_dict(), rtol=0, atol=0)

        values = [loss_func(arguments(batch))[0] for batch in batches[:2]]
        with pytest.raises(ValueError, match="Run each backward before the next call"):
            sum(values).backward()

    Setup().run(work)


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
        one_pass(cluster, CLIP).forward_backward(forward_only=True)
        for made in ("early", "with the model", "late"):
            with pytest.raises(ValueError, match="Set calculate_per_token_loss=False"):
                one_pass(cluster, CLIP, made=made).step()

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


def configure(config, **changes):
    """After its checks, which ask for a GPU. A name that is no field would test nothing."""
    assert changes.keys() <= {field.name for field in dataclasses.fields(TransformerConfig)}
    vars(config).update(changes)
    return config


@pytest.mark.skipif(MINOR < 21, reason="these settings are new in 0.21")
@pytest.mark.parametrize("name", ["mtp_loss_early_backward", "moe_paged_stash"])
def test_a_setting_under_which_a_dropped_graph_does_harm_is_an_obstacle(name):
    config = Setup().transformer_config()
    assert settings.obstacle_to_keeping(config, []) is None
    assert settings.obstacle_to_keeping(configure(config, **{name: True}), []) == f"{name}=True"


def test_unsupported_settings_are_refused_before_any_data_is_read():
    refusals = [
        ({"cuda_graph_impl": "local"}, 'Set cuda_graph_impl="none"'),
        ({"cuda_graph_impl": "full_iteration"}, 'Set cuda_graph_impl="none"'),
        ({"overlap_moe_expert_parallel_comm": True}, "Set overlap_moe_expert_parallel_comm=False"),
        ({"fp8": "hybrid"}, 'Set fp8_recipe="tensorwise"'),
        (PER_TOKEN | {"finalize_model_grads_func": None}, "Set config.finalize_model_grads_func"),
    ]
    if MINOR < 21:
        refusals += [({"hybrid_context_parallel": True}, "Set hybrid_context_parallel=False")]
    else:
        refusals += [
            ({"dynamic_context_parallel": True}, "Set dynamic_context_parallel=False"),
            ({"gtp_weight_remat_size": 2}, "Leave tensor_parallel_num_weight_shards out"),
            ({"expert_gtp_weight_remat_size": 2}, "Leave expert_tensor_parallel_num_weight_shards"),
        ]

    def work(cluster):
        for changes, remedy in refusals:
            job, data = Job(cluster, CLIP), iter([0])
            configure(job.config, **changes)
            with pytest.raises(ValueError, match=remedy):
                job.step(data_iterator=data)
            assert list(data) == [0]

        job = Job(cluster, SIGLIP, global_batch_schedule(SIGLIP.loss(), once="split"))
        configure(job.config, cuda_graph_impl="transformer_engine")
        with pytest.raises(ValueError, match="Leave `once` out"):
            job.step()

        settings.refuse_unsupported(configure(job.config, fp8="hybrid"), forward_only=True)
        settings.refuse_unsupported(configure(job.config, fp8_recipe="tensorwise"), False)

    Setup(pp=2).run(work)
    with pytest.raises(ValueError, match='Use the default, grad_reduction="mean"'):
        global_batch_schedule(CLIP.loss(grad_reduction="sum"))


def test_replicas_that_start_apart_or_would_never_be_reduced_are_refused_on_every_rank():
    def work(cluster):
        job = Job(cluster, CLIP)
        with (
            patched(job.config, "finalize_model_grads_func", None),
            pytest.raises(ValueError, match="only its own share of the gradient"),
        ):
            job.step()

        scales = [x for name, x in job.parameters.items() if name.endswith("log_scale")]
        for axis in (cluster.groups.dp, cluster.groups.cp):
            for scale in scales:
                scale.data += axis.rank()
            with pytest.raises(ValueError, match=r"different values of \S*log_scale\. Build"):
                job.step()
            job.model[0].broadcast_params()
        assert_exact(job)

    Setup(pp=2, dp=2, cp=2).run(work)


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
        job = Job(cluster, CLIP, microbatches=33)
        job.model = [job.wrap(*job.stages, grad_reduce_in_fp32=False)]
        with pytest.raises(ValueError, match=r"33 microbatches in bfloat16.*grad_reduce_in_fp32"):
            job.step()

    Setup(dtype=torch.bfloat16).run(work)
