import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import mpcl
from mpcl.comm import wire
from tests.harness.ranks import run_ranks


def randoms(counts, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(count, 3, generator=generator, dtype=torch.float64) for count in counts]


def check_gather(rank, counts, group=None):
    parts, weights = randoms(counts), randoms([sum(counts)] * len(counts), seed=1)
    expected = {"sum": sum(weights), "local": weights[rank]}
    for grad in ("sum", "local", "none"):
        for dim, turn in ((0, lambda x: x), (-1, torch.t)):
            x = parts[rank].clone().requires_grad_()
            gathered = turn(mpcl.all_gather(turn(x), group, dim=dim, grad=grad))
            assert torch.equal(gathered, torch.cat(parts))
            assert gathered.requires_grad == (grad != "none")
            if grad != "none":
                gathered.mul_(weights[rank]).sum().backward()
                torch.testing.assert_close(x.grad, expected[grad].split(counts)[rank])


def check_neighbours(rank, counts, group=None):
    size, parts = len(counts), randoms(counts)
    for shift in (1, -1, 2, 0, size + 1):
        x = parts[rank].clone().requires_grad_()
        received = mpcl.neighbour_exchange(x, group, shift=shift)
        assert torch.equal(received, parts[(rank - shift) % size])
        (received * (rank + 1)).sum().backward()
        assert (x.grad == (rank + shift) % size + 1).all()

    others = randoms(counts[::-1], seed=1)
    to_left, to_right = (x[rank].clone().requires_grad_() for x in (parts, others))
    from_right, from_left = mpcl.neighbour_exchange_bidir(to_left, to_right, group)
    assert torch.equal(from_right, parts[(rank + 1) % size])
    assert torch.equal(from_left, others[(rank - 1) % size])
    ((rank + 1) * (from_right.sum() + 10 * from_left.sum())).backward()
    assert (to_left.grad == (rank - 1) % size + 1).all()
    assert (to_right.grad == 10 * ((rank + 1) % size + 1)).all()


@pytest.mark.parametrize("counts", [[3], [2, 2], [4, 1], [0, 0], [2, 0, 5], [1, 3, 0, 2, 2]])
def test_values_and_gradients(counts):
    run_ranks(len(counts), lambda r: (check_gather(r, counts), check_neighbours(r, counts)))


def test_without_a_process_group():
    check_gather(0, [3])
    check_neighbours(0, [3])
    assert mpcl.all_gather(None) is None


def test_every_way_to_name_a_group():
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for group in (mesh["dp"], mesh["dp"].get_group(), lambda: mesh["dp"]):
            check_gather(rank // 2, [2, 3 + rank % 2], group)
            check_neighbours(rank // 2, [2, 3 + rank % 2], group)
        if rank == 3:
            check_gather(0, [2], "local")
        with pytest.raises(ValueError, match=r'2 dimensions.*mesh\["dp"\]'):
            mpcl.all_gather(torch.ones(1), mesh)
        with pytest.raises(ValueError, match="group must be a process group"):
            mpcl.all_gather(torch.ones(1), [0, 1])

    run_ranks(4, work)


def test_any_dtype_a_scalar_and_none():
    def work(rank):
        for dtype in (torch.bool, torch.int16, torch.int32, torch.bfloat16, torch.float16):
            x = torch.full((1 + rank,), rank).to(dtype)
            assert mpcl.all_gather(x).tolist() == [0, 1, 1]
            assert mpcl.neighbour_exchange(x).tolist() == [1 - rank] * (2 - rank)
        assert mpcl.all_gather(torch.tensor(rank)).tolist() == [0, 1]
        assert mpcl.neighbour_exchange(torch.tensor(rank)).tolist() == 1 - rank
        column = torch.ones(1 + rank, 3, dtype=torch.int32)[:, 0]
        assert mpcl.all_gather(column).tolist() == [1, 1, 1]
        assert mpcl.all_gather(None) is None

    run_ranks(2, work)


def test_a_frozen_rank_takes_part_in_backward():
    def work(rank):
        for collective, expected in ((mpcl.all_gather, 3), (mpcl.neighbour_exchange, 2)):
            x = torch.ones(2, requires_grad=rank == 0)
            (collective(x) * (rank + 1)).sum().backward()
            assert x.grad is None if rank else (x.grad == expected).all()

    run_ranks(2, work)


def test_disagreements_raise_on_every_rank_and_the_next_call_works():
    def work(rank):
        x = torch.ones(2, 3, requires_grad=True)
        with pytest.raises(
            mpcl.RankMismatchError, match=r"\[\*, 3\] on rank 0.*\[\*, 2\] on rank 1"
        ):
            mpcl.all_gather(x[:, rank:])
        with pytest.raises(mpcl.RankMismatchError, match="None on rank 1"):
            mpcl.all_gather(None if rank else x)
        with pytest.raises(mpcl.RankMismatchError, match="rank 1: grad must be one of"):
            mpcl.all_gather(x, grad="mean" if rank else "sum")
        with pytest.raises(mpcl.RankMismatchError, match="rank 1: dim=2 is not a dimension"):
            mpcl.all_gather(x, dim=2 * rank)
        with pytest.raises(mpcl.RankMismatchError, match="disagree on shift"):
            mpcl.neighbour_exchange(x, shift=rank)
        with pytest.raises(mpcl.RankMismatchError, match="disagree on the call"):
            (mpcl.all_gather if rank else mpcl.neighbour_exchange)(x)
        off_on_one = pytest.raises(mpcl.RankMismatchError, match="gradients are off on rank 1")
        with off_on_one, torch.set_grad_enabled(rank == 0):
            mpcl.all_gather(x)
        check_gather(rank, [1, 2], dist.group.WORLD)

    run_ranks(2, work)


def test_messages_staged_through_the_host():
    def work(rank):
        wire._is_staged = lambda peers, tensor: True  # as for GPU tensors on gloo
        check_neighbours(rank, [2, 0, 5])

    run_ranks(3, work)
