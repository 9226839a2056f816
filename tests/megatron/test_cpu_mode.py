"""What `cpu_mode` and `install` replace, and put back."""

import sys
import types
import warnings

import pytest
import torch
from megatron.core import pipeline_parallel
from megatron.core.pipeline_parallel import schedules

import mpcl
from mpcl.integrations.megatron import cpu_mode, install
from tests.harness.compare import assert_equal
from tests.layouts.table import CASES
from tests.megatron.job import Job, Setup, assert_exact


def test_cpu_mode_and_install_put_everything_back():
    def state():
        owners = (torch, torch.Tensor, torch.cuda, torch.cuda.random, pipeline_parallel, schedules)
        return [{n: x for n, x in vars(owner).items() if callable(x)} for owner in owners]

    with cpu_mode():  # its first use imports modules
        pass
    before = state()
    with pytest.raises(KeyError), cpu_mode(), install(mpcl.ClipLoss()):
        assert torch.zeros(1, device="cuda").is_cpu and state() != before
        raise KeyError
    assert state() == before


def test_the_current_device_serves_as_an_index():
    with cpu_mode():
        index = torch.cuda.current_device()
        for device in (torch.device("cuda", index), torch.device(f"cuda:{index}")):
            assert isinstance(device, torch.device) and torch.ones(1).to(device).is_cpu
        assert torch.device("meta").type == "meta"


def test_buckets_of_two_dtypes_survive_one_parameter_gather():
    def work(cluster):
        job = Job(cluster, CASES[0])
        job.step()
        (optimizer,), compared = job.optimizer.chained_optimizers, set()
        for x in optimizer.model_param_gbuf_map:
            part = optimizer._get_model_param_range_map(x)["param"]
            main = optimizer._get_main_param_and_optimizer_states(x)["param"]
            assert_equal(x.view(-1)[part.start : part.end], main.to(x.dtype), 0)
            compared.add(x.dtype)
        return compared, [x.detach().float().sum().item() for x in job.parameters.values()]

    sharded = {"use_distributed_optimizer": True}
    setup = Setup(pp=2, dp=2, virtual=2, dtype=torch.bfloat16, ddp=sharded, optimizer=sharded)
    *_, (dtypes, weights), (more_dtypes, replicas_weights) = setup.run(work)
    assert dtypes | more_dtypes == {torch.float32, torch.bfloat16} and weights == replicas_weights


def test_install_reaches_any_importer_under_any_name_and_restores_it():
    def module(name):
        sys.modules[name] = made = types.ModuleType(name)
        exec(
            "from megatron.core.pipeline_parallel import get_forward_backward_func as get",
            vars(made),
        )
        return made

    def work(cluster):
        early, stock = module("a_trainer"), schedules.get_forward_backward_func
        strictly = warnings.catch_warnings(action="error", category=RuntimeWarning)
        with strictly, install(CASES[0].loss()):
            late = module("another_trainer")
            held = late.get
            for importer in (early, late):
                assert_exact(Job(cluster, CASES[0], importer.get()))
        assert early.get is late.get is stock and held() is stock()

        with pytest.warns(RuntimeWarning, match="its schedule never ran"), install(CASES[0].loss()):
            early.get()

    Setup().run(work)
