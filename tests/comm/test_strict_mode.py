"""Each program here runs on plain gloo, breaks one of NCCL's rules, and must be caught."""

import pytest
import torch
import torch.distributed as dist

from tests.harness.nccl_rules import breaches
from tests.harness.ranks import run_ranks


def start(*messages, group=None):
    operations = [dist.P2POp(op, x, peer, group, *tag) for op, x, peer, *tag in messages]
    return dist.batch_isend_irecv(operations)


def finish(*batches):
    for works in batches:
        for work in works:
            work.wait()


def swap(rank, sent=None, received=None):
    sent, received = (torch.ones(4) if x is None else x for x in (sent, received))
    return start((dist.isend, sent, 1 - rank), (dist.irecv, received, 1 - rank))


def unbatched_messages(rank):
    finish([dist.isend(torch.ones(4), 1 - rank), dist.irecv(torch.ones(4), 1 - rank)])


def hop_in_two_batches(rank):
    finish(
        start((dist.isend, torch.ones(4), 1 - rank)), start((dist.irecv, torch.ones(4), 1 - rank))
    )


def matching_by_tag(rank):
    sends = [(dist.isend, torch.ones(4), 1 - rank, tag) for tag in (1, 2)]
    finish(start(*sends, *[(dist.irecv, torch.ones(4), 1 - rank, tag) for tag in (2, 1)]))


def groups_in_another_order(rank):
    groups = [dist.new_group(), dist.new_group()][:: 1 if rank else -1]
    finish([dist.all_reduce(torch.ones(4), group=group, async_op=True) for group in groups])


def first_hop_without_everyone(rank):
    if rank < 2:
        finish(swap(rank))


def short_message(rank):
    finish(swap(rank, sent=torch.ones(3)))


def another_dtype(rank):
    finish(swap(rank, sent=torch.ones(4, dtype=torch.int32)))


def another_reduction(rank):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


def strided_tensor(rank):
    dist.all_reduce(torch.ones(4, 2).T)


def int16(rank):
    finish(swap(rank, *torch.ones(2, 4, dtype=torch.int16)))


def sum_of_bools(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.bool))


def bitwise_reduction(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.int64), dist.ReduceOp.BOR)


def send_buffer_reused(rank):
    works = swap(rank, sent=(buffer := torch.ones(4)))
    buffer += 1
    finish(works)


def receive_buffer_written(rank):
    works = swap(rank, received=(buffer := torch.ones(4)))
    buffer.zero_()
    finish(works)


def never_waited_for(rank):
    dist.all_reduce(torch.ones(4), async_op=True)
    dist.barrier()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (unbatched_messages, "rule 1: a send outside"),
        (hop_in_two_batches, "would deadlock"),
        (matching_by_tag, "rule 2"),
        (groups_in_another_order, "would deadlock"),
        (first_hop_without_everyone, "rule 3"),
        (short_message, "rule 4: rank . sends 3 of"),
        (another_dtype, "rule 4: rank . sends 4 of torch.int32"),
        (another_reduction, "rule 4: .*MAX.*SUM"),
        (strided_tensor, "rule 5: .*contiguous"),
        (int16, "rule 5: .*int16"),
        (sum_of_bools, "rule 5: .*bools"),
        (bitwise_reduction, "rule 5: .*bitwise"),
        (send_buffer_reused, "rule 6: a send buffer"),
        (receive_buffer_written, "rule 6: a receive buffer"),
        (never_waited_for, "rule 6: .*never waited"),
    ],
)
def test_a_planted_breach_is_caught(program, message):
    with pytest.raises(AssertionError, match=message):
        run_ranks(3 if program is first_hop_without_everyone else 2, program)


def test_an_empty_message_skipped_on_one_end_is_caught():
    # Gloo hangs on this too, so the logs are written out.
    hop = {"kind": "hop", "group": ["0", 0, 1], "sends": [[1, "0 of torch.float32", 0]]}
    logs = [[hop | {"receives": []}, {"kind": "end"}], [{"kind": "end"}]]
    assert "would deadlock" in breaches(logs)[-1]


def test_a_receive_buffer_is_poison_until_the_wait():
    def work(rank):
        works = swap(rank, torch.full((4,), float(rank)), buffer := torch.zeros(4))
        dist.barrier()
        assert len(works) == 1 and buffer.isnan().all()
        finish(works)
        assert (buffer == 1 - rank).all()

    run_ranks(2, work)
