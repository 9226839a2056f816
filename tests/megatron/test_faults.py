"""A fault on one rank is a clear error on every rank, at once, and the next step is right."""

import itertools

import pytest
import torch
import torch.distributed as dist

from mpcl import RankMismatchError, RankTimeoutError, ReplayError
from mpcl.integrations.megatron import global_batch_schedule
from tests.layouts.table import CASES
from tests.megatron.job import OVERLAP, Job, Setup, assert_exact

CLIP, _, _, SWAV, _ = CASES
SETUPS = {
    "1F1B": Setup(pp=2, dp=2, ddp=OVERLAP, config={"deallocate_pipeline_outputs": True}),
    "interleaved": Setup(pp=2, dp=2, virtual=2),
}
each_schedule = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


def fails_everywhere(job, kind, message, **changes):
    """A rank that waited for the loss's timeout, 600 s, would be reported as a hang."""
    with pytest.raises(kind, match=message):
        job.step(**changes)
    job.masks.clear()


def failing(job, culprit, call, part):
    """A forward_step whose `part` raises at its `call`th use on the culprit's last chunk."""
    calls = itertools.count()

    def fail_if_due(now, model):
        is_here = now == part and model is job.model[-1] and dist.get_rank() == culprit
        if is_here and next(calls) == call:
            raise KeyError("caption")

    def forward_step(data_iterator, model):
        output, to_arguments = job.forward_step(data_iterator, model)
        fail_if_due("forward", model)
        return output, lambda output: fail_if_due("arguments", model) or to_arguments(output)

    return forward_step


@each_schedule
def test_an_error_in_any_stage_and_pass_reaches_every_rank(setup):
    def work(cluster):
        job = Job(cluster, CLIP, global_batch_schedule(CLIP.loss(), keep=0))
        # Calls 0 to 3 are the first pass, and 4 to 7 the second.
        places = [(3, "forward"), (3, "arguments"), (0, "forward")]
        for (culprit, part), call in itertools.product(places, (0, 7)):
            message = "caption" if dist.get_rank() == culprit else f"rank {culprit}: 'caption'"
            step = failing(job, culprit, call, part)
            fails_everywhere(job, KeyError, message, forward_step_func=step)
        assert_exact(job)

    setup.run(work)


def test_ranks_that_disagree_in_the_loss_stop_the_earlier_stages_too():
    def work(cluster):
        job = Job(cluster, CLIP)

        def forward_step(data_iterator, model):
            width = 5 if dist.get_rank() == 3 else 6
            return model(next(data_iterator)), lambda x: (x[0][:, :width], x[1][:, :width], x[2])

        message = "6 on rank 2; 5 on rank 3"
        fails_everywhere(job, RankMismatchError, message, forward_step_func=forward_step)
        assert_exact(job)

    SETUPS["1F1B"].run(work)


@each_schedule
def test_a_replay_that_differs_raises_on_every_rank(setup):
    def work(cluster):
        job, own = Job(cluster, CLIP), torch.Generator()

        def forward_step(data_iterator, model):
            batch = next(data_iterator)
            if dist.get_rank() == 1:
                batch["a"] += torch.rand((), generator=own)
            return job.forward_step(iter([batch]), model)

        message = r"of microbatch \d differs between the two passes"
        fails_everywhere(job, ReplayError, message, forward_step_func=forward_step)

    setup.run(work)


@pytest.mark.parametrize(
    "setup", [*SETUPS.values(), Setup(tp=2, pp=2)], ids=[*SETUPS, "tensor parallel"]
)
def test_an_iterator_that_ends_early_on_one_rank(setup):
    def work(cluster):
        loss = SWAV.loss()
        job = Job(cluster, SWAV, global_batch_schedule(loss))
        batches = job.batches(0, cluster.groups.dp.rank())
        for culprit, length in itertools.product((0, 3), (0, 3)):
            own = batches[:length] if dist.get_rank() == culprit else batches
            where = "" if dist.get_rank() == culprit else f"on rank {culprit}: "
            message = f"{where}the data iterator ended early, after {length} batches"
            fails_everywhere(job, ValueError, message, data_iterator=[iter(own) for _ in job.model])
        assert loss.steps == 0

        # An epoch's end is no fault: loops such as Lightning's wait for this exception.
        ended = [iter(()) if cluster.is_last else None for _ in job.model]
        fails_everywhere(job, StopIteration, "has ended on every rank", data_iterator=ended)
        assert_exact(job)

    setup.run(work)


def test_a_rank_that_never_starts_the_step_is_named(monkeypatch):
    monkeypatch.setattr("mpcl.step.faults._GRACE_SECONDS", 1.5)

    def work(cluster):
        job = Job(cluster, CLIP, global_batch_schedule(CLIP.loss(timeout=1)))
        dist.barrier()
        if dist.get_rank() != 3:
            # Rank 0 shares no group with rank 3, and waits for rank 2, which is held up by it.
            absent = "[23]" if dist.get_rank() == 0 else "3"
            with pytest.raises(RankTimeoutError, match=f"rank {absent} did not arrive"):
                job.step()
        dist.barrier()

    Setup(pp=2, dp=2).run(work)


@each_schedule
def test_a_wrong_message_or_a_left_over_loss_func_is_named(setup):
    def work(cluster):
        job = Job(cluster, CLIP)
        right = job.stages[0].packing.seq_length
        fails_everywhere(
            job, ValueError, f"seq_length={right} and micro_batch_size=2", seq_length=8
        )

        def with_loss_func(data_iterator, model):
            tokens = torch.tensor(8)
            return model(next(data_iterator)), lambda x: (x[0].sum(), tokens, {"lm loss": tokens})

        def narrowed(data_iterator, model):
            output, to_arguments = job.forward_step(data_iterator, model)
            return output.float() if torch.is_tensor(output) else output, to_arguments

        fails_everywhere(
            job, ValueError, "still returns a loss_func", forward_step_func=with_loss_func
        )
        fails_everywhere(job, ValueError, "or set pipeline_dtype", forward_step_func=narrowed)
        assert_exact(job)

    setup.run(work)
