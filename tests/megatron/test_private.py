"""The names that mpcl takes from megatron-core, against the version that is installed."""

import dataclasses
import re
from importlib import import_module, metadata

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.package_info import MINOR
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

from mpcl.integrations.megatron import (
    ContrastiveHead,
    cpu_mode,
    install,
    mixed_dtype_optimizer,
    private,
    settings,
)
from mpcl.step import patched
from tests.layouts.table import CASES
from tests.megatron.conftest import HAS_PRETRAIN
from tests.megatron.job import MOE, Job, Setup
from tests.megatron.test_silent_cases import one_pass

BUILD = "_build_optimizer_group_ranges"
VERSION = re.escape(f"megatron-core {metadata.version('megatron-core')}")


def test_the_table_of_fields_is_this_versions():
    fields = {field.name for field in dataclasses.fields(TransformerConfig)}
    old, new = private.ONLY_IN_0_16, private.ONLY_IN_0_21
    own, others = (old, new) if MINOR < 21 else (new, old)
    assert fields >= {*private.FIELDS.split(), *own} and not fields & others.keys()

    config = Setup().transformer_config()
    for name, neutral in (own | others).items():
        # The count of streams means nothing until they are switched on.
        assert private.setting(config, name) == neutral or name == "mhc_num_residual_streams"


def test_a_missing_name_is_refused_with_the_version(monkeypatch):
    config = Setup().transformer_config()
    name = "hybrid_context_parallel" if MINOR < 21 else "dynamic_context_parallel"
    delattr(config, name)
    monkeypatch.delattr(next(x for x in TransformerConfig.__mro__ if name in vars(x)), name)
    with pytest.raises(ImportError, match=f"{VERSION}, whose TransformerConfig has no {name}"):
        settings.refuse_unsupported(config, forward_only=False)

    monkeypatch.delattr(parallel_state, "get_nccl_options")
    with pytest.raises(ImportError, match=f"{VERSION}.* has no get_nccl_options"), cpu_mode():
        pass
    assert torch.cuda.Stream.__module__.startswith("torch")


def test_the_globals_exist_and_a_replay_can_leave_moes_logs_alone():
    def logs():
        entries = moe_utils.get_moe_layer_wise_logging_tracker()
        return {name: entry["values"].tolist() for name, entry in entries.items()}

    def work(cluster):
        assert private.rng_tracker() is get_cuda_rng_tracker()
        if HAS_PRETRAIN:
            import_module("megatron.training.training")
        assert len(private.counters(None)) == 6 * HAS_PRETRAIN
        assert private.run_config() is None and private.rerun_machine() is None

        job = Job(cluster, CASES[0])
        (model,), (batch, *_) = job.model, job.batches(0, 0)
        model(batch)
        first = logs()
        assert len(first) == 2 and all(any(values) for values in first.values())
        with private.not_logging_moe():
            model(batch)
        assert logs() == first
        model(batch)
        assert logs() != first

    Setup(blocks=True, lengths=(4, 4), config=MOE).run(work)


@pytest.mark.filterwarnings("ignore:the block of mpcl's install")
def test_the_optimizer_is_patched_only_within_a_block():
    stock = vars(DistributedOptimizer)[BUILD]
    ContrastiveHead(Setup().transformer_config(), [8])
    for block in (mixed_dtype_optimizer(), cpu_mode(), install(CASES[0].loss())):
        assert vars(DistributedOptimizer)[BUILD] is stock
        with block:
            assert (vars(DistributedOptimizer)[BUILD] is not stock) == (MINOR < 21)
    assert vars(DistributedOptimizer)[BUILD] is stock


@pytest.mark.skipif(MINOR >= 21, reason="its optimizer needs no repair")
def test_an_optimizer_that_could_not_save_the_head_is_refused_at_the_first_step():
    stock = vars(DistributedOptimizer)[BUILD]

    def work(cluster):
        with patched(DistributedOptimizer, BUILD, stock):  # as it is outside cpu_mode
            with mixed_dtype_optimizer():
                one_pass(cluster, CASES[0]).step()
            one_pass(cluster, CASES[0], dtype=torch.float32).step()
            one_pass(cluster, CASES[0], ddp={}, optimizer={}).step()
            job = one_pass(cluster, CASES[0])
        with pytest.raises(ValueError, match=r"inside `with .*mixed_dtype_optimizer"):
            job.step()

    sharded = {"use_distributed_optimizer": True}
    Setup(dp=2, microbatches=1, dtype=torch.bfloat16, ddp=sharded, optimizer=sharded).run(work)
