"""`install` reaches a loop however it looks its schedule up, or stops it at its first step."""

import sys
import types
import warnings

import pytest
from megatron.core.pipeline_parallel import schedules

from mpcl.integrations.megatron import global_batch_schedule, install
from tests.layouts.table import CASES
from tests.megatron.job import Job, Setup, assert_exact

LAYOUTS = {
    "forward_backward_no_pipelining": Setup(microbatches=2),
    "forward_backward_pipelining_without_interleaving": Setup(microbatches=2, pp=2),
    "forward_backward_pipelining_with_interleaving": Setup(microbatches=2, pp=2, virtual=2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_loop_gets_the_whole_batch_or_raises_at_its_first_step(name):
    def module(title):
        sys.modules[title] = made = types.ModuleType(title)
        names = f"get_forward_backward_func as get, {name} as run"
        exec(f"from megatron.core.pipeline_parallel.schedules import {names}", vars(made))
        return made

    def work(cluster):
        early, stock = module("a_trainer"), schedules.get_forward_backward_func
        stale = Job(cluster, CASES[0], early.run)
        strictly = warnings.catch_warnings(action="error", category=RuntimeWarning)
        with strictly, install(CASES[0].loss()):
            with pytest.raises(RuntimeError, match="got that schedule before the block"):
                stale.step()
            late = module("another_trainer")
            held = late.get
            for schedule in (early.get(), early.run, late.get(), late.run):
                assert_exact(Job(cluster, CASES[0], schedule))
            assert_exact(Job(cluster, CASES[1], global_batch_schedule(CASES[1].loss())))
            with install(CASES[2].loss()):
                assert_exact(Job(cluster, CASES[2], early.run))
        assert early.get is late.get is stock and held() is stock()
        assert early.run is late.run is stale.schedule is stock()

        with pytest.warns(RuntimeWarning, match="its schedule never ran"), install(CASES[0].loss()):
            early.get()

    LAYOUTS[name].run(work)
