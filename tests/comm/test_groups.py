"""What follows from a group's back ends. There is no NCCL here, so only its name stands in."""

import pytest
import torch
import torch.distributed as dist

import mpcl
from mpcl.comm import Peers, presence, resolve
from tests.harness.ranks import run_ranks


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
    inputs_on = (None, torch.device("cpu"), torch.device("cuda:3"))
    assert [str(Peers().device(device)) for device in inputs_on] == expected


def test_the_wait_ends_before_nccls_watchdog():
    def work(rank):
        peers = resolve(dist.group.WORLD)
        assert peers.backends()["cpu"] == "gloo"
        Peers.backends = lambda self: {"cuda": "nccl"}
        assert presence._time_before_watchdog(peers) == 120 - 10

    run_ranks(2, work)


def test_inputs_on_a_device_that_the_group_cannot_carry():
    def work(rank):
        x = torch.ones(2, 2, device="meta" if rank else "cpu")
        for call in (mpcl.all_gather, lambda x: mpcl.ClipLoss()(x, x, 1.0)):
            with pytest.raises(mpcl.RankMismatchError, match=r"rank 1: .* on meta; move"):
                call(x)

    run_ranks(2, work)
