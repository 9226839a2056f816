import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mpcl
from mpcl.comm import metered
from mpcl.losses import reference
from tests.harness.batches import Batch, make_batch
from tests.harness.compare import assert_equal
from tests.harness.ranks import run_ranks

CROPS = {"num_crops": 3, "crops_for_assign": (2, 0)}
SETTINGS = CROPS | {"hard_assignment_steps": 2, "queue_length": 11, "queue_start_step": 1}
# Short of the queue, filling it, empty, and longer than it.
SPLITS = [[2, 1, 1], [0, 3, 1], [1, 2, 2], [4, 0, 1], [0, 0, 0], [5, 6, 2], [1, 1, 1]]
STORED = Path(__file__).with_name("swav-state-format-1.pt")


def inputs_at(step):
    """Embeddings [crops, rows, width], and two heads of prototypes that change with the step."""
    generator = torch.Generator().manual_seed(step)
    shapes = [(3, sum(SPLITS[step]), 4), (5, 4), (7, 4)]
    embeddings, *prototypes = (
        F.normalize(torch.randn(shape, generator=generator, dtype=torch.float64), dim=-1)
        for shape in shapes
    )
    return embeddings, prototypes


def dense_steps():
    queue, results = torch.zeros(2, 0, 4, dtype=torch.float64), []
    for step in range(len(SPLITS)):
        embeddings, prototypes = inputs_at(step)
        rows = embeddings.requires_grad_().flatten(0, 1)
        value = sum(
            reference.swav_loss(rows @ p.T, **CROPS, hard=step < 2, queue_scores=queue @ p.T) / 2
            for p in prototypes
        )
        results.append((value.detach(), *torch.autograd.grad(value, embeddings)))
        if step >= 1:
            queue = torch.cat([queue, embeddings.detach()[[2, 0]]], 1)[:, -11:]
    return results, queue


def run_step(loss, step, rank=0, size=1):
    embeddings, prototypes = inputs_at(step)
    split = SPLITS[step] if size > 1 else [sum(SPLITS[step])]
    own = embeddings.split(split, 1)[rank].requires_grad_()
    rows = own.flatten(0, 1)
    value = loss([rows @ p.T for p in prototypes], embeddings=rows, prototypes=prototypes)
    expected, gradient = dense_steps()[0][step]
    assert_equal(value, expected, 1e-10, f"step {step}")
    assert_equal(*torch.autograd.grad(value, own), size * gradient.split(split, 1)[rank], 1e-10)


@pytest.mark.parametrize("size", [1, 3])
def test_heads_queue_and_hard_steps_in_any_layout(size):
    def work(rank):
        loss = mpcl.SwAVLoss(**SETTINGS)
        for step in range(len(SPLITS)):
            run_step(loss, step, rank, size)
        return loss.state_dict()

    for state in run_ranks(size, work):
        assert torch.equal(state["queue"], dense_steps()[1])
        assert (state["steps"], state["queued_rows"]) == (len(SPLITS), 11)


def test_the_stored_format_opens_and_resumes_at_another_world_size():
    def work(rank):
        loss = mpcl.SwAVLoss(**SETTINGS)
        loss.load_state_dict(torch.load(STORED))
        for step in range(3, len(SPLITS)):
            run_step(loss, step, rank, 3)

    run_ranks(3, work)


def test_state_survives_a_checkpoint_at_every_step(tmp_path):
    torch.save(mpcl.SwAVLoss(**SETTINGS).state_dict(), tmp_path / "state")
    for step in range(len(SPLITS)):
        loss = mpcl.SwAVLoss(**SETTINGS)
        loss.load_state_dict(torch.load(tmp_path / "state"))
        run_step(loss, step)
        torch.save(loss.state_dict(), tmp_path / "state")


def test_state_survives_a_loader_that_works_in_place(tmp_path):
    def work(rank):
        dcp.save(torch.load(STORED), checkpoint_id=tmp_path)
        loss = mpcl.SwAVLoss(**SETTINGS).double()
        loss.allocate_queue(4)
        dcp.load(loss.state_dict(), checkpoint_id=tmp_path)
        run_step(loss, 3)

    run_ranks(1, work)


def test_a_wider_side_input_on_one_rank_leaves_the_dtype_alone():
    def work(rank):
        batch = make_batch("swav_loss", [2, 3], given=["queue_scores"])
        arguments = batch.local(rank, torch.float32)
        if rank:
            arguments["queue_scores"] = arguments["queue_scores"].double()
        assert batch.call(arguments).dtype == torch.float32

    run_ranks(2, work)


def test_state_that_does_not_fit_is_refused():
    state = torch.load(STORED)
    with pytest.raises(ValueError, match="queue_length=11"):
        mpcl.SwAVLoss(**SETTINGS | {"queue_length": 5}).load_state_dict(state)
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        mpcl.SwAVLoss(**SETTINGS).load_state_dict(state | {"format_version": torch.tensor(2)})


def test_state_stands_still_in_eval_and_on_a_non_finite_loss():
    loss = mpcl.SwAVLoss(**SETTINGS)
    loss.load_state_dict(torch.load(STORED))
    before = copy.deepcopy(loss.state_dict())
    run_step(loss.eval(), 3)
    embeddings, prototypes = inputs_at(3)
    rows = embeddings.flatten(0, 1)
    scores = [rows @ p.T for p in prototypes]
    assert loss.train()(scores, embeddings=rows / 0, prototypes=prototypes).isnan()
    torch.testing.assert_close(loss.state_dict(), before, rtol=0, atol=0)


def test_a_rank_that_missed_the_checkpoint_is_named():
    def work(rank):
        loss = mpcl.SwAVLoss(**SETTINGS)
        if rank == 0:
            loss.load_state_dict(torch.load(STORED))
        with pytest.raises(
            mpcl.RankMismatchError, match=r"step count.*3 on rank 0; 0 on ranks 1, 2"
        ):
            run_step(loss, 3, rank, 3)

    run_ranks(3, work)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_may_not_run_it_again(reentrant):
    loss, scores = mpcl.SwAVLoss(num_crops=2), torch.randn(8, 5, requires_grad=True)
    value = checkpoint(lambda x: loss(x).square(), scores, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="outside the checkpointed function"):
        value.backward()
    assert loss.steps == 1


def test_the_number_of_collectives():
    def work(rank):
        embeddings, prototypes = inputs_at(0)
        rows = embeddings.flatten(0, 1)
        for queue_length, iterations in ((0, 3), (0, 7), (4, 3)):
            loss = mpcl.SwAVLoss(
                **CROPS, sinkhorn_iters=iterations, queue_length=queue_length, stats=True
            )
            for _ in range(2):
                with metered() as traffic:
                    loss([rows @ p.T for p in prototypes], embeddings=rows, prototypes=prototypes)
                assert traffic.operations == iterations + 3 + bool(queue_length)

    run_ranks(2, work)


@pytest.mark.parametrize("epsilon", [0.05, 0.01, 0.001])
def test_float32_at_full_size_stays_close_to_float64(epsilon):
    torch.manual_seed(0)
    scores = F.normalize(torch.randn(8 * 1024, 32)) @ F.normalize(torch.randn(3000, 32)).T
    options = make_batch("swav_loss", [1], num_crops=8, epsilon=epsilon).options
    Batch("swav_loss", {"scores": scores}, [1024], options).check(0, torch.float32, tolerance=1e-4)


def test_many_iterations_at_a_tiny_epsilon():
    batch = make_batch("swav_loss", [40], width=12, epsilon=0.001, sinkhorn_iters=100)
    batch.check()
    batch.check(dtype=torch.float32, tolerance=1e-4)


def test_double_precision_is_closer_and_still_returns_float32():
    batch = make_batch("swav_loss", [64], width=12, epsilon=1e-4, sinkhorn_iters=300)
    scores = batch.local(0, torch.float32)["scores"]
    value = mpcl.SwAVLoss(**batch.options, double_precision=True)(scores)
    assert value.dtype == torch.float32
    assert_equal(*torch.autograd.grad(value, scores), batch.dense(torch.float32)[1]["scores"], 5e-7)


def test_state_that_was_made_under_inference_mode_can_be_loaded_into():
    trained, resumed = (mpcl.SwAVLoss(num_crops=2, queue_length=4) for _ in range(2))
    embeddings, prototypes = torch.eye(3).repeat(2, 1), torch.eye(3)
    trained(embeddings, embeddings=embeddings, prototypes=prototypes)
    with torch.inference_mode():
        resumed(embeddings.flip(1), embeddings=embeddings.flip(1), prototypes=prototypes)
    resumed.load_state_dict(trained.state_dict())
    assert resumed.steps == 1 and torch.equal(resumed.queue, trained.queue)
