"""What follows from a group's back ends. There is no NCCL here, so only its name stands in."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mpcl
from mpcl.comm import Peers, groups, presence, resolve, wire
from tests.harness.batches import make_batch
from tests.harness.ranks import idle_until_done, rank_outcomes, run_ranks


@pytest.mark.parametrize(
    ("backends", "expected"),
    [
        ({"cpu": "gloo", "cuda": "gloo"}, ["cpu", "cpu", "cpu"]),
        ({"cpu": "gloo", "cuda": "nccl"}, ["cuda:1", "cuda:1", "cuda:3"]),
        ({"cuda": "nccl"}, ["cuda:1", "cuda:1", "cuda:3"]),
    ],
)
def test_ranks_meet_on_one_back_end_wherever_their_inputs_are(backends, expected, monkeypatch):
    monkeypatch.setattr(Peers, "backends", lambda self: backends)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 1)
    monkeypatch.setattr(groups, "_last_device", {})
    inputs_on = (None, torch.device("cpu"), torch.device("cuda:3"))
    assert [str(Peers().device(device)) for device in inputs_on] == expected


def test_the_step_meets_on_the_models_device_without_set_device():
    def work(rank):
        asked, device = [], Peers.device
        Peers.device = lambda self, preferred=None: asked.append(preferred) or device(self)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        mpcl.cached_backward(model, lambda x: sum(x).sum(), torch.ones(2, 3, 2))
        assert set(asked) == {torch.device("cpu")}  # never None, which means the current device

    run_ranks(2, work)


def test_a_later_message_without_tensors_goes_to_the_device_last_used(monkeypatch):
    monkeypatch.setattr(Peers, "backends", lambda self: {"cuda": "nccl"})
    monkeypatch.setattr(groups, "_last_device", {})
    assert Peers().device(torch.device("cuda:3")) == Peers().device()


def as_nccl(name):
    """This rank's world, under that name for NCCL."""
    peers = resolve(dist.group.WORLD)
    assert peers.backends()["cpu"] == "gloo"
    Peers.backends = lambda self: {"cuda": name}
    return peers


@pytest.mark.parametrize("name", ["nccl", "nccl2", "nccl-legacy"])
def test_on_nccl_the_wait_ends_before_the_watchdog_and_no_operation_has_a_timeout(name):
    def work(rank):
        peers, kind = as_nccl(name), dist.distributed_c10d.AllreduceOptions
        assert presence._time_before_watchdog(peers) == 120 - 10
        assert wire._options(kind, peers, torch.ones(1)).timeout == kind().timeout

    run_ranks(2, work)


def test_under_torch_distributed_debug_detail():
    def work(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group = dist.new_group(timeout=timedelta(seconds=50))
        assert hasattr(group._get_backend(torch.device("cpu")), "wrapped_pg")
        for exchange in ("gather", "sliced", "bidir"):
            make_batch("ClipLoss", [2, 3]).check(rank, group=group, exchange=exchange)
        as_nccl("nccl")
        assert presence._time_before_watchdog(resolve(group)) == 50 - 10

    run_ranks(2, work)


def test_an_abort_that_blocks_does_not_hide_the_missing_ranks():
    def work(rank):
        presence._ANSWER_SECONDS, dist.ProcessGroup.abort = 0.1, lambda _: time.sleep(600)
        with mock.patch("logging.Logger.error") as log:
            error = presence._give_up(as_nccl("nccl"), "rank 7 did not arrive")
        assert str(error) in log.call_args.args

    run_ranks(2, work)


def test_only_one_rank_reads_every_ranks_key():
    def work(rank):
        mpcl.all_gather(torch.ones(1))
        if rank == 3:
            return idle_until_done([0, 1, 2])
        absent = presence.Rendezvous._absent
        with (
            mock.patch.object(
                presence.Rendezvous, "_absent", autospec=True, side_effect=absent
            ) as read,
            pytest.raises(mpcl.RankTimeoutError, match="rank 3 did not arrive"),
        ):
            mpcl.ClipLoss(timeout=1)(torch.eye(2), torch.eye(2), 1.0)
        return read.called

    assert [x.result for x in rank_outcomes(4, work, timeout=30)].count(True) == 1


def test_inputs_on_a_device_that_the_group_cannot_carry():
    def work(rank):
        x = torch.ones(2, 2, device="meta" if rank else "cpu")
        for call in (mpcl.all_gather, lambda x: mpcl.ClipLoss()(x, x, 1.0)):
            with pytest.raises(mpcl.RankMismatchError, match=r"rank 1: .* on meta; move"):
                call(x)

    run_ranks(2, work)
