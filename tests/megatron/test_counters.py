"""Routers count tokens only while grad is on, and balance their experts by those counts."""

import pytest
import torch
from megatron.core.package_info import MINOR
from megatron.core.pipeline_parallel import get_forward_backward_func

from mpcl.integrations.megatron import global_batch_schedule
from mpcl.integrations.megatron.tape import trackers
from mpcl.step import RandomState
from tests.harness.compare import TOLERANCE, assert_equal
from tests.layouts.table import ONCE_CASES
from tests.megatron.job import MOE, RECOMPUTE, Job, Setup
from tests.megatron.test_forwards import Apart

CASE = ONCE_CASES[0]
ROUTER = MOE | {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None}
ROUTERS = {
    "expert bias": ROUTER
    | {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
}
if MINOR >= 21:
    ROUTERS["quantiles"] = ROUTER | {"moe_router_load_balancing_type": "quantile_balancing"}
STEPS = {
    "once=2": (Apart, {}, {"once": 2}),
    "keep=2, recomputed": (Job, RECOMPUTE, {"keep": 2}),
}


def buffers(job):
    return {name: x.clone() for name, x in job.stages[0].named_buffers()}


def recording_counts(job):
    """The buffers as Megatron finds them when it updates the routers, and then zeroes them."""
    found, finalize = {}, job.config.finalize_model_grads_func

    def recorded(*args, **kwargs):
        found.update(buffers(job))
        finalize(*args, **kwargs)

    job.config.finalize_model_grads_func = recorded
    return found


def any_loss(data_iterator, model):
    return model(next(data_iterator)), lambda output: (output[0].sum() + output[1].sum(), {})


def routers_follow_megatrons_own_schedule(cluster, kind, config, options):
    job = kind(cluster, CASE, global_batch_schedule(CASE.loss(), **options), config=config)
    plain = kind(cluster, CASE, get_forward_backward_func(), config=config)
    counts, expected_counts = recording_counts(job), recording_counts(plain)
    for step in range(3):
        for name, x in plain.parameters.items():
            x.data.copy_(job.parameters[name])
        plain.steps, masks = step, RandomState(trackers=trackers())
        plain.forward_backward(forward_step_func=any_loss)
        masks.restore()
        found = job.step()
        assert any(x.any() for x in expected_counts.values())
        for actual, expected in ((counts, expected_counts), (buffers(job), buffers(plain))):
            for name, x in expected.items():
                what = f"step {step + 1}, {name}, {actual[name].tolist()} for {x.tolist()}"
                assert_equal(actual[name], x, TOLERANCE[torch.float32], what)
        if step == 0:  # the one process never updates its routers
            (expected,) = job.one_process(1, getattr(job, "dense", None))
            for name, x in found.items():
                assert_equal(x, expected[name], TOLERANCE[torch.float32], name)


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("step", STEPS)
def test_a_router_counts_each_token_once(router, step):
    kind, config, options = STEPS[step]
    Setup(dp=2, blocks=True, lengths=(4, 4)).run(
        lambda x: routers_follow_megatrons_own_schedule(x, kind, ROUTERS[router] | config, options)
    )
