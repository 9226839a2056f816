"""What `cpu_mode` and `install` replace, and put back."""

import pytest
import torch
from megatron.core import pipeline_parallel
from megatron.core.pipeline_parallel import schedules

import mpcl
from mpcl.integrations.megatron import cpu_mode, install
from tests.harness.compare import assert_equal
from tests.layouts.table import CASES
from tests.megatron.job import Job, Setup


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
