"""Runs one of Megatron-Bridge's own loops inside `install`, and a float64 model beside it."""

from tests.nemo.bridge_on_cpu import bridge_on_cpu  # isort: skip

import inspect
import re
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from megatron.bridge.data.base import DatasetProvider
from megatron.bridge.training import config as configs
from megatron.bridge.training import eval as evaluation
from megatron.bridge.training import train as training
from megatron.bridge.training import train_megatron_mimo as mimo_training
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

from mpcl.integrations.megatron import as_embedder, cpu_mode, install
from mpcl.step import patched
from tests.harness.compare import TOLERANCE, assert_equal
from tests.harness.ranks import run_ranks
from tests.layouts.table import CASES, WIDTH

CASE = CASES[3]  # SwAV, whose queue shows a call too many or too few, and a state that was lost
BATCH, ROWS, LENGTH, VOCABULARY = 8, 2, 6, 32
TOKENS = torch.randint(VOCABULARY, (64, LENGTH), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(LENGTH)[None]
MODEL = {
    "num_layers": 2,
    "hidden_size": 8,
    "ffn_hidden_size": 8,
    "num_attention_heads": 2,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "init_method_std": 0.3,
    "pipeline_dtype": torch.float32,
}
embedder = partial(as_embedder, embed_dim=WIDTH, logit_bias=0.0)


@dataclass
class Tokens(DatasetProvider):
    seq_length: int = LENGTH
    rows = tuple(TOKENS)

    def build_datasets(self, _):
        return self.rows, self.rows, None


def arguments(output):
    features, scale, bias = output
    return CASE.arguments(features[::2], features[1::2], scale, bias, None)


def configuration(model, **checkpoint):
    """Three steps, and then a validation."""
    return configs.ConfigContainer(
        model=model,
        train=configs.TrainingConfig(micro_batch_size=ROWS, global_batch_size=BATCH, train_iters=3),
        validation=configs.ValidationConfig(eval_iters=1, eval_interval=100),
        optimizer=configs.OptimizerConfig(lr=0.05, min_lr=0.05, clip_grad=0.0),
        scheduler=configs.SchedulerConfig(start_weight_decay=0.0, end_weight_decay=0.0),
        dataset=Tokens(dataloader_type="single", num_workers=0, pin_memory=False),
        logger=configs.LoggerConfig(log_interval=1),
        tokenizer=configs.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCABULARY),
        checkpoint=configs.CheckpointConfig(**checkpoint),
        dist=configs.DistributedInitConfig(distributed_backend="gloo"),
    )


def whole_names(model):
    """Its parameters, under their names in a model that is neither split nor wrapped."""
    numbers = [x.layer_number - 1 for x in model.modules() if hasattr(x, "self_attention")]

    def renamed(name):
        name = re.sub(r"\bmodule\.", "", name)
        return re.sub(r"(?<=layers\.)\d+", lambda x: str(numbers[int(x[0])]), name)

    return {renamed(name): x for name, x in model.named_parameters()}


def record(ranks, start, installs=True):
    """Runs `start()`; if it `installs`, with one graph kept and the rest replayed.

    Gives each step's and validation's weights, gradients and loss.
    """
    steps = []

    def recording(run, *args, **kwargs):
        model = inspect.signature(run).bind(*args, **kwargs).arguments["model"]
        parameters = whole_names(model[0] if isinstance(model, list) else model)
        weights = {name: x.detach().clone() for name, x in parameters.items()}
        logged, *_ = result = run(*args, **kwargs)
        learning = {} if run.__name__ == "evaluate" else parameters
        gradients = {name: x.main_grad.clone() for name, x in learning.items()}
        steps.append(SimpleNamespace(weights=weights, gradients=gradients, loss=logged.get("loss")))
        return result

    def work(_):
        with ExitStack() as stack:
            for module, name in (
                (training, "train_step"),
                (mimo_training, "train_step_megatron_mimo"),
                (evaluation, "evaluate"),
            ):
                wrapper = partial(recording, getattr(module, name))
                stack.enter_context(patched(module, name, wrapper))
            loss = CASE.loss()
            with bridge_on_cpu(), install(loss, keep=1) if installs else nullcontext():
                start()
        return steps, int(loss.steps)

    *others, (steps, calls) = run_ranks(ranks, work, timeout=90)
    for theirs, _ in others:
        for step, other in zip(steps, theirs, strict=True):
            step.weights |= other.weights
            step.gradients |= other.gradients
    return SimpleNamespace(steps=steps, calls=calls, losses=[float(x.loss) for x in steps])


def assert_exact(run, build, embed, replicas=1):
    """Each step and validation, from the weights that it had. `build` takes a float64 config."""

    def work(_):
        with cpu_mode():
            parallel_state.initialize_model_parallel()
            model_parallel_cuda_manual_seed(0)
            config = TransformerConfig(**MODEL, params_dtype=torch.float64)
            model, dense = build(config).double(), CASE.dense()
            parameters = whole_names(model)
            for number, step in enumerate(run.steps):
                model.zero_grad()
                for name, x in parameters.items():
                    x.data.copy_(step.weights[name])
                tokens = TOKENS.split(BATCH)[number if step.gradients else 0]
                # By data-parallel rank and then by microbatch, as in the queue.
                tokens = tokens.view(-1, replicas, ROWS, LENGTH).transpose(0, 1).flatten(0, 2)
                (value := dense(**arguments(embed(model, tokens)))).backward()
                assert_equal(step.loss.reshape(()), value, TOLERANCE[torch.float32], "loss")
                if step.gradients:
                    found = torch.cat([step.gradients[name].flatten() for name in parameters])
                    expected = torch.cat([x.grad.flatten() for x in parameters.values()])
                    assert_equal(found, expected, TOLERANCE[torch.float32], "gradient")

    assert run.calls == sum(bool(step.gradients) for step in run.steps) == 3
    run_ranks(1, work)
