"""`install` under Megatron-LM's own argument parser, `train_step` and `evaluate`."""

import sys

import megatron.core.tokenizers.text  # noqa: F401 (or each rank would import transformers)
import pytest
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import training
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron.training.initialize import initialize_megatron

from mpcl.integrations.megatron import install
from tests.harness.compare import assert_equal
from tests.harness.engines.megatron import LR
from tests.layouts.table import CASES
from tests.megatron.job import Job, Setup
from tests.megatron.model import HIDDEN, ROWS


def start_megatron_lm(job):
    setup, length = job.setup, job.stages[0].packing.seq_length
    options = {
        "num-layers": job.config.num_layers,
        "hidden-size": HIDDEN,
        "num-attention-heads": 2,
        "seq-length": length,
        "max-position-embeddings": length,
        "micro-batch-size": ROWS,
        "global-batch-size": ROWS * setup.microbatches * setup.dp,
        "pipeline-model-parallel-size": setup.pp,
        "train-iters": 2,
        "eval-iters": 1,
        "eval-interval": 2,
        "lr": LR,
        "lr-decay-style": "constant",
        "weight-decay": 0,
        "tokenizer-type": "NullTokenizer",
        "vocab-size": 8,
        "transformer-impl": "local",
        "distributed-backend": "gloo",
    }
    sys.argv = ["pretrain", *(f"--{name}={value}" for name, value in options.items())]
    sys.argv += ["--no-gradient-accumulation-fusion", "--no-persist-layer-norm", "--no-rope-fusion"]
    config = pretrain_cfg_container_from_args(parse_and_validate_args())
    set_run_config(config)
    initialize_megatron(allow_no_cuda=True, skip_mpu_initialization=True, training=True)
    return config


@pytest.mark.parametrize("virtual", [None, 2])
def test_install_makes_megatron_lm_train_on_the_whole_batch(virtual):
    def work(cluster):
        case, found = CASES[3], []  # SwAV, whose queue would show a call too many or too few
        job, loss = Job(cluster, case), case.loss(stats=True)
        start_megatron_lm(job)
        scheduler = training.get_optimizer_param_scheduler(job.optimizer)
        batches = [x for step in range(3) for x in job.batches(step, cluster.groups.dp.rank())]
        data = [RerunDataIterator(iter(batches)) for _ in job.model]

        with install(loss):
            schedule = training.get_forward_backward_func(schedule_pg_collection=None)  # as train()
            for step in range(2):
                before = job.weights()
                logged, skipped, *_ = training.train_step(
                    job.forward_step, data, job.model, job.optimizer, scheduler, job.config,
                    schedule, step,
                )  # fmt: skip
                assert not skipped and bool(logged) == cluster.is_last
                assert logged.keys() >= loss.stats.keys()
                found.append({name: x - before[name] for name, x in job.weights().items()})
                found[-1] |= {"loss": logged["loss"]} if logged else {}
            evaluated, *_ = training.evaluate(job.forward_step, data, job.model, None, job.config)
        assert training.get_forward_backward_func is get_forward_backward_func
        assert loss.steps == 2 * cluster.is_last

        *expected, third = job.one_process(3)
        for actual, wanted in zip(found, expected, strict=True):
            for what, x in actual.items():
                assert_equal(x, wanted[what], 1e-5, what)
        if cluster.is_last:
            assert_equal(evaluated["loss"], third["loss"], 1e-5)

    Setup(pp=2, dp=2, virtual=virtual, dtype=torch.float32, optimizer={}).run(work)
