"""A group of any size in one process, whose messages are counted and go nowhere.

It carries meta tensors, which stand in for a GPU's: they take every branch that is not the CPU's.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from mpcl.comm import Peers, wire
from mpcl.losses.common import base, call


@contextmanager
def fake_group(size, rank=0):
    """Every loss runs in this group. Yields a list that gets the name of each operation."""
    operations, done = [], wire.Pending(Peers(), (), ())

    def carry(name, *tensors):
        assert all(x.is_meta for x in tensors), f"{name} was given a tensor on the CPU"
        operations.append(name)

    def start_gather(peers, x, out=None):
        if x.dtype == torch.float64 and x.is_cpu:  # all ranks' handshakes say the same
            operations.extend(["handshake: copy to the GPU", "handshake", "handshake: read"])
            return x.expand(size, *x.shape), done
        carry("all_gather", x)
        return x.new_empty(size, *x.shape), done

    def start_reduce_scatter(peers, x):
        if peers.size > 1:
            carry("reduce_scatter", x)
        return x[rank], done

    def all_reduce(peers, x, operation):
        if peers.size > 1:
            carry("all_reduce", x)
        return x

    def start_hop(peers, sends, receives):
        if sends or receives:
            carry("hop", *(x for x, _ in (*sends, *receives)))
        return done

    def is_finite_on_host(value):
        operations.append("the value: read")
        return True

    with (
        mock.patch.object(call, "is_finite_on_host", is_finite_on_host),
        mock.patch.object(base, "resolve", lambda *_: Peers(None, rank, size)),
        mock.patch("mpcl.comm.presence.Rendezvous.__init__", lambda *_: None),
        mock.patch.multiple(
            wire,
            start_gather=start_gather,
            start_reduce_scatter=start_reduce_scatter,
            _all_reduce=all_reduce,
            start_hop=start_hop,
        ),
    ):
        yield operations
