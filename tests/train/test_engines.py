"""Every engine, on every task, trains as plain PyTorch does on one process in float64."""

import pytest
import torch

from mpcl.losses import reference
from mpcl.train.config_file import load_config
from mpcl.train.data import Dataset
from mpcl.train.loss import labels
from mpcl.train.model import Model
from mpcl.train.pretrained import build_tokenizer
from tests.harness.compare import assert_equal, relative_error
from tests.train.jobs import ENGINES, SHARDED, TINY, losses, train, weights, write_queries

# A step is far smaller than the float32 weight that it is read from, which costs it digits.
STEP_TOLERANCE = 1e-3


def dense_loss(config, arguments):
    if config.task == "swav":
        return reference.swav_loss(arguments["scores"], num_crops=5)
    return getattr(reference, f"{config.loss.name}_loss")(**arguments)


def train_plainly(config):
    """The loss of each step, the initial weights and the final ones."""
    model, adam = Model(config).double(), config.optimizer
    initial = {name: x.clone() for name, x in model.state_dict().items()}
    groups = [
        {"params": [p], "weight_decay": adam.weight_decay * (p.ndim > 1)}
        for p in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(adam.beta1, adam.beta2), eps=adam.eps)
    data = Dataset(config.data, config.task, build_tokenizer(config.model))
    batches = data.training_batches(rows=config.batch.size, rank=0, world_size=1, seed=config.seed)
    values = []
    for step, batch in zip(range(1, config.steps + 1), batches, strict=False):
        value = dense_loss(config, model(batch) | labels(config, batch))
        optimizer.zero_grad()
        value.backward()
        if adam.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), adam.clip)
        for group in optimizer.param_groups:
            group["lr"] = config.learning_rate(step)
        optimizer.step()
        values.append(value.item())
    return values, initial, model.state_dict()


def step_errors(output, overrides):
    values, initial, final = train_plainly(load_config(TINY, overrides))
    trained = weights(output)
    assert trained.keys() == final.keys()
    return values, {
        name: relative_error(trained[name] - initial[name], final[name] - initial[name])
        for name in final
    }


@pytest.mark.parametrize(
    ("engine", "loss", "more"),
    [
        ("megatron", "siglip", ["batch.keep=1", "batch.once=true", *SHARDED]),
        ("megatron", "clip", ["engine.ranks=3", "engine.stages=3", "optimizer.clip=0"]),
        ("megatron", "retrieval", ["engine.ranks=2", "engine.stages=1", "batch.once=true"]),
        ("megatron", "swav", ["batch.keep=all"]),
        ("pipeline", "siglip", ["engine.ranks=3", "engine.stages=3"]),
        ("pipeline", "retrieval", ["optimizer.clip=0"]),
        ("pipeline", "swav", ["batch.keep=1"]),
        ("pipeline", "clip", ["engine.deepspeed={}"]),
        ("zero1", "swav", ["batch.keep=1GiB"]),
        ("zero2", "clip", ["optimizer.clip=0"]),
        ("zero3", "siglip", ["batch.once=true"]),
        ("zero3", "retrieval", ["loss.learn_scale=false"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_engine_matches_plain_training(tmp_path, engine, loss, more):
    overrides = [*ENGINES[engine], f"loss.name={loss}", *more]
    if loss == "retrieval":
        queries = write_queries(tmp_path / "queries.jsonl")
        overrides += [f"data.train={queries}", "data.hard_negatives=2", "data.teacher_scores=true"]
    train(tmp_path, *overrides)
    values, errors = step_errors(tmp_path, overrides)
    assert_equal(losses(tmp_path), values, 1e-5, "losses")
    assert max(errors.values()) < STEP_TOLERANCE, errors


def test_negatives_of_one_microbatch_do_not(tmp_path):
    overrides = [*ENGINES["megatron"], "batch.negatives=microbatch", "loss.name=clip"]
    train(tmp_path, *overrides)
    _, errors = step_errors(tmp_path, overrides)
    assert max(errors.values()) > 100 * STEP_TOLERANCE


@pytest.mark.parametrize("engine", ["megatron", "pipeline", "zero3"])
def test_bfloat16_follows_float32(tmp_path, engine):
    overrides = [*ENGINES[engine], "engine.precision=bf16", "loss.name=clip"]
    train(tmp_path, *overrides)
    values, _, _ = train_plainly(load_config(TINY, overrides))
    assert 1e-5 < relative_error(losses(tmp_path), values) < 4 * torch.finfo(torch.bfloat16).eps
